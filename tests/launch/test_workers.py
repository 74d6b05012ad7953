"""A worker's environment and arguments, and the agent's handling of its exit."""

import json
import os
import socket
import sys

import psutil
import pytest
from launching import BIN, GLOO
from torch_features import require_current_torchrun

PRINT_STATE = """
import json, os, sys
state = {"argv": sys.argv, "environ": dict(os.environ), "is_session_leader": os.getsid(0) == os.getpid()}
print(json.dumps(state) + "\\n", end="")
"""
PER_RUN_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "RANKRUN_REPORT")


def parse_worker_states(job):
    assert job.exit_code == 0, job.stderr
    return sorted(map(json.loads, job.stdout.splitlines()), key=lambda state: state["environ"]["RANK"])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    "flags",
    [
        "--rdzv-id job7 --role trainer --max-restarts 2 --master-port {port}",
        "--rdzv-backend c10d --rdzv-endpoint localhost:0 --local-addr localhost --virtual-local-rank",
    ],
    ids=["static", "c10d"],
)
def test_worker_environment_matches_torchrun(jobs, flags):
    require_current_torchrun()
    jobs.write_script(PRINT_STATE)
    states = {}
    for launcher in ("torchrun", "rankrun"):
        argv = ["--nproc-per-node=2", *flags.format(port=find_free_port()).split(), "train.py", "--to=${local_rank}.pt"]
        states[launcher] = parse_worker_states(
            jobs.run(*argv, command=[BIN / launcher], env={"PYTHONPATH": "/nowhere"})
        )
        for state in states[launcher]:
            state["environ"].update({name: bool(state["environ"][name]) for name in PER_RUN_VARIABLES})
    assert states["rankrun"] == states["torchrun"]


def test_arguments_are_unchanged_and_healthy_job_prints_no_diagnostics(jobs):
    arguments = ["--n", "$$x", "", "a b", "-h", "--log", "$HOME", "--", "学习率=1", "$local_ranks"]
    job = jobs.run(jobs.write_script(PRINT_STATE), *arguments)
    assert parse_worker_states(job)[0]["argv"][1:] == arguments
    assert (job.stderr, job.report["outcome"], job.cause) == ("", "succeeded", None)


def test_module_executable_and_custom_interpreter_entry_points(jobs):
    jobs.write_script(PRINT_STATE, name="package/train.py")
    assert parse_worker_states(jobs.run("-m", "package.train"))[0]["argv"] == [str(jobs.directory / "package/train.py")]
    job = jobs.run("--no-python", "--nproc-per-node=cpu", "sh", "-c", "echo $RANK")
    assert sorted(map(int, job.stdout.split())) == list(range(len(os.sched_getaffinity(0))))
    assert jobs.run("package/train.py", env={"PYTHON_EXEC": "/bin/echo"}).stdout == "-u package/train.py\n"


@pytest.mark.parametrize("flag", ["--local_rank", "--local-rank"])
def test_legacy_launcher_passes_the_spelling_that_the_script_declares(jobs, flag):
    jobs.write_script("import options\nprint(options.parser.parse_args().local_rank)")
    jobs.write_script(
        f"import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument({flag!r})", name="options.py"
    )
    legacy = [sys.executable, "-m", "rankrun.launch"]
    assert sorted(jobs.run("--nproc_per_node=2", "train.py", command=legacy).stdout.split()) == ["0", "1"]
    assert jobs.run("--use_env", "train.py", command=legacy).stdout == "None\n"


@pytest.mark.parametrize(
    ("statement", "exit_code"),
    [("sys.exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", 137), ("os.abort()", 134)],
)
def test_exit_code_is_that_of_the_root_cause_rank(jobs, statement, exit_code):
    jobs.write_script(f"import os, sys, time\ntime.sleep(600) if os.environ['RANK'] == '0' else {statement}")
    job = jobs.run("--nproc-per-node=2", "train.py")
    assert (job.exit_code, job.cause["ranks"]) == (exit_code, [1])


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("", "missing SCRIPT"),
        ("trian.py", "train.py"),
        ("--no-python ./train.py", "Permission denied"),
        ("--no-python -m train", "cannot be used together"),
        ("--log-dir train.py train.py", "cannot make a folder"),
    ],
)
def test_usage_error_exits_2_without_traceback(jobs, line, expected_error):
    jobs.write_script("pass")
    job = jobs.run(*line.split())
    assert job.exit_code == 2
    assert expected_error in job.stderr
    assert "Traceback" not in job.stderr


def test_flag_without_effect_prints_notice(jobs):
    job = jobs.run("--start-method=fork", jobs.write_script("pass"))
    assert job.exit_code == 0
    assert "--start-method has no effect" in job.stderr


def test_twenty_consecutive_restarts_recover(jobs):
    jobs.write_script(
        GLOO,
        """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        total = torch.ones(1)
        dist.all_reduce(total)
        if rank == attempt % world:
            print(attempt, int(total))
            assert attempt == 20, "injected failure"
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    job = jobs.run("--nproc-per-node=2", "--max-restarts=20", f"--master-port={find_free_port()}", "train.py")
    assert (job.exit_code, job.cause) == (0, None)
    assert job.stdout.splitlines() == [f"{attempt} 2" for attempt in range(21)]
    assert [attempt["cause"]["ranks"] for attempt in job.report["attempts"][:20]] == [[0], [1]] * 10
    assert {attempt["start"]["mode"] for attempt in job.report["attempts"]} == {"warm"}


def test_store_listens_only_on_loopback_and_its_port_is_exclusive(jobs):
    jobs.write_script("import os, time\nprint(os.environ['MASTER_ADDR'])\ntime.sleep(600)")
    port = find_free_port()
    job = jobs.start("--master-addr=0.0.0.0", f"--master-port={port}", "train.py")
    job.wait_until(lambda: job.stdout == "localhost\n")
    listening = [
        connection
        for connection in psutil.net_connections("tcp")
        if connection.status == "LISTEN" and connection.laddr.port == port
    ]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    second = jobs.run(f"--master-port={port}", "train.py")
    assert (second.exit_code, second.cause["id"]) == (1, "port-in-use")
    assert f"holds port {port}" in second.cause["fixes"][0]
