"""The leader's proxy for one follower."""

import logging
from collections.abc import Callable
from typing import TypeVar

from rankrun.cluster.failure_detector import Peer
from rankrun.cluster.protocol import NO_ATTEMPT, AgentInfo, EndCommand, FollowerApi, LeaderApi, StartCommand
from rankrun.model.attempts import AttemptResult, AttemptState
from rankrun.model.events import JobEvent
from rankrun.model.failures import FailureCandidate
from rankrun.model.observations import NodeStatus, WorkerObservation
from rankrun.rpc.connection import Connection
from rankrun.rpc.protocol import Call, RpcError, bind
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.publisher import Publisher

_R = TypeVar("_R")

_COLLECT_FAILURES_TIMEOUT_SECONDS = 2.0
_COLLECT_STATES_TIMEOUT_SECONDS = 6.0
_OPEN_STORE_TIMEOUT_SECONDS = 60.0

logger = logging.getLogger(__name__)


class RemoteAgent(LeaderApi):
    """Serves one follower's calls across reconnections, and presents that follower as a `MonitoredNode`."""

    def __init__(self, info: AgentInfo, on_membership_change: Callable[[], None]) -> None:
        """`on_membership_change` is called when the follower connects, disconnects, becomes ready or leaves."""
        self.info = info
        self.ranks = range(0)
        self.ready_state: AttemptState | None = None
        self.departure_result: AttemptResult | None = None
        self.is_responsive = True
        """False from an unanswered request until the follower's next message."""
        self.status_changes: Publisher[None] = Publisher()
        self._on_membership_change = on_membership_change
        self._connection: Connection | None = None
        self._status = NodeStatus()
        self._last_command: StartCommand | EndCommand | None = None

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    @property
    def is_present(self) -> bool:
        return self.is_connected and self.departure_result is None

    @property
    def peer(self) -> Peer:
        return Peer(self.info, self.ranks)

    @property
    def status(self) -> NodeStatus:
        """While the follower is disconnected, only `failed` and `finished` are known to be still true."""
        return self._status if self.is_connected else NodeStatus(self._status.failed, self._status.finished)

    async def serve_connection(self, connection: Connection) -> None:
        """Replace any earlier connection, resend the last command, and return when `connection` closes."""
        self.close()
        self._connection = connection
        if self._last_command:
            self._notify_follower(bind(FollowerApi.enqueue_command, self._last_command))
        self._on_membership_change()
        await connection.serve(LeaderApi, self, on_message=self._mark_responsive)
        if self._connection is connection:
            logger.info("Follower %s disconnected", self.info.name)
            self.close()
            self._on_membership_change()

    def send_command(self, command: StartCommand | EndCommand) -> None:
        if isinstance(command, StartCommand):
            self.ranks, self._status = command.assignment.ranks, NodeStatus()
            self.ready_state, self.is_responsive = None, True
        self._last_command = command
        self._notify_follower(bind(FollowerApi.enqueue_command, command))

    def publish(self, event: JobEvent) -> None:
        self._notify_follower(bind(FollowerApi.publish_event, event))

    async def collect_failures(self, extended_wait: bool) -> list[FailureCandidate]:
        call = bind(FollowerApi.collect_failures, extended_wait)
        return await self._send_request(call, _COLLECT_FAILURES_TIMEOUT_SECONDS) or []

    async def collect_worker_states(self, history_length: int, dump_stacks: bool) -> list[WorkerObservation]:
        call = bind(FollowerApi.collect_worker_states, history_length, dump_stacks)
        observations = await self._send_request(call, _COLLECT_STATES_TIMEOUT_SECONDS)
        if observations is None:
            return [WorkerObservation(rank=rank, state="unseen") for rank in self.ranks]
        return observations

    async def open_store(self) -> int | None:
        """Return the port of a new worker store on the follower, or None if it does not respond."""
        return await self._send_request(bind(FollowerApi.open_store), _OPEN_STORE_TIMEOUT_SECONDS)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def report_ready(self, state: AttemptState) -> None:
        # The follower may abandon the running attempt before the leader does. A report for the running attempt
        # itself was resent on a new connection, before the follower received the start command.
        if state.attempt_index > self._get_running_attempt_index():
            self.ready_state = state
            self._on_membership_change()

    def report_status(self, attempt_index: int, status: NodeStatus) -> None:
        if attempt_index == self._get_running_attempt_index():
            self._status = status
            self.status_changes.publish(None)

    def report_departure(self, result: AttemptResult) -> None:
        logger.info("Follower %s is leaving on signal %d", self.info.name, result.stop_signal)
        self.departure_result = result
        self._on_membership_change()

    def _get_running_attempt_index(self) -> int:
        command = self._last_command
        return command.assignment.attempt_index if isinstance(command, StartCommand) else NO_ATTEMPT

    def _mark_responsive(self) -> None:
        self.is_responsive = True

    def _notify_follower(self, call: Call[object]) -> None:
        if self._connection:
            self._connection.notify(call)

    async def _send_request(self, call: Call[_R], timeout_seconds: float) -> _R | None:
        """Return the result of `call`, or None without a response.

        A request to an unresponsive follower is sent but not waited for, so that it delays the leader only once.
        Its late response marks the follower as responsive again.
        """
        result = None
        if self._connection:
            with log_and_suppress(logger, f"call {call.method.__name__} on {self.info.name}", RpcError):
                result = await self._connection.request(call, timeout_seconds if self.is_responsive else 0)
        self.is_responsive = result is not None
        return result
