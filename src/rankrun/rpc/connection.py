"""The RPC transport over a stream socket: one message per line, with calls in both directions."""

import asyncio
import inspect
import logging
import socket
from collections.abc import Awaitable, Callable, Coroutine
from itertools import count
from typing import Any, TypeVar

import msgspec

from rankrun.rpc.codec import DECODE_ERRORS, Envelope, decode_envelope, decode_params, decode_result
from rankrun.rpc.protocol import Call, JsonObject, RpcError, RpcTimeoutError, build_error_response, find_method
from rankrun.utils.errors import log_and_suppress

_R = TypeVar("_R")

MAX_MESSAGE_BYTES = 4 << 20
TCP_TIMEOUT_SECONDS = 8
"""A TCP connection with no acknowledgement for this long is closed. The kernel acknowledges for a busy process."""
_CONNECT_TIMEOUT_SECONDS = 3
_KEEPALIVE_INTERVAL_SECONDS = 1

logger = logging.getLogger(__name__)


class Connection:
    """One peer. Responses are delivered only while `serve` runs."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._request_ids = count()
        self._responses: dict[int, asyncio.Future[Envelope | None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        stream_socket = writer.get_extra_info("socket")
        if stream_socket.family != socket.AF_UNIX:
            with log_and_suppress(logger, "set TCP keepalive options", OSError):
                stream_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                stream_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, TCP_TIMEOUT_SECONDS // 2)
                stream_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
                stream_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, TCP_TIMEOUT_SECONDS * 1000)

    @property
    def peer_address(self) -> str:
        return str(self._writer.get_extra_info("peername")[0]).removeprefix("::ffff:")

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    def notify(self, call: Call[object]) -> None:
        """Send `call` without expecting a response."""
        self._send(call.to_message())

    async def request(self, call: Call[_R], timeout_seconds: float | None = None) -> _R:
        """Return the result of `call`. Raises RpcError, or RpcTimeoutError after `timeout_seconds`."""
        if not self.is_open:
            raise RpcError("the connection is closed")
        request_id = next(self._request_ids)
        pending = self._responses[request_id] = asyncio.get_running_loop().create_future()
        try:
            self._send(call.to_message(request_id))
            response = await asyncio.wait_for(pending, timeout_seconds)
        except asyncio.TimeoutError:
            raise RpcTimeoutError(f"no response to {call.method.__name__} within {timeout_seconds:g} s") from None
        finally:
            del self._responses[request_id]
        if response is None:
            raise RpcError("the connection is closed")
        return decode_result(call, response)

    async def receive_handshake(self, method: Callable[[Any, _R], None], timeout_seconds: float | None) -> _R | None:
        """Return the argument of the next message, a notification of `method`; close the connection on any other."""
        with log_and_suppress(logger, f"receive {method.__name__}", OSError, asyncio.TimeoutError, *DECODE_ERRORS):
            envelope = await self._receive(timeout_seconds)
            if envelope and envelope.method == method.__name__:
                argument: _R
                (argument,) = decode_params(method, envelope).values()
                return argument
        self.close()
        return None

    async def serve(
        self,
        interface: type = object,
        handler: object = None,
        idle_timeout_seconds: float | None = None,
        on_message: Callable[[], None] = lambda: None,
    ) -> None:
        """Dispatch the peer's calls of `interface` to `handler`, and deliver responses, until the connection closes.

        Plain methods run in the order of arrival; coroutine methods run as tasks. An invalid message closes the
        connection, and so do `idle_timeout_seconds` without any message. `on_message` is called for each call and
        response, including a response to a request that has timed out.
        """
        try:
            while envelope := await self._receive(idle_timeout_seconds):
                on_message()
                if envelope.method is not None:
                    params = decode_params(find_method(interface, envelope.method), envelope)
                    self._dispatch(envelope.id, getattr(handler, envelope.method), params)
                elif envelope.id in self._responses and not self._responses[envelope.id].done():
                    self._responses[envelope.id].set_result(envelope)
        except (OSError, asyncio.TimeoutError, *DECODE_ERRORS) as error:
            logger.debug("Closing a connection: %r", error)
        finally:
            self.close()

    def start_keepalive(self) -> None:
        """Send an empty message each second, so that the peer's idle timeout detects a frozen process."""

        async def send_keepalives() -> None:
            while self.is_open:
                await asyncio.sleep(_KEEPALIVE_INTERVAL_SECONDS)
                self._send({})

        self._start_task(send_keepalives())

    def close(self) -> None:
        """Close the connection once buffered messages are sent. Pending requests raise RpcError."""
        self._writer.close()
        for pending in self._responses.values():
            if not pending.done():
                pending.set_result(None)

    async def _receive(self, timeout_seconds: float | None) -> Envelope | None:
        """Return the next message that is not a keepalive, or None at the end of the stream."""
        while line := await asyncio.wait_for(self._reader.readline(), timeout_seconds):
            envelope = decode_envelope(line)
            if envelope.id is not None or envelope.method is not None:
                return envelope
        return None

    def _send(self, message: JsonObject) -> None:
        """Drop a message that would take the write buffer past MAX_MESSAGE_BYTES; to the peer that is a timeout."""
        with log_and_suppress(logger, "send a message", OSError, UnicodeError):
            data = msgspec.json.encode(message) + b"\n"
            if len(data) + self._writer.transport.get_write_buffer_size() >= MAX_MESSAGE_BYTES:
                logger.warning("Dropped a message of %d bytes: the write buffer is full", len(data))
            elif self.is_open:
                self._writer.write(data)

    def _dispatch(self, request_id: int | None, method: Callable[..., Any], params: dict[str, Any]) -> None:
        try:
            result = method(**params)
        except Exception as error:
            self._report_handler_error(request_id, error)
        else:
            if inspect.isawaitable(result):
                self._start_task(self._respond_when_done(request_id, result))
            elif request_id is not None:
                self._send({"id": request_id, "result": result})

    async def _respond_when_done(self, request_id: int | None, pending_result: Awaitable[object]) -> None:
        try:
            result = await pending_result
        except Exception as error:
            self._report_handler_error(request_id, error)
        else:
            if request_id is not None:
                self._send({"id": request_id, "result": result})

    def _report_handler_error(self, request_id: int | None, error: Exception) -> None:
        logger.error("An RPC handler raised an exception", exc_info=error)
        if request_id is not None:
            self._send(build_error_response(request_id, error))

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)


async def connect_tcp(host: str, port: int) -> Connection | None:
    """Return a connection, or None if `host` does not accept one within a few seconds."""
    with log_and_suppress(logger, f"connect to {host}:{port}", OSError, asyncio.TimeoutError):
        opening = asyncio.open_connection(host, port, limit=MAX_MESSAGE_BYTES)
        return Connection(*await asyncio.wait_for(opening, _CONNECT_TIMEOUT_SECONDS))
    return None


async def start_tcp_server(
    listener: socket.socket, handle_connection: Callable[[Connection], Awaitable[None]]
) -> asyncio.Server:
    """Call `handle_connection` for each peer that connects to `listener`."""

    async def accept_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await handle_connection(Connection(reader, writer))

    return await asyncio.start_server(
        accept_connection, sock=listener, limit=MAX_MESSAGE_BYTES, backlog=socket.SOMAXCONN
    )
