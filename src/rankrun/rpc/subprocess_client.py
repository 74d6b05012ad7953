"""The RPC client for a child process: the fork server or a service."""

import asyncio
import logging
import select
import socket
from collections.abc import Callable, Sequence
from typing import TypeVar

from rankrun.rpc import channel
from rankrun.rpc.codec import decode_envelope, decode_result
from rankrun.rpc.protocol import Call, JsonObject, RpcError, RpcTimeoutError

_R = TypeVar("_R")

logger = logging.getLogger(__name__)


class SubprocessClient:
    """Sends one request at a time. A request that times out or is cancelled kills the process."""

    def __init__(self, connection: socket.socket, kill_process: Callable[[], None]) -> None:
        self._is_open = True
        self._connection = connection
        self._kill_process = kill_process
        self._request_lock = asyncio.Lock()
        self._readable = asyncio.Event()

    @property
    def is_alive(self) -> bool:
        """With no request pending, only the process's exit makes the channel readable."""
        if self._is_open and not self._request_lock.locked():
            poller = select.poll()
            poller.register(self._connection, select.POLLIN)
            if poller.poll(0):
                self.close()
        return self._is_open

    async def request(self, call: Call[_R], timeout_seconds: float | None = None) -> _R:
        """Return the result of `call`. Raises RpcError, or RpcTimeoutError after `timeout_seconds`."""
        try:
            exchange = self._exchange(call.to_message(0), call.descriptors)
            response = await asyncio.wait_for(exchange, timeout_seconds)
            return decode_result(call, decode_envelope(response))
        except asyncio.TimeoutError:
            logger.debug("Request %s timed out after %s s", call.method.__name__, timeout_seconds)
            raise RpcTimeoutError(f"no response within {timeout_seconds:g} s") from None
        except RpcError as error:
            logger.debug("Request %s failed: %s %s", call.method.__name__, error.error_type, error)
            raise

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._readable.set()
            asyncio.get_running_loop().remove_reader(self._connection)
            self._connection.close()
            self._kill_process()

    async def _exchange(self, request: JsonObject, descriptors: Sequence[int]) -> bytes:
        loop = asyncio.get_running_loop()
        async with self._request_lock:
            if not self._is_open:
                raise RpcError("the service process has exited")
            try:
                channel.send_message(self._connection, request, descriptors)
                self._readable.clear()
                loop.add_reader(self._connection, self._readable.set)
                await self._readable.wait()
                loop.remove_reader(self._connection)
                return channel.receive_packet(self._connection)[0]
            except (OSError, EOFError, ValueError):  # ValueError if `close` was called meanwhile
                self.close()
                raise RpcError("the service process has exited") from None
            except asyncio.CancelledError:
                self.close()  # otherwise the next request would receive this one's response
                raise
