"""The agent's own stdout and stderr, which the workers share."""

import asyncio
import logging
import os
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from math import inf

from rankrun.model.spec import STDERR, STDOUT
from rankrun.output.merger import LineBuffer, LineMerger
from rankrun.output.writer import AsyncWriter
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.publisher import Publisher

logger = logging.getLogger(__name__)


class OutputTarget:
    """A file descriptor that receives the merged lines of several workers."""

    def __init__(self, writer: AsyncWriter) -> None:
        self.writer = writer
        self.is_terminal = os.isatty(writer.descriptor)
        self._merger = LineMerger(writer.write, self.is_terminal)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._resume_task: asyncio.Task[None] | None = None
        self._advanced = asyncio.Event()

    def feed(self, line_buffer: LineBuffer, data: bytes) -> None:
        self._merger.feed(line_buffer, data, self._loop.time())
        self._write_due_lines()

    def has_capacity(self, line_buffer: LineBuffer) -> bool:
        return self.writer.has_capacity.is_set() and not line_buffer.is_full

    async def wait_for_capacity(self, line_buffer: LineBuffer) -> None:
        while not self.has_capacity(line_buffer):
            self._advanced.clear()
            await self._advanced.wait()

    def flush(self) -> None:
        self._merger.flush(self._loop.time())
        self._write_due_lines()

    def _write_due_lines(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.writer.has_capacity.is_set():
            due_time = self._merger.advance(self._loop.time())
            self._timer = self._loop.call_at(due_time, self._write_due_lines) if due_time < inf else None
            self._advanced.set()
        if not self.writer.has_capacity.is_set() and self._resume_task is None:
            self._resume_task = asyncio.create_task(self._resume_when_writable())

    async def _resume_when_writable(self) -> None:
        await self.writer.has_capacity.wait()
        self._resume_task = None
        self._merger.restart_timeouts(self._loop.time())
        self._write_due_lines()


class Console:
    def __init__(self) -> None:
        self.broken_pipes: Publisher[OutputTarget] = Publisher()
        """Publishes a target whose reader has exited."""
        stdout = self._open_target(STDOUT)
        # If both are the same file, a worker gets one pipe, which keeps its stdout and stderr in order.
        self.targets = {
            STDOUT: stdout,
            STDERR: stdout if os.path.sameopenfile(STDOUT, STDERR) else self._open_target(STDERR),
        }
        self._agent_buffer = LineBuffer(is_urgent=True)
        self._terminal_attributes = termios.tcgetattr(0) if stdout.is_terminal and os.isatty(0) else None

    def restore_terminal(self) -> None:
        """Restore the terminal's attributes: a worker that is killed at a debugger prompt leaves echo off."""
        with log_and_suppress(logger, "restore the terminal", OSError, termios.error):
            if (
                self._terminal_attributes
                and os.tcgetpgrp(0) == os.getpgrp()
                and self._terminal_attributes[3] & termios.ECHO
            ):
                termios.tcsetattr(0, termios.TCSANOW, self._terminal_attributes)

    def write_text(self, text: str) -> None:
        self.targets[STDERR].feed(self._agent_buffer, text.encode(sys.stderr.encoding, "backslashreplace"))

    def flush(self) -> None:
        for target in self.targets.values():
            target.flush()

    async def drain(self) -> None:
        self.flush()
        for target in self.targets.values():
            await target.writer.drain()

    def _open_target(self, descriptor: int) -> OutputTarget:
        def handle_error(error: OSError) -> None:
            logger.debug("Failed to write to descriptor %d: %r", descriptor, error)
            # A full disk or a closed terminal only loses output, but `| head` must end the job, as with torchrun.
            if isinstance(error, BrokenPipeError):
                self.broken_pipes.publish(target)

        target = OutputTarget(AsyncWriter(descriptor, ThreadPoolExecutor(1), handle_error))
        return target
