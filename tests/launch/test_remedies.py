import json
import resource

import pytest
from launching import GLOO, ROOT
from multinode_jobs import build_rendezvous_flags, start_on_hosts, wait_for_exit_codes

from rankrun.recovery import remedies

OOM_HELPER = """
    def raise_out_of_memory(unused):
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 24.00 GiB of which 1.00 GiB "
            f"is free. Including non-PyTorch memory, this process has 23.00 GiB memory in use. Of the allocated memory "
            f"{22.5 - unused:.2f} GiB is allocated by PyTorch, and {unused:.2f} GiB is reserved by PyTorch "
            "but unallocated."
        )
    """
OOM_ABOVE_MAX_BATCH_SIZE = """
    size = int(sys.argv[-1].rpartition("=")[2])
    print(size, os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.barrier()
    if rank == world - 1 and size > int(os.environ.get("MAX_BATCH_SIZE", 16)):
        raise_out_of_memory(0.1)
    dist.barrier()
    dist.destroy_process_group()
    """


def get_remedies(job):
    return [attempt["remedies"] for attempt in job.report["attempts"]]


@pytest.mark.parametrize("warm_start", ["auto", "off"])
def test_backend_flag_runs_nccl_script_on_gloo(jobs, warm_start):
    script = jobs.write_script(
        """
        import os, torch
        from torch.distributed import barrier, all_reduce, get_backend, init_process_group, new_group
        gpu = int(os.environ["LOCAL_RANK"])
        init_process_group("nccl", device_id=torch.device("cuda", gpu))
        groups = [None, new_group([0, 1], None, "nccl"), new_group([0, 1])]
        total = torch.ones(1)
        for group in groups:
            all_reduce(total, group=group)
        barrier(device_ids=[gpu])
        print(total.item(), *map(get_backend, groups))
        torch.distributed.destroy_process_group()
        """
    )
    job = jobs.run("--nproc-per-node=2", "--backend=gloo", "--warm-start", warm_start, script)
    assert (job.exit_code, job.stdout) == (0, "8.0 gloo gloo gloo\n" * 2), job.stderr
    assert get_remedies(job) == [["backend=gloo"]]
    assert "backend=gloo" in job.stderr


@pytest.mark.parametrize(
    ("worker_count", "gpus", "change"), [(5, [0, 1, 0, 1, 0], "LOCAL_RANK %= 2"), (2, [0, 1], None)]
)
def test_gpus_are_shared_round_robin_only_when_too_few(jobs, worker_count, gpus, change):
    main_with_fake_driver = (
        "from rankrun.host import gpus; gpus.DRIVER_PATHS = ['/']; from rankrun.cli.main import main; main()"
    )
    env = {"PYTHONPATH": str(ROOT / "tests/check/hardware"), "FAKE_GPUS": json.dumps({"gpus": [{}, {}]})}
    script = jobs.write_script("import os, sys\nprint(os.environ['RANK'], os.environ['LOCAL_RANK'], sys.argv[1])\n")
    job = jobs.run(
        "--nproc-per-node",
        worker_count,
        "--share-gpus",
        script,
        "${local_rank}",
        env=env,
        command=["python", "-c", main_with_fake_driver],
    )
    assert sorted(job.stdout.splitlines()) == [f"{rank} {gpu} {gpu}" for rank, gpu in enumerate(gpus)]
    assert get_remedies(job)[0][:1] == ([change] if change else [])


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        (["--batch-size", "64", "--lr", "3"], {1: 64}),
        (["--batch_size=8", "batch_size=4", "+batch-size=2"], {0: 8, 1: 4, 2: 2}),
        (["--eval-batch-size", "64", "data.batch_size=4", "batch-size", "3", "--batch-size", "auto"], {}),
    ],
)
def test_flag_to_halve_is_found_in_each_spelling(arguments, sizes):
    assert remedies.find_flag_values(arguments, "--batch-size") == sizes


def test_all_nodes_halve_the_flag_without_using_a_restart(jobs, hosts):
    script = jobs.write_script(GLOO, OOM_HELPER, OOM_ABOVE_MAX_BATCH_SIZE)
    node_jobs = start_on_hosts(
        hosts(2),
        build_rendezvous_flags(hosts, "static", 2),
        "--shrink-on-oom",
        "--batch-size",
        script,
        "--batch-size",
        64,
    )
    assert wait_for_exit_codes(node_jobs) == [0, 0]
    for job in node_jobs:
        assert job.stdout == "64 0\n32 0\n16 0\n"
        assert get_remedies(job) == [[], ["--batch-size 32"], ["--batch-size 16"]]


def test_halving_stops_at_one_and_missing_flag_is_reported(jobs):
    script = jobs.write_script(GLOO, OOM_HELPER, OOM_ABOVE_MAX_BATCH_SIZE)
    job = jobs.run("--shrink-on-oom=data.batch", script, "data.batch=3", env={"MAX_BATCH_SIZE": "0"})
    assert (job.exit_code, job.stdout, job.cause["id"]) == (1, "3 0\n1 0\n", "cuda-oom")
    job = jobs.run("--shrink-on-oom=--batch", script, "--size=64")
    assert (job.exit_code, job.stdout) == (1, "64 0\n")
    assert "--shrink-on-oom has no effect here" in job.stderr


def test_each_remedy_is_applied_once(jobs):
    script = jobs.write_script(
        GLOO,
        OOM_HELPER,
        """
        files = [open(os.devnull) for _ in range(300)]
        print(os.environ.get("PYTORCH_CUDA_ALLOC_CONF"))
        raise_out_of_memory(6)
        """,
    )
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    env = {"GLOO_SOCKET_IFNAME": "absent0", "PYTORCH_CUDA_ALLOC_CONF": "roundup_power2_divisions:4"}
    job = jobs.run(
        "--auto-fix", script, env=env, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard_limit))
    )
    allocator = "roundup_power2_divisions:4,expandable_segments:True"
    assert (job.exit_code, job.stdout.split()) == (1, ["roundup_power2_divisions:4", allocator])
    causes = [attempt["cause"]["id"] for attempt in job.report["attempts"]]
    assert causes == ["network-interface", "fd-limit", "cuda-oom", "cuda-oom"]
    interface = ["GLOO_SOCKET_IFNAME=lo", "NCCL_SOCKET_IFNAME==lo"]
    assert get_remedies(job)[-1] == [*interface, f"ulimit -n {hard_limit}", f"PYTORCH_CUDA_ALLOC_CONF={allocator}"]


def test_p2p_is_disabled_after_peer_access_error(jobs):
    error = "NCCL WARN Cuda failure 217 'peer access is not supported between these two devices'"
    script = jobs.write_script(
        f"import os\nif 'NCCL_P2P_DISABLE' not in os.environ:\n    raise RuntimeError({error!r})\n"
    )
    assert jobs.run(script).exit_code == 1
    job = jobs.run("--auto-fix", script)
    assert (job.exit_code, get_remedies(job)) == (0, [[], ["NCCL_P2P_DISABLE=1"]])
