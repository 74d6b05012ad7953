"""Rendezvous on real backends: progress notices, rejected nodes and network errors."""

import signal

import pytest
from launching import GLOO
from multinode_jobs import (
    TRAINING_LOOP,
    build_rendezvous_flags,
    finish_job,
    start_on_hosts,
    wait_for_exit_codes,
    wait_for_step,
)

PRINT_RANK_SCRIPT = "import os\nprint(os.environ['RANK'], os.environ['WORLD_SIZE'])\n"


def test_each_connection_failure_is_reported_with_its_reason(jobs, hosts):
    local_host, idle_host, firewalled_host = hosts(3)
    firewalled_host.drop_packets()
    hosts.write_hosts_file("127.0.1.1 node9")
    reasons = {
        idle_host.address: "refuses the connection",
        firewalled_host.address: "does not respond",
        "10.78.0.1": "no route",
        "nowhere": "the name nowhere does not resolve",
        "node9": "resolves to this machine's loopback",
    }
    script, flags = jobs.write_script(PRINT_RANK_SCRIPT), ["--nnodes=2", "--node-rank=1", "--rdzv-conf=timeout=1"]
    agents = {reason: local_host.start(*flags, "--master-addr", address, script) for address, reason in reasons.items()}
    for reason, job in agents.items():
        assert (job.wait().exit_code, job.cause["id"]) == (1, "rendezvous-unreachable")
        assert reason in job.cause["details"][0]


@pytest.mark.parametrize("backend", ["static", "c10d", "etcd"])
def test_waiting_nodes_list_the_participants_and_reject_conflicting_flags(jobs, hosts, backend):
    node_hosts, script = hosts(3), jobs.write_script(PRINT_RANK_SCRIPT)
    flags = build_rendezvous_flags(hosts, backend, 3)
    agents = start_on_hosts(node_hosts[:2], flags, script)
    for job in agents:
        job.wait_until(lambda job=job: "2 of 3" in job.stderr and "node0 (10.77.0.1), node1 (10.77.0.2)" in job.stderr)
    mismatched_agent = node_hosts[2].start(*flags, "--nnodes=4", "--node-rank=2", script).wait()
    assert (mismatched_agent.exit_code, mismatched_agent.cause["case"]) == (2, "nnodes-differ")
    if backend == "static":
        assert "Missing node ranks: 2" in agents[0].stderr
        for node_rank in (0, 1):
            duplicate_agent = node_hosts[2].start(*flags, "--node-rank", node_rank, script).wait()
            assert (duplicate_agent.exit_code, duplicate_agent.cause["case"]) == (2, "node-rank-taken")
            assert f"node{node_rank}" in duplicate_agent.cause["summary"]
    agents.append(node_hosts[2].start(*flags, "--node-rank=2", script))
    assert wait_for_exit_codes(agents) == [0] * 3
    assert sorted(job.stdout for job in agents) == ["0 3\n", "1 3\n", "2 3\n"]


@pytest.mark.parametrize("backend", ["etcd", "etcd-v2"])
def test_spare_exits_with_the_job_and_a_finished_run_id_is_rejected(jobs, hosts, backend):
    node_hosts, script = hosts(3), jobs.write_script(TRAINING_LOOP)
    flags = build_rendezvous_flags(hosts, backend, 2)
    agents = start_on_hosts(node_hosts[:2], flags, script)
    wait_for_step(agents, 2)
    spare = node_hosts[2].start(*flags, "--rdzv-conf=join_timeout=4", script)  # a spare ignores this timeout
    spare.wait_until(lambda: "waits as a spare" in spare.stderr)
    finish_job([*agents, spare])
    assert spare.stdout == ""
    assert "started no ranks" in spare.stderr
    late_agent = node_hosts[0].start(*flags, script).wait()
    assert (late_agent.exit_code, late_agent.cause["case"]) == (1, "id-finished")


def test_nodes_that_exit_during_the_rendezvous_do_not_block_later_nodes(jobs, hosts):
    node_hosts, script = hosts(3), jobs.write_script(GLOO, "dist.destroy_process_group()\n")
    flags = build_rendezvous_flags(hosts, "etcd-v2", 2)
    mismatched_agent = node_hosts[1].start(*flags, "--nnodes=3", script)
    mismatched_agent.wait_until(lambda: "1 of 3" in mismatched_agent.stderr)
    mismatched_agent.process.send_signal(signal.SIGINT)
    mismatched_agent.wait()
    first_agent = node_hosts[0].start(*flags, script)
    first_agent.wait_until(lambda: "1 of 2" in first_agent.stderr)
    node_hosts[0].kill()  # the round completes with the dead node as torch's rank 0
    assert wait_for_exit_codes(start_on_hosts(node_hosts[1:], flags, script)) == [0, 0]


def test_rendezvous_through_a_file_store(jobs, hosts):
    flags = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=store"]
    assert wait_for_exit_codes(
        start_on_hosts(hosts(2), flags, jobs.write_script(GLOO, "dist.destroy_process_group()\n"))
    ) == [0, 0]


def test_etcd_without_the_v2_api_is_diagnosed_with_the_required_flag(jobs, hosts):
    (host,) = hosts(1)
    flags = ["--nnodes=2", "--rdzv-backend=etcd", "--rdzv-endpoint", host.start_etcd(v2=False)]
    job = host.start(*flags, jobs.write_script(PRINT_RANK_SCRIPT)).wait()
    assert job.exit_code == 1
    assert "--enable-v2" in job.stderr


def test_host_name_that_resolves_to_loopback_is_reported_and_auto_fixed(jobs, hosts):
    node_hosts, script = hosts(2), jobs.write_script(GLOO, "dist.barrier()\ndist.destroy_process_group()\n")

    def run_job(*flags):
        command = ["env", "-u", "GLOO_SOCKET_IFNAME", "rankrun"]
        agents = start_on_hosts(node_hosts, flags, "--nnodes=2", script, command=command)
        return wait_for_exit_codes(agents), agents

    hosts.write_hosts_file()
    assert run_job("--rdzv-backend=c10d", "--rdzv-endpoint=node0")[0] == [0, 0]
    hosts.write_hosts_file("127.0.1.1 node0", "127.0.1.1 node1")
    exit_codes, agents = run_job("--master-addr", node_hosts[0].address)
    assert exit_codes == [1, 1]
    for job in agents:
        assert job.cause["id"] == "network-interface"
        assert "resolves to loopback" in job.stderr
    exit_codes, agents = run_job("--master-addr", node_hosts[0].address, "--auto-fix")
    assert exit_codes == [0, 0]
    assert all("GLOO_SOCKET_IFNAME=eth0" in job.report["attempts"][1]["remedies"] for job in agents)


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_two_agents_on_one_host_listen_only_on_loopback(jobs, hosts, backend):
    (host,) = hosts(1)
    flags = ["--nnodes=2", "--rdzv-backend", backend, "--rdzv-endpoint=localhost:29400"]
    script = jobs.write_script(TRAINING_LOOP)
    agents = [
        host.start(*flags, "--node-rank", node_rank, script, env={"GLOO_SOCKET_IFNAME": "lo"}) for node_rank in range(2)
    ]
    wait_for_step(agents, 2)
    assert {line.split()[3].rpartition(":")[0] for line in host.run("ss", "-Htln").splitlines()} == {"127.0.0.1"}
    finish_job(agents)
