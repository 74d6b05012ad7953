"""The state, rank assignment and result of an attempt: one start of all the job's workers."""

from signal import SIGTERM, Signals
from typing import Literal

from msgspec import Struct

from rankrun.model.diagnoses import Diagnosis, Message
from rankrun.model.report import Outcome
from rankrun.utils.exit_codes import convert_signal_to_exit_code

Remedy = Literal[
    "halve-flag",
    "disable-p2p",
    "disable-p2p-and-ib",
    "disable-nvls",
    "disable-mnnvl",
    "select-interface",
    "expandable-segments",
    "raise-file-limit",
    "enable-launch-blocking",
    "disable-launch-blocking",
]

HANG_EXIT_CODE = 124


class AttemptState(Struct, frozen=True, omit_defaults=True):
    """What all nodes must agree on before an attempt starts."""

    attempt_index: int = 0
    """Counts every start, including those for a joining node or a remedy."""
    restart_count: int = 0
    """Counts toward `--max-restarts`."""
    remedies: tuple[Remedy, ...] = ()


class RankAssignment(Struct, frozen=True, kw_only=True):
    """One node's part of an attempt."""

    state: AttemptState
    node_count: int
    node_rank: int
    first_rank: int
    local_world_size: int
    world_size: int
    first_role_rank: int
    role_world_size: int
    store_host: str
    store_port: int
    uses_agent_store: bool
    """If False, rank 0 serves the store."""

    @property
    def attempt_index(self) -> int:
        return self.state.attempt_index

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.local_world_size)


class AttemptResult(Struct, frozen=True):
    """How an attempt ends. It is decided once for the whole job."""

    outcome: Outcome
    diagnosis: Diagnosis | None = None
    exit_code: int = 0
    stop_signal: int = SIGTERM.value
    """Sent to the workers that are still running."""
    footer: Message | None = None
    is_fatal: bool = False
    """No restart can help."""
    is_deadlock: bool = False


def build_termination_result(stop_signal: Signals) -> AttemptResult:
    diagnosis = Diagnosis("terminated", None, "certain", arguments={"signal": stop_signal.name})
    return AttemptResult("terminated", diagnosis, convert_signal_to_exit_code(stop_signal), stop_signal)


class RestartDecision(Struct, frozen=True, omit_defaults=True):
    """The result of an attempt, and whether another follows."""

    result: AttemptResult
    restart_message: Message | None = None
    """Announces the next attempt; None if the job ends."""
    restart_count: int = 0
    expected_node_count: int = 0
    """If not 0, the nodes must rendezvous again, and this many are expected."""
    evicted_node_rank: int | None = None
    remedy: Remedy | None = None

    def get_next_state(self, state: AttemptState) -> AttemptState:
        remedies = state.remedies
        if remedies[-1:] == ("enable-launch-blocking",):  # it slows training, so it applies to one attempt only
            remedies = (*remedies, "disable-launch-blocking")
        if self.remedy:
            remedies = (*remedies, self.remedy)
        return AttemptState(state.attempt_index + 1, self.restart_count, remedies)


class StartupError(Exception):
    """No attempt can be started, and the job fails."""

    def __init__(self, diagnosis: Diagnosis | None, exit_code: int = 1) -> None:
        self.result = AttemptResult("failed", diagnosis, exit_code, is_fatal=True)


class NodeNotNeeded(Exception):
    """The job has ended without this node, which therefore exits with code 0."""
