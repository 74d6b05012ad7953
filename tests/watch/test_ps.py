import json
import os
import re
import signal
import socket
import sys
import uuid

import pytest
from launching import GLOO, TIMEOUT_SECONDS
from torch_features import require_gloo_recorder

from rankrun.host import sockets

HANGING_SCRIPT = """
    import re
    dist.all_reduce(torch.ones(1))
    def load():
        re.match("(a+)+$", "a" * 99 + "b")
    print("up")
    if rank == 2:
        load()
    dist.barrier()
    """


def run_ps(jobs, job, *argv):
    return jobs.run("ps", job.report["run"]["id"], *argv)


@pytest.mark.parametrize("launcher", [[], ["watch", "--", "torchrun", "--standalone"]])
def test_hung_job_shows_locations_and_groups_identical_ranks(jobs, launcher):
    require_gloo_recorder()
    job = jobs.start(*launcher, "--nproc-per-node=3", jobs.write_script(GLOO, HANGING_SCRIPT), "--token=hunter2hunter2")
    job.wait_until(lambda: job.stdout.count("up") == 3)
    output = job.wait_until(lambda: re.search(r"(?s).*stuck: .*holds the GIL.*", run_ps(jobs, job).stdout))[0]
    assert re.search(r"ranks 0-1 +waiting .* train.py:13 +dist.barrier\(\) +barrier #2, open for .* MiB", output)
    assert re.search(r"rank 2 +holds the GIL .* train.py:9 ", output)
    assert "hunter2" not in output
    assert re.search(r"train.py:12 in <module>.*\n.*train.py:9 in load", run_ps(jobs, job, "--stacks").stdout)
    assert "等待中" in run_ps(jobs, job, "--lang=zh").stdout
    (overview,) = json.loads(run_ps(jobs, job, "--json").stdout)["jobs"]
    assert ([rank["state"] for rank in overview["ranks"]], overview["stuck"]["ranks"]) == (
        ["waiting", "waiting", "silent"],
        [2],
    )


def test_watch_flag_refreshes_until_ctrl_c(jobs, terminal):
    job = jobs.start(jobs.write_script("import time\nprint('up')\ntime.sleep(600)\n"))
    job.wait_until(lambda: job.stdout)
    terminal.start("ps", "--watch", job.report["run"]["id"])
    terminal.wait_for_text("time.sleep(600)", 2)
    terminal.send_keys("\x03")
    assert terminal.wait_for_exit() == 128 + signal.SIGINT
    assert "Traceback" not in terminal.text


def test_unknown_run_id_prints_one_error_line(jobs):
    result = jobs.run("ps", "no-such-run")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)


@pytest.mark.skipif(os.getuid() != 0, reason="needs root to change the effective user")
def test_another_user_gets_no_response(jobs):
    job = jobs.start(jobs.write_script("import time\nprint('up')\ntime.sleep(600)\n"))
    job.wait_until(lambda: job.stdout)
    address = sockets.get_monitor_address(job.report["run"]["id"])

    def request_overview(user_id):
        with socket.socket(socket.AF_UNIX) as connection:
            os.seteuid(user_id)
            try:
                connection.connect(address)
            finally:
                os.seteuid(0)
            try:
                connection.sendall(b'{"id": 0, "method": "get_overview", "params": {"lang": "en"}}\n')
                return connection.recv(100)
            except ConnectionError:
                return b""

    assert request_overview(0)
    assert not request_overview(65534)


@pytest.mark.parametrize("arguments", [">&-", "--json >/dev/full"])
def test_unwritable_stdout_prints_one_error_line(jobs, arguments):
    job = jobs.run("-c", f"rankrun ps {arguments}", command=["sh"])
    assert (job.exit_code, "stdout" in job.stderr, "Traceback" in job.stderr) == (1, True, False)


@pytest.mark.parametrize(
    ("response", "keeps_listening", "expected"),
    [(b"", True, "another version"), (b'{"run": 1}\n', True, "another version"), (b"", False, "no running job")],
)
def test_invalid_response_is_a_version_mismatch_only_while_the_agent_listens(jobs, response, keeps_listening, expected):
    run_id = uuid.uuid4().hex
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(TIMEOUT_SECONDS)
        listener.bind(sockets.get_monitor_address(run_id))
        listener.listen()
        result = jobs.start("ps", run_id)
        with listener.accept()[0] as connection:
            connection.recv(4096)
            if not keeps_listening:
                listener.close()
            connection.sendall(response)
        assert result.wait().exit_code == 1
    assert expected in result.stderr


def test_ps_does_not_import_asyncio(jobs):
    code = "import sys, rankrun.cli.ps; sys.exit('asyncio' in sys.modules)"
    assert jobs.run("-c", code, command=[sys.executable]).exit_code == 0
