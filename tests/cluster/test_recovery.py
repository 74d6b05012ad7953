"""Multi-node jobs recover from a crash, a lost node, a partition or a join."""

import re
import signal
import sys

import psutil
import pytest
from launching import GLOO, ROOT
from multinode_jobs import (
    TRAINING_LOOP,
    build_rendezvous_flags,
    finish_job,
    parse_starts,
    start_on_hosts,
    wait_for_exit_codes,
    wait_for_step,
)

BACKENDS = ["static", "c10d", "etcd", "etcd-v2"]
SHORT_LAST_CALL = "--rdzv-conf=last_call_timeout=6"
"""torch retries an etcd round after a second, so a busy node would miss a much shorter last call, and lose its rank."""


@pytest.mark.parametrize("backend", BACKENDS)
def test_twenty_restarts_are_warm_and_share_one_restart_count(jobs, hosts, backend):
    script = jobs.write_script(
        GLOO,
        """
        restart = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        total = torch.tensor(restart)
        dist.all_reduce(total)
        assert total == restart * world
        print(f"START rank {rank} of {world} restart {restart}")
        dist.barrier()
        if restart < 20 and rank == restart % world:
            raise ValueError("injected")
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    agents = start_on_hosts(hosts(2), build_rendezvous_flags(hosts, backend, 2), "--max-restarts=20", script)
    assert wait_for_exit_codes(agents) == [0, 0], agents[0].stderr
    for job in agents:
        assert parse_starts(job) == [(parse_starts(job)[0][0], 2, restart) for restart in range(21)]
        assert {attempt["start"]["mode"] for attempt in job.report["attempts"]} == {"warm"}
        assert [attempt["cause"]["ranks"] for attempt in job.report["attempts"][:-1]] == [[0], [1]] * 10


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_elastic_job_admits_new_nodes_and_continues_without_a_killed_node(jobs, hosts, backend):
    node_hosts = hosts(3)
    argv = [*build_rendezvous_flags(hosts, backend, "1:3"), SHORT_LAST_CALL, jobs.write_script(TRAINING_LOOP)]
    agents = []
    for host in node_hosts:
        agents.append(host.start(*argv))
        wait_for_step(agents, len(agents))
    assert [parse_starts(job)[-1] for job in agents] == [(0, 3, 0), (1, 3, 0), (2, 3, 0)]
    lost_index = 1 if backend == "c10d" else 0  # with etcd, the job survives the loss of node 0 too
    node_hosts[lost_index].kill()
    del agents[lost_index]
    wait_for_step(agents, 2)
    assert [parse_starts(job)[-1][0] for job in agents] == [0, 1]
    assert all(node_hosts[lost_index].name in job.stderr for job in agents)
    finish_job(agents)


def test_static_job_accepts_a_replacement_for_a_lost_node(jobs, hosts):
    node_hosts, script = hosts(2), jobs.write_script(TRAINING_LOOP)
    flags = [*build_rendezvous_flags(hosts, "static", 2), "--max-restarts=1"]
    first_agent, _ = agents = start_on_hosts(node_hosts, flags, script)
    wait_for_step(agents, 2)
    node_hosts[1].kill()
    first_agent.wait_until(lambda: "Restart 1 of 1" in first_agent.stderr)
    agents[1] = hosts(1)[0].start(*flags, "--node-rank=1", script)
    wait_for_step(agents, 2)
    assert parse_starts(agents[1]) == [(1, 2, 1)]
    finish_job(agents)


def test_new_node_joins_the_running_job_after_its_etcd_round_has_expired(jobs, hosts):
    node_hosts = hosts(2)
    flags = build_rendezvous_flags(hosts, "etcd", "1:2")
    script, etcd_host = jobs.write_script(TRAINING_LOOP), flags[2].partition("=")[2].partition(":")[0]
    first_agent = node_hosts[0].start(*flags, SHORT_LAST_CALL, script)
    wait_for_step([first_agent], 1)
    # Simulates an outage in which the round's leases have expired.
    delete_round = (
        f"import etcd; etcd.Client('{etcd_host}', 2379).delete('/torchelastic/p2p/run_JOB/rdzv/active_version')"
    )
    node_hosts[1].run(sys.executable, "-c", delete_round)
    second_agent = node_hosts[1].start(*flags, script)
    wait_for_step([first_agent, second_agent], 2)
    assert parse_starts(second_agent) == [(1, 2, 0)]
    finish_job([first_agent, second_agent])


def test_losing_the_host_of_the_c10d_store_ends_the_job_on_every_node(jobs, hosts):
    node_hosts = hosts(3)
    agents = start_on_hosts(
        node_hosts, build_rendezvous_flags(hosts, "c10d", "2:3"), "--max-restarts=3", jobs.write_script(TRAINING_LOOP)
    )
    wait_for_step(agents, 3)
    node_hosts[0].kill()
    assert wait_for_exit_codes(agents[1:]) == [1, 1]
    for job in agents[1:]:
        assert job.cause["id"] == "peer-lost"
        assert "node0 (10.77.0.1) served the c10d rendezvous" in job.stderr


def test_suspended_node_and_unreachable_agent_cause_no_restart(jobs, hosts):
    node_hosts = hosts(2)
    flags = [*build_rendezvous_flags(hosts, "etcd", "1:2"), "--stall-notice=12"]
    agents = start_on_hosts(node_hosts, flags, jobs.write_script(TRAINING_LOOP))
    wait_for_step(agents, 2)
    leader_index = next(index for index, job in enumerate(agents) if parse_starts(job)[0][0] == 0)
    follower_processes = node_hosts[1 - leader_index].find_processes()
    for process in follower_processes:
        process.suspend()
    agents[leader_index].wait_until(lambda: agents[leader_index].cause)
    for process in follower_processes:
        process.resume()
    wait_for_step(agents, 2)

    leader_port = re.search(
        rf":(\d+) .*pid={agents[leader_index].process.pid},", node_hosts[leader_index].run("ss", "-Htlnp")
    )[1]
    node_hosts[leader_index].drop_packets(f"tcp sport {leader_port}")
    node_hosts[1 - leader_index].drop_packets("tcp dport 2379")
    agents[leader_index].wait_until(
        lambda: not node_hosts[1 - leader_index].run("ss", "-Ht", "state", "established", f"dport {leader_port}")
    )
    wait_for_step(agents, 2)
    for host in node_hosts:
        host.restore_network()
    finish_job(agents)
    assert [len(parse_starts(job)) for job in agents] == [1, 1]


@pytest.mark.parametrize(
    ("fault", "failure_count"),
    [('RuntimeError("CUDA error: uncorrectable ECC error encountered")', 1), ("KeyError(7)", 3)],
)
def test_faulty_node_is_evicted_from_an_elastic_job(jobs, hosts, fault, failure_count):
    script = jobs.write_script(
        TRAINING_LOOP.replace("step = 0", f"if os.uname().nodename == 'node1':\n    raise {fault}\nstep = 0")
    )
    healthy_agent, faulty_agent = start_on_hosts(
        hosts(2), build_rendezvous_flags(hosts, "c10d", "1:2"), "--max-restarts=5", script
    )
    assert faulty_agent.wait().exit_code == 1
    assert "This node was evicted from the job" in faulty_agent.stderr
    assert len(parse_starts(faulty_agent)) == failure_count
    wait_for_step([healthy_agent], 1)
    finish_job([healthy_agent])


def test_elastic_job_continues_without_a_signalled_node(jobs, hosts):
    agents = start_on_hosts(hosts(2), build_rendezvous_flags(hosts, "etcd-v2", "1:2"), jobs.write_script(TRAINING_LOOP))
    wait_for_step(agents, 2)
    leaving_agent, remaining_agent = sorted(agents, key=parse_starts)
    leaving_agent.process.terminate()
    assert leaving_agent.wait().exit_code == 128 + signal.SIGTERM
    wait_for_step([remaining_agent], 1)
    finish_job([remaining_agent])


def test_example_survives_a_killed_worker_a_killed_node_a_partition_and_a_join(jobs, hosts):
    node_hosts = hosts(4)
    # Steps are slow until the file `unthrottle` exists, or on a busy machine the job would end before the last join.
    throttled_script = jobs.write_script(
        f"""
        import os, runpy, time
        import torch
        sleep = time.sleep
        time.sleep = lambda seconds: sleep(0 if seconds == 0.43 and os.path.exists("unthrottle") else seconds)
        runpy.run_path("{ROOT}/examples/train.py", run_name="__main__")
        """
    )
    script_argv = [throttled_script, "--checkpoint=model.pt", "--save-every=5", "--pause=0.43", "--steps=300"]
    argv = [*build_rendezvous_flags(hosts, "etcd", "1:4"), "--max-restarts=3", *script_argv]
    environment = {"OMP_NUM_THREADS": "1"}  # otherwise each of the four nodes uses every core of this machine
    agents = [host.start(*argv, env=environment) for host in node_hosts]

    def wait_for_resume(world_size, resume_count=1):
        pattern = rf"{world_size} ranks start at step (\d+)\nstep"
        agents[3].wait_until(lambda: sum(len(re.findall(pattern, job.stdout)) for job in agents) >= resume_count)

    wait_for_resume(4)
    psutil.Process(agents[2].report["attempts"][0]["ranks"][0]["pid"]).kill()
    wait_for_resume(4, 2)
    node_hosts[0].kill()
    wait_for_resume(3)
    node_hosts[1].drop_packets()
    wait_for_resume(2)
    agents[1].wait_until(lambda: "partitioned from the network" in agents[1].stderr)
    node_hosts[1].restore_network()
    wait_for_resume(3, 2)
    agents.append(node_hosts[0].start(*argv, env=environment))
    wait_for_resume(4, 3)
    (jobs.directory / "unthrottle").touch()
    del agents[0]
    assert wait_for_exit_codes(agents) == [0] * 4
    assert [job.report["attempts"][-1]["outcome"] for job in agents] == ["succeeded"] * 4
    assert float(re.search(r"accuracy ([\d.]+)%", "".join(job.stdout for job in agents))[1]) > 95


def test_example_produces_the_same_weights_after_crashes(jobs, hosts):
    node_hosts = hosts(2)

    def run_training(*arguments):
        flags = [*build_rendezvous_flags(hosts, "static", 2), "--nproc-per-node=2", "--max-restarts=2"]
        agents = start_on_hosts(
            node_hosts, flags, ROOT / "examples/train.py", "--steps=60", "--save-every=20", *arguments
        )
        assert wait_for_exit_codes(agents) == [0, 0]
        return agents[0].stdout.split()[-1], len(agents[0].report["attempts"])

    expected_weights, _ = run_training()
    assert run_training("--checkpoint=model.pt", "--bad-label-at", 30, 50) == (expected_weights, 3)
