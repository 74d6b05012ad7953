"""Crashes and watchdog timeouts of NCCL jobs."""

import pickle
import signal
from pathlib import Path

import pytest
from nccl_jobs import NCCL

SHORT_TIMEOUT = """
from datetime import timedelta
total = torch.tensor([1.0], device=device)
dist.all_reduce(total)
total.item()
group = dist.new_group(timeout=timedelta(seconds=3))
dist.barrier()
dist.all_reduce(total, group=group)
total.item()
"""
LATE_RANK = """
if rank == 1:
    time.sleep(600)
for _ in range(2):
    dist.all_reduce(total, group=group)
    total.item()
"""
BAD_LABEL = """
logits, labels = torch.randn(4, 4, device=device), torch.full((4,), 9, device=device)
print("launch blocking:", os.environ.get("CUDA_LAUNCH_BLOCKING"), flush=True)
torch.cuda._sleep(1 << 28)  # delays the assertion until the launching call has returned
"""
INJECTED_ASSERT = {"SIM_ASSERT_KERNEL": "nll_loss_forward"}


def get_summary(cause):
    return cause["id"], cause["ranks"], cause["location"]["source"]


def get_exit_codes(job):
    return [rank["status"] for rank in job.report["attempts"][-1]["ranks"]]


def test_watchdog_timeout_fails_the_attempt_after_the_dump_and_before_the_abort(nccl_jobs):
    script = nccl_jobs.write_script(NCCL, SHORT_TIMEOUT, LATE_RANK)
    job = nccl_jobs.run("--nproc-per-node=2", script, env={"TORCH_FR_DUMP_TEMP_FILE": "trace_"})
    assert get_summary(job.cause) == ("rank-stalled", [1], "time.sleep(600)")
    assert (job.exit_code, get_exit_codes(job)) == (128 + signal.SIGABRT, [-signal.SIGTERM] * 2)
    assert pickle.loads(Path(nccl_jobs.directory, "trace_0").read_bytes())["entries"]


def test_abort_by_the_watchdog_of_nccl2_is_a_secondary_failure(nccl_jobs):
    if nccl_jobs.torch_version < (2, 15):
        pytest.skip("needs the NCCL backend of torch 2.15 or later")
    variables = {"TORCH_FR_DUMP_TEMP_FILE": "trace_", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    job = nccl_jobs.run("--nproc-per-node=2", nccl_jobs.write_script(NCCL, SHORT_TIMEOUT, LATE_RANK), env=variables)
    assert get_summary(job.cause) == ("rank-stalled", [1], "time.sleep(600)")
    assert get_exit_codes(job)[0] == -signal.SIGABRT


def test_job_that_disables_teardown_or_prints_watchdog_messages_is_not_stopped(nccl_jobs):
    before_init = """
        import os
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = os.environ["MODE"]
        """
    printing_body = """
        dist.barrier()
        for message in (
            "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=REDUCE, Timeout(ms)=1)",
            "[TC][rank=0][name=0] Aborting process on rank 0 due to timeout",
        ):
            print(f"[rank{rank}]:[E108 13:08:13.641285322 ProcessGroupNCCL.cpp:689] {message}", file=sys.stderr)
        time.sleep(4 * rank)  # rank 0 waits for longer than the detection takes
        dist.barrier()
        dist.destroy_process_group()
        """
    timeout_body = """
        if rank == 0:
            dist.all_reduce(total, group=group)
        time.sleep(7)  # longer than the timeout and its detection
        os._exit(0)
        """
    scripts = {
        "1": nccl_jobs.write_script(before_init, NCCL, printing_body, name="printing.py"),
        "0": nccl_jobs.write_script(before_init, NCCL, SHORT_TIMEOUT, timeout_body, name="timeout.py"),
    }
    variables = {"TORCH_FR_DUMP_TEMP_FILE": "trace_"}
    printing_job, timeout_job = (
        nccl_jobs.start("--nproc-per-node=2", script, env={**variables, "MODE": mode})
        for mode, script in scripts.items()
    )
    assert (printing_job.wait().exit_code, timeout_job.wait().exit_code) == (0, 0)
    assert "timed out after" in timeout_job.stderr or "Watchdog caught" in timeout_job.stderr


def test_missing_set_device_is_diagnosed(nccl_jobs):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))
        """
    cause = nccl_jobs.run("--nproc-per-node=2", nccl_jobs.write_script(script)).cause
    assert cause["id"] in ("duplicate-gpu", "device-mismatch")
    assert "set_device" in cause["fixes"][0]


def test_kernel_line_is_inferred_then_confirmed_by_one_retry_with_launch_blocking(nccl_jobs):
    launching_line = "loss = nn.functional.cross_entropy(logits, labels)"
    script = nccl_jobs.write_script(NCCL, BAD_LABEL, f"{launching_line}\nloss.item()\n")
    job = nccl_jobs.run("--auto-fix", "--max-restarts=1", script, env=INJECTED_ASSERT)
    causes = [attempt["cause"] for attempt in job.report["attempts"]]
    assert [get_summary(cause) for cause in causes] == [("cuda-kernel-fault", [0], launching_line)] * 3
    assert [cause["certainty"] for cause in causes] == ["likely", "certain", "likely"]
    assert job.stdout.splitlines() == [f"launch blocking: {value}" for value in (None, 1, None)]


def test_blocked_survivor_is_killed_after_the_survivor_in_a_slow_kernel_has_saved(nccl_jobs):
    body = """
        import signal
        def save_checkpoint(*_):
            print("saved", rank, flush=True)
            os._exit(0)
        signal.signal(signal.SIGTERM, save_checkpoint)
        total = torch.tensor([1.0], device=device)
        dist.all_reduce(total)
        total.item()
        if rank == 1:
            while not (os.path.exists("launched0") and os.path.exists("launched2")):
                time.sleep(0.01)
            raise ValueError("bad sample")
        if rank == 0:
            torch.cuda._sleep(9 * 10**9)  # longer than the detection of a blocked worker takes
        else:
            dist.all_reduce(total)
        open(f"launched{rank}", "w").close()
        torch.cuda.synchronize()
        signal.pause()
        """
    job = nccl_jobs.run("--nproc-per-node=3", nccl_jobs.write_script(NCCL, body))
    assert (job.cause["id"], job.cause["ranks"]) == ("script-error", [1])
    assert "saved 0" in job.stdout
    assert "did not exit after signal" not in Path(job.report["run"]["folder"], "debug.log").read_text()


@pytest.mark.parametrize(
    ("expected_id", "code"),
    [
        ("cuda-oom", "torch.empty(1 << 42, device='cuda')"),
        ("invalid-device", "torch.cuda.set_device(torch.cuda.device_count())"),
        ("cuda-kernel-fault", "torch.ones(2, device='cuda')[torch.tensor([9], device='cuda')].item()"),
        ("device-mismatch", "torch.ones(2, device='cuda') + torch.ones(2)"),
    ],
)
@pytest.mark.gpu
def test_cuda_error_is_diagnosed(jobs, expected_id, code):
    assert get_summary(jobs.run(jobs.write_script("import torch\n", code)).cause) == (expected_id, [0], code)


@pytest.mark.gpu
def test_warm_started_worker_uses_nccl_after_restart(jobs):
    body = """
        dist.barrier()
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        """
    job = jobs.run("--max-restarts=1", jobs.write_script(NCCL, body))
    assert job.exit_code == 0
    assert [attempt["start"]["mode"] for attempt in job.report["attempts"]] == ["warm", "warm"]
