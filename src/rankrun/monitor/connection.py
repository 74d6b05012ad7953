"""The agent's side of the connection to a worker's monitor thread."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from rankrun.model.snapshots import Heartbeat, Snapshot
from rankrun.monitor.api import TraceMode, WorkerApi
from rankrun.rpc.codec import Envelope, decode_envelope
from rankrun.rpc.connection import Connection
from rankrun.rpc.protocol import Call, JsonObject, RpcError, bind
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.publisher import Publisher

_R = TypeVar("_R")

MAX_WORKER_MESSAGE_BYTES = 8 << 20
_MAX_RAW_TEXT_LENGTH = 64 << 10
_MESSAGE_PREFIX_BYTES = 64
_MAX_CONSECUTIVE_FAILURE_COUNT = 5
"""A single request can fail in a healthy worker, whose main thread modifies what the monitor thread inspects."""

logger = logging.getLogger(__name__)


class LocalConnection(Connection):
    """A connection from a process on this host. A crashing worker's faulthandler writes raw text to the same socket."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int) -> None:
        super().__init__(reader, writer)
        self.pid = pid
        self.raw_text = ""
        self.rejected_message = b""
        """After `serve` has returned: the start of the invalid or oversized message that ended it, if any."""
        self._resume_condition: Awaitable[object] | None = None

    def pause_until(self, condition: Awaitable[object]) -> None:
        """Await `condition` before the next message is read."""
        self._resume_condition = condition

    async def _receive(self, timeout_seconds: float | None) -> Envelope | None:
        self.rejected_message = b""
        if condition := self._resume_condition:
            self._resume_condition = None
            await condition
        while line := await self._read_line():
            # A crash can interrupt a message, so only a complete JSON object counts as one.
            if line.startswith(b"{") and line.endswith(b"}\n"):
                self.rejected_message = line[:_MESSAGE_PREFIX_BYTES]  # until `serve` asks for the next one
                return decode_envelope(line)
            self.raw_text = (self.raw_text + line.decode(errors="replace"))[:_MAX_RAW_TEXT_LENGTH]
        return None

    async def _read_line(self) -> bytes:
        try:
            return await self._reader.readuntil()
        except asyncio.IncompleteReadError as error:
            return error.partial
        except asyncio.LimitOverrunError:
            self.rejected_message = await self._reader.read(_MESSAGE_PREFIX_BYTES)
            raise ValueError(f"a message exceeds {MAX_WORKER_MESSAGE_BYTES} bytes") from None

    def _send(self, message: JsonObject) -> None:
        """Write requests directly to the socket: after a failed write, asyncio drops a final snapshot that is unread.

        The one response on a connection is buffered without a size limit, since an overview includes every stack.
        """
        with log_and_suppress(logger, f"send a message to PID {self.pid}", OSError, UnicodeError):
            data = msgspec.json.encode(message) + b"\n"
            if "method" in message:
                os.write(self._writer.get_extra_info("socket").fileno(), data)
            elif self.is_open:
                self._writer.write(data)


class WorkerConnection:
    """What the Python process of one rank has reported. A shell script may run several; the latest one counts.

    At most one request is open. It stays open after a caller's timeout, and its late response is still stored.
    """

    def __init__(self) -> None:
        self.heartbeat: Heartbeat | None = None
        self.snapshot: Snapshot | None = None
        self.request_time: float | None = None
        """When the open request was sent."""
        self.is_connected = False
        """False once the monitor thread has failed, although a final snapshot or a fatal dump may still arrive."""
        self.has_disconnected = False
        """The worker has closed the connection. Disabled monitoring only clears `is_connected`."""
        self.heartbeats: Publisher[Heartbeat] = Publisher()
        """Publishes each heartbeat while `heartbeat` is still the previous one."""
        self.exit_events: Publisher[None] = Publisher()
        """Publishes on the final snapshot, and when the connection closes."""
        self.failures: Publisher[str] = Publisher()
        """Publishes the reason why a live worker can no longer be monitored."""
        self._connection: LocalConnection | None = None
        self._request_task: asyncio.Task[None] | None = None
        self._failure_counts: Counter[str] = Counter()
        self._state_changed = asyncio.Event()

    @property
    def pid(self) -> int:
        return self._connection.pid if self._connection else 0

    @property
    def fatal_dump(self) -> str:
        """What faulthandler wrote as the process crashed."""
        return self._connection.raw_text if self._connection else ""

    @property
    def final_snapshot(self) -> Snapshot | None:
        return self.snapshot if self.snapshot and self.snapshot.is_final else None

    def request_heartbeat(self) -> None:
        if self.request_time is None:
            self._start_request(bind(WorkerApi.get_heartbeat), self._store_heartbeat)

    async def request_snapshot(self, timeout_seconds: float, trace_mode: TraceMode = "never") -> Snapshot | None:
        """Return a new or final snapshot; None if the worker holds the GIL, is stopped, or has died without one."""
        previous = self.snapshot
        try:
            await asyncio.wait_for(self._refresh_snapshot(trace_mode), timeout_seconds)
        except asyncio.TimeoutError:
            logger.debug("No snapshot from PID %d within %g s", self.pid, timeout_seconds)
        return self.snapshot if self.final_snapshot or self.snapshot is not previous else None

    def attach_process(self, connection: LocalConnection) -> None:
        """Start monitoring the process behind `connection`, and ignore any earlier one."""
        self.close()
        self._connection, self.is_connected, self.has_disconnected = connection, True, False
        self.heartbeat = self.snapshot = self.request_time = None
        self._failure_counts.clear()
        self._state_changed.set()

    def is_attached_to(self, connection: LocalConnection) -> bool:
        return self._connection is connection

    def store_snapshot(self, snapshot: Snapshot) -> None:
        self._log_suppressed_errors(snapshot)
        if not self.final_snapshot:
            self.snapshot = snapshot
            self._state_changed.set()
            if snapshot.is_final:
                self.exit_events.publish(None)

    def disable_monitoring(self, reason: str) -> None:
        """Stop sending requests. The worker then counts as unmonitored instead of unresponsive, so not as hung."""
        logger.warning("Monitoring of PID %d is disabled: %s", self.pid, reason)
        self.is_connected, self.request_time = False, None
        self._state_changed.set()
        self.failures.publish(reason)

    def handle_disconnect(self) -> None:
        self.is_connected, self.has_disconnected = False, True
        self._state_changed.set()
        self.exit_events.publish(None)

    def close(self) -> None:
        if self._request_task:
            self._request_task.cancel()
        if self._connection:
            self._connection.close()

    @property
    def _can_respond(self) -> bool:
        return self.is_connected and not self.final_snapshot

    async def _refresh_snapshot(self, trace_mode: TraceMode) -> None:
        await self._wait_for_response()
        self._start_request(bind(WorkerApi.get_snapshot, trace_mode), self.store_snapshot)
        await self._wait_for_response()

    async def _wait_for_response(self) -> None:
        while self.request_time is not None and self._can_respond:
            self._state_changed.clear()
            await self._state_changed.wait()

    def _start_request(self, call: Call[_R], store_result: Callable[[_R], None]) -> None:
        if self._connection and self._can_respond:
            self.request_time = time.monotonic()
            self._request_task = asyncio.create_task(self._run_request(self._connection, call, store_result))

    async def _run_request(self, connection: Connection, call: Call[_R], store_result: Callable[[_R], None]) -> None:
        method_name = call.method.__name__
        try:
            store_result(await connection.request(call))
            self._failure_counts[method_name] = 0
        except RpcError as error:
            if not connection.is_open:
                return
            reason = f"{method_name}: {error.error_type or 'RpcError'}: {error}"
            logger.debug("A request to PID %d failed: %s", self.pid, reason)
            self._failure_counts[method_name] += 1
            if self._failure_counts[method_name] == _MAX_CONSECUTIVE_FAILURE_COUNT:
                self.disable_monitoring(reason)
        self.request_time = None
        self._state_changed.set()

    def _store_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._log_suppressed_errors(heartbeat)
        self.heartbeats.publish(heartbeat)
        self.heartbeat = heartbeat

    def _log_suppressed_errors(self, message: Heartbeat | Snapshot) -> None:
        for action, error in message.suppressed_errors.items():
            logger.debug("PID %d failed to %s: %s", self.pid, action, error)
