"""The typed RPC layer, over a socket pair."""

import asyncio
import socket
from typing import Protocol

import pytest
from fake_clock import run_with_fake_clock

from rankrun.model.attempts import AttemptState
from rankrun.rpc.connection import Connection
from rankrun.rpc.protocol import RpcError, RpcTimeoutError, bind, dispatch_request


class ExampleApi(Protocol):
    def get_next_state(self, state: AttemptState, step: int = 1) -> AttemptState: ...
    async def sleep_for(self, seconds: float) -> float: ...
    def raise_error(self) -> None: ...


class ExampleHandler:
    def get_next_state(self, state, step=1):
        return AttemptState(state.attempt_index + step)

    async def sleep_for(self, seconds):
        return await asyncio.sleep(seconds, seconds)

    def raise_error(self):
        raise ValueError("planted\nsecond line")

    def get_secret(self) -> str:
        return "not part of the interface"


async def connect_pair(**serve_options):
    client, server = [Connection(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
    client.serving = asyncio.create_task(client.serve())
    server.serving = asyncio.create_task(server.serve(ExampleApi, ExampleHandler(), **serve_options))
    return client, server


def test_arguments_and_results_keep_their_types_and_requests_overlap():
    async def run():
        client, _ = await connect_pair()
        slow_request = asyncio.create_task(client.request(bind(ExampleApi.sleep_for, 5)))
        assert await client.request(bind(ExampleApi.get_next_state, AttemptState(1), step=2)) == AttemptState(3)
        assert not slow_request.done()
        assert await slow_request == 5

    run_with_fake_clock(run())


def test_remote_exception_and_timeout_leave_the_connection_usable():
    async def run():
        client, _ = await connect_pair()
        with pytest.raises(RpcError, match=r"^planted$") as error:
            await client.request(bind(ExampleApi.raise_error))
        assert error.value.error_type == "ValueError"
        with pytest.raises(RpcTimeoutError):
            await client.request(bind(ExampleApi.sleep_for, 5), 1)
        assert await client.request(bind(ExampleApi.sleep_for, 6)) == 6

    run_with_fake_clock(run())


@pytest.mark.parametrize("call", [bind(ExampleHandler.get_secret), bind(ExampleApi.sleep_for, "text")])
def test_call_outside_the_interface_closes_the_connection(call):
    async def run():
        client, server = await connect_pair()
        with pytest.raises(RpcError, match="closed"):
            await client.request(call)
        assert not server.is_open

    run_with_fake_clock(run())


@pytest.mark.parametrize("sends_keepalives", [False, True])
def test_idle_timeout_closes_only_a_silent_connection(sends_keepalives):
    async def run():
        client, server = await connect_pair(idle_timeout_seconds=8)
        if sends_keepalives:
            client.start_keepalive()
        await asyncio.sleep(30)
        assert server.is_open == sends_keepalives

    run_with_fake_clock(run())


def test_subprocess_dispatch_refuses_private_names():
    response = dispatch_request(ExampleHandler(), {"id": 1, "method": "__init__", "params": {}})
    assert response["error_type"] == "ValueError"
