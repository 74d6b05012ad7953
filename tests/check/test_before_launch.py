"""Preflight errors and warnings, tested through the installed command."""

import os
import socket

import pytest

CREATE_MARKER_FILE = "import os; open('ran', 'w')\n"
WAITING_SCRIPT = """
import os, sys, time
from types import SimpleNamespace as Stub
Stub(init_process_group=str).init_process_group("nccl")
Stub(DataLoader=dict).DataLoader(num_workers=4)
while not os.path.exists("go"):
    time.sleep(0.02)
"""


def run_rejected_job(jobs, *argv):
    job = jobs.run("--nproc-per-node", 3, *argv)
    assert not (jobs.directory / "ran").exists()
    assert (job.stdout, job.report["attempts"]) == ("", [])
    assert "Traceback" not in job.stderr
    return job


def test_syntax_error_is_reported_once(jobs):
    jobs.write_script(CREATE_MARKER_FILE, "print(os.name\n")
    job = run_rejected_job(jobs, "train.py")
    assert (job.exit_code, job.cause["id"], job.cause["location"]["line"]) == (1, "script-error", 2)
    assert job.stderr.count("print(os.name") == 1
    assert "no rank was started" in job.stderr


def test_missing_script_is_reported_once_before_rendezvous(jobs):
    job = run_rejected_job(jobs, "--nnodes", 2, "--master-addr", "127.0.0.1", "trian.py")
    assert (job.exit_code, job.cause["id"]) == (2, "missing-file")
    assert job.stderr.count("No such file") == 1


def test_port_in_use_is_reported_with_owning_process(jobs):
    jobs.write_script(CREATE_MARKER_FILE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = run_rejected_job(jobs, "--master-port", listener.getsockname()[1], "train.py")
    assert job.cause["id"] == "port-in-use"
    assert str(os.getpid()) in job.stderr


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_warnings_are_printed_once_and_do_not_stop_the_job(hosts, jobs, fake_gpus, lang):
    (node,) = hosts(1)
    fake_gpus({"free": 1})
    jobs.write_script(WAITING_SCRIPT)
    # Create a private /dev with the NVIDIA device node and a /dev/shm of Docker's default size.
    setup_script = """mkdir dev && mount -t tmpfs dev dev && cp -a /dev/null /dev/urandom dev && mount --move dev /dev
        touch /dev/nvidiactl && mkdir /dev/shm && mount -t tmpfs -o size=64m shm /dev/shm && exec rankrun "$@" """
    job = node.start("--lang", lang, "--nproc-per-node", 2, "train.py", command=["sh", "-ec", setup_script, "sh"])
    expected_hints = "--shm-size=8g", "--nproc-per-node 1", "rankrun check"
    job.wait_until(lambda: all(hint in job.stderr for hint in expected_hints))
    (jobs.directory / "go").touch()
    assert (job.wait().exit_code, [job.stderr.count(hint) for hint in expected_hints]) == (0, [1, 1, 1])
