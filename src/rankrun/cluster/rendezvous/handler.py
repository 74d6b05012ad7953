"""The interface of a rendezvous backend, and the part that the static and the dynamic backends share."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import msgspec

from rankrun.cluster.endpoint import is_network_endpoint
from rankrun.cluster.protocol import AgentAddress, AgentInfo
from rankrun.cluster.rendezvous.deadline import RendezvousDeadline
from rankrun.cluster.store import StoreServer
from rankrun.host import network
from rankrun.model.diagnoses import Diagnosis, Message, MessageArgument
from rankrun.model.events import Event
from rankrun.model.spec import RendezvousSpec
from rankrun.rpc.protocol import Call, RpcError, RpcTimeoutError
from rankrun.rpc.subprocess_client import SubprocessClient
from rankrun.utils.publisher import Publisher

_R = TypeVar("_R")

FIRST_REQUEST_TIMEOUT_SECONDS = 120.0
"""The service process may have to import torch first."""
_REQUEST_TIMEOUT_SECONDS = 10.0


class RendezvousInfo(NamedTuple):
    rank: int
    node_count: int


class RendezvousHandler(ABC):
    """A method that needs the backend raises RpcError if it is unavailable, unless the method says otherwise.

    The default implementations describe a backend that has no state of its own and never changes its membership.
    """

    connect_timeout_seconds = math.inf
    """How long the leader waits for a follower's first connection before it ends the round."""
    reconnect_timeout_seconds = math.inf
    """The same for a follower that has disconnected between attempts."""

    def __init__(
        self,
        spec: RendezvousSpec,
        worker_store: StoreServer,
        spawn_service: Callable[[], Awaitable[SubprocessClient]],
        events: Publisher[Event],
    ) -> None:
        self.spec = spec
        self.endpoint = network.format_address(spec.host, spec.port) if is_network_endpoint(spec) else spec.raw_endpoint
        self.deadline = RendezvousDeadline(spec, events)
        self.hosts_store = False
        """This agent serves the backend's own store. Valid after `start`."""
        self._worker_store = worker_store
        self._spawn_service = spawn_service
        self._service: SubprocessClient | None = None

    @abstractmethod
    async def join_round(self, agent: AgentInfo, expected_node_count: int, is_round_over: bool) -> RendezvousInfo:
        """Wait until the next round is complete. `is_round_over` means that the previous one can be discarded."""

    @abstractmethod
    def needs_new_round(self) -> bool:
        """Return whether this node must call `join_round` again after a change of membership."""

    @abstractmethod
    async def publish_leader_address(self, address: AgentAddress) -> None: ...

    @abstractmethod
    async def fetch_leader_address(self) -> AgentAddress: ...

    @abstractmethod
    async def open_worker_store(self) -> int:
        """Start the worker store for the next attempt on this node, and return its port."""

    @abstractmethod
    def get_worker_store_host(self, first_agent: AgentInfo) -> str:
        """Return `MASTER_ADDR`, given the agent with node rank 0."""

    async def start(self) -> None:
        """Start the backend's server, if this node hosts it."""
        return

    async def wait_for_endpoint(self) -> None:
        """Return once the endpoint accepts connections, and report why it does not. torch would retry silently."""
        host = self.spec.host
        while failure := await self._probe_endpoint():
            self._check_endpoint_failure(failure)
            is_loopback = failure == "refused" and await network.resolves_to_loopback(host)
            key = "cannot_reach_loopback" if is_loopback else f"cannot_reach_{failure}"
            self.deadline.report_wait(Message(key, {"address": self.endpoint, "host": host}))
            await asyncio.sleep(0.2)

    def diagnose_rank_conflict(self, holder: AgentInfo) -> Diagnosis | None:
        """Return why a second agent cannot claim the rendezvous rank of `holder`, or None if that is no error."""
        return None

    async def wait_for_other_leader(self) -> AgentAddress:
        """Return the address of another agent that leads at this endpoint. Blocks forever if there is none."""
        never: asyncio.Future[AgentAddress] = asyncio.Future()
        return await never

    async def count_joining_nodes(self) -> int:
        """Return how many nodes a new round would admit; 0 if the backend is unavailable, so training continues."""
        return 0

    async def is_partitioned(self) -> bool:
        """Return whether a network partition keeps this node out of the next round."""
        return False

    async def wait_for_job_end(self) -> None:
        """Return when no other node needs the store that this agent hosts."""
        return

    async def close(self) -> None:
        """Close the rendezvous if the backend is available, so that no node can join with this run id again."""
        return

    async def _probe_endpoint(self) -> network.ConnectFailure | None:
        return await network.probe_port(self.spec.host, self.spec.port) if is_network_endpoint(self.spec) else None

    def _check_endpoint_failure(self, failure: network.ConnectFailure) -> None:
        """Raise if `failure` makes further waiting for the endpoint pointless."""
        return

    async def _start_service(self) -> SubprocessClient:
        return await self._spawn_service()

    async def _call_service(self, call: Call[_R], timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS) -> _R:
        if not (self._service and self._service.is_alive):
            self._service = await self._start_service()
        # Cancelling a request would kill the service process, and remove this node from its round.
        task = asyncio.create_task(self._service.request(call, timeout_seconds))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # marks the exception as retrieved
        try:
            return await asyncio.shield(task)
        except RpcTimeoutError:
            raise RpcError(f"no response from {self.endpoint}") from None


def encode_address(address: AgentAddress) -> str:
    return msgspec.json.encode(address).decode()


def decode_address(text: str) -> AgentAddress:
    try:
        return msgspec.json.decode(text, type=AgentAddress)
    except msgspec.DecodeError as error:
        raise RpcError(str(error)) from None


def diagnose_nnodes_mismatch(local_nnodes: str, remote_nnodes: str, remote_name: str) -> Diagnosis:
    arguments: dict[str, MessageArgument] = {"own": local_nnodes, "theirs": remote_nnodes, "host": remote_name}
    return Diagnosis("bad-arguments", "nnodes-differ", "certain", arguments=arguments)
