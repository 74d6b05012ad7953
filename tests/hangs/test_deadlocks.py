"""Real deadlocked jobs are stopped, and the diagnosis names the root cause ranks."""

import pytest
from hang_jobs import BARRIER_IN_FINALLY, DDP, get_location_source, get_sources_by_ranks
from launching import GLOO
from torch_features import require_gloo_recorder

# (preamble, script, world size, (expected cause id, case, root cause ranks, source fragment))
DEADLOCKS = {
    "validation on rank 0 alone": (
        DDP,
        """
        step()
        if rank == 0:
            score = model(torch.randn(2, 4))
        dist.barrier()
        """,
        3,
        ("collective-mismatch", "lone-forward", [0], "score ="),
    ),
    "uneven batches": (
        DDP,
        """
        for batch in range(3 if rank == 1 else 4):
            step()
        dist.barrier()
        """,
        2,
        ("rank-left-early", "left-loop", [1], "barrier"),
    ),
    "one rank has an extra batch": (
        GLOO,
        """
        for batch in range(4 if rank == 1 else 3):
            dist.all_reduce(torch.ones(4))
        dist.barrier()
        """,
        3,
        ("collective-mismatch", "extra-steps", [1], "all_reduce"),
    ),
    "a barrier inside the loop on one rank": (
        GLOO,
        """
        for batch in range(4):
            dist.all_reduce(torch.ones(4))
            if rank == 0 and batch == 2:
                dist.barrier()
        """,
        3,
        ("collective-mismatch", "different-calls", [0], "barrier"),
    ),
    "sizes differ, on a tie": (
        GLOO,
        "dist.all_reduce(torch.ones(1 + rank))",
        2,
        ("collective-mismatch", "different-tensors", [], "all_reduce"),
    ),
    "roots differ": (
        GLOO,
        "dist.broadcast(torch.ones(4), src=1 - rank)",
        2,
        ("collective-mismatch", "different-roots", [], "broadcast"),
    ),
    "work.wait() on groups in a different order": (
        GLOO,
        """
        groups = [dist.new_group(), dist.new_group()]
        for group in groups[::-1] if rank == 2 else groups:
            dist.all_reduce(torch.ones(4), group=group, async_op=True).wait()
        """,
        3,
        ("collective-mismatch", "group-order", [2], "all_reduce"),
    ),
    "a mismatch in a subgroup blocks the other ranks": (
        GLOO,
        """
        group = dist.new_group([0, 1, 2])
        if rank == 1:
            dist.barrier(group)
        elif rank < 3:
            dist.all_reduce(torch.ones(4), group=group)
        dist.barrier()
        """,
        4,
        ("collective-mismatch", "different-calls", [1], "barrier(group)"),
    ),
    "both send first, and a third rank is only blocked by them": (
        GLOO,
        """
        if rank < 2:
            dist.send(torch.ones(4), dst=1 - rank)
        dist.barrier()
        """,
        3,
        ("collective-mismatch", "transfer-cycle", [], "dist.send"),
    ),
    "isend and irecv with different tags": (
        GLOO,
        """
        works = [dist.isend(torch.ones(4), 1 - rank, tag=1), dist.irecv(torch.ones(4), 1 - rank, tag=1)]
        works.append(dist.irecv(torch.ones(4), 1 - rank, tag=7))
        for work in works:
            work.wait()
        """,
        2,
        ("collective-mismatch", "transfer-cycle", [], "work.wait"),
    ),
    "new_group on one rank": (
        GLOO,
        """
        if rank == 0:
            dist.new_group([0, 1])
        dist.barrier()
        """,
        3,
        ("collective-mismatch", "new-group", None, ""),
    ),
    "an exception, then a barrier in finally": (
        GLOO,
        BARRIER_IN_FINALLY,
        2,
        ("missing-file", None, [1], "labels.csv"),
    ),
    "a rank exits without joining": (
        "import os, sys\nimport torch.distributed as dist\n",
        """
        if os.environ["RANK"] == "1":
            sys.exit()
        dist.init_process_group("gloo")
        """,
        3,
        ("rank-left-early", "never-joined", [1], "sys.exit"),
    ),
}
DEADLOCK_WITHOUT_RECORDER = "a rank exits without joining"


@pytest.mark.parametrize("name", DEADLOCKS)
def test_deadlock_is_stopped_and_diagnosed(jobs, name):
    if name != DEADLOCK_WITHOUT_RECORDER:
        require_gloo_recorder()
    preamble, script, world_size, (expected_id, expected_case, expected_ranks, expected_source) = DEADLOCKS[name]
    job = jobs.run(f"--nproc-per-node={world_size}", jobs.write_script(preamble, script))
    cause = job.cause
    assert (job.exit_code, job.report["outcome"]) == (124, "hung"), job.stderr
    assert (cause["id"], cause["case"]) == (expected_id, expected_case), job.stderr
    assert expected_ranks is None or cause["ranks"] == expected_ranks, job.stderr
    assert expected_source in get_location_source(cause), job.stderr
    assert cause["fixes"]
    assert "torch would have waited 30 min" in job.stderr


def test_checkpoint_write_completes_before_deadlocked_job_restarts(jobs):
    require_gloo_recorder()
    script = """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if rank == 0:
                while not os.path.exists("resume"):
                    time.sleep(0.05)
                open("checkpoint", "w").close()
            if rank != 2:
                dist.all_reduce(torch.ones(4))
        dist.barrier()
    """
    job = jobs.start("--nproc-per-node=3", "--max-restarts=1", "--stall-notice=5", jobs.write_script(GLOO, script))
    job.wait_until(lambda: job.cause and job.cause["ranks"] == [0] and job.cause["case"] == "elsewhere")
    (jobs.directory / "resume").touch()
    assert job.wait().exit_code == 0
    assert (jobs.directory / "checkpoint").exists()
    first_attempt = job.report["attempts"][0]
    assert (first_attempt["outcome"], first_attempt["cause"]["ranks"]) == ("hung", [2])
    assert get_sources_by_ranks(first_attempt["cause"]) == {
        (2,): "dist.barrier()",
        (0, 1): "dist.all_reduce(torch.ones(4))",
    }


def test_silent_mismatch_issues_notice_with_both_locations(jobs):
    require_gloo_recorder()
    script = """
        if rank == 0:
            dist.all_reduce(torch.ones(4, dtype=torch.int32))
        else:
            dist.all_reduce(torch.ones(4))
        dist.barrier()
    """
    job = jobs.run("--nproc-per-node=3", jobs.write_script(GLOO, script))
    assert (job.exit_code, job.cause) == (0, None)
    [notice] = job.report["notices"]
    assert notice["cause"]["ranks"] == [0]
    assert "results may be wrong" in job.stderr
    assert "dtype=torch.int32" in job.stderr
    assert "dist.all_reduce(torch.ones(4))" in job.stderr


def test_legal_uneven_shapes_issue_no_notice(jobs):
    script = """
        tensor = torch.ones(4)
        dist.all_reduce(torch.ones(2, 3) if rank else torch.ones(6))
        dist.all_to_all_single(torch.ones(3 * (rank + 1)), torch.ones(6), [rank + 1] * 3, [1, 2, 3])
        dist.scatter(tensor, None if rank else [tensor.clone() for _ in range(3)])
        dist.gather(tensor, None if rank else [tensor.clone() for _ in range(3)])
        dist.all_gather_object([None] * 3, "x" * 50 * rank)
        dist.all_reduce(torch.arange(4.0).clamp(max=rank).to_sparse())
        dist.monitored_barrier()
        dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0) if rank == 1 else None
        with model.join():
            for _ in range(1 + rank):
                step()
        dist.destroy_process_group()
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=world)
        dist.barrier()
        dist.destroy_process_group()
    """
    job = jobs.run("--nproc-per-node=3", jobs.write_script(DDP, script))
    assert (job.exit_code, job.report["notices"]) == (0, []), job.stderr


def test_blocked_signal_handlers_do_not_delay_shutdown_and_one_rank_saves(jobs):
    require_gloo_recorder()
    script = jobs.write_script(
        GLOO,
        """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        dist.barrier() if rank else dist.broadcast(torch.ones(1), 0)
        """,
    )
    job = jobs.run("--nproc-per-node=2", "--shutdown-timeout=9000", script)
    assert (job.exit_code, job.stdout) == (124, "saved\n")
