"""The run directory, including full and unwritable disks."""

import os
import resource
from pathlib import Path

from rankrun.output.stream import TAIL_BYTES
from rankrun.runs import directory


def get_run_directory(job):
    return Path(job.report["run"]["folder"])


def test_run_directory_is_private_bounded_and_redacted(jobs):
    jobs.write_script("import sys\nprint('x\\n' * 500_000)\nraise ValueError(f'refused: token={sys.argv[2]}')")
    job = jobs.run("train.py", "--hf-token", "hunter2hunter2")
    run_directory = get_run_directory(job)
    assert run_directory.parent == Path(os.environ["XDG_STATE_HOME"], "rankrun/runs")
    assert run_directory.stat().st_mode & 0o077 == 0
    assert directory.read_report(run_directory, "zh").cause.id == "script-error"
    assert 0 < (run_directory / "tails/rank0.log").stat().st_size <= 2 * TAIL_BYTES
    files = [file for file in run_directory.rglob("*") if file.is_file()]
    assert run_directory / "events.jsonl" in files
    assert [file.name for file in files if "hunter2" in file.read_text()] == []
    assert "hunter2" not in str(job.report)


def test_pruning_removes_oldest_but_keeps_live_runs_and_log_dir_runs(jobs, monkeypatch):
    jobs.write_script("import sys, time\ntime.sleep(float(sys.argv[1]))")
    live = jobs.start("train.py", "600")
    live.wait_until(lambda: live.report)
    in_log_dir, old, newest = (jobs.run(*flags, "train.py", "0") for flags in (["--log-dir=logs"], [], []))
    directory.prune_runs()
    assert get_run_directory(old).exists()
    monkeypatch.setattr(directory, "MAX_TOTAL_BYTES", 1)
    monkeypatch.setattr(directory, "_get_roots", lambda: [get_run_directory(old).parent])
    directory.prune_runs()
    assert [get_run_directory(job).exists() for job in (live, in_log_dir, old, newest)] == [True, True, False, True]


def test_unwritable_state_directory_falls_back_silently(jobs):
    script = jobs.write_script("print('trained')")
    job = jobs.run(script, env={"XDG_STATE_HOME": str(script / "state"), "TMPDIR": str(jobs.directory)})
    assert (job.exit_code, job.stdout, job.stderr) == (0, "trained\n", "")
    assert get_run_directory(job).is_relative_to(jobs.directory)


def test_full_disk_drops_log_files_but_job_continues(jobs):
    jobs.write_script("for step in range(20_000):\n    print(step)")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))

    job = jobs.start("--tee=1", "--log-dir=logs", "train.py", preexec_fn=limit_file_size, stdout=-1, stderr=-1)
    stdout, stderr = job.process.communicate()
    assert (job.exit_code, stdout.count(b"\n")) == (0, 20_000)
    assert stderr.count(b"The job continues") == 1


def test_console_on_full_disk_does_not_fail_the_job(jobs):
    with open("/dev/full", "wb") as full:
        assert jobs.run(jobs.write_script("print('x\\n' * 500_000)"), stdout=full, stderr=full).exit_code == 0
