"""Reads one worker's stdout or stderr from a pipe or a pseudo-terminal, forwards it, and keeps its tail."""

import asyncio
import fcntl
import logging
import os
import re
import termios
import time
from collections import deque
from collections.abc import Callable
from math import inf
from subprocess import DEVNULL, Popen

from rankrun.output.console import OutputTarget
from rankrun.output.merger import LineBuffer
from rankrun.output.writer import AsyncWriter
from rankrun.utils.errors import log_and_suppress

TAIL_BYTES = 64 << 10
_READ_BYTES = 64 << 10
_MAX_DRAIN_READ_COUNT = 64
"""Enough to empty any pipe. The limit is needed because a worker's child process may keep writing."""
_TIMESTAMP_INTERVAL_SECONDS = 0.25
_LINE_START = re.compile(rb"(?<=[\n\r])(?=[^\n\r])|(?<=\n)(?=\n)")

logger = logging.getLogger(__name__)


class OutputTail:
    """The last `TAIL_BYTES` bytes of a stream."""

    def __init__(self) -> None:
        self.last_write_time = 0.0
        self._data = bytearray()
        self._total_bytes = 0
        self._timestamps: deque[tuple[float, int]] = deque(maxlen=128)
        """Pairs of a write time and the stream offset of that write."""

    def append(self, data: bytes) -> None:
        now = self.last_write_time = time.monotonic()
        if not self._timestamps or now - self._timestamps[-1][0] > _TIMESTAMP_INTERVAL_SECONDS:
            self._timestamps.append((now, self._total_bytes))
        self._total_bytes += len(data)
        self._data += data
        del self._data[:-TAIL_BYTES]

    def get_bytes(self, seconds: float = inf) -> bytes:
        """Return the part of the tail that was written within the last `seconds`."""
        if seconds == inf:
            return bytes(self._data)
        start_time = time.monotonic() - seconds
        offsets = (offset for write_time, offset in self._timestamps if write_time >= start_time)
        byte_count = self._total_bytes - next(offsets, self._total_bytes)
        return bytes(self._data[max(0, len(self._data) - byte_count) :])


class OutputStream:
    """Stops reading while any destination is full, so a slow reader blocks the worker instead of costing memory."""

    def __init__(self, target: OutputTarget | None, prefix: bytes, rewrite: Callable[[bytes], bytes]) -> None:
        self.target = target
        self.tail = OutputTail()
        self.file: AsyncWriter | None = None
        self.duplicate: tuple[AsyncWriter, tuple[bytes, ...]] | None = None
        """A writer that also receives each line that contains one of the substrings."""
        self._buffer = LineBuffer(rewrite)
        self._prefix = prefix
        self._is_at_line_start = True
        self._partial_line = b""
        self._loop = asyncio.get_running_loop()
        self._resume_task: asyncio.Task[None] | None = None
        self._read_descriptor = -1

    def open(self, terminal: bool) -> int:
        """Open a pseudo-terminal if `terminal`, or else a pipe. Return the write end, which the caller closes."""
        descriptors = None
        if terminal:
            with log_and_suppress(logger, "open a pseudo-terminal", OSError):  # some containers have none
                descriptors = os.openpty()
                attributes = termios.tcgetattr(descriptors[1])
                attributes[1] &= ~termios.OPOST  # the real terminal converts \n to \r\n
                termios.tcsetattr(descriptors[1], termios.TCSANOW, attributes)
        self._read_descriptor, write_descriptor = descriptors or os.pipe()
        self.copy_window_size()
        os.set_blocking(self._read_descriptor, False)
        self._loop.add_reader(self._read_descriptor, self._handle_readable)
        return write_descriptor

    def copy_window_size(self) -> None:
        if self.target and self.target.is_terminal and self._read_descriptor >= 0:
            with log_and_suppress(logger, "copy the terminal's window size", OSError):
                size = fcntl.ioctl(self.target.writer.descriptor, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._read_descriptor, termios.TIOCSWINSZ, size)

    def read_available(self) -> None:
        """Read everything that has been written so far, even if a destination is full."""
        for _ in range(_MAX_DRAIN_READ_COUNT):
            if not self._read_chunk():
                break

    def detach(self) -> None:
        """Close the stream, and start a `cat` process that forwards the output of any remaining writer."""
        if self._read_descriptor >= 0 and self.target:
            with log_and_suppress(logger, "start cat to forward the remaining output", OSError):
                os.set_blocking(self._read_descriptor, True)
                stdout = self.target.writer.descriptor
                Popen(["cat"], stdin=self._read_descriptor, stdout=stdout, stderr=DEVNULL, start_new_session=True)
        self.close()

    def close(self) -> None:
        if self._read_descriptor < 0:
            return
        if self._resume_task:
            self._resume_task.cancel()
        self._loop.remove_reader(self._read_descriptor)
        os.close(self._read_descriptor)
        self._read_descriptor = -1
        self._buffer.is_closed = True
        self._duplicate_matching_lines(b"\n" if self._partial_line else b"")
        if self.target:
            self.target.feed(self._buffer, b"")

    def _handle_readable(self) -> None:
        if self._read_chunk() and not self._has_capacity():
            self._loop.remove_reader(self._read_descriptor)
            self._resume_task = asyncio.create_task(self._resume_reading())

    def _read_chunk(self) -> bool:
        """Read once and forward the data. Return whether there was any."""
        if self._read_descriptor < 0:
            return False
        try:
            data = os.read(self._read_descriptor, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # a pseudo-terminal reports end of file as EIO
            data = b""
        if not data:
            self.close()
            return False
        self.tail.append(data)
        if self.file:
            self.file.write(data)
        if self.target:
            self.target.feed(self._buffer, self._prefix_lines(data) if self._prefix else data)
            self._duplicate_matching_lines(data)
        return True

    def _prefix_lines(self, data: bytes) -> bytes:
        first_prefix = self._prefix if self._is_at_line_start and not data.startswith(b"\r") else b""
        self._is_at_line_start = data.endswith((b"\n", b"\r"))
        if b"\r" in data:
            return first_prefix + self._prefix.join(_LINE_START.split(data))
        return first_prefix + data[:-1].replace(b"\n", b"\n" + self._prefix) + data[-1:]

    def _duplicate_matching_lines(self, data: bytes) -> None:
        if self.duplicate:
            writer, substrings = self.duplicate
            *lines, partial_line = (self._partial_line + data).split(b"\n")
            self._partial_line = partial_line[-TAIL_BYTES:]
            matching_lines = (line for line in lines if any(substring in line for substring in substrings))
            writer.write(b"".join(self._prefix + line + b"\n" for line in matching_lines))

    def _list_file_writers(self) -> list[AsyncWriter]:
        return [writer for writer in (self.file, self.duplicate and self.duplicate[0]) if writer]

    def _has_capacity(self) -> bool:
        return all(writer.has_capacity.is_set() for writer in self._list_file_writers()) and (
            not self.target or self.target.has_capacity(self._buffer)
        )

    async def _resume_reading(self) -> None:
        for writer in self._list_file_writers():
            await writer.has_capacity.wait()
        if self.target:
            await self.target.wait_for_capacity(self._buffer)
        self._loop.add_reader(self._read_descriptor, self._handle_readable)
