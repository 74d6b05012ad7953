"""Writes to one descriptor from a thread, so that a slow reader or disk never blocks the agent's event loop."""

import asyncio
import logging
import os
import select
from collections.abc import Callable
from concurrent.futures import Executor

_MAX_QUEUED_BYTES = 256 << 10

logger = logging.getLogger(__name__)


class AsyncWriter:
    def __init__(self, descriptor: int, executor: Executor, on_error: Callable[[OSError], None]) -> None:
        self.descriptor = descriptor
        self.has_capacity = asyncio.Event()
        """Cleared while the queue is full, to request backpressure. `write` accepts data regardless."""
        self.has_capacity.set()
        self._executor = executor
        self._on_error = on_error
        self._queue = bytearray()
        self._write_task: asyncio.Task[None] | None = None
        self._has_failed = False

    def write(self, data: bytes | bytearray) -> None:
        self._queue += data
        if len(self._queue) > _MAX_QUEUED_BYTES:
            self.has_capacity.clear()
        if self._write_task is None:
            self._write_task = asyncio.create_task(self._write_queue())

    async def drain(self) -> None:
        while self._write_task:
            await asyncio.shield(self._write_task)

    async def _write_queue(self) -> None:
        while self._queue:
            batch, self._queue = self._queue, bytearray()
            self.has_capacity.set()
            try:
                await asyncio.get_running_loop().run_in_executor(self._executor, _write_all, self.descriptor, batch)
            except OSError as error:
                if not self._has_failed:  # on a full disk, every later batch fails too
                    self._has_failed = True
                    logger.debug("Failed to write to descriptor %d: %r", self.descriptor, error)
                self._on_error(error)
        self._write_task = None


def _write_all(descriptor: int, data: bytearray) -> None:
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(descriptor, remaining) :]
        except BlockingIOError:  # another process that shares the descriptor may have made it non-blocking
            poller = select.poll()
            poller.register(descriptor, select.POLLOUT)
            poller.poll()
