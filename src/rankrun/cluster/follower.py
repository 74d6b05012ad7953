"""The follower role: takes its ranks and each attempt's result from the leader, unless the leader is lost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from rankrun.cluster import failure_detector
from rankrun.cluster.failure_detector import Peer, PortProber
from rankrun.cluster.protocol import (
    NO_ATTEMPT,
    AgentAddress,
    AgentInfo,
    Command,
    EndCommand,
    FollowerApi,
    HandshakeApi,
    LeaderApi,
    RejectCommand,
    StartCommand,
)
from rankrun.host import network
from rankrun.model.attempts import (
    AttemptResult,
    AttemptState,
    NodeNotNeeded,
    RankAssignment,
    RestartDecision,
    StartupError,
)
from rankrun.model.diagnoses import Message
from rankrun.model.events import Event, JobEvent, NoticeIssued
from rankrun.model.failures import FailureCandidate
from rankrun.model.observations import NodeStatus, WorkerObservation
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.monitor.job_monitor import JobMonitor
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.recovery.policy import RestartPolicy
from rankrun.rpc.connection import Connection, connect_tcp
from rankrun.rpc.protocol import Call, bind
from rankrun.utils.publisher import Publisher
from rankrun.utils.tasks import get_loop_time, run_until_first

_T = TypeVar("_T")

_RECONNECT_INTERVAL_SECONDS = 0.3
_RECONNECT_TIMEOUT_SECONDS = 10.0
"""Applies between attempts. During an attempt, the failure detector decides."""
_DECISION_TIMEOUT_SECONDS = 20.0
"""For the leader's decision, counted from the failure of a local worker."""

logger = logging.getLogger(__name__)


class Follower(FollowerApi):
    def __init__(
        self,
        info: AgentInfo,
        leader_address: AgentAddress,
        policy: RestartPolicy,
        attempt_monitor: AttemptMonitor,
        events: Publisher[Event],
        open_store: Callable[[], Coroutine[Any, Any, int]],
        probe_port: PortProber = network.probe_port,
        connect: Callable[[str, int], Awaitable[Connection | None]] = connect_tcp,
    ) -> None:
        self.is_round_over = False
        """Every node has stopped its workers, or will. If False, torch's heartbeat timeout must end the round."""
        self.expected_node_count = 0
        """The size of the next rendezvous round, or 0 if the leader has not sent it."""
        self._info = replace(info, token=leader_address.token)
        self._leader_address = leader_address
        self._policy = policy
        self._attempt_monitor = attempt_monitor
        self._events = events
        self._open_store = open_store
        self._probe_port = probe_port
        self._connect = connect
        self._connection: Connection | None = None
        self._disconnect_time = get_loop_time()
        self._leader: Peer | None = None
        """Known from the first start command."""
        self._node: NodeMonitor | None = None
        self._workers_started = asyncio.Event()
        self._last_report: Call[None] | None = None
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._start_task(self._maintain_connection())

    async def join(self, state: AttemptState) -> RankAssignment | None:
        """Return this node's ranks for the next attempt, or None if a new rendezvous round is needed."""
        self._node = None
        self._workers_started.clear()
        self._send_report(bind(LeaderApi.report_ready, state))
        while command := await run_until_first(self._commands.get(), self._wait_for_reconnect_failure()):
            # A command that matches no case belongs to an earlier attempt, and was resent after a reconnection.
            match command:
                case StartCommand(assignment) if assignment.attempt_index >= state.attempt_index:
                    return self._accept_assignment(command)
                case EndCommand(_, decision) if not decision.restart_message:
                    result = decision.result
                    logger.info("The leader ended the job with exit code %d", result.exit_code)
                    raise StartupError(result.diagnosis, result.exit_code) if result.exit_code else NodeNotNeeded()
                case EndCommand(index, decision) if index == NO_ATTEMPT or index >= state.attempt_index:
                    logger.info("The leader ended the rendezvous round")
                    self.is_round_over, self.expected_node_count = True, decision.expected_node_count
                    break
                case RejectCommand(diagnosis):
                    logger.info(
                        "The leader rejected this node: %s", diagnosis.case if diagnosis else "not in its round"
                    )
                    if diagnosis:
                        raise StartupError(diagnosis, 2)
                    break
        return None

    async def monitor_attempt(self, assignment: RankAssignment, node: NodeMonitor) -> RestartDecision:
        """Report the status of `node` until the leader decides, is lost, or misses `_DECISION_TIMEOUT_SECONDS`."""
        assert self._leader
        self._node = node
        self._workers_started.set()
        reported_status: NodeStatus | None = None

        def report_status(_: None) -> None:
            nonlocal reported_status
            if self._node is node and node.status != reported_status:
                reported_status = node.status
                self._send_report(bind(LeaderApi.report_status, assignment.attempt_index, reported_status))

        # Reports continue until the next `join`: the leader may still be monitoring while these workers stop.
        node.status_changes.subscribe(report_status)
        report_status(None)
        return await run_until_first(
            self._wait_for_decision(assignment),
            self._wait_for_leader_loss(self._leader, assignment, node),
            self._decide_after_timeout(self._leader, assignment, node),
        )

    def leave(self, state: AttemptState, result: AttemptResult) -> None:
        self._send_report(bind(LeaderApi.report_departure, result))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._connection:
            self._connection.close()

    def enqueue_command(self, command: Command) -> None:
        self._commands.put_nowait(command)

    def publish_event(self, event: JobEvent) -> None:
        """Publish `event` locally. A notice is recreated, which gives it this node's timestamp."""
        self._events.publish(NoticeIssued(event.message, event.diagnosis) if isinstance(event, NoticeIssued) else event)

    async def collect_failures(self, extended_wait: bool) -> list[FailureCandidate]:
        return await self._start_task(self._query_node(lambda node: node.collect_failures(extended_wait)))

    async def collect_worker_states(self, history_length: int, dump_stacks: bool) -> list[WorkerObservation]:
        return await self._start_task(
            self._query_node(lambda node: node.collect_worker_states(history_length, dump_stacks))
        )

    async def open_store(self) -> int:
        return await self._start_task(self._open_store())

    def _start_task(self, coroutine: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Start a task that `close` cancels."""
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _query_node(self, query: Callable[[NodeMonitor], Awaitable[_T]]) -> _T:
        await self._workers_started.wait()  # a remote worker can fail before all local workers have started
        assert self._node
        return await query(self._node)

    def _send_report(self, report: Call[None]) -> None:
        """Send `report` now if connected, and again on each new connection until a later report replaces it."""
        self._last_report = report
        if self._connection:
            self._connection.notify(report)

    async def _maintain_connection(self) -> None:
        while True:
            if connection := await self._connect(self._leader_address.host, self._leader_address.port):
                self._connection = connection
                connection.notify(bind(HandshakeApi.register, self._info))
                if self._last_report:
                    connection.notify(self._last_report)
                await connection.serve(FollowerApi, self)
                logger.debug("The connection to the leader closed")
                self._connection, self._disconnect_time = None, get_loop_time()
            await asyncio.sleep(_RECONNECT_INTERVAL_SECONDS)

    def _accept_assignment(self, command: StartCommand) -> RankAssignment:
        self._leader = Peer(command.leader, range(*command.leader_rank_bounds))
        assignment, leader_host = command.assignment, self._leader_address.host
        if network.is_loopback(assignment.store_host) and not network.is_loopback(leader_host):
            # The leader shares a machine with the endpoint, whose address this node has already reached.
            return replace(assignment, store_host=leader_host)
        return assignment

    async def _wait_for_reconnect_failure(self) -> None:
        """Return when the leader's port refuses connections, or when `_RECONNECT_TIMEOUT_SECONDS` expires."""
        address = self._leader_address
        while self._connection or get_loop_time() - self._disconnect_time < _RECONNECT_TIMEOUT_SECONDS:
            await asyncio.sleep(_RECONNECT_INTERVAL_SECONDS)
            if not self._connection and await self._probe_port(address.host, address.port) == "refused":
                logger.info("The leader at %s has exited", address.host)
                self.is_round_over = self._leader is not None
                return
        logger.info("No connection to the leader at %s within %g s", address.host, _RECONNECT_TIMEOUT_SECONDS)

    async def _wait_for_decision(self, assignment: RankAssignment) -> RestartDecision:
        while True:
            match await self._commands.get():
                case EndCommand(index, decision) if index in (assignment.attempt_index, NO_ATTEMPT):
                    logger.info("The leader ended attempt %d: %s", assignment.attempt_index, decision.result.outcome)
                    self.is_round_over = True
                    return decision
                case RejectCommand():
                    logger.info("The other nodes declared this node lost and continued; rejoining")
                    decision = self._policy.decide_after_join(assignment.state, assignment.node_count)
                    return replace(decision, restart_message=Message("rejoining"))

    async def _wait_for_leader_loss(
        self, leader: Peer, assignment: RankAssignment, node: NodeMonitor
    ) -> RestartDecision:
        state, node_count = assignment.state, assignment.node_count
        # The leader may know itself by an address that this node cannot reach.
        peers = [Peer(replace(leader.agent, address=self._leader_address), leader.ranks)]
        is_fatal = leader.agent.hosts_store or not self._policy.can_continue_without(state, 1, node_count)
        while not (
            reason := await failure_detector.wait_for_node_loss(
                peers,
                lambda: self._connection is not None,
                node,
                self._probe_port,
                is_fatal=is_fatal,
                publish_notice=node.publish,
            )
        ):
            await asyncio.sleep(0.1)
        logger.info("Lost the leader %s: %s", peers[0].agent.name, reason)
        if reason == "node-silent" and node.status.finished:
            self._events.publish(NoticeIssued(failure_detector.describe_unresponsive_peers(peers)))
            return RestartDecision(AttemptResult("succeeded"))
        self.is_round_over = reason == "node-gone"
        return self._policy.decide(state, failure_detector.build_loss_result(reason, peers), node_count, 1)

    async def _decide_after_timeout(
        self, leader: Peer, assignment: RankAssignment, node: NodeMonitor
    ) -> RestartDecision:
        """Diagnose a local failure alone if the leader, though not lost, sends no decision."""
        while not node.status.failed:
            await asyncio.sleep(0.5)
        await asyncio.sleep(_DECISION_TIMEOUT_SECONDS)
        logger.info("No decision from the leader within %g s; deciding locally", _DECISION_TIMEOUT_SECONDS)
        result = await self._attempt_monitor.wait_for_result(JobMonitor([node], assignment.world_size))
        result = replace(result, footer=failure_detector.describe_unresponsive_peers([leader]))
        return self._policy.decide(assignment.state, result, assignment.node_count, 1)
