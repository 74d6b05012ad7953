"""A stalled job gets a notice, and is stopped only if the user set --hang-timeout."""

import os
import signal

import pytest
from hang_jobs import get_location_source, get_sources_by_ranks
from launching import GLOO
from torch_features import require_gloo_recorder

WAIT_FOR_RESUME = """
    def wait_for_resume():
        while not os.path.exists("resume"):
            time.sleep(0.05)
"""
LOADER_SCRIPT = """
    import threading
    class RemoteDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, index):
            if index == 5 and {blocks}:
                threading.Event().wait()
            return torch.ones(4)
    for batch in torch.utils.data.DataLoader(RemoteDataset(), num_workers=2):
        dist.all_reduce(batch)
"""
STALLS = {
    "holds the GIL": (
        """
        import re
        if rank == 1:
            re.match("(a+)+$", "a" * 64 + "b")
        dist.barrier()
        """,
        ("holds-gil", [1], "re.match"),
    ),
    "a DataLoader worker": (LOADER_SCRIPT.format(blocks="rank == 1"), ("loader-worker", [1], "Event().wait")),
    "every rank's DataLoader": (LOADER_SCRIPT.format(blocks="True"), ("loader-worker", [0, 1], "Event().wait")),
    "a thread at exit": (
        """
        import threading
        def upload():
            time.sleep(3600)
        if rank == 1:
            threading.Thread(target=upload).start()
        dist.barrier()
        """,
        ("at-exit", [1], "time.sleep"),
    ),
}


@pytest.mark.parametrize("name", STALLS)
def test_hang_timeout_stops_stall_and_reports_its_location(jobs, name):
    script, (expected_case, expected_ranks, expected_source) = STALLS[name]
    job = jobs.run("--nproc-per-node=2", "--hang-timeout=8", jobs.write_script(GLOO, script))
    assert (job.exit_code, job.report["outcome"]) == (124, "hung"), job.stderr
    expected = ("rank-stalled", expected_case, expected_ranks)
    assert (job.cause["id"], job.cause["case"], job.cause["ranks"]) == expected, job.stderr
    assert expected_source in get_location_source(job.cause), job.stderr


def test_stall_is_reported_once_per_location_and_cleared_on_progress(jobs):
    script = """
        for step in range(2):
            if rank == 1:
                open(f"step {step}").read()
            dist.barrier()
            while not os.path.exists(f"after {step}"):
                time.sleep(0.05)
    """
    for step in range(2):
        os.mkfifo(jobs.directory / f"step {step}")
    job = jobs.start("--nproc-per-node=2", "--stall-notice=2", jobs.write_script(GLOO, script))
    for step in range(2):
        cause = job.wait_until(lambda: job.cause and job.cause["case"] == "elsewhere" and job.cause)
        assert get_sources_by_ranks(cause) == {(1,): 'open(f"step {step}").read()', (0,): "dist.barrier()"}
        (jobs.directory / f"step {step}").write_text("")
        job.wait_until(lambda: not job.cause)
        (jobs.directory / f"after {step}").touch()
    assert (job.wait().exit_code, job.cause) == (0, None)
    assert job.stderr.count('open(f"step {step}")') == 1, job.stderr
    assert "the job resumed" in job.stderr


def test_stall_case_changes_from_not_joined_to_stopped(jobs):
    script = """
        if os.environ["RANK"] == "1":
            wait_for_resume()
        dist.init_process_group("gloo")
    """
    imports = "import os, time\nimport torch.distributed as dist\n"
    job = jobs.start("--nproc-per-node=2", "--stall-notice=2", jobs.write_script(imports, WAIT_FOR_RESUME, script))
    job.wait_until(lambda: job.cause and (job.cause["case"], job.cause["ranks"]) == ("not-joined", [1]))
    pid = job.report["attempts"][0]["ranks"][1]["pid"]
    os.kill(pid, signal.SIGSTOP)
    job.wait_until(lambda: job.cause and (job.cause["case"], job.cause["ranks"]) == ("stopped", [1]))
    (jobs.directory / "resume").touch()
    os.kill(pid, signal.SIGCONT)
    assert job.wait().exit_code == 0


def test_torch_timeout_is_attributed_to_late_rank(jobs):
    script = """
        from datetime import timedelta
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=5))
        if rank == 2:
            time.sleep(3600)
        dist.all_reduce(torch.ones(4), group=group)
    """
    job = jobs.run("--nproc-per-node=3", jobs.write_script(GLOO, script))
    assert (job.cause["id"], job.cause["ranks"]) == ("rank-stalled", [2]), job.stderr
    assert get_location_source(job.cause) == "time.sleep(3600)"
    assert "Timed out waiting" in job.cause["evidence"][0]["text"] or "by peer" in job.cause["evidence"][0]["text"]


CYCLE_SCRIPT = """
    from datetime import timedelta
    groups = [dist.new_group(timeout=timedelta(seconds={timeout})) for _ in range(2)]
    def issue_missing_call():
        wait_for_resume()
        dist.all_reduce(torch.ones(4), group=groups[1 - rank])
    {setup}
    dist.all_reduce(torch.ones(4), group=groups[rank])
"""


def test_cycle_that_another_thread_can_break_is_not_stopped(jobs):
    require_gloo_recorder()
    setup = "import threading; thread = threading.Thread(target=issue_missing_call, daemon=True); thread.start()"
    script = jobs.write_script(GLOO, WAIT_FOR_RESUME, CYCLE_SCRIPT.format(timeout=1800, setup=setup), "thread.join()")
    job = jobs.start("--nproc-per-node=2", "--stall-notice=6", script)
    job.wait_until(lambda: job.cause and "another thread" in str(job.cause["details"]))
    assert job.cause["certainty"] == "possible"
    (jobs.directory / "resume").touch()
    assert (job.wait().exit_code, job.cause) == (0, None)


def test_cycle_with_short_timeout_is_not_stopped(jobs):
    require_gloo_recorder()
    job = jobs.start(
        "--nproc-per-node=2", "--stall-notice=6", jobs.write_script(GLOO, CYCLE_SCRIPT.format(timeout=200, setup=""))
    )
    job.wait_until(lambda: job.cause and "may catch it" in str(job.cause["details"]))
    assert job.exit_code is None
