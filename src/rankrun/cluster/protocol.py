"""The RPC interfaces between the leader and its followers, and the records that they carry.

A follower connects to the leader, calls `HandshakeApi.register`, and then serves `FollowerApi` on that connection.
After a reconnection, the follower resends its last `LeaderApi` call and the leader resends its last command.
"""

from typing import Protocol

from msgspec import Struct

from rankrun.model.attempts import AttemptResult, AttemptState, RankAssignment, RestartDecision
from rankrun.model.diagnoses import Diagnosis
from rankrun.model.events import JobEvent
from rankrun.model.failures import FailureCandidate
from rankrun.model.observations import NodeStatus, WorkerObservation

PROTOCOL_VERSION = 2
NO_ATTEMPT = -1
"""The attempt index of an `EndCommand` that was sent before ranks were assigned."""


class AgentAddress(Struct, frozen=True):
    """Where an agent listens. The leader publishes its own in the rendezvous store."""

    host: str
    port: int
    token: str = ""
    """The secret that a follower must present to the leader."""


class AgentInfo(Struct, frozen=True, kw_only=True):
    protocol_version: int = PROTOCOL_VERSION
    token: str = ""
    """From a follower, the token of the leader's address."""
    agent_id: str
    """Distinguishes an agent that reconnects from another that claims the same `rendezvous_rank`."""
    rendezvous_rank: int
    """0 for the leader."""
    preferred_node_rank: int | None = None
    """The node rank in the previous attempt, or else the one that the scheduler assigned."""
    host_name: str
    address: AgentAddress
    run_id: str
    nnodes: str
    local_world_size: int
    role: str
    hosts_store: bool = False
    """The agent serves the c10d rendezvous store, so the job cannot continue without it."""

    @property
    def name(self) -> str:
        return self.host_name if self.host_name == self.address.host else f"{self.host_name} ({self.address.host})"


class StartCommand(Struct, frozen=True, tag=True):
    assignment: RankAssignment
    leader: AgentInfo
    leader_rank_bounds: tuple[int, int]
    """The start and stop of the leader's range of global ranks."""


class EndCommand(Struct, frozen=True, tag=True):
    attempt_index: int
    decision: RestartDecision


class RejectCommand(Struct, frozen=True, tag=True):
    diagnosis: Diagnosis | None = None
    """None if the agent may join a later rendezvous round."""


Command = StartCommand | EndCommand | RejectCommand


class HandshakeApi(Protocol):
    def register(self, agent: AgentInfo) -> None:
        """Identify the follower. This is the first message of each connection."""


class LeaderApi(Protocol):
    def report_ready(self, state: AttemptState) -> None:
        """Report that the previous attempt's workers have exited, and that the follower can start `state`."""

    def report_status(self, attempt_index: int, status: NodeStatus) -> None: ...

    def report_departure(self, result: AttemptResult) -> None:
        """Report that the follower leaves the job because it received a signal."""


class FollowerApi(Protocol):
    def enqueue_command(self, command: Command) -> None: ...

    def publish_event(self, event: JobEvent) -> None: ...

    async def collect_failures(self, extended_wait: bool) -> list[FailureCandidate]: ...

    async def collect_worker_states(self, history_length: int, dump_stacks: bool) -> list[WorkerObservation]: ...

    async def open_store(self) -> int:
        """Start the worker store for the next attempt, and return its port."""
