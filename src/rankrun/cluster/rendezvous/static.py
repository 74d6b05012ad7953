"""The static backend: `--node-rank` is the rendezvous rank, and node 0 serves the worker store at the endpoint."""

import asyncio
import logging

from rankrun.cluster.endpoint import get_bind_host
from rankrun.cluster.protocol import AgentAddress, AgentInfo
from rankrun.cluster.rendezvous.handler import (
    FIRST_REQUEST_TIMEOUT_SECONDS,
    RendezvousHandler,
    RendezvousInfo,
    decode_address,
    encode_address,
)
from rankrun.host import network
from rankrun.model.diagnoses import Diagnosis, MessageArgument
from rankrun.rpc.protocol import RpcError, bind
from rankrun.services.rendezvous_api import LEADER_ADDRESS_KEY, RendezvousApi
from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)


class StaticRendezvousHandler(RendezvousHandler):
    _published_address = AgentAddress("", 0)

    async def wait_for_endpoint(self) -> None:
        if self.spec.node_rank != 0:  # node 0 opens the endpoint itself
            await super().wait_for_endpoint()

    async def join_round(self, agent: AgentInfo, expected_node_count: int, is_round_over: bool) -> RendezvousInfo:
        return RendezvousInfo(agent.rendezvous_rank, self.spec.max_nodes)

    def needs_new_round(self) -> bool:
        """Node 0 remains the leader. A follower fetches the address again, in case node 0 was replaced."""
        return bool(self.spec.node_rank)

    async def publish_leader_address(self, address: AgentAddress) -> None:
        self._published_address = address
        await self.open_worker_store()

    async def fetch_leader_address(self) -> AgentAddress:
        call = bind(RendezvousApi.fetch_static_leader_address, self.spec.host, self.spec.port)
        return decode_address(await self._call_service(call, FIRST_REQUEST_TIMEOUT_SECONDS))

    async def open_worker_store(self) -> int:
        keys = {LEADER_ADDRESS_KEY: encode_address(self._published_address)}
        return await self._worker_store.restart(get_bind_host(self.spec), self.spec.port, keys=keys)

    def get_worker_store_host(self, first_agent: AgentInfo) -> str:
        return self.spec.host

    def diagnose_rank_conflict(self, holder: AgentInfo) -> Diagnosis:
        arguments: dict[str, MessageArgument] = {"node_rank": holder.rendezvous_rank, "host": holder.name}
        return Diagnosis("bad-arguments", "node-rank-taken", "certain", arguments=arguments)

    async def wait_for_other_leader(self) -> AgentAddress:
        """Poll a remote endpoint: a second node 0 on another machine would otherwise wait for followers in vain."""
        if not await network.is_local_host(self.spec.host):
            while True:
                await asyncio.sleep(1)
                with log_and_suppress(logger, "fetch the leader's address", RpcError):
                    if not await network.probe_port(self.spec.host, self.spec.port):
                        address = await self.fetch_leader_address()
                        if address.token == self._published_address.token:  # the endpoint forwards to this agent
                            break
                        return address
        return await super().wait_for_other_leader()
