"""Serves `AgentApi` to this node's workers, to their debuggers, and to `rankrun ps`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import cast

from rankrun.host.sockets import get_monitor_address, get_peer_pid
from rankrun.model.diagnoses import Language
from rankrun.model.events import Event, MonitoringDisabled
from rankrun.model.overview import JobOverview
from rankrun.model.snapshots import Snapshot, WorkerIdentity
from rankrun.monitor.api import AgentApi, DebuggerAction
from rankrun.monitor.connection import MAX_WORKER_MESSAGE_BYTES, LocalConnection, WorkerConnection
from rankrun.report.json import redact_record
from rankrun.utils.publisher import Publisher

_BACKLOG = 1024

logger = logging.getLogger(__name__)


class TerminalRequest:
    """A debugger's request for the terminal. It is refused, or acknowledged as released, by closing `connection`."""

    def __init__(self, connection: LocalConnection, rank: int, is_post_mortem: bool) -> None:
        self.connection = connection
        self.rank = rank
        self.is_post_mortem = is_post_mortem
        self.granted = asyncio.Event()
        self.released = asyncio.Event()
        """Also set when the debugger disconnects; `action` then stays None."""
        self.action: DebuggerAction | None = None


class MonitorServer:
    """Listens at an abstract address, so no file is created or left behind. Only this user's processes are served."""

    def __init__(
        self,
        run_id: str,
        events: Publisher[Event],
        build_overview: Callable[[Language], Awaitable[JobOverview | None]],
        *,
        request_terminal: Callable[[TerminalRequest], None] | None = None,
        admit_external_worker: Callable[[WorkerIdentity, int], Awaitable[WorkerConnection | None]] | None = None,
    ) -> None:
        self.address = get_monitor_address(run_id)
        self._events = events
        self._build_overview = build_overview
        self._request_terminal = request_terminal
        self._admit_external_worker = admit_external_worker
        self._expected_workers: dict[str, tuple[int, WorkerConnection]] = {}
        """The rank and connection of each worker of the current attempt, by token."""

    async def start(self) -> None:
        self._listener = await asyncio.start_unix_server(
            self._serve_client, self.address, limit=MAX_WORKER_MESSAGE_BYTES, backlog=_BACKLOG
        )

    def expect_worker(self, token: str, rank: int) -> WorkerConnection:
        """Return the connection to which a process that registers with `token` will be attached."""
        worker = WorkerConnection()
        self._expected_workers[token] = rank, worker
        self._report_failures(rank, worker)
        return worker

    def close_connections(self) -> None:
        while self._expected_workers:
            _, (_, worker) = self._expected_workers.popitem()
            worker.close()

    def _report_failures(self, rank: int, worker: WorkerConnection) -> None:
        worker.failures.subscribe(lambda reason: self._events.publish(MonitoringDisabled(rank, reason)))

    async def _serve_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if (pid := get_peer_pid(writer.get_extra_info("socket"))) is None:
            logger.info("Refused a connection from another user")
            writer.close()
            return
        try:
            await _ClientSession(self, LocalConnection(reader, writer, pid)).run()
        except asyncio.CancelledError:
            # The agent is exiting. `ps` takes a close without a response for a version mismatch while this listens.
            self._listener.close()
            raise


class _ClientSession(AgentApi):
    def __init__(self, server: MonitorServer, connection: LocalConnection) -> None:
        self._server = server
        self._connection = connection
        self._registered_worker: WorkerConnection | None = None
        self._terminal_request: TerminalRequest | None = None

    async def run(self) -> None:
        await self._connection.serve(AgentApi, self)
        if request := self._terminal_request:
            request.granted.set()  # ends `acquire_terminal`
            request.released.set()
        if worker := self._worker:
            message = self._connection.rejected_message
            # A worker that sends its final snapshot is exiting, and needs no more hang detection.
            if message and AgentApi.report_final_snapshot.__name__.encode() not in message:
                worker.disable_monitoring(f"a message was invalid or exceeded {MAX_WORKER_MESSAGE_BYTES >> 20} MiB")
            worker.handle_disconnect()

    def register_worker(self, token: str) -> None:
        self._attach_worker(expected[1] if (expected := self._server._expected_workers.get(token)) else None)

    def register_external_worker(self, identity: WorkerIdentity) -> None:
        async def admit_worker() -> None:
            admit = self._server._admit_external_worker
            if worker := await admit(identity, self._connection.pid) if admit else None:
                self._server._report_failures(identity.rank, worker)
            self._attach_worker(worker)

        self._connection.pause_until(admit_worker())

    def report_final_snapshot(self, snapshot: Snapshot) -> None:
        if self._worker:
            self._worker.store_snapshot(snapshot)

    def report_monitor_failure(self, reason: str) -> None:
        if self._worker:
            self._worker.disable_monitoring(reason)

    async def acquire_terminal(self, token: str, is_post_mortem: bool) -> None:
        expected = self._server._expected_workers.get(token)
        if not (expected and self._server._request_terminal and self._connection.is_open):
            self._connection.close()
            return
        request = self._terminal_request = TerminalRequest(self._connection, expected[0], is_post_mortem)
        self._server._request_terminal(request)
        await request.granted.wait()

    def release_terminal(self, action: DebuggerAction) -> None:
        if request := self._terminal_request:
            request.action = action
            request.released.set()

    async def get_overview(self, lang: Language) -> JobOverview | None:
        # Redaction returns plain values, which encode to the same JSON structure.
        return cast(JobOverview | None, redact_record(await self._server._build_overview(lang)))

    @property
    def _worker(self) -> WorkerConnection | None:
        """The registered worker, unless a later process of the same rank has replaced this one."""
        worker = self._registered_worker
        return worker if worker and worker.is_attached_to(self._connection) else None

    def _attach_worker(self, worker: WorkerConnection | None) -> None:
        self._registered_worker = worker
        if worker:
            worker.attach_process(self._connection)
        else:
            logger.debug("Refused the registration of PID %d", self._connection.pid)
            self._connection.close()
