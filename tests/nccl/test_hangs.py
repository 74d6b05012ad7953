"""Deadlocks and stalls on NCCL, and healthy jobs that resemble them."""

import json

import pytest
from hang_jobs import get_location_source, get_sources_by_ranks
from nccl_jobs import NCCL

WARM_UP = """
    total = torch.ones(1 << 20, device=device)
    dist.all_reduce(total)
    bool(total[0])  # loads the kernels
    """
TWO_GROUPS = """
    groups = [dist.new_group(), dist.new_group()]
    """
CONNECT_GROUPS = """
    for group in groups:
        dist.all_reduce(total, group=group)
    """
SLOW_KERNEL = "torch.cuda._sleep(12 * 10**9)"
"""About 6 s, twice the time that a proof takes."""
FINISH = """
    bool(total[0])
    dist.barrier()
    dist.destroy_process_group()
    """

DEADLOCKS = {
    "mismatch behind a condition": (
        ("dist.broadcast(total, 0) if rank == 1 else dist.all_reduce(total)\nif total[0]:\n    pass\n",),
        (3, "different-calls", [1], "dist.broadcast"),
    ),
    "coalesced operation on one rank": (
        (
            """
            from torch.distributed.tensor import DTensor, Shard, init_device_mesh
            weight = DTensor.from_local(total, init_device_mesh("cuda", (world,)), [Shard(0)])
            if rank == 0:
                weight.full_tensor().cpu()
            dist.all_reduce(total)
            """,
        ),
        (3, "different-calls", [0], "full_tensor"),
    ),
    "groups in another order": (
        (
            TWO_GROUPS,
            CONNECT_GROUPS,
            "for group in groups[::-1] if rank == 2 else groups:\n    dist.all_reduce(total, group=group)\n",
        ),
        (3, "group-order", [2], "dist.all_reduce(total, group=group)"),
    ),
    "first use of a group": (
        (TWO_GROUPS, "dist.all_reduce(total, group=groups[rank == 2])\n"),
        (3, "group-order", [2], "group=groups["),
    ),
    "both ranks receive": (
        ("dist.recv(total, 1 - rank)\ndist.send(total, 1 - rank)\n",),
        (2, "transfer-cycle", [], "dist.recv"),
    ),
    "both ranks receive on an existing connection": (
        (
            """
            for source in range(2):
                (dist.send if rank == source else dist.recv)(total, 1 - rank)
            dist.recv(total, 1 - rank)
            dist.send(total, 1 - rank)
            """,
        ),
        (2, "transfer-cycle", [], "dist.recv(total"),
    ),
}

HEALTHY_JOBS = {
    "asynchronous collectives in opposite orders behind slow kernels": (
        TWO_GROUPS,
        CONNECT_GROUPS,
        f"""
        other = total.clone()
        {SLOW_KERNEL}
        pairs = list(zip(groups, (total, other)))[:: 1 - 2 * rank]
        for work in [dist.all_reduce(tensor, group=group, async_op=True) for group, tensor in pairs]:
            work.wait()
        """,
    ),
    "collectives on side streams in opposite orders behind slow kernels": (
        TWO_GROUPS,
        CONNECT_GROUPS,
        f"""
        tensors = [total.clone(), total.clone()]
        torch.cuda.synchronize()
        for index in (rank, 1 - rank):
            with torch.cuda.stream(torch.cuda.Stream()):
                {SLOW_KERNEL}
                dist.all_reduce(tensors[index], group=groups[index])
        torch.cuda.synchronize()
        """,
    ),
    "batched exchange behind slow kernels": (
        f"""
        batch = [dist.P2POp(dist.irecv, total.clone(), 1 - rank), dist.P2POp(dist.isend, total, 1 - rank)]
        for is_slow in (False, True):
            if is_slow:
                {SLOW_KERNEL}
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        """,
    ),
    "ranks that captured different graphs": (
        f"""
        torch.cuda.synchronize()
        time.sleep(1)  # torch's watchdog must have retired the warm-up before a capture
        for _ in range(1 + rank):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(total)
        graph.replay()
        if rank == 0:
            {SLOW_KERNEL}
        dist.broadcast(total, 0)
        dist.all_reduce(total)
        bool(total[0])
        dist.barrier()
        os._exit(0)  # NCCL cannot destroy a communicator that a graph has used
        """,
    ),
}


@pytest.mark.parametrize(("parts", "expected"), DEADLOCKS.values(), ids=DEADLOCKS)
def test_deadlock_is_stopped_with_rank_and_line(nccl_jobs, parts, expected):
    world_size, case, ranks, source = expected
    job = nccl_jobs.run(f"--nproc-per-node={world_size}", nccl_jobs.write_script(NCCL, WARM_UP, *parts, FINISH))
    cause = job.cause
    assert (job.exit_code, cause["id"], cause["certainty"]) == (124, "collective-mismatch", "certain"), job.stderr
    assert (cause["case"], cause["ranks"]) == (case, ranks)
    assert source in get_location_source(cause)


def test_rank_that_left_is_named(nccl_jobs):
    script = "if rank == 0:\n    dist.all_reduce(total)\n    bool(total[0])\ndist.destroy_process_group()\n"
    job = nccl_jobs.run("--nproc-per-node=2", nccl_jobs.write_script(NCCL, WARM_UP, script))
    assert (job.cause["id"], job.cause["ranks"]) == ("rank-left-early", [1])
    assert job.exit_code


@pytest.mark.parametrize("parts", HEALTHY_JOBS.values(), ids=HEALTHY_JOBS)
def test_healthy_job_is_not_stopped(nccl_jobs, parts):
    job = nccl_jobs.run("--nproc-per-node=2", nccl_jobs.write_script(NCCL, WARM_UP, *parts, FINISH))
    assert (job.exit_code, job.report["notices"]) == (0, []), job.stderr


def test_slow_communicator_creation_gets_a_true_notice(nccl_jobs):
    if not nccl_jobs.is_simulated:
        pytest.skip("only the simulator can delay it")
    script = nccl_jobs.write_script(NCCL, WARM_UP, FINISH)
    job = nccl_jobs.start("--nproc-per-node=2", "--stall-notice=3", script, env={"SIM_COMM_INIT_MS": "600000"})
    job.wait_until(lambda: job.cause and job.cause["case"] == "creating-communicator")
    assert (job.cause["certainty"], job.exit_code) == ("possible", None)


def test_mismatch_is_not_stopped_until_a_rank_has_finished_its_cpu_work(nccl_jobs):
    script = """
        import hashlib
        dist.broadcast(total, 1) if rank == 0 else dist.all_reduce(total)
        if rank == 0:
            hashlib.pbkdf2_hmac("sha256", b"", b"", 20_000_000)  # seconds on one line, without the GIL
            print("saved")
        """
    job = nccl_jobs.run("--nproc-per-node=2", nccl_jobs.write_script(NCCL, WARM_UP, script, FINISH))
    assert (job.exit_code, job.stdout) == (124, "saved\n")


def test_late_rank_is_named_and_not_stopped(nccl_jobs):
    script = """
        while rank and not os.path.exists("continue"):
            time.sleep(0.1)
        dist.all_reduce(total)
        """
    job = nccl_jobs.start(
        "--nproc-per-node=2", "--stall-notice=3", nccl_jobs.write_script(NCCL, WARM_UP, script, FINISH)
    )
    job.wait_until(lambda: job.cause and (job.cause["ranks"], job.cause["certainty"]) == ([1], "certain"))
    assert get_sources_by_ranks(job.cause)[0,] == "dist.all_reduce(total)"
    (nccl_jobs.directory / "continue").touch()
    assert job.wait().exit_code == 0


@pytest.mark.parametrize("synchronizes", [True, False])
def test_rank_whose_kernel_never_ends_is_named(nccl_jobs, synchronizes):
    if not synchronizes and nccl_jobs.torch_version >= (2, 15):
        pytest.skip("the new NCCL backend does not record when a collective starts")
    script = f"""
        if rank == 1:
            torch.cuda._sleep(10**12)
            {"torch.cuda.synchronize()" if synchronizes else "pass"}
        dist.all_reduce(total)
        """
    script = nccl_jobs.write_script(NCCL, WARM_UP, script, FINISH)
    env = {} if synchronizes else {"TORCH_NCCL_ENABLE_TIMING": "1"}
    job = nccl_jobs.start("--nproc-per-node=2", "--stall-notice=3", script, env=env)
    job.wait_until(lambda: job.cause and job.cause["case"] == "kernel-running")
    assert (job.cause["id"], job.cause["ranks"]) == ("rank-stalled", [1])


def test_hang_timeout_stops_a_graph_replay_that_never_ends(nccl_jobs):
    script = """
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            torch.cuda._sleep(10**12)
        graph.replay()
        """
    job = nccl_jobs.run("--hang-timeout=4", nccl_jobs.write_script(NCCL, WARM_UP, script, FINISH))
    assert (job.exit_code, job.cause["id"]) == (124, "rank-stalled")


def test_busy_job_is_inspected_during_graph_captures_without_breaking_them(nccl_jobs):
    script = """
        pending = total.clone()
        print("capturing")
        for _ in range(1000):
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**9)
                dist.all_reduce(pending)
            with torch.cuda.stream(torch.cuda.Stream()):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin()
                doubled = total * 2
                time.sleep(0.1)
                graph.capture_end()
            if os.path.exists("finish"):
                break
        """
    job = nccl_jobs.start(nccl_jobs.write_script(NCCL, WARM_UP, script, "os._exit(0)\n"))
    job.wait_until(lambda: "capturing" in job.stdout)

    def has_pending_collective():
        (overview,) = json.loads(nccl_jobs.run("ps", "--json", job.report["run"]["id"]).stdout)["jobs"]
        collective = overview["ranks"][0]["collective"]
        return collective and collective["number"] > 10 and not collective["finished"]

    job.wait_until(has_pending_collective)
    (nccl_jobs.directory / "finish").touch()
    assert job.wait().exit_code == 0, job.stderr


def test_silent_mismatch_is_reported_while_collectives_are_always_pending(nccl_jobs):
    script = """
        values = torch.zeros(4, dtype=torch.int32 if rank == 2 else torch.float32, device=device)
        while True:
            torch.cuda._sleep(2 * 10**8)
            dist.all_reduce(values)
            torch.cuda.synchronize()
        """
    job = nccl_jobs.start("--nproc-per-node=3", nccl_jobs.write_script(NCCL, WARM_UP, script))
    cause = job.wait_until(lambda: job.report.get("notices"))[0]["cause"]
    assert (cause["id"], cause["ranks"], job.exit_code) == ("collective-mismatch", [2], None)
    assert "dist.all_reduce(values)" in get_location_source(cause)


def test_data_loading_straggler_is_named(nccl_jobs):
    script = """
        class Samples(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    time.sleep(0.1 * rank)
                    yield 0
        for _ in torch.utils.data.DataLoader(Samples()):
            dist.all_reduce(total[:8])
            bool(total[0])
        """
    job = nccl_jobs.start("--nproc-per-node=2", nccl_jobs.write_script(NCCL, WARM_UP, script))
    cause = job.wait_until(lambda: job.report.get("notices"))[0]["cause"]
    assert (cause["case"], cause["ranks"]) == ("slow-rank", [1])


def test_gloo_receive_cycle_is_stopped(nccl_jobs):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.recv(torch.ones(1), 1 - dist.get_rank())
        """
    job = nccl_jobs.run("--nproc-per-node=2", nccl_jobs.write_script(script))
    assert (job.exit_code, job.cause["case"]) == (124, "transfer-cycle")
