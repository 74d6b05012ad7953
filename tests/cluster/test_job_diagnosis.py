"""Every node of a job reports the same diagnosis and exit code."""

import signal

import pytest
from launching import GLOO
from multinode_jobs import TRAINING_LOOP, build_rendezvous_flags, start_on_hosts, wait_for_exit_codes, wait_for_step


def get_common_cause(agents):
    first, *others = [job.cause for job in agents]
    assert others == [first] * len(others)
    assert all(first["summary"] in job.stderr for job in agents)
    return first


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_crash_stops_workers_on_other_nodes_and_names_its_host(jobs, hosts, backend):
    script = jobs.write_script(
        GLOO,
        """
        dist.barrier()
        if (os.uname().nodename, os.environ["LOCAL_RANK"]) == ("node1", "1"):
            open("images/5.jpg")
        time.sleep(600)
        """,
    )
    (jobs.directory / "termination-log").touch()
    environment = {"RANKRUN_TERMINATION_LOG": "termination-log"}
    agents = start_on_hosts(
        hosts(2), build_rendezvous_flags(hosts, backend, 2), "--nproc-per-node=2", script, env=environment
    )
    assert wait_for_exit_codes(agents) == [1, 1]
    cause = get_common_cause(agents)
    assert (cause["id"], cause["ranks"], cause["hosts"]) == ("missing-file", [3], ["node1 (10.77.0.2)"])
    assert cause["summary"] in (jobs.directory / "termination-log").read_text()


def test_node_whose_workers_succeeded_fails_with_the_job(jobs, hosts):
    script = jobs.write_script(
        """
        import os, sys, time
        if os.environ["RANK"] == "0":
            print(os.getpid(), file=open("pid", "w"))
            sys.exit()
        while not os.path.exists("pid") or os.path.exists(f"/proc/{open('pid').read().strip()}"):
            time.sleep(0.05)
        sys.exit(7)
        """
    )
    agents = start_on_hosts(hosts(2), build_rendezvous_flags(hosts, "static", 2), script)
    assert wait_for_exit_codes(agents) == [7, 7]
    assert get_common_cause(agents)["ranks"] == [1]


def test_deadlock_is_detected_across_nodes(jobs, hosts):
    script = jobs.write_script(GLOO, "dist.barrier() if rank < 2 else dist.broadcast(torch.ones(1), 0)\n")
    agents = start_on_hosts(hosts(3), build_rendezvous_flags(hosts, "static", 3), script)
    assert wait_for_exit_codes(agents) == [124] * 3
    cause = get_common_cause(agents)
    assert (cause["id"], cause["ranks"], cause["hosts"]) == ("collective-mismatch", [2], ["node2 (10.77.0.3)"])


def test_stall_is_reported_on_every_node(jobs, hosts):
    script = jobs.write_script(GLOO, "if rank == 1:\n    time.sleep(600)\ndist.barrier()\n")
    agents = start_on_hosts(hosts(2), build_rendezvous_flags(hosts, "static", 2), "--stall-notice=2", script)
    for job in agents:
        job.wait_until(lambda job=job: "time.sleep(600)" in job.stderr)
        assert "node1" in job.stderr


def test_unresponsive_node_is_named(jobs, hosts):
    agents = start_on_hosts(hosts(3), build_rendezvous_flags(hosts, "static", 3), jobs.write_script(TRAINING_LOOP))
    wait_for_step(agents, 3)
    agents[2].process.send_signal(signal.SIGSTOP)
    (jobs.directory / "crash2").touch()
    assert wait_for_exit_codes(agents[:2]) == [1, 1]
    cause = get_common_cause(agents[:2])
    assert (cause["case"], cause["hosts"]) == ("node-silent", ["node2 (10.77.0.3)"])
    agents[2].process.send_signal(signal.SIGCONT)
    assert agents[2].wait().exit_code == 1


def test_signal_to_one_agent_reaches_every_worker(jobs, hosts):
    signal_handler = "import signal, sys\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(print('saved')))\n"
    script = jobs.write_script(GLOO, signal_handler, "print('up')\ntime.sleep(600)\n")
    agents = start_on_hosts(hosts(2), build_rendezvous_flags(hosts, "static", 2), script)
    for job in agents:
        job.wait_until(lambda job=job: job.stdout)
    agents[1].process.terminate()
    assert wait_for_exit_codes(agents) == [128 + signal.SIGTERM] * 2
    assert [job.stdout for job in agents] == ["up\nsaved\n"] * 2
    assert "node1" in agents[0].stderr
