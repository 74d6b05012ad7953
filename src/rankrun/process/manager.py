"""Starts and reaps every process of the job, and ensures that none outlives the agent."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import psutil

from rankrun.process.termination import SIGKILL_TIMEOUT_SECONDS, start_termination
from rankrun.utils.errors import log_and_suppress

_PR_SET_CHILD_SUBREAPER = 36
_ORPHAN_IDLE_TIMEOUT_SECONDS = 3.0

logger = logging.getLogger(__name__)


class ProcessExit(NamedTuple):
    exit_code: int
    """-N for signal N."""
    time: float
    peak_memory: int


class ChildProcess:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.exit: asyncio.Future[ProcessExit] = asyncio.get_running_loop().create_future()

    def signal_group(self, signal_number: int) -> None:
        """Send `signal_number` to the process group. The PID cannot be reused before the child is reaped."""
        if not self.exit.done():
            _signal_process_group(self.pid, signal_number)


async def wait_for_exits(processes: Iterable[ChildProcess], timeout_seconds: float) -> bool:
    """Return whether all of `processes` exit within `timeout_seconds`."""
    exits = [process.exit for process in processes if not process.exit.done()]
    return not (exits and (await asyncio.wait(exits, timeout=timeout_seconds))[1])


class ProcessManager:
    """Each child leads its own session. A service is one of rankrun's own processes, and outlives attempts."""

    def __init__(self) -> None:
        # Orphans are reparented to a subreaper instead of init, so every process of the job stays a descendant.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._children: dict[int, ChildProcess] = {}
        self._handles: dict[int, subprocess.Popen[bytes]] = {}
        self._service_sessions: set[int] = set()
        # A shell that ran `tensorboard & exec rankrun` leaves children that are not part of the job.
        self._foreign_sessions = {os.getsid(0), *map(_get_session_id, psutil.Process().children(recursive=True))}
        self._guard: subprocess.Popen[bytes] | None = None
        self._is_closing = False
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap_children)

    def spawn(self, argv: Sequence[str], is_service: bool = False, **popen_options: Any) -> ChildProcess:
        handle = subprocess.Popen(argv, start_new_session=True, **popen_options)
        self._handles[handle.pid] = handle
        return self.adopt(handle.pid, is_service)

    def adopt(self, pid: int, is_service: bool = False) -> ChildProcess:
        """Manage a child that leads its own session, such as one that the fork server has created."""
        child = self._children[pid] = ChildProcess(pid)
        if is_service:
            self._service_sessions.add(pid)
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            logger.debug("PID %d was killed and reaped before it was adopted", pid)
            self._children.pop(pid).exit.set_result(ProcessExit(-signal.SIGKILL, time.time(), 0))
        self._update_guard()
        return child

    def kill_service(self, service: ChildProcess) -> None:
        """Kill the whole process group, even after `service` has exited: a fork of it may have taken over."""
        _signal_process_group(service.pid, signal.SIGKILL)
        self._service_sessions.discard(service.pid)

    async def wait_for_orphans(self, session_ids: set[int] | None, timeout_seconds: float) -> list[psutil.Process]:
        """Wait while the orphans use CPU time, as an upload does, and return those that remain."""
        start_time = last_active_time = time.monotonic()
        cpu_seconds, poll_interval = 0.0, 0.002
        while orphans := self._find_orphans(session_ids):
            now, previous_cpu_seconds, cpu_seconds = time.monotonic(), cpu_seconds, sum(map(_read_cpu_seconds, orphans))
            last_active_time = now if cpu_seconds != previous_cpu_seconds else last_active_time
            if now - start_time > timeout_seconds or now - last_active_time > _ORPHAN_IDLE_TIMEOUT_SECONDS:
                break
            await asyncio.sleep(poll_interval := min(poll_interval * 2, 0.2))
        return orphans

    async def terminate_orphans(self, session_ids: set[int] | None, grace_seconds: float) -> None:
        def send_signal(signal_number: int) -> None:
            for process in orphans:
                with log_and_suppress(logger, f"signal PID {process.pid}", psutil.Error):
                    process.send_signal(signal_number)

        async def wait_for_exit(timeout_seconds: float) -> bool:
            orphans[:] = await self.wait_for_orphans(session_ids, timeout_seconds)
            return not orphans

        if orphans := self._find_orphans(session_ids):
            logger.info("Terminating orphan processes %s", [process.pid for process in orphans])
            await start_termination(send_signal, wait_for_exit, grace_seconds)

    async def close(self) -> None:
        self._is_closing = True  # the guard may be reaped before the other services, and must not be restarted
        session_ids, self._service_sessions = self._service_sessions, set()
        for session_id in session_ids:
            _signal_process_group(session_id, signal.SIGKILL)
        await self.wait_for_orphans(session_ids, SIGKILL_TIMEOUT_SECONDS)
        self._reap_children()

    def _find_orphans(self, session_ids: set[int] | None) -> list[psutil.Process]:
        """Return the live processes that workers have left behind: those in `session_ids`, or all if it is None."""
        excluded_ids = self._foreign_sessions | self._service_sessions
        return [
            process
            for process in psutil.Process().children(recursive=True)
            if (session_id := _get_session_id(process)) not in excluded_ids
            if (session_ids is None or session_id in session_ids) and _is_alive(process)
        ]

    def _reap_children(self) -> None:
        while True:
            try:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:  # no child is left
                break
            if not pid:
                break
            if os.WIFSTOPPED(wait_status):
                self._continue_if_service(pid)
                continue
            exit_code = os.waitstatus_to_exitcode(wait_status)
            if handle := self._handles.pop(pid, None):
                handle.returncode = exit_code  # otherwise `subprocess` would wait for the next process with this PID
            if child := self._children.pop(pid, None):
                child.exit.set_result(ProcessExit(exit_code, time.time(), usage.ru_maxrss * 1024))
        self._update_guard()

    def _continue_if_service(self, pid: int) -> None:
        """A stopped worker causes a notice, but a stopped store or fork server would hang the job silently."""
        with log_and_suppress(logger, f"continue PID {pid}", OSError):
            if os.getsid(pid) in self._service_sessions:
                os.kill(pid, signal.SIGCONT)

    def _update_guard(self) -> None:
        if self._is_closing or not (self._children or self._service_sessions):
            return
        if self._guard is None or self._guard.returncode is not None:
            self._guard = self._start_guard()
        orphan_sessions = set(map(_get_session_id, psutil.Process().children())) - self._foreign_sessions
        session_ids = {*self._children, *self._service_sessions, *orphan_sessions} - {self._guard.pid, 0}
        with log_and_suppress(logger, "update the guard process", OSError):
            os.write(self._guard_descriptor, " ".join(map(str, session_ids)).encode() + b"\n")

    def _start_guard(self) -> subprocess.Popen[bytes]:
        # The command line must not contain "rankrun", or `pkill -9 -f rankrun` would kill the guard too.
        guard = subprocess.Popen(
            [sys.executable, "-c", "import os, runpy; runpy.run_path(os.environ['GUARD'], run_name='__main__')"],
            env={**os.environ, "GUARD": os.path.join(os.path.dirname(__file__), "guard.py")},
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert guard.stdin
        self._guard_descriptor = guard.stdin.fileno()
        os.set_blocking(self._guard_descriptor, False)
        self._handles[guard.pid] = guard
        self._service_sessions.add(guard.pid)
        return guard


def _signal_process_group(group_id: int, signal_number: int) -> None:
    with log_and_suppress(logger, f"send signal {signal_number} to process group {group_id}", OSError):
        os.killpg(group_id, signal_number)


def _get_session_id(process: psutil.Process) -> int:
    with log_and_suppress(logger, f"read the session of PID {process.pid}", OSError):
        return os.getsid(process.pid)
    return 0


def _is_alive(process: psutil.Process) -> bool:
    with log_and_suppress(logger, f"read the state of PID {process.pid}", psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _read_cpu_seconds(process: psutil.Process) -> float:
    with log_and_suppress(logger, f"read the CPU time of PID {process.pid}", psutil.Error):
        return sum(process.cpu_times())
    return 0
