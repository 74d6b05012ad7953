"""One worker: its process, its output streams, and the connection to its monitor thread."""

import signal
import time
from dataclasses import dataclass

from rankrun.host import memory
from rankrun.logs.watchdog import extract_watchdog_output
from rankrun.model.failures import WorkerExitInfo
from rankrun.model.report import WorkerResult
from rankrun.model.snapshots import Snapshot
from rankrun.model.spec import STDERR, STDOUT
from rankrun.monitor.connection import WorkerConnection
from rankrun.output.stream import OutputStream
from rankrun.process.manager import ChildProcess

_OUTPUT_TAIL_SECONDS = 10.0
_WATCHDOG_TAIL_SECONDS = 90.0
"""torch's NCCL watchdog logs its error up to 60 s before it aborts the process."""


@dataclass(eq=False)
class Worker:
    global_rank: int
    process: ChildProcess
    connection: WorkerConnection
    streams: dict[int, OutputStream]
    error_file: str
    is_awaiting_abort: bool = False
    """A collective has timed out, and torch's NCCL watchdog is going to abort the process."""

    @property
    def exit_code(self) -> int | None:
        return self.process.exit.result().exit_code if self.process.exit.done() else None

    @property
    def pid(self) -> int:
        """The PID of the Python interpreter, which may be the child of a shell script."""
        return self.connection.pid if self.connection.is_connected else self.process.pid

    @property
    def is_crashing(self) -> bool:
        """Whether the process is exiting without a final snapshot. A large process takes time to exit."""
        connection = self.connection
        has_disconnected = connection.has_disconnected and not connection.final_snapshot
        return self.exit_code is None and bool(connection.fatal_dump or has_disconnected)

    def read_recent_errors(self) -> str:
        return self.streams[STDERR].tail.get_bytes(_WATCHDOG_TAIL_SECONDS).decode(errors="replace")

    def read_watchdog_output(self) -> str:
        return extract_watchdog_output(self.read_recent_errors(), self.global_rank)

    def build_result(self) -> WorkerResult:
        pid = self.process.pid
        if not self.process.exit.done():
            return WorkerResult(self.global_rank, pid, peak_memory=memory.read_peak_bytes(pid))
        process_exit = self.process.exit.result()
        return WorkerResult(self.global_rank, pid, process_exit.exit_code, process_exit.peak_memory, process_exit.time)

    def build_exit_info(self, snapshot: Snapshot | None) -> WorkerExitInfo:
        streams = dict.fromkeys((self.streams[STDOUT], self.streams[STDERR]))
        for stream in streams:
            stream.read_available()
        tails = sorted((stream.tail for stream in streams), key=lambda tail: round(tail.last_write_time, 1))
        has_aborted = self.exit_code == -signal.SIGABRT or "Fatal Python error: Aborted" in self.connection.fatal_dump
        return WorkerExitInfo(
            rank=self.global_rank,
            time=self.process.exit.result().time if self.process.exit.done() else time.time(),
            exit_code=self.exit_code,
            snapshot=snapshot,
            fatal_dump=self.connection.fatal_dump,
            output_tail="\n".join(tail.get_bytes(_OUTPUT_TAIL_SECONDS).decode(errors="replace") for tail in tails),
            watchdog_output=self.read_watchdog_output() if has_aborted or self.is_awaiting_abort else "",
        )
