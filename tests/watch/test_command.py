"""`rankrun watch` does not change the behavior of the command."""

import json
import signal

import pytest
from launching import GLOO, wait_until


@pytest.mark.parametrize(("statement", "exit_code"), [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_stdio_and_exit_code_pass_through(jobs, statement, exit_code):
    with jobs.write_script("typed\n", name="input").open() as stdin:
        job = jobs.run("watch", "sh", "-c", rf"cat; printf 'a\rb'; echo warning >&2; {statement}", stdin=stdin)
    assert (job.exit_code, (jobs.directory / "job0.out").read_bytes()) == (exit_code, b"typed\na\rb")
    assert job.stderr == "warning\n" if exit_code == 0 else job.stderr.startswith("warning\n")


def test_signals_are_forwarded_and_exit_code_is_preserved(jobs):
    script = jobs.write_script(
        """
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: print("warned", flush=True))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
        print("up", flush=True)
        time.sleep(600)
        """
    )
    job = jobs.start("watch", "--", "python", script)
    job.wait_until(lambda: job.stdout)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_until(lambda: "warned" in job.stdout)
    job.process.terminate()
    assert (job.wait().exit_code, job.stderr, job.report["outcome"]) == (9, "", "terminated")


def test_non_worker_process_is_not_instrumented_and_user_sitecustomize_runs(jobs):
    jobs.write_script("import builtins\nbuiltins.customised = True\n", name="site/sitecustomize.py")
    inspect_process = "import os, sys; print(customised, len(os.listdir('/proc/self/task')), type(sys.exit).__name__)"
    job = jobs.run(
        "watch", "--", "python", "-c", inspect_process, env={"PYTHONPATH": "site", "RANK": "0", "WORLD_SIZE": "2"}
    )
    assert (job.stdout, job.report["attempts"]) == ("True 1 builtin_function_or_method\n", [])


def test_background_process_keeps_its_output_after_command_exits(jobs):
    job = jobs.run("watch", "--", "sh", "-c", "(until test -e go; do sleep 0.05; done; echo later) &")
    (jobs.directory / "go").touch()
    assert wait_until(lambda: job.stdout) == "later\n"


def test_output_is_diagnosed_when_no_worker_connects(jobs):
    job = jobs.run("watch", "--", "python", "-c", "import no_such_module")
    assert (job.exit_code, job.cause["id"]) == (1, "missing-module")
    assert "No rank was monitored" in job.stderr


@pytest.mark.parametrize(
    ("argv", "exit_code"), [([], 2), (["--", "no-such-program"], 127), (["--nnodes=2", "true"], 2)]
)
def test_invalid_command_line_exits_without_traceback(jobs, argv, exit_code):
    job = jobs.run("watch", *argv)
    assert job.exit_code == exit_code
    assert "Traceback" not in job.stderr


def test_concurrent_jobs_of_one_command_are_monitored_separately(jobs):
    """Rank 0 of one job waits in a barrier and rank 1 of the other in a broadcast; merged, they would mismatch."""
    script = jobs.write_script(
        GLOO,
        """
        while rank != int(sys.argv[1]) and not os.path.exists("go"):
            time.sleep(0.05)
        print("waits") if rank == int(sys.argv[1]) else None
        dist.broadcast(torch.ones(1), 0) if int(sys.argv[1]) else dist.barrier()
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    launch = f"torchrun --standalone --nproc-per-node 2 {script}"
    job = jobs.start("watch", "--stall-notice=5", "--", "sh", "-c", f"{launch} 0 & {launch} 1; wait")
    job.wait_until(lambda: job.stdout.count("waits") == 2 and job.cause)
    assert job.cause["id"] == "rank-stalled"
    (jobs.directory / "go").touch()
    assert job.wait().exit_code == 0


EXPORT_RENDEZVOUS_VARIABLES = "export MASTER_ADDR=127.0.0.1 MASTER_PORT=1 WORLD_SIZE=2\n"


@pytest.mark.parametrize(
    "commands",
    [
        "RANK=0 WORLD_SIZE=1 python prepare.py; RANK=1 python train.py & await 1; RANK=0 python train.py",
        "RANK=1 python train.py & await 1; export RANK=0; python prepare.py; python train.py",
    ],
)
def test_earlier_setup_process_is_not_reported_as_exited_worker(jobs, commands):
    jobs.write_script("", name="prepare.py")
    jobs.write_script("import os, time\nopen('up' + os.environ['RANK'], 'w')\ntime.sleep(600)")
    job = jobs.start(
        "watch",
        "sh",
        "-c",
        f"{EXPORT_RENDEZVOUS_VARIABLES}await() {{ until test -e up$1; do sleep 0.05; done; }}\n{commands}",
    )
    job.wait_until((jobs.directory / "up0").exists)
    (overview,) = json.loads(jobs.run("ps", "--json", job.report["run"]["id"]).stdout)["jobs"]
    assert (overview["world_size"], [rank["status"] for rank in overview["ranks"]]) == (2, [None, None])


@pytest.mark.parametrize("path", ["", "PYTHONPATH=src:$PYTHONPATH", "PYTHONPATH=$PYTHONPATH:src"])
def test_sys_path_is_unchanged(jobs, path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    jobs.write_script("import sys\nprint(sys.path)", name="tools/train.py")
    argv = "-c", f"{path} python tools/train.py"
    assert jobs.run("watch", "sh", *argv).stdout == jobs.run(*argv, command=["sh"]).stdout


def test_sigint_is_reraised_so_that_a_shell_loop_stops(jobs, terminal):
    terminal.start("watch", "sh", "-c", "echo up; exec sleep 600")
    terminal.wait_for_text("up")
    terminal.send_keys("\x03")
    assert terminal.wait_for_exit() == -signal.SIGINT


def test_closed_output_pipe_is_not_a_failure(jobs):
    job = jobs.run("-c", "rankrun watch yes | head -1", command=["sh"])
    assert (job.stdout, job.stderr, job.report["outcome"]) == ("y\n", "", "terminated")
