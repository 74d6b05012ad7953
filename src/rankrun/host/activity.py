"""Measures the state and CPU activity of a process, including its threads and descendants."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from rankrun.host.kernel_files import read_kernel_file
from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)

_CLOCK_TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")
_PF_EXITING = 0x4
_MAX_IDLE_CPU_FRACTION = 0.03
"""The fraction of a core that logging and monitoring threads may use in an otherwise idle process."""
_POLLING_THREAD_PREFIXES = ("gloo_tcp_loop", "pt_nccl_", "NCCL", "cuda")
"""These threads use CPU time even while the process is blocked."""


class ActivitySample(NamedTuple):
    time: float
    cpu_seconds: float
    active_task_ids: frozenset[int]
    """Threads and descendants that are runnable or in disk sleep. On an overloaded host they may get no CPU time."""

    def is_idle_since(self, earlier: "ActivitySample") -> bool:
        max_cpu_seconds = _CLOCK_TICK_SECONDS + _MAX_IDLE_CPU_FRACTION * (self.time - earlier.time)
        stayed_active = self.active_task_ids & earlier.active_task_ids
        return abs(self.cpu_seconds - earlier.cpu_seconds) <= max_cpu_seconds and not stayed_active


def find_process_trees(root_pids: Collection[int]) -> dict[int, list[int]]:
    """Group this process's descendants by their nearest ancestor in `root_pids`, or else by their session leader."""
    root_by_pid = {pid: pid for pid in root_pids}
    trees = defaultdict(list)
    for process in psutil.Process().children(recursive=True):  # parents precede their children
        with log_and_suppress(logger, "read a descendant's parent and session", OSError, psutil.Error):
            related_pids = (process.pid, process.ppid(), os.getsid(process.pid))
            if root_pid := next((root_by_pid[pid] for pid in related_pids if pid in root_by_pid), None):
                root_by_pid[process.pid] = root_pid
                trees[root_pid].append(process.pid)
    return trees


def read_exit_code(pid: int) -> int | Literal["running", "reaped"]:
    """Return the exit code of a process that is not our child. /proc has it only until the parent reaps the process."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[49])) if int(fields[6]) & _PF_EXITING else "running"
    except (OSError, LookupError, ValueError):
        return "reaped"


def sample_activity(pid: int, tree_pids: Iterable[int], ignored_thread_ids: Iterable[int]) -> ActivitySample:
    """Sample the threads of `pid` and the other processes in `tree_pids`.

    The main thread is excluded, because the heartbeat reports its CPU time at a higher resolution.
    """
    directories = {task_id: Path(f"/proc/{task_id}") for task_id in tree_pids if task_id != pid}
    with log_and_suppress(logger, f"list the threads of process {pid}", OSError):
        directories |= {int(directory.name): directory for directory in Path(f"/proc/{pid}/task").iterdir()}
    cpu_seconds, active_task_ids = 0.0, set()
    for task_id in directories.keys() - {pid, *ignored_thread_ids}:
        name, _, rest = read_kernel_file(directories[task_id] / "stat").partition("(")[2].rpartition(")")
        if rest and not name.startswith(_POLLING_THREAD_PREFIXES):
            state, *fields = rest.split()
            cpu_seconds += (int(fields[10]) + int(fields[11])) * _CLOCK_TICK_SECONDS  # utime + stime
            if state in "RD":
                active_task_ids.add(task_id)
    return ActivitySample(time.monotonic(), cpu_seconds, frozenset(active_task_ids))


def read_process_state(pid: int) -> str:
    """Return a `psutil.STATUS_*` constant; `STATUS_DEAD` if the process cannot be inspected."""
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD
