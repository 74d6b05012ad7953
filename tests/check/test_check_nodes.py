"""Multi-node `rankrun check`. Tests that need no all-reduce run without torch, so that the nodes start quickly."""

import json
import signal
import sys

import pytest
from hosts import require_programs

ENDPOINT = "10.77.0.1:29400"


def build_c10d_flags(node_count):
    return "--nnodes", node_count, "--rdzv-backend", "c10d", "--rdzv-endpoint", ENDPOINT


def build_static_flags(node_count, rank):
    return "--nnodes", node_count, "--node-rank", rank, "--master-addr", "10.77.0.1", "--master-port", 29400


def start_check(node, *argv, **options):
    return node.start("check", "--json", *argv, **options)


def get_checks(job, *names):
    assert job.wait().stderr == ""
    return [check for check in json.loads(job.stdout)["checks"] if check["name"] in names]


def get_cases(job, *names):
    return [check["case"] for check in get_checks(job, *names)]


def get_faulty_nodes(job, name):
    return [
        (check["case"], check["facts"]["culprit"]) for check in get_checks(job, name) if "culprit" in check["facts"]
    ]


@pytest.fixture
def no_torch(jobs, monkeypatch):
    jobs.write_script("raise ImportError", name="broken/torch.py")
    monkeypatch.setenv("PYTHONPATH", str(jobs.directory / "broken"))


def test_healthy_nodes_pass_when_leader_hostname_resolves_to_loopback(hosts, jobs):
    first, second = hosts(2)
    hosts_file = jobs.write_script("127.0.1.1 node0\n", name="debian-hosts")
    hosts.write_hosts_file()
    flags = "--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "node0"
    debian_command = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec rankrun "$@"', hosts_file]
    for job in [start_check(second, *flags), start_check(first, *flags, command=debian_command)]:
        cases = get_cases(job, "nodes", "versions", "reachability", "pairs")
        assert (job.exit_code, cases) == (0, ["nodes", "versions", "reachable", "pairs"])


def test_node_with_packet_loss_is_identified(hosts):
    nodes = hosts(3)
    nodes[1].drop_packets("meta length > 1000 numgen inc mod 16 == 0")
    for job in [start_check(node, *build_static_flags(3, rank), "--deadline", 100) for rank, node in enumerate(nodes)]:
        assert get_faulty_nodes(job, "pairs") == [("node_lossy", "node1")]


def test_node_that_drops_large_packets_is_identified(hosts):
    """Simulates an MTU mismatch: connections are established, but no data arrives."""
    nodes = hosts(3)
    nodes[2].drop_packets("tcp sport > 29400 tcp dport > 29400 meta length > 1000")
    for job in [start_check(node, *build_c10d_flags(3), "--deadline", 5) for node in nodes]:
        assert (get_faulty_nodes(job, "pairs"), job.exit_code) == ([("node_hung", "node2")], 1)


def test_firewall_and_version_mismatch_are_reported_on_every_node(hosts, jobs, no_torch):
    nodes = hosts(3)
    nodes[1].drop_packets("ip daddr 10.77.0.2 tcp flags == syn")
    jobs.write_script(
        "from types import SimpleNamespace\n__version__, version = '1.13.1', SimpleNamespace(cuda=None, hip=None)",
        name="old/torch/__init__.py",
    )
    jobs.write_script("is_available = bool", name="old/torch/distributed.py")
    check_jobs = [start_check(node, *build_c10d_flags(3)) for node in nodes[:2]]
    for job in [
        *check_jobs,
        start_check(nodes[2], *build_c10d_flags(3), env={"PYTHONPATH": str(jobs.directory / "old")}),
    ]:
        assert get_faulty_nodes(job, "reachability") == [("node_closed", "node1")]
        assert get_checks(job, "versions")[0]["summary"] == "torch differs. 1.13.1: node2; -: node0, node1"
    assert [check["node"] for check in get_checks(check_jobs[0], "torch")] == [None, "node2"]


def test_missing_node_is_named_and_reports_its_connect_failure(hosts, no_torch):
    first, second = hosts(2)
    second.drop_packets()
    isolated_job = second.start("check", *build_static_flags(2, 1), "--wait", 1, "--lang", "zh")
    (missing,) = get_checks(start_check(first, *build_static_flags(2, 0), "--wait", 1), "nodes")
    assert missing["summary"] == "Only 1 of 2 nodes joined within 1 s. Missing: --node-rank 1."
    assert f"无法连接 {ENDPOINT}：没有任何响应。" in isolated_job.wait().stdout
    assert isolated_job.stdout.splitlines()[-1].startswith("node1: ")


def test_nodes_disconnected_or_frozen_during_check_are_named(hosts, jobs, no_torch):
    nodes = hosts(4)
    jobs.write_script("import signal; signal.pause()", name="slow/torch.py")
    slow_environment = {"PYTHONPATH": str(jobs.directory / "slow")}
    *healthy, _, frozen = [
        start_check(node, *build_c10d_flags(4), "--deadline", 8, env=slow_environment if node in nodes[2:] else {})
        for node in nodes
    ]
    # The leader listens only until all nodes have joined.
    healthy[0].wait_until(
        lambda: nodes[3].address in (sockets := nodes[0].run("ss", "-tan")) and "LISTEN" not in sockets
    )
    nodes[2].drop_packets()
    frozen.process.send_signal(signal.SIGSTOP)
    for job in healthy:
        assert get_checks(job, "nodes")[-1]["summary"] == "Stopped responding during the check: node2, node3."
        assert get_cases(job, "reachability") == ["reachable"]


def test_conflicting_nnodes_and_node_rank_are_detected(hosts, no_torch):
    nodes = hosts(3)
    check_jobs = [
        start_check(node, *build_static_flags(*flags))
        for node, flags in zip(nodes, [(3, 0), (3, 1), (4, 1)], strict=True)
    ]
    for job in check_jobs:
        assert get_cases(job, "nodes")[:2] == ["nodes_disagree", "nodes_same_rank"]


def test_etcd_leader_election_is_repeatable(hosts, no_torch):
    server, *nodes = hosts(3)
    endpoint = server.start_etcd()
    for backend in ("etcd", "etcd-v2"):
        for job in [
            start_check(node, "--nnodes", 2, "--rdzv-backend", backend, "--rdzv-endpoint", endpoint) for node in nodes
        ]:
            assert get_cases(job, "endpoint", "nodes", "reachability") == ["etcd", "nodes", "reachable"]


def test_unreachable_or_v3_only_etcd_fails(hosts, no_torch):
    (node,) = hosts(1)
    flags = "--nnodes", 2, "--rdzv-backend", "etcd-v2", "--rdzv-endpoint", node.address, "--wait", 0.1
    assert get_cases(start_check(node, *flags), "endpoint") == ["etcd_unreachable"]
    node.start_etcd(v2=False)
    assert get_cases(start_check(node, *flags), "endpoint") == ["etcd_without_v2"]


def test_srun_needs_no_flags(hosts, no_torch):
    nodes = hosts(2)
    hosts.write_hosts_file()
    step = {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_NODES": "2", "STEP_NUM_TASKS": "2", "STEP_NODELIST": "node[0-1]"}
    environment = {f"SLURM_{name}": value for name, value in step.items()}
    for job in [start_check(node, env={**environment, "SLURM_NODEID": str(rank)}) for rank, node in enumerate(nodes)]:
        assert get_cases(job, "nodes", "reachability") == ["nodes", "reachable"]


def test_mpirun_needs_no_flags(hosts, no_torch):
    require_programs("mpirun")
    (node,) = hosts(1)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", "sh", "-c", "rankrun check; true"]
    assert node.start(command=mpirun).wait().stdout.count("2 joined: ") == 2


@pytest.mark.parametrize("node_count", [1, 2])
def test_port_owner_is_named(hosts, no_torch, node_count):
    (node,) = hosts(1)
    server_source = (
        "import socket; s = socket.create_server(('', 29400)); print(flush=True)\nwhile 1: s.accept()[0].close()"
    )
    port_owner = node.start("-c", server_source, command=[sys.executable])
    port_owner.wait_until(lambda: port_owner.stdout)
    (check,) = get_checks(start_check(node, *build_static_flags(node_count, 0)), "endpoint")
    assert (check["case"], check["facts"]["pid"]) == ("endpoint_held", port_owner.process.pid)


def test_file_store_skips_multi_node_checks(jobs, no_torch):
    flags = "--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--rdzv-endpoint", jobs.directory / "store"
    assert get_cases(start_check(jobs, "--nnodes", 2, *flags), "endpoint", "nodes") == ["other_backend"]
