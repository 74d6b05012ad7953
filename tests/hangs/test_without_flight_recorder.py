"""Without the Flight Recorder, as on an older torch, stacks yield a notice but prove no collective deadlock."""

from hang_jobs import BARRIER_IN_FINALLY, get_sources_by_ranks
from launching import GLOO
from torch_features import require_gloo_recorder

RECORDER_DISABLED = {"TORCH_FR_BUFFER_SIZE": "0"}


def test_late_rank_is_reported(jobs):
    script = jobs.write_script(GLOO, "if rank == 1:\n    time.sleep(3600)\ndist.barrier()")
    job = jobs.start("--nproc-per-node=2", "--stall-notice=2", script, env=RECORDER_DISABLED)
    cause = job.wait_until(lambda: job.cause and job.cause["case"] == "elsewhere" and job.cause)
    assert (cause["id"], cause["ranks"], cause["certainty"]) == ("rank-stalled", [1], "likely")
    assert get_sources_by_ranks(cause) == {(1,): "time.sleep(3600)", (0,): "dist.barrier()"}


def test_pending_irecv_does_not_prove_deadlock_while_ranks_wait_in_collective(jobs):
    script = """
        early = dist.irecv(torch.ones(4), 1 - rank)
        if rank == 0:
            dist.all_reduce(torch.ones(4))
        dist.barrier()
    """
    job = jobs.start("--nproc-per-node=2", "--stall-notice=6", jobs.write_script(GLOO, script), env=RECORDER_DISABLED)
    cause = job.wait_until(lambda: job.cause and job.cause["id"] == "collective-mismatch" and job.cause)
    assert (cause["case"], cause["certainty"], job.exit_code) == ("different-lines", "possible", None)
    assert get_sources_by_ranks(cause) == {(0,): "dist.all_reduce(torch.ones(4))", (1,): "dist.barrier()"}


def test_blocking_recv_cycle_is_proved(jobs):
    script = jobs.write_script(GLOO, "dist.barrier()\ndist.recv(torch.ones(4), 1 - rank)")
    job = jobs.run("--nproc-per-node=2", script, env=RECORDER_DISABLED)
    assert (job.exit_code, job.cause["case"], job.cause["certainty"]) == (124, "transfer-cycle", "certain")


def test_recorder_is_enabled_without_leaking_variable_and_script_can_override_its_size(jobs):
    require_gloo_recorder()
    script = jobs.write_script(
        """
        import os, pickle, sys, torch
        os.environ.update(argument.split("=") for argument in sys.argv[1:])
        torch.distributed.init_process_group("gloo")
        for _ in range(5):
            torch.distributed.barrier()
        print(len(pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]))
        os.system("env | grep ^TORCH_.*_BUFFER_SIZE")
        torch.distributed.destroy_process_group()
        """
    )
    job = jobs.run(script)
    assert (job.stdout, job.stderr) == ("5\n", "")
    assert jobs.run(script, "TORCH_FR_BUFFER_SIZE=3").stdout == "3\nTORCH_FR_BUFFER_SIZE=3\n"


def test_exception_of_rank_blocked_in_finally_is_reported(jobs):
    script = jobs.write_script(GLOO, BARRIER_IN_FINALLY)
    job = jobs.start("--nproc-per-node=2", "--stall-notice=2", script, env=RECORDER_DISABLED)
    cause = job.wait_until(lambda: job.cause and job.cause["case"] == "different-lines" and job.cause)
    assert "labels.csv" in cause["details"][0]
