"""A real Slurm or Open MPI starts one agent per node, without any multi-node flags."""

import os

import pytest
from hosts import require_programs
from launching import GLOO, ROOT, wait_until
from multinode_jobs import wait_for_exit_codes

from rankrun.cli.schedulers import parse_first_host

PRINT_RANK_AND_HOST = "print(f'rank {rank} of {world} on {os.uname().nodename}')\n"
DESTROY_PROCESS_GROUP = "dist.barrier()\ndist.destroy_process_group()\n"
SLURM_CONF = """
    ClusterName=test
    SlurmctldHost=node0
    SlurmUser=root
    AuthInfo=socket={directory}/munge
    StateSaveLocation={directory}
    SlurmdSpoolDir={directory}/spool-%n
    SlurmctldPidFile={directory}/controller.pid
    SlurmdPidFile={directory}/%n.pid
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    JobAcctGatherType=jobacct_gather/none
    MpiDefault=none
    MailProg=/bin/true
    ReturnToService=2
    SchedulerParameters=batch_sched_delay=0,sched_interval=1
    SlurmdParameters=config_overrides
    NodeName=node[0-1] CPUs=1 State=UNKNOWN
    PartitionName=all Nodes=ALL Default=YES State=UP
    """


@pytest.fixture
def slurm(jobs, hosts, monkeypatch, tmp_path_factory):
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    node_hosts, directory = hosts(2), tmp_path_factory.mktemp("slurm")
    hosts.write_hosts_file()
    monkeypatch.setenv("SLURM_CONF", str(jobs.write_script(SLURM_CONF.format(directory=directory), name="slurm.conf")))
    # Stops slurmd from probing for cgroups, which none of these plugins uses.
    jobs.write_script("CgroupPlugin=cgroup/v1\n", name="cgroup.conf")
    for host in node_hosts:
        (directory / f"spool-{host.name}").mkdir()
    (directory / "key").write_bytes(os.urandom(64))
    file_flags = [f"--{name}-file={directory}/{name}" for name in ("key", "pid", "seed")]
    munge = node_hosts[0].start(
        "--foreground", "--force", f"--socket={directory}/munge", *file_flags, command=["munged"]
    )
    munge.wait_until((directory / "munge").exists)
    controller = node_hosts[0].start("-D", command=["slurmctld"])
    for host in node_hosts:
        host.start("-D", command=["slurmd"])
    controller.wait_until(
        lambda: node_hosts[0].start("-h", "-o", "%D %t", command=["sinfo"]).wait().stdout == "2 idle\n"
    )
    return node_hosts[0]


def test_sbatch_example_runs_and_forwards_sigusr1_to_the_workers(jobs, slurm):
    signal_handler = """
        import signal
        received = []
        signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
        """
    script = jobs.write_script(
        GLOO,
        signal_handler,
        PRINT_RANK_AND_HOST,
        "while not received:\n    time.sleep(0.05)\nprint('saved')\n",
        DESTROY_PROCESS_GROUP,
    )
    output_path, argv = jobs.directory / "slurm-1.out", ["--wait", ROOT / "examples/slurm.sbatch", script]
    sbatch = slurm.start(*argv, command=["sbatch"], env={"RANKS_PER_NODE": "2"})
    sbatch.wait_until(lambda: output_path.exists() and output_path.read_text().count(" of 4 on ") == 4)
    slurm.run("scancel", "--signal=USR1", "1")
    wait_until(lambda: output_path.read_text().count("saved") == 4, output_path.read_text)
    assert sbatch.wait().exit_code == 0
    rank_lines = sorted(line for line in output_path.read_text().splitlines() if line.startswith("rank"))
    assert rank_lines == [f"rank {rank} of 4 on node{rank // 2}" for rank in range(4)]


def test_nodes_are_configured_from_mpirun(jobs, hosts):
    require_programs("mpirun")
    node_hosts = hosts(2)
    hosts.write_hosts_file()
    # Replaces ssh: runs its remaining arguments on the second host.
    enter_command = " ".join(f"'{argument}'" for argument in node_hosts[1].enter)
    rsh_agent = jobs.write_script(f'#!/bin/sh\nshift\nexec {enter_command} sh -c "$*"\n', name="enter")
    rsh_agent.chmod(0o700)
    argv = ["--allow-run-as-root", "--mca", "plm_rsh_agent", rsh_agent, "--host", "node0,node1"]
    job = node_hosts[0].start(
        *argv,
        "rankrun",
        "--nproc-per-node=2",
        jobs.write_script(GLOO, PRINT_RANK_AND_HOST, DESTROY_PROCESS_GROUP),
        command=["mpirun"],
    )
    assert job.wait().exit_code == 0, job.stderr
    assert sorted(job.stdout.splitlines()) == [f"rank {rank} of 4 on node{rank // 2}" for rank in range(4)]


def test_nodes_are_configured_from_kubeflow_variables(jobs, hosts):
    node_hosts, script = hosts(2), jobs.write_script(GLOO, PRINT_RANK_AND_HOST, DESTROY_PROCESS_GROUP)
    hosts.write_hosts_file()
    # The training operator also sets the per-worker variables, once for the whole pod.
    pod_environment = {
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": "2",
        "PET_MASTER_ADDR": "node0",
        "PET_MASTER_PORT": "23456",
    }
    pod_environment |= {"WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "23456"}
    agents = [
        host.start(script, env={**pod_environment, "PET_NODE_RANK": str(node_rank), "RANK": str(node_rank)})
        for node_rank, host in enumerate(node_hosts)
    ]
    assert wait_for_exit_codes(agents) == [0, 0]
    assert sorted(agents[1].stdout.splitlines()) == ["rank 2 of 4 on node1", "rank 3 of 4 on node1"]


@pytest.mark.parametrize(
    ("host_list", "expected_host"), [("gpu[08-11,15],login", "gpu08"), ("a1,b[2-3]", "a1"), ("r[1-2]n[03,05]", "r1n03")]
)
def test_first_host_is_parsed_from_a_slurm_host_list(host_list, expected_host):
    assert parse_first_host(host_list) == expected_host
