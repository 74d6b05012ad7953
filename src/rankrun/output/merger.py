"""Merges the output of several workers into one stream without interleaving within a line.

A partial line (a prompt, a progress bar) is written after a short delay, and its buffer then owns the last line of
the output. Other buffers wait for that line to end. A line break is inserted only if the wait times out.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from rankrun.output import tracebacks

MAX_PENDING_BYTES = 64 << 10
_TRACEBACK_IDLE_SECONDS = 0.05
_TRACEBACK_TIMEOUT_SECONDS = 1.0
_FULL_BUFFER_TIMEOUT_SECONDS = 1.0
"""A full buffer blocks its worker, and the worker with the partial line may be waiting for that one."""


@dataclass(eq=False)
class LineBuffer:
    """The output of one source that has not been written yet."""

    rewrite: Callable[[bytes], bytes] = bytes
    """Applied to each chunk that contains a traceback."""
    is_urgent: bool = False
    """True for rankrun's own messages, which never wait for a partial line."""
    pending: bytearray = field(default_factory=bytearray)
    wait_start_time: float = 0
    last_feed_time: float = 0
    traceback_start_time: float | None = None
    is_closed: bool = False
    is_progress_bar: bool = False
    """Whether its partial line in the output contains a carriage return."""

    @property
    def is_full(self) -> bool:
        return len(self.pending) >= MAX_PENDING_BYTES


class LineMerger:
    """Decides when each buffer is written. It has no clock: the caller passes the current time as `now`."""

    def __init__(self, write: Callable[[bytes], None], is_terminal: bool) -> None:
        self._write = write
        self._is_terminal = is_terminal
        self._partial_line_delay_seconds = 0.03 if is_terminal else 0.25
        self._owner_timeout_seconds = 2.0 if is_terminal else 10.0
        self._owner: LineBuffer | None = None
        self._waiting_buffers: dict[LineBuffer, None] = {}

    def feed(self, buffer: LineBuffer, data: bytes, now: float) -> None:
        if not buffer.pending:
            buffer.wait_start_time = now
        buffer.last_feed_time = now
        search_offset = max(0, len(buffer.pending) - len(tracebacks.HEADER))
        buffer.pending += data
        if (
            buffer.traceback_start_time is None
            and not buffer.is_urgent
            and buffer.pending.find(tracebacks.HEADER, search_offset) >= 0
        ):
            buffer.traceback_start_time = now
        if self._is_terminal and self._owner not in (None, buffer) and b"\n" not in buffer.pending:
            # Keep only the latest state of a progress bar that is waiting for the last line.
            del buffer.pending[: max(0, buffer.pending.rfind(b"\r", 0, -1))]
        self._waiting_buffers[buffer] = None

    def restart_timeouts(self, now: float) -> None:
        """Restart the timeouts, so that time spent blocked on a slow reader does not count toward them."""
        for buffer in self._waiting_buffers:
            buffer.wait_start_time = buffer.last_feed_time = now
        if self._owner:
            self._owner.last_feed_time = now

    def advance(self, now: float) -> float:
        """Write everything that is due, and return the time of the next call, or infinity if none is needed."""
        next_call_time = inf
        for buffer in self._list_waiting_buffers():
            while buffer.pending:
                release_time, byte_count = self._plan_release(buffer)
                if release_time > now:
                    next_call_time = min(next_call_time, release_time)
                    break
                self._release_bytes(buffer, byte_count, now)
        return next_call_time

    def flush(self, now: float) -> None:
        """Write everything, once the workers have exited. Partial lines go last, where they need no line break."""
        for buffer in self._list_waiting_buffers():
            partial_count = len(buffer.pending) if buffer is self._owner else 0
            self._release_bytes(buffer, buffer.pending.rfind(b"\n") + 1 or partial_count, now)
        for buffer in list(self._waiting_buffers):
            self._release_bytes(buffer, len(buffer.pending), now)

    def _list_waiting_buffers(self) -> list[LineBuffer]:
        """Return the buffers in order of arrival, with the owner of the last line first."""
        return sorted(self._waiting_buffers, key=lambda buffer: buffer is not self._owner)

    def _plan_release(self, buffer: LineBuffer) -> tuple[float, int]:
        """Return the time at which `buffer` may next be written, and the number of bytes to write then."""
        owner = self._owner
        lines_end = buffer.pending.rfind(b"\n") + 1
        byte_count = lines_end or len(buffer.pending)
        ready_time = -inf
        if buffer.traceback_start_time is not None and not (buffer.is_full or buffer.is_closed):
            idle_seconds = _TRACEBACK_IDLE_SECONDS if tracebacks.ends_with_exception_line(buffer.pending) else inf
            ready_time = min(
                buffer.last_feed_time + idle_seconds, buffer.traceback_start_time + _TRACEBACK_TIMEOUT_SECONDS
            )
        if owner is buffer or buffer.is_urgent:
            return ready_time, byte_count
        if owner is None:
            if lines_end or buffer.is_full:
                return ready_time, byte_count
            partial_line_time = inf if buffer.is_closed else buffer.wait_start_time + self._partial_line_delay_seconds
            return max(ready_time, partial_line_time), byte_count
        deadline = buffer.wait_start_time + self._owner_timeout_seconds
        if lines_end or buffer.is_full:
            if owner.is_progress_bar or owner.is_closed:
                return ready_time, byte_count
            if buffer.is_full:
                deadline = min(deadline, owner.last_feed_time + _FULL_BUFFER_TIMEOUT_SECONDS)
            return max(ready_time, deadline), byte_count
        if self._is_terminal and not buffer.is_closed:
            # The partial line may be a prompt, but it must not displace a progress bar that is still updating.
            return max(deadline, owner.last_feed_time + self._owner_timeout_seconds), byte_count
        return deadline if b"\r" in buffer.pending else inf, byte_count

    def _release_bytes(self, buffer: LineBuffer, byte_count: int, now: float) -> None:
        data = bytes(buffer.pending[:byte_count])
        del buffer.pending[:byte_count]
        buffer.wait_start_time = now
        if not buffer.pending:
            self._waiting_buffers.pop(buffer, None)
        if buffer.traceback_start_time is not None and data:
            data, buffer.traceback_start_time = buffer.rewrite(data), None
        if not data:
            return
        if self._owner not in (None, buffer):
            self._write(b"\n")
        self._write(data)
        lines_end = data.rfind(b"\n") + 1
        continues_progress_bar = buffer.is_progress_bar and self._owner is buffer and not lines_end
        buffer.is_progress_bar = continues_progress_bar or data.find(b"\r", lines_end) >= 0
        self._owner = None if lines_end == len(data) else buffer
