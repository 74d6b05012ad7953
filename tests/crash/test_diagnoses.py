"""Real jobs with one injected fault each.

Each fault is a separate script that runs as one attempt of a single job, so torch is imported only once. `HERE` marks
the line that the diagnosis must point to.
"""

import textwrap
from pathlib import Path

import pytest
from launching import GLOO

RUNNER_SCRIPT = """
import runpy, sys, os, torch.distributed
runpy.run_path(sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])], run_name="__main__")
"""
PREAMBLE = GLOO + "import ctypes, logging, signal, subprocess, threading, traceback\ndist.barrier()\n"


def inject_on_rank_1(code):
    return f"if rank == 1:\n{textwrap.indent(textwrap.dedent(code).strip(), '    ')}\ndist.barrier()\n"


def inject_in_data_loader(line):
    dataset = f"class Items(list):\n    def __getitem__(self, index):\n        {line}\n"
    return inject_on_rank_1(dataset + "list(torch.utils.data.DataLoader(Items([0]), num_workers=1))")


FAULTS = {
    "exception": ("script-error", inject_on_rank_1("{}['label']  # HERE")),
    "inside a library": ("script-error", inject_on_rank_1("torch.nn.Linear(2, 2)(torch.ones(3))  # HERE")),
    "own connection error": (
        "script-error",
        inject_on_rank_1("raise ConnectionResetError(104, 'reset by peer')  # HERE"),
    ),
    "failed subprocess": ("script-error", inject_on_rank_1("subprocess.run(['false'], check=True)  # HERE")),
    "exit code": ("script-error", inject_on_rank_1("sys.exit(3)  # HERE")),
    "own excepthook": ("script-error", inject_on_rank_1("sys.excepthook = lambda *_: os._exit(1)\n1 / 0  # HERE")),
    "excepthook exits with 0": (
        "script-error",
        inject_on_rank_1("sys.excepthook = lambda *_: sys.exit(0)\n1 / 0  # HERE"),
    ),
    "handler aborts": (
        "script-error",
        inject_on_rank_1("try:\n    1 / 0  # HERE\nexcept Exception:\n    traceback.print_exc()\n    os.abort()"),
    ),
    "abort after an old warning": (
        "native-crash",
        inject_on_rank_1("print('No space left on device', *range(5), sep='\\n')\nos.abort()  # HERE"),
    ),
    "abort with a native message": (
        "host-oom",
        inject_on_rank_1("ctypes.CDLL('libstdc++.so.6')._Znwm(ctypes.c_size_t(1 << 60))  # HERE"),
    ),
    "caught": ("script-error", inject_on_rank_1("try:\n    1 / 0  # HERE\nexcept Exception:\n    sys.exit(0)")),
    "logged": (
        "script-error",
        inject_on_rank_1("try:\n    1 / 0  # HERE\nexcept Exception:\n    logging.exception('')\nsys.exit(1)"),
    ),
    "root cause exits last": (
        "script-error",
        inject_on_rank_1("try:\n    1 / 0  # HERE\nfinally:\n    dist.destroy_process_group()\n    time.sleep(600)"),
    ),
    "peers suppress their error": (
        "killed",
        "try:\n    rank == 1 and os.kill(os.getpid(), 9)\n    dist.barrier()\nexcept Exception:\n    pass\nos._exit(5)",
    ),
    "loader raises": ("missing-file", inject_in_data_loader("open('images/5.jpg')  # HERE")),
    "loader killed": ("killed", inject_in_data_loader("os.kill(os.getpid(), 9)")),
    "loader exits": ("unknown", inject_in_data_loader("os._exit(3)")),
    "loader bus error": ("shm-exhausted", inject_in_data_loader("os.kill(os.getpid(), signal.SIGBUS)")),
    "segfault": ("native-crash", inject_on_rank_1("ctypes.string_at(0)  # HERE")),
    "segfault with faulthandler": (
        "native-crash",
        inject_on_rank_1("import faulthandler\nfaulthandler.enable()\nctypes.string_at(0)  # HERE"),
    ),
    "abort": ("native-crash", inject_on_rank_1("os.abort()  # HERE")),
    "exits early": ("rank-left-early", inject_on_rank_1("sys.exit()  # HERE")),
    "exits long after a handled error": (
        "rank-left-early",
        inject_on_rank_1(
            "try:\n    1 / 0\nexcept Exception:\n    traceback.print_exc()\n"
            "logging.warning('step\\n' * 9)\nsys.exit()  # HERE"
        ),
    ),
    "allocation": ("host-oom", inject_on_rank_1("torch.empty(1 << 58, dtype=torch.uint8)  # HERE")),
    "full disk": ("disk-full", inject_on_rank_1("os.write(os.open('/dev/full', os.O_WRONLY), b'x')  # HERE")),
    "descriptors": (
        "fd-limit",
        inject_on_rank_1(
            "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
            "files = [open('/dev/null') for _ in range(99)]  # HERE"
        ),
    ),
    "module": ("missing-module", inject_on_rank_1("import not_installed  # HERE")),
    "second group": ("process-group-misuse", inject_on_rank_1("dist.init_process_group('gloo')  # HERE")),
    "external signal": ("terminated", inject_on_rank_1("os.kill(os.getpid(), signal.SIGTERM)")),
}


def get_script_name(name):
    return f"{name.replace(' ', '_')}_fault.py"


def assert_diagnosis(cause, name):
    expected_id, code = FAULTS[name]
    assert (cause["id"], cause["ranks"]) == (expected_id, [1]), cause
    assert cause["fixes"]
    if "HERE" in code:
        assert Path(cause["location"]["file"]).name == get_script_name(name)
        assert cause["location"]["source"].endswith("# HERE")


def test_each_crash_is_diagnosed_with_cause_rank_and_line(jobs, subtests):
    scripts = [jobs.write_script(PREAMBLE, code, name=get_script_name(name)) for name, (_, code) in FAULTS.items()]
    job = jobs.run(
        "--nproc-per-node=2", f"--max-restarts={len(FAULTS) - 1}", jobs.write_script(RUNNER_SCRIPT), *scripts
    )
    for name, attempt in zip(FAULTS, job.report["attempts"], strict=True):
        with subtests.test(name):
            assert_diagnosis(attempt["cause"], name)


def test_cold_started_worker_that_exits_last_is_root_cause_and_its_traceback_is_printed(jobs):
    name = "root cause exits last"
    job = jobs.run(
        "--nproc-per-node=2",
        "--warm-start=off",
        jobs.write_script(PREAMBLE, FAULTS[name][1], name=get_script_name(name)),
    )
    assert_diagnosis(job.cause, name)
    assert "ZeroDivisionError: division by zero\n" in job.stderr.rpartition("[script-error")[0]


@pytest.mark.parametrize(("exit_code", "expected_line"), [(3, 4), (1, 6)])
def test_raised_system_exit_is_located_in_source(jobs, exit_code, expected_line):
    jobs.write_script(
        """
        import sys
        code = int(sys.argv[1])
        if code == 3:
            raise SystemExit(3)
        if code == 1:
            raise SystemExit(f"the loss is {code}")
        raise SystemExit("another reason")
        """
    )
    job = jobs.run("train.py", exit_code)
    assert (job.exit_code, job.cause["id"], job.cause["certainty"]) == (exit_code, "script-error", "likely")
    assert job.cause["location"]["line"] == expected_line


def test_identical_failures_share_one_diagnosis_in_either_language(jobs):
    jobs.write_script(GLOO, "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ndist.barrier()\nprint(totl)")
    job = jobs.run("--nproc-per-node=2", "train.py", env={"LANGUAGE": "zh_CN", "PYTHONUTF8": "1"})
    assert job.cause["id"] == "script-error"
    assert all(
        any("\u4e00" <= character <= "\u9fff" for character in text)
        for text in (job.cause["summary"], *job.cause["fixes"])
    )
    assert job.cause["summary"] in job.stderr
    assert job.stderr.count("[script-error") == 1
    assert "raised NameError" in jobs.run("explain").stdout
