"""A failure of the monitoring itself yields one notice, and never fails the job."""

import os
from pathlib import Path

import pytest

NOTICE = "hang detection is off"
PREAMBLE = """
    import json, os, sys, time
    def block():
        open("fifo").close()
    def run_in_oversized_frame(code):
        exec(compile(code, "x" * (9 << 20), "exec"))
    """


def read_debug_log(job):
    return (Path(job.report["run"]["folder"]) / "debug.log").read_text()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("json.loads = None\nblock()", "TypeError"),
        ("sys._current_exceptions = None\nblock()", "get_snapshot: TypeError"),
        ("time.clock_gettime_ns = lambda _: 'text'\nblock()", "invalid result of get_heartbeat"),
        ("run_in_oversized_frame('block()')", "exceeded 8 MiB"),
        ("block.__code__ = block.__code__.replace(co_filename='f', co_name='\\udc80')\nblock()", "invalid"),
    ],
    ids=["thread-dies", "snapshots-fail", "invalid-result", "oversized-message", "invalid-message"],
)
def test_monitoring_failure_prints_one_notice(jobs, fault, reason):
    os.mkfifo(jobs.directory / "fifo")
    job = jobs.start("--nproc-per-node=2", jobs.write_script(PREAMBLE, fault))
    job.wait_until(lambda: NOTICE in job.stderr)
    job.wait_until(lambda: read_debug_log(job).count("is disabled") == 2)
    with open(jobs.directory / "fifo", "w"):
        assert job.wait().exit_code == 0
    assert job.stderr.count(NOTICE) == 1
    assert "Traceback" not in job.stderr
    assert reason in job.report["notices"][0]["text"]


@pytest.mark.parametrize(
    "code",
    [
        "",
        "os._exit(0)",
        "os.execvp('sleep', ['sleep', '1.5'])",
        "os.closerange(3, 4096)\nfiles = [open(__file__) for _ in range(32)]\ntime.sleep(1.5)",
        "if os.fork():\n    os.wait()\ntime.sleep(0.7)",
        "run_in_oversized_frame('sys.exit()')",
    ],
    ids=["exit", "immediate-exit", "exec", "closed-descriptors", "fork", "oversized-final-snapshot"],
)
def test_healthy_worker_prints_no_notice(jobs, code):
    job = jobs.run(jobs.write_script(PREAMBLE, code))
    assert (job.exit_code, job.stderr) == (0, "")


def test_suppressed_error_is_written_to_the_debug_log(jobs):
    job = jobs.run(jobs.write_script("import os\nos.mkdir('removed')\nos.chdir('removed')\nos.rmdir('../removed')\n"))
    assert (job.exit_code, job.stderr) == (0, "")
    assert "failed to get the working directory: FileNotFoundError" in read_debug_log(job)
