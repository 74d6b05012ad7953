"""This node's membership in a multi-node job: runs the rendezvous, then acts as the leader or as a follower."""

import asyncio
import logging
import os
import resource
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing
from hmac import compare_digest
from typing import NoReturn

from msgspec.structs import replace

from rankrun.cluster import endpoint
from rankrun.cluster.follower import Follower
from rankrun.cluster.leader import Leader
from rankrun.cluster.protocol import AgentAddress, AgentInfo, FollowerApi, HandshakeApi, RejectCommand
from rankrun.cluster.rendezvous import create_rendezvous_handler
from rankrun.cluster.store import StoreServer
from rankrun.host import network
from rankrun.model.attempts import AttemptResult, AttemptState, RankAssignment, RestartDecision
from rankrun.model.diagnoses import Message
from rankrun.model.events import ConsoleMessage, Event, NoticeIssued
from rankrun.model.spec import JobSpec
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.process.limits import raise_open_file_limit
from rankrun.recovery.policy import RestartPolicy
from rankrun.rpc.connection import Connection, start_tcp_server
from rankrun.rpc.protocol import RpcError, bind
from rankrun.rpc.subprocess_client import SubprocessClient
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.publisher import Publisher
from rankrun.utils.tasks import run_until_first

_HANDSHAKE_TIMEOUT_SECONDS = 10.0
_RESERVED_DESCRIPTOR_COUNT = 512
"""What the leader needs in addition to one descriptor for each follower."""
_LOOPBACK_HOST_NAME_CAUSE_IDS = ("network-interface", "rendezvous-unreachable", "peer-lost")
"""The failures that a host name which resolves to loopback can cause."""

logger = logging.getLogger(__name__)


class ClusterMembership:
    def __init__(
        self,
        spec: JobSpec,
        policy: RestartPolicy,
        attempt_monitor: AttemptMonitor,
        store: StoreServer,
        spawn_service: Callable[[], Awaitable[SubprocessClient]],
        events: Publisher[Event],
    ) -> None:
        self._spec = spec
        self._policy = policy
        self._attempt_monitor = attempt_monitor
        self._events = events
        self._rendezvous = create_rendezvous_handler(spec.rendezvous, store, spawn_service, events)
        self._info: AgentInfo | None = None
        """The part of this agent's description that is the same in every round."""
        self._preferred_node_rank = spec.rendezvous.node_rank
        self._leader_token = ""
        self._role: Leader | Follower | None = None
        self._rendezvous_task: asyncio.Task[None] | None = None
        self._is_evicted = False

    async def join(self, state: AttemptState, local_world_size: int) -> RankAssignment:
        """Return this node's ranks for the next attempt. The assignment's state can be later than `state`."""
        max_nodes = self._spec.rendezvous.max_nodes
        if self._info is None:
            self._rendezvous.deadline.reset()
            self._info = await self._start_servers(local_world_size)
            self._start_rendezvous(max_nodes, is_round_over=False)
        while True:
            if self._rendezvous_task:
                await self._rendezvous_task
            role = self._role
            assert role
            if isinstance(role, Follower):
                assignment = await role.join(state)
                is_round_over, expected_count = role.is_round_over, role.expected_node_count
            else:
                assignment = await run_until_first(role.join(state), self._detect_duplicate_leader(state))
                is_round_over, expected_count = True, 0
            if assignment:
                logger.info("Assigned node rank %d of %d", assignment.node_rank, assignment.node_count)
                self._preferred_node_rank = assignment.node_rank
                return assignment
            await asyncio.sleep(0.2)
            self._start_rendezvous(expected_count or max_nodes, is_round_over)

    async def monitor_attempt(self, assignment: RankAssignment, node: NodeMonitor) -> RestartDecision:
        role = self._role
        assert role
        decision = await role.monitor_attempt(assignment, node)
        self._rendezvous.deadline.reset()
        if "select-interface" not in assignment.state.remedies:
            await self._warn_about_loopback_host_name(decision.result)
        if decision.evicted_node_rank == assignment.node_rank:
            logger.info("This node is evicted from the job")
            self._is_evicted = True
            return RestartDecision(replace(decision.result, footer=Message("evicted_here")))
        if decision.expected_node_count and self._rendezvous.needs_new_round():
            # Start before the workers have stopped: a node that stops slowly must not miss the round.
            self._start_rendezvous(decision.expected_node_count, isinstance(role, Leader) or role.is_round_over)
            # Each side of a partition reports the other as unreachable. Only the side with the endpoint continues.
            diagnosis = decision.result.diagnosis
            if diagnosis and diagnosis.case == "node-unreachable" and await self._rendezvous.is_partitioned():
                logger.info("This node is partitioned from the rendezvous endpoint")
                return replace(decision, restart_message=Message("partitioned_here"))
        return decision

    def leave(self, state: AttemptState, result: AttemptResult) -> None:
        """Tell the other nodes that this agent received a signal."""
        logger.info("Leaving the job at attempt %d", state.attempt_index)
        if self._rendezvous_task:
            self._rendezvous_task.cancel()
        if self._role:
            self._role.leave(state, result)

    async def close(self, result: AttemptResult) -> None:
        """Close the connections. The leader also closes the rendezvous, unless the job may continue or be requeued."""
        if result.outcome == "succeeded" and not self._role:
            self._events.publish(NoticeIssued(Message("never_needed", {"id": self._spec.rendezvous.run_id})))
        elif self._is_evicted and self._rendezvous.hosts_store:
            self._events.publish(ConsoleMessage(Message("serving_rendezvous")))
            await self._rendezvous.wait_for_job_end()
        elif isinstance(self._role, Leader) and result.outcome != "terminated" and not self._is_evicted:
            await self._rendezvous.close()
        if self._role:
            self._role.close()
        await asyncio.sleep(0)  # lets the transports flush the last messages

    async def _start_servers(self, local_world_size: int) -> AgentInfo:
        """Listen for followers and start the rendezvous backend. Return this agent's description."""
        spec = self._spec.rendezvous
        if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < spec.max_nodes + _RESERVED_DESCRIPTOR_COUNT:
            raise_open_file_limit()
        listener = network.create_listener(endpoint.get_bind_host(spec), 0)
        await start_tcp_server(listener, self._handle_connection)
        await self._rendezvous.start()
        return AgentInfo(
            agent_id=secrets.token_hex(8),
            rendezvous_rank=spec.node_rank or 0,
            host_name=socket.gethostname(),
            address=AgentAddress("", listener.getsockname()[1]),
            run_id=spec.run_id,
            nnodes=spec.nnodes,
            local_world_size=local_world_size,
            role=self._spec.role,
            hosts_store=self._rendezvous.hosts_store,
        )

    async def _handle_connection(self, connection: Connection) -> None:
        if agent := await connection.receive_handshake(HandshakeApi.register, _HANDSHAKE_TIMEOUT_SECONDS):
            if isinstance(self._role, Leader) and compare_digest(agent.token.encode(), self._leader_token.encode()):
                await self._role.serve_follower(agent, connection)
            else:
                logger.info("Rejecting %s: this agent does not lead a round with its token", agent.name)
                connection.notify(bind(FollowerApi.enqueue_command, RejectCommand()))
        connection.close()

    def _start_rendezvous(self, expected_node_count: int, is_round_over: bool) -> None:
        logger.info(
            "Starting a rendezvous: expected_node_count=%d, is_round_over=%s", expected_node_count, is_round_over
        )
        if self._role:
            self._role.close()
        self._role = None
        self._rendezvous_task = asyncio.create_task(self._run_rendezvous(expected_node_count, is_round_over))

    async def _run_rendezvous(self, expected_node_count: int, is_round_over: bool) -> None:
        """Retry until this node has a role. Raises StartupError when the rendezvous deadline expires."""
        while not self._role:
            try:
                await self._acquire_role(expected_node_count, is_round_over)
            except RpcError as error:
                logger.info("The rendezvous failed and will be retried: %s", error)
                self._role = None
                reason = Message("backend_failed", {"address": self._rendezvous.endpoint, "reason": str(error)})
                self._rendezvous.deadline.report_wait(reason)
                await asyncio.sleep(1)

    async def _acquire_role(self, expected_node_count: int, is_round_over: bool) -> None:
        assert self._info
        rendezvous = self._rendezvous
        await rendezvous.wait_for_endpoint()
        address = replace(self._info.address, host=await endpoint.find_advertised_address(rendezvous.spec))
        info = replace(self._info, preferred_node_rank=self._preferred_node_rank, address=address)
        rank, node_count = await rendezvous.join_round(info, expected_node_count, is_round_over)
        logger.info(
            "Rendezvous rank %d of %d: this node is %s", rank, node_count, "a follower" if rank else "the leader"
        )
        info = replace(info, rendezvous_rank=rank)
        if rank:
            self._role = await self._create_follower(info, await rendezvous.fetch_leader_address())
        else:
            # The role is set first, because followers connect as soon as the address is published.
            self._leader_token = secrets.token_hex(16)
            self._role = Leader(info, node_count, rendezvous, self._policy, self._attempt_monitor)
            await rendezvous.publish_leader_address(replace(address, token=self._leader_token))

    async def _create_follower(self, info: AgentInfo, leader_address: AgentAddress) -> Follower:
        """Raises RpcError if `leader_address` does not accept a connection."""
        if network.is_loopback(leader_address.host):  # such a leader is on the endpoint's machine
            leader_address = replace(leader_address, host=self._spec.rendezvous.host)
        if failure := await network.probe_port(leader_address.host, leader_address.port):
            address = network.format_address(leader_address.host, leader_address.port)
            self._rendezvous.deadline.report_wait(Message("cannot_reach_leader", {"address": address}))
            raise RpcError(f"{address}: {failure.replace('_', ' ')}")
        open_store = self._rendezvous.open_worker_store
        return Follower(info, leader_address, self._policy, self._attempt_monitor, self._events, open_store)

    async def _detect_duplicate_leader(self, state: AttemptState) -> NoReturn:
        """Register with any other leader at the endpoint, whose rejection raises StartupError with the reason."""
        assert self._info
        while True:
            address = await self._rendezvous.wait_for_other_leader()
            logger.info("Another leader is at %s", address.host)
            with log_and_suppress(logger, "register with the other leader", RpcError):
                follower = await self._create_follower(self._info, address)
                with closing(follower):
                    await follower.join(state)

    async def _warn_about_loopback_host_name(self, result: AttemptResult) -> None:
        if not (result.diagnosis and result.diagnosis.id in _LOOPBACK_HOST_NAME_CAUSE_IDS):
            return
        if "GLOO_SOCKET_IFNAME" in os.environ or endpoint.get_bind_host(self._spec.rendezvous):
            return
        if await network.resolves_to_loopback(host_name := socket.gethostname()):
            self._events.publish(NoticeIssued(Message("host_name_is_loopback", {"host": host_name})))
