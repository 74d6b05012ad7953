"""Signal handling in the agent, and cleanup of orphan processes."""

import os
import signal

import psutil
import pytest
from launching import BIN, GLOO, wait_until

PREAMBLE = """
import os, signal, subprocess, sys, time

def print_line(text):
    os.write(1, f"{text}\\n".encode())

def wait_for_finish_file():
    print_line("ready")
    while not os.path.exists("finish"):
        time.sleep(0.02)
"""
IGNORE_SIGNALS = """
for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(signal_number, lambda signal_number, _: print_line(signal.Signals(signal_number).name))
wait_for_finish_file()
"""
SPAWN_CHILDREN = """
subprocess.Popen(["sleep", "600"])
subprocess.Popen(["sleep", "601"], start_new_session=True)
"""


def reset_signal_handlers():
    """Restore the default handlers: a test run in the background inherits SIG_IGN for some signals."""
    for signal_number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(signal_number, signal.SIG_DFL)


def start_ready_job(jobs, *parts, flags=(), **options):
    job = jobs.start(
        "--nproc-per-node=2", *flags, jobs.write_script(PREAMBLE, *parts), preexec_fn=reset_signal_handlers, **options
    )
    job.wait_until(lambda: job.stdout.count("ready") == 2)
    return job


def finish_job(job):
    (job.directory / "finish").touch()
    return job.wait()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR2"])
def test_signal_is_forwarded_and_workers_get_a_grace_period(jobs, name):
    save_on_signal = f"""
        def save_and_exit(*_):
            print_line("saving")
            wait_for_finish_file()
            print_line("saved")
            sys.exit()

        signal.signal(signal.{name}, save_and_exit)
        wait_for_finish_file()
        """
    job = start_ready_job(
        jobs, save_on_signal, flags=["--max-restarts=3", "--signals-to-handle=SIGTERM,SIGHUP,SIGUSR2"]
    )
    job.process.send_signal(signal.Signals[name])
    job.wait_until(lambda: job.stdout.count("saving") == 2)
    job.process.send_signal(signal.Signals[name])  # schedulers repeat the signal
    assert finish_job(job).exit_code == 128 + signal.Signals[name]
    assert (job.stdout.count("saving"), job.stdout.count("saved")) == (2, 2)
    assert (job.report["outcome"], len(job.report["attempts"])) == ("terminated", 1)


def test_workers_that_ignore_sigterm_are_killed_after_grace_period(jobs):
    job = start_ready_job(jobs, IGNORE_SIGNALS, flags=["--shutdown-timeout=0.3"])
    job.process.terminate()
    assert job.wait().exit_code == 143
    assert [rank["status"] for rank in job.report["attempts"][0]["ranks"]] == [-9, -9]


def test_grace_period_applies_after_a_failure(jobs):
    failing_script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        wait_for_finish_file()
        assert os.environ["RANK"] == "0"
        time.sleep(600)
        """
    job = finish_job(start_ready_job(jobs, failing_script, flags=["--shutdown-timeout=0.3"]))
    assert [rank["status"] for rank in job.report["attempts"][0]["ranks"]] == [-9, 1]


def test_repeated_sigint_escalates(jobs):
    job = start_ready_job(jobs, IGNORE_SIGNALS, flags=["--shutdown-timeout=600"])
    for name in ("SIGINT", "SIGTERM"):
        job.process.send_signal(signal.SIGINT)
        job.wait_until(lambda name=name: job.stdout.count(name) == 2)
    job.process.send_signal(signal.SIGINT)
    assert job.wait().exit_code == 130


def test_sigint_prints_one_line(jobs):
    job = start_ready_job(jobs, GLOO, "print_line('ready')\nwhile True:\n    dist.all_reduce(torch.ones(1))")
    job.process.send_signal(signal.SIGINT)
    assert job.wait().exit_code == 130
    assert len(job.stderr.splitlines()) == 1, job.stderr


def test_sigusr1_is_forwarded_without_terminating_the_job(jobs):
    job = start_ready_job(jobs, IGNORE_SIGNALS)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_until(lambda: job.stdout.count("SIGUSR1") == 2)
    assert finish_job(job).exit_code == 0


def test_sighup_is_ignored_under_nohup(jobs):
    job = start_ready_job(jobs, "wait_for_finish_file()", command=["nohup", BIN / "rankrun"])
    for process in jobs.find_processes():
        process.send_signal(signal.SIGHUP)
    assert finish_job(job).exit_code == 0


def test_sigtstp_suspends_workers(jobs):
    job = start_ready_job(jobs, "wait_for_finish_file()")
    ranks = job.wait_until(lambda: job.report.get("attempts"))[0]["ranks"]
    processes = [psutil.Process(pid) for pid in (job.process.pid, *(rank["pid"] for rank in ranks))]
    job.process.send_signal(signal.SIGTSTP)
    job.wait_until(lambda: {process.status() for process in processes} == {psutil.STATUS_STOPPED})
    job.process.send_signal(signal.SIGCONT)
    assert finish_job(job).exit_code == 0


@pytest.mark.parametrize("imports", ["", "import torch\n"], ids=["fresh", "warm"])
def test_no_process_survives_a_killed_agent(jobs, imports):
    job = start_ready_job(jobs, imports, SPAWN_CHILDREN, IGNORE_SIGNALS, flags=["--max-restarts=1"])
    assert len(jobs.find_processes()) > 7
    job.process.kill()
    wait_until(lambda: not jobs.find_processes(), jobs.find_processes)


def test_children_of_crashed_worker_exit_before_the_agent(jobs):
    assert finish_job(start_ready_job(jobs, SPAWN_CHILDREN, "wait_for_finish_file()\nos.abort()")).exit_code == 134
    assert not jobs.find_processes()


def test_after_success_busy_child_finishes_and_detached_child_survives(jobs):
    upload = "import os, time\nwhile os.getppid() == {}: pass\nopen('uploaded', 'w')"
    jobs.write_script(
        PREAMBLE, SPAWN_CHILDREN, f"subprocess.Popen([sys.executable, '-c', {upload!r}.format(os.getpid())])"
    )
    job = jobs.run("train.py")
    survivors = jobs.find_processes()
    commands = [process.cmdline() for process in survivors]
    for process in survivors:
        os.kill(process.pid, signal.SIGKILL)
    assert (job.exit_code, commands) == (0, [["sleep", "601"]])
    assert (jobs.directory / "uploaded").exists()
    assert "terminating the processes that they left running" in job.stderr
