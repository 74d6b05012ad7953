"""Compares a forked worker with the reference: a fresh interpreter."""

import json
import subprocess
import sys

import pytest
from launching import GLOO

DUMP_STATE_SCRIPT = """
import json, os, sys
os.environ["PYTORCH_JIT"] = "0"
os.environ["OMP_NUM_THREADS"] = "2"
environment = dict(os.environ)
import gc, random, signal, threading, warnings
import numpy, torch

draws = [torch.rand(1).item(), numpy.random.rand(), random.random()]
torch.manual_seed(0)
volatile_suffixes = ("_PORT", "_FILE", "_ID", "REPORT")
state = {
    "environ": {name: environment[name] for name in environment if not name.endswith(volatile_suffixes)},
    "settings": [bool(torch.jit._state._enabled), torch.get_num_threads(), gc.isenabled(), str(warnings.filters)],
    "process": [sys.argv, sys.orig_argv, sys.path, __name__, __file__, os.getsid(0) == os.getpid(), os.getcwd()],
    "signals": [str(signal.getsignal(n)) for n in range(1, 32)] + [*signal.pthread_sigmask(signal.SIG_BLOCK, [])],
    "stack": [sys._getframe().f_back, len(threading.enumerate()), len(os.listdir("/proc/self/fd"))],
    "exception": str(sys.exc_info()),
    "seeded": (torch.rand(200, 200) @ torch.rand(200, 200)).sum().item(),
}
json.dump([state, draws], open(f"state{os.environ['RANK']}", "w"))
"""
FINALIZERS_SCRIPT = """
import atexit, ctypes, os, sys, tempfile, threading, weakref
import torch

rank = int(os.environ["RANK"])
path = f"{sys.argv[1]}{rank}"

def write_marker(*_):
    with open(path, "a") as file:
        file.write("finalized")

class Finalizable:
    def __del__(self, path=path, open=open):
        open(path, "w").write("finalized")

def write_on_close(file):
    try:
        yield
    finally:
        file.write("finalized")
        file.flush()

def write_after_main_thread():
    threading.main_thread().join()
    write_marker()

libc = ctypes.CDLL(None)
if rank == 0:
    atexit.register(write_marker)
elif rank == 1:
    threading.Thread(target=write_after_main_thread).start()
elif rank == 2:
    torch.resource = open(path, "w")
    torch.resource.write("finalized")
elif rank == 3:
    torch.resource = Finalizable()
elif rank == 4:
    torch.resource = write_on_close(open(path, "w"))
    next(torch.resource)
elif rank == 5:
    weakref.finalize(torch, write_marker)
elif rank == 6:
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"finalized", ctypes.c_void_p(libc.fopen(path.encode(), b"w")))
elif rank == 7:
    torch.resource = torch._C.PyTorchFileWriter(path)
elif rank == 8:
    libc.fdopen.restype = ctypes.c_void_p
    libc.fputs(b"from C\\n", ctypes.c_void_p(libc.fdopen(1, b"w")))
    write_marker()
"""


def get_start_info(job, attempt=0):
    assert job.exit_code == 0, job.stderr
    return job.report["attempts"][attempt]["start"]


def test_warm_worker_state_equals_fresh_state_with_independent_random_streams(jobs):
    jobs.write_script(DUMP_STATE_SCRIPT)
    states = {}
    for setting, mode in (("off", "fresh"), ("auto", "warm")):
        job = jobs.run(f"--warm-start={setting}", "--nproc-per-node=2", "train.py", "$local_rank")
        assert get_start_info(job)["mode"] == mode
        states[mode], draws = zip(
            *(json.loads((jobs.directory / f"state{rank}").read_text()) for rank in (0, 1)), strict=True
        )
        assert not set(draws[0]) & set(draws[1])
    assert states["warm"] == states["fresh"]


def test_exit_runs_all_finalizers_and_flushes_files(jobs):
    job = jobs.run("--nproc-per-node=9", jobs.write_script(FINALIZERS_SCRIPT), "marker")
    assert (get_start_info(job)["mode"], job.stdout, job.stderr) == ("warm", "from C\n", "")
    contents = [(jobs.directory / f"marker{rank}").read_bytes() for rank in range(9)]
    assert b"PK\x05\x06" in contents.pop(7)  # a ZIP file's end of central directory record
    assert contents == [b"finalized"] * 8


def test_pending_collective_completes_at_worker_exit(jobs):
    jobs.write_script(
        GLOO,
        """
        total = torch.ones(1)
        if rank == 0:
            work = dist.all_reduce(total, async_op=True)
            open("exiting", "w").close()
        else:
            while not os.path.exists("exiting"):
                time.sleep(0.02)
            time.sleep(0.5)  # long enough for rank 0 to exit, if it did not wait
            dist.all_reduce(total)
            print(int(total))
        """,
    )
    job = jobs.run("--nproc-per-node=2", "train.py")
    assert (get_start_info(job)["mode"], job.stdout) == ("warm", "2\n")


def test_restart_runs_code_edited_between_attempts(jobs):
    jobs.write_script("", name="settings.py")
    jobs.write_script(
        """
        import os, pathlib, settings, torch
        print(bool(torch.jit._state._enabled))
        edits = ["import os\\nos.environ['PYTORCH_JIT'] = '0'", "import os\\nos.environ.update(PYTORCH_JIT='1')  "]
        if (attempt := int(os.environ["TORCHELASTIC_RESTART_COUNT"])) < 2:
            pathlib.Path("settings.py").write_text(edits[attempt])
            raise ValueError("injected")
        """
    )
    job = jobs.run("--max-restarts=2", "train.py")
    assert job.stdout.split() == ["True", "False", "True"]
    assert [get_start_info(job, attempt)["mode"] for attempt in range(3)] == ["warm", "warm", "fresh"]
    assert "settings.py:2" in get_start_info(job, 2)["reason"]


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import os\nos.getenv('LOCAL_RANK')", "LOCAL_RANK is read at import"),
        ("import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()", "a thread"),
        ("log = open('log', 'w')", "an import opened"),
        ("import tempfile\nscratch = tempfile.TemporaryDirectory(dir='.')", "an import opened"),
        ("import os\nos.environ['SETTING'] = 'library'", "SETTING is set at import"),
        ("import os\ndef rank_zero_only(): ...\nrank_zero_only.rank = os.getenv('RANK')", "for rank 0 only"),
        ("import torch\ntorch.rand(1)", "random numbers"),
        ("import random\nrandom.seed(1)", "random numbers"),
        ("import torch\ntorch.manual_seed(1)", "random numbers"),
        ("import numpy\nnumpy.random.seed(1)", "random numbers"),
    ],
)
def test_fork_unsafe_library_is_imported_by_each_worker(jobs, library, reason):
    jobs.write_script(f"{library}\nprint('imported')", name="site/einops.py")
    jobs.write_script("import os\nos.environ['SETTING'] = 'script'\nimport torch\nimport einops")
    job = jobs.run("--nproc-per-node=2", "train.py", env={"PYTHONPATH": str(jobs.directory / "site")})
    assert (get_start_info(job)["preloaded"], job.stdout) == (["torch"], "imported\n" * 2)
    assert reason in get_start_info(job)["reason"]


def test_per_process_import_state_is_recreated_in_each_worker(jobs):
    jobs.write_script("import random\nunseeded, seeded = random.Random(), random.Random(1)", name="site/einops.py")
    jobs.write_script(
        """
        import os
        os.environ.setdefault("RANK", "0")
        import einops, multiprocessing, torch, torch.distributed.nn.jit.instantiator as remote
        directory = getattr(remote, "INSTANTIATED_TEMPLATE_DIR_PATH", os.environ["RANK"])  # only in older torch
        key = multiprocessing.current_process().authkey.hex()
        print(os.environ["RANK"], einops.unseeded.random(), key, directory, einops.seeded.random())
        """
    )
    job = jobs.run("--nproc-per-node=2", "train.py", env={"PYTHONPATH": str(jobs.directory / "site")})
    assert "einops" in get_start_info(job)["preloaded"]
    columns = zip(*map(str.split, job.stdout.splitlines()), strict=True)
    assert [len(set(values)) for values in columns] == [2, 2, 2, 2, 1]


def test_preloaded_lightning_has_correct_rank_in_each_worker(jobs):
    pytest.importorskip("lightning_utilities")
    jobs.write_script(
        """
        import os
        from lightning.pytorch.utilities import rank_zero_only
        from torchmetrics.utilities import prints
        print(os.environ["RANK"], rank_zero_only.rank, prints.rank_zero_only.rank)
        """
    )
    job = jobs.run("--nproc-per-node=2", "train.py")
    assert "lightning.pytorch.utilities" in get_start_info(job)["preloaded"]
    assert sorted(job.stdout.splitlines()) == ["0 0 0", "1 1 1"]


def test_monitor_thread_never_runs_script_finalizers(jobs):
    """Tk, for example, aborts the process if its objects are freed in another thread."""
    script = jobs.write_script(
        """
        import gc, os, threading, time
        class Cycle:
            def __init__(self):
                self.reference = self
            def __del__(self):
                thread_ids.add(threading.get_ident())
        thread_ids, thresholds = set(), gc.get_threshold()
        print("ready")
        while not os.path.exists("stop"):
            while gc.get_count()[0] < thresholds[0] - 2:
                Cycle()
            time.sleep(0.05)
        gc.collect()
        print(thread_ids == {threading.get_ident()})
        """
    )
    job = jobs.start(script)
    job.wait_until(lambda: job.stdout)
    for _ in range(3):
        assert "train.py" in jobs.run("ps", job.report["run"]["id"]).stdout
    (jobs.directory / "stop").touch()
    assert job.wait().stdout == "ready\nTrue\n"


def test_library_that_terminates_the_preload_is_imported_by_each_worker(jobs):
    jobs.write_script("import os\nif 'RANK' not in list(os.environ):\n    os._exit(3)", name="site/einops.py")
    jobs.write_script("import torch\nimport einops")
    job = jobs.run("--nproc-per-node=2", "train.py", env={"PYTHONPATH": str(jobs.directory / "site")})
    assert get_start_info(job)["preloaded"] == ["torch"]
    assert "terminated the process" in get_start_info(job)["reason"]


def test_fork_server_imports_only_the_standard_library_without_logging_or_asyncio():
    source = "import sys; known = set(sys.modules); import rankrun.forkserver.server; print(*set(sys.modules) - known)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    packages = {module.partition(".")[0] for module in modules}
    assert packages - (sys.stdlib_module_names - {"logging", "asyncio"}) == {"rankrun"}
