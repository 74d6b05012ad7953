"""Grants the terminal to one worker's debugger at a time."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable, Sequence

from rankrun.diagnosis.crash.candidates import get_active_exception
from rankrun.model.attempts import AttemptResult
from rankrun.model.diagnoses import Diagnosis
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.monitor.server import TerminalRequest
from rankrun.monitor.worker import Worker
from rankrun.output.console import Console
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.exit_codes import convert_signal_to_exit_code

_STEP_TIMEOUT_SECONDS = 1.0
"""A step that takes longer may be blocked on another worker that is itself waiting for the terminal."""
_CLEANUP_TIMEOUT_SECONDS = 10.0
_CLEANUP_POLL_INTERVAL_SECONDS = 0.05

logger = logging.getLogger(__name__)


class DebuggerMultiplexer:
    def __init__(self, console: Console, node: NodeMonitor, request_stop: Callable[[AttemptResult], None]) -> None:
        self._console = console
        self._node = node
        self._request_stop = request_stop
        self._queue: list[TerminalRequest] = []
        self._post_mortem_requests: dict[int, TerminalRequest] = {}
        self._active_request: TerminalRequest | None = None
        self._request_added = asyncio.Event()
        self._queue_task = asyncio.create_task(self._serve_queue())

    def add_request(self, request: TerminalRequest) -> None:
        if request.is_post_mortem:
            self._post_mortem_requests[request.rank] = request
            self._node.mark_failed()
        else:
            self._queue.append(request)
            self._request_added.set()

    def has_post_mortem(self, ranks: Sequence[int]) -> bool:
        return any(rank in self._post_mortem_requests for rank in ranks)

    async def wait_for_post_mortem(self, ranks: Sequence[int]) -> None:
        """Wait for a request from one of `ranks`: the root cause may be in a `finally` block after its peers fail."""
        self._queue_task.cancel()
        workers = [worker for worker in self._node.workers if worker.global_rank in ranks]
        deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
        while not self.has_post_mortem(ranks) and time.monotonic() < deadline and any(map(_is_unwinding, workers)):
            await asyncio.sleep(_CLEANUP_POLL_INTERVAL_SECONDS)

    async def run_post_mortem(self, ranks: Sequence[int]) -> None:
        await self._grant_terminal(self._post_mortem_requests[min(self._post_mortem_requests.keys() & ranks)])

    def interrupt(self) -> bool:
        """Forward Ctrl-C to the debugger that has the terminal, and return whether there is one."""
        if self._active_request:
            with log_and_suppress(logger, "send SIGINT to the debugger", OSError):
                os.kill(self._active_request.connection.pid, signal.SIGINT)
        return self._active_request is not None

    def close(self) -> None:
        self._queue_task.cancel()
        for request in filter(None, (*self._queue, *self._post_mortem_requests.values(), self._active_request)):
            request.connection.close()
        self._active_request = None

    async def _serve_queue(self) -> None:
        """Serve requests in order of arrival, except that a rank keeps the terminal while it steps."""
        stepping_rank: int | None = None
        while True:
            try:
                request = await asyncio.wait_for(self._wait_for_request(stepping_rank), _STEP_TIMEOUT_SECONDS)
            except asyncio.TimeoutError:
                request = await self._wait_for_request(None)
            self._queue.remove(request)
            await self._grant_terminal(request)
            if request.action == "quit":
                return
            stepping_rank = request.rank if request.action == "step" else None

    async def _wait_for_request(self, rank: int | None) -> TerminalRequest:
        """Return the oldest queued request of `rank`, or of any rank if it is None."""
        while not (request := next((request for request in self._queue if rank in (None, request.rank)), None)):
            self._request_added.clear()
            await self._request_added.wait()
        return request

    async def _grant_terminal(self, request: TerminalRequest) -> None:
        """Return once the terminal is released. pdb writes to it directly, so pending output is flushed first."""
        for worker in self._node.workers:
            for stream in worker.streams.values():
                stream.read_available()
        await self._console.drain()
        logger.info("Granting the terminal to the debugger of rank %d", request.rank)
        self._active_request = request
        request.granted.set()
        await request.released.wait()
        if request.action == "quit":
            self._queue.append(request)  # `close` lets the worker exit, after the others have been signalled
            diagnosis = Diagnosis("terminated", "debugger-quit", "certain", (request.rank,))
            self._request_stop(AttemptResult("terminated", diagnosis, convert_signal_to_exit_code(signal.SIGINT)))
        else:
            request.connection.close()
        self._active_request = None


def _is_unwinding(worker: Worker) -> bool:
    """Return whether `worker` is alive, and had an active exception in its latest snapshot."""
    snapshot = worker.connection.snapshot
    return worker.exit_code is None and bool(snapshot and get_active_exception(snapshot))
