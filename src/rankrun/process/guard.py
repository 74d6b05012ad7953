"""Kills a job's processes if the agent dies without doing so, as after SIGKILL.

Each line of stdin lists the agent's children, and EOF means that the agent is gone. So is its debug log: errors from
processes that exit during the scan are expected, and are ignored.
"""

import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    child_pids: set[int] = set()
    for line in sys.stdin:
        child_pids = set(map(int, line.split()))
    # Stop every process before killing any: the children of a dead process can no longer be traced to it.
    stopped_pids: set[int] = set()
    while new_pids := _find_related_pids(child_pids | stopped_pids) - stopped_pids:
        _signal_processes(new_pids, signal.SIGSTOP)
        stopped_pids |= new_pids
    _signal_processes(stopped_pids, signal.SIGKILL)


def _find_related_pids(pids: set[int]) -> set[int]:
    """Return the processes whose own PID, parent or session leader is in `pids`."""
    import psutil

    related_pids = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if {process.pid, process.ppid(), os.getsid(process.pid)} & pids:
                related_pids.add(process.pid)
    return related_pids


def _signal_processes(pids: set[int], signal_number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal_number)


if __name__ == "__main__":
    main()
