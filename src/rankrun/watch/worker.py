"""A worker that another launcher has started: it is not a child process, and it shares its output streams."""

import asyncio
import logging
import re
import signal
import time
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from rankrun.diagnosis.crash.candidates import get_active_exception
from rankrun.host import activity, memory
from rankrun.model.failures import WorkerExitInfo
from rankrun.model.snapshots import Snapshot, WorkerIdentity
from rankrun.monitor.connection import WorkerConnection
from rankrun.monitor.worker import Worker
from rankrun.output.stream import OutputStream
from rankrun.process.manager import ChildProcess, ProcessExit
from rankrun.utils.errors import log_and_suppress

_RANK_PREFIX = re.compile(r"\[rank(\d+)\]:")
_EXIT_POLL_INTERVAL_SECONDS = 0.2

logger = logging.getLogger(__name__)


class ExternalWorker(Worker):
    def __init__(
        self, identity: WorkerIdentity, pid: int, streams: dict[int, OutputStream], has_peer_failed: Callable[[], bool]
    ) -> None:
        super().__init__(identity.rank, ChildProcess(pid), WorkerConnection(), streams, "")
        self.origin = (*_list_ancestor_pids(pid)[:1], *identity.argv[:1])
        """Its parent's PID and its script."""
        self.has_guessed_exit_code = False
        """It exited without a final snapshot, and its parent reaped it before the exit code could be read."""
        self.was_stopped_by_launcher = False
        self._has_peer_failed = has_peer_failed
        self._output_at_exit: str | None = None
        self._peak_bytes = 0
        self.connection.exit_events.subscribe(lambda _: self._check_for_exit())

    @property
    def is_non_worker_process(self) -> bool:
        """True if the process exited with code 0 without creating a process group, as `python prepare.py` does."""
        return self.exit_code == 0 and not (self.connection.snapshot and self.connection.snapshot.groups)

    def may_be_superseded_by(self, pid: int) -> bool:
        """Return whether this may be only the parent of the real worker `pid` (`mpirun torchrun`), or its child."""
        if self.exit_code is not None or (self.connection.heartbeat and self.connection.heartbeat.has_process_group):
            return False
        return self.process.pid in _list_ancestor_pids(pid) or pid in _list_ancestor_pids(self.process.pid)

    def update_peak_memory(self) -> None:
        self._peak_bytes = max(self._peak_bytes, memory.read_peak_bytes(self.process.pid))

    def build_exit_info(self, snapshot: Snapshot | None) -> WorkerExitInfo:
        exit_info = super().build_exit_info(snapshot)
        if self.was_stopped_by_launcher:
            exit_info = replace(exit_info, exit_code=None, snapshot=self.connection.snapshot)
        output = exit_info.output_tail if self._output_at_exit is None else self._output_at_exit
        # A line without a rank prefix may come from any worker, and must not implicate one that is still running.
        has_left = exit_info.exit_code is not None or bool(snapshot and (snapshot.is_final or snapshot.destroy_call))
        own_lines = [
            line
            for line in output.splitlines()
            if (int(prefix[1]) == self.global_rank if (prefix := _RANK_PREFIX.search(line, 0, 60)) else has_left)
        ]
        return replace(exit_info, output_tail="\n".join(own_lines))

    def _check_for_exit(self) -> None:
        if self.process.exit.done():
            return
        self.update_peak_memory()
        if self._output_at_exit is None:  # later output comes from secondary failures and from the launcher
            self._output_at_exit = super().build_exit_info(None).output_tail
        state = activity.read_exit_code(self.process.pid)
        if isinstance(state, str) and (snapshot := self.connection.final_snapshot):
            reported_code = snapshot.exit_call.code if snapshot.exit_call else int(bool(snapshot.uncaught_exception))
            # The launcher stops the other workers as soon as this one exits, so a final snapshot with an exception
            # counts as the exit. A call of `exit` alone does not, because SystemExit may have been caught.
            state = reported_code if state == "reaped" or (reported_code and get_active_exception(snapshot)) else state
        if state == "running":
            if not self.connection.is_connected:
                asyncio.get_running_loop().call_later(_EXIT_POLL_INTERVAL_SECONDS, self._check_for_exit)
            return
        self.has_guessed_exit_code = state == "reaped" and not self.connection.fatal_dump
        exit_code = state if isinstance(state, int) else -signal.SIGKILL if self.has_guessed_exit_code else 1
        if (self.has_guessed_exit_code or exit_code == -signal.SIGTERM) and self._has_peer_failed():
            self.was_stopped_by_launcher, exit_code = True, -signal.SIGTERM
        self.process.exit.set_result(ProcessExit(exit_code, time.time(), self._peak_bytes))


def _list_ancestor_pids(pid: int) -> list[int]:
    with log_and_suppress(logger, f"list the ancestors of PID {pid}", psutil.Error):
        return [parent.pid for parent in psutil.Process(pid).parents()]
    return []
