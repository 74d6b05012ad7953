"""The state of each worker when an attempt fails, captured before the agent sends any signal."""

from enum import IntEnum

from msgspec import Struct

from rankrun.model.diagnoses import Diagnosis
from rankrun.model.exceptions import ExceptionInfo
from rankrun.model.snapshots import Snapshot


class WorkerExitInfo(Struct, frozen=True, kw_only=True):
    rank: int
    time: float
    """The exit time, or the current time if the worker is still running."""
    exit_code: int | None = None
    """-N if the worker was killed by signal N; None while it is running."""
    snapshot: Snapshot | None = None
    fatal_dump: str = ""
    output_tail: str = ""
    """The worker's output during its last few seconds."""
    watchdog_output: str = ""
    """The errors of torch's NCCL watchdog, if it has aborted the worker or is going to."""


class FailurePriority(IntEnum):
    """The candidate with the lowest value is the root cause, regardless of which worker exited first."""

    FAILED = 0
    """The worker terminated with its own exception, a signal, or a nonzero exit code."""
    FAILING = 1
    """The worker is cleaning up after an exception, or caught one and exited with code 0."""
    EXITED = 2
    """The worker finished or destroyed its process group."""
    PRINTED_TRACEBACK = 3
    """The worker is still running, and recently printed a traceback."""
    SECONDARY = 4
    """The worker's error only reports that a peer disconnected or timed out."""


class FailureCandidate(Struct, frozen=True, omit_defaults=True):
    """A possible root cause: the failure of one rank, or of several ranks that failed the same way."""

    priority: FailurePriority
    diagnosis: Diagnosis
    time: float
    exit_code: int = 1
    """The agent's exit code if this is the root cause."""
    collective_count: int = 0
    """Collectives issued on the default group. Unlike `time`, this is comparable across hosts."""
    unprinted_exception: ExceptionInfo | None = None
    """An exception whose traceback the worker has not printed yet."""
