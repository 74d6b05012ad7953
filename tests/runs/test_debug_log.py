"""The debug log in the run directory, and RANKRUN_LOG_LEVEL."""

import json
import stat
import subprocess
import sys
from pathlib import Path

from launching import GLOO

from rankrun.utils.debug_log import MAX_FILE_BYTES

SECRET = "hf_" + "a1" * 15


def get_log_path(job):
    return Path(job.report["run"]["folder"], "debug.log")


def test_healthy_job_logs_its_decisions_and_prints_nothing(jobs):
    job = jobs.run("--nproc-per-node=2", jobs.write_script(GLOO, "dist.destroy_process_group()\n"))
    assert (job.exit_code, job.stderr) == (0, "")
    text = get_log_path(job).read_text()
    assert all(part in text for part in ("warm", "Starting workers", "Attempt 0 succeeded", "The run has ended"))
    assert stat.S_IMODE(get_log_path(job).stat().st_mode) == 0o600


def test_restart_decision_is_logged_and_printed_at_the_requested_level(jobs):
    job = jobs.run("--max-restarts=1", jobs.write_script("1 / 0"), env={"RANKRUN_LOG_LEVEL": "info"})
    for text in (job.stderr, get_log_path(job).read_text()):
        assert text.count("next=restarting") == text.count("next=exit") == 1
    assert " DEBUG " in get_log_path(job).read_text()
    assert " DEBUG " not in job.stderr


def test_invalid_level_is_a_usage_error(jobs):
    job = jobs.run(jobs.write_script("pass"), env={"RANKRUN_LOG_LEVEL": "loud"})
    assert (job.exit_code, job.stderr.count("\n")) == (2, 1)
    assert "RANKRUN_LOG_LEVEL='loud'" in job.stderr


def test_log_is_bounded_redacted_and_free_of_control_characters(tmp_path):
    program = f"""if True:
        import logging, pathlib, sys
        from rankrun.utils import debug_log
        debug_log.configure_logging()
        for batch in range(5):
            stop_log = debug_log.start_debug_log(pathlib.Path(sys.argv[1], "debug.log"))
            for index in range(500):
                logging.getLogger("rankrun.test").info("%s \\x1b[2J %s", {SECRET!r}, "x" * 1000)
            stop_log()
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    logs = sorted(tmp_path.iterdir())
    assert [path.name for path in logs] == ["debug.log", "debug.log.1"]
    assert all(path.stat().st_size <= MAX_FILE_BYTES for path in logs)
    text = "".join(path.read_text() for path in logs)
    assert ("***" in text, SECRET in text, "\x1b" in text) == (True, False, False)


def test_explain_does_not_read_the_debug_log_as_job_output(jobs):
    job = jobs.run("--log-dir=logs", "--redirects=3", jobs.write_script("raise KeyError('label')"))
    get_log_path(job).write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n")
    assert json.loads(jobs.run("explain", "--json", "logs").stdout)["cause"]["id"] == "script-error"
