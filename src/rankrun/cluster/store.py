"""Serves a TCPStore from a service process. Each attempt gets a new one, or workers would read stale addresses."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Awaitable, Callable

from rankrun.host.network import create_listener, format_address
from rankrun.model.attempts import StartupError
from rankrun.model.diagnoses import Diagnosis, Evidence, Message
from rankrun.model.events import Event, NoticeIssued
from rankrun.model.spec import RendezvousSpec, UsageError
from rankrun.monitor.host_evidence import add_port_owner
from rankrun.rpc.protocol import FileDescriptor, RpcError, bind
from rankrun.rpc.subprocess_client import SubprocessClient
from rankrun.services.interfaces import AgentServiceApi
from rankrun.utils.publisher import Publisher

_CLOSE_TIMEOUT_SECONDS = 30.0

logger = logging.getLogger(__name__)


def uses_agent_store(rendezvous: RendezvousSpec) -> bool:
    """Return whether the agent serves the worker store. If not, rank 0 does."""
    return rendezvous.backend == "static" or os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"


class StoreServer:
    def __init__(self, spawn_service: Callable[[], Awaitable[SubprocessClient]], events: Publisher[Event]) -> None:
        self._spawn_service = spawn_service
        self._events = events
        self._service: SubprocessClient | None = None
        self._open_task: asyncio.Task[None] | None = None

    async def get_service(self) -> SubprocessClient:
        """Return the service process, spawning one if none is running."""
        if not (self._service and self._service.is_alive):
            self._service = await self._spawn_service()
        return self._service

    async def restart(self, host: str, port: int, serve: bool = True, keys: dict[str, str] | None = None) -> int:
        """Replace the store with one that holds only `keys`, and return its port. Without `serve`, only pick the port.

        This returns before the store has started: workers that connect early wait in the listener's backlog.
        """
        await self.close()
        listener = _create_store_listener(host, port)
        port = int(listener.getsockname()[1])
        if serve:
            logger.info("Starting a store on %s", format_address(host, port))
            self._open_task = asyncio.create_task(self._open_store(await self.get_service(), listener, keys or {}))
        else:
            listener.close()
        return port

    async def close(self) -> None:
        if self._open_task and self._service:
            self._open_task = None
            try:
                await self._service.request(bind(AgentServiceApi.close_store), _CLOSE_TIMEOUT_SECONDS)
            except RpcError as error:
                logger.debug("Failed to close the store, so killing its process: %s", error)
                self._service.close()

    async def _open_store(self, service: SubprocessClient, listener: socket.socket, keys: dict[str, str]) -> None:
        host, port, *_ = listener.getsockname()
        host = "127.0.0.1" if host in ("::", "0.0.0.0") else host
        try:
            with listener:
                descriptor = FileDescriptor(listener.fileno())
                await service.request(bind(AgentServiceApi.open_store, descriptor, host, port, keys))
        except RpcError as error:
            logger.info("Failed to open the store: %s", error)
            # Neither needs a notice: the job may have ended meanwhile, and a non-Python command may run without torch.
            if error.error_type not in ("", "ModuleNotFoundError"):
                self._events.publish(NoticeIssued(Message("store_failed", {"reason": str(error)})))


def _create_store_listener(host: str, port: int) -> socket.socket:
    """Raises StartupError if `port` is in use, and UsageError on any other failure."""
    try:
        return create_listener(host, port)
    except OSError as error:
        reason = f"{format_address(host, port)}: {os.strerror(error.errno or 0)}"
        if error.errno != errno.EADDRINUSE:
            raise UsageError(f"cannot listen on {reason}") from None
        diagnosis = Diagnosis("port-in-use", None, "certain", evidence=(Evidence(reason),), arguments={"port": port})
        raise StartupError(add_port_owner(diagnosis, port)) from None
