"""The records that a worker sends to its agent. `rankrun.worker` builds them as dicts with the same keys."""

from itertools import chain

from msgspec import Struct

from rankrun.model.exceptions import ExceptionInfo, Frame

Stack = tuple[Frame, ...]
"""Outermost first."""
Members = tuple[tuple[int, int, int], ...]
"""A group's global ranks, in group order, as the arguments of `range`."""


def expand_members(members: Members) -> list[int]:
    return list(chain.from_iterable(range(*arguments) for arguments in members))


class WorkerIdentity(Struct, frozen=True):
    """How a worker of another launcher identifies itself under `rankrun watch`."""

    rank: int
    world_size: int
    job_key: str
    """Distinguishes two jobs that one command starts."""
    argv: tuple[str, ...]


class Heartbeat(Struct, frozen=True):
    """A cheap progress check. The hashes are opaque: only a change is meaningful."""

    communication_hash: int
    stack_hash: int
    cpu_nanoseconds: int
    """The main thread's CPU time."""
    has_process_group: bool
    monitor_thread_id: int
    suppressed_errors: dict[str, str] = {}
    """The exceptions that rankrun's code in the worker has suppressed since the previous message, by action."""


class RaisedException(Struct, frozen=True, omit_defaults=True):
    exception: ExceptionInfo
    batch_sizes: dict[str, int] = {}


class ExitCall(Struct, frozen=True, omit_defaults=True):
    """A call of `destroy_process_group` or of an exit function."""

    time: float
    stack: Stack
    handled_exception: RaisedException | None = None
    code: int = 0
    message: str = ""
    immediate: bool = False
    """True for `os._exit`."""


class ThreadStack(Struct, frozen=True):
    stack: Stack
    daemon: bool


class RecordedCall(Struct, frozen=True, omit_defaults=True):
    """A collective with one call site and one set of tensor shapes."""

    group: str
    backend: str
    name: str
    inputs: tuple[tuple[int, ...], ...] = ()
    outputs: tuple[tuple[int, ...], ...] = ()
    dtype: str = ""
    stack: Stack = ()
    timeout_seconds: float = 0
    is_p2p: bool = False
    has_uneven_shapes: bool = False
    """Its input tensors, or its output tensors, differ in shape."""


class Operation(Struct, frozen=True, array_like=True, gc=False):
    call_index: int
    """An index into `FlightRecorderTrace.calls`."""
    sequence_number: int
    """Counts the group's collectives. Operations of different ranks are matched by this number alone."""
    done: bool
    """Also true for an operation that failed."""
    time: float = 0
    """When the worker issued it."""
    has_started: bool = False
    """Its kernel is running. Only the legacy NCCL backend records this, and only with collective timing enabled."""


class FlightRecorderTrace(Struct, frozen=True):
    """The most recent collectives, oldest first."""

    calls: tuple[RecordedCall, ...]
    operations: tuple[Operation, ...]


class P2PChannel(Struct, frozen=True, array_like=True):
    group: str
    is_send: bool
    peer: int | None
    """The rank within the group; None for a receive from any source."""
    tag: int


class P2POperation(Struct, frozen=True):
    """A send or receive that has not completed."""

    channel: P2PChannel
    sequence_number: int
    """Counts from 1 on each channel."""
    size: int
    timeout_seconds: float
    frame: Frame | None = None
    """The call site, where the Flight Recorder has it."""


class GroupInitialization(Struct, frozen=True, omit_defaults=True):
    group: str
    members: Members
    timeout_seconds: float
    rank: int
    """This worker's global rank."""
    backend: str = ""
    store_address: str = ""
    """Set while the worker is connecting to the store."""


class CurrentCall(Struct, frozen=True):
    """The NCCL call that the main thread is in. It is not in the trace while its communicator is being created."""

    group: str
    name: str
    peer: int | None
    """The rank within the group, for a send or a receive."""
    timeout_seconds: float
    has_communicator: bool
    """The group has at least one. Sends and receives create another for each peer."""


class StackSample(Struct, frozen=True):
    """A location at which the main thread was sampled during the last minute."""

    stack: Stack
    """The innermost user frame, then the innermost frame."""
    in_data_loader: bool
    has_pending_collective: bool
    counts: tuple[int, ...]
    """The number of occurrences in each of the profile's equal windows."""


class StackProfile(Struct, frozen=True):
    samples: tuple[StackSample, ...]
    samples_per_window: int
    min_progress_count: int
    """The minimum, over the windows, of the number of samples at which the collective counters had changed."""


class Snapshot(Struct, frozen=True, omit_defaults=True):
    time: float
    stack: Stack = ()
    """The main thread's stack."""
    current_expression: str = ""
    """The source of the expression that the main thread's innermost frame is evaluating."""
    threads: tuple[ThreadStack, ...] = ()
    uncaught_exception: RaisedException | None = None
    handled_exception: RaisedException | None = None
    exit_call: ExitCall | None = None
    destroy_call: ExitCall | None = None
    """The call that destroyed the default group."""
    is_final: bool = False
    """True for the snapshot sent at exit, after the script's `atexit` handlers."""
    working_directory: str = ""
    """Set only in the final snapshot."""
    rank: int | None = None
    """The rank according to torch; a script may choose one that differs from `RANK`."""
    has_process_group: bool = False
    backends: tuple[str, ...] = ()
    groups: dict[str, Members] = {}
    initializing_group: GroupInitialization | None = None
    is_destroying: bool = False
    """The default group is being destroyed."""
    current_call: CurrentCall | None = None
    busy_stream_count: int | None = None
    """The number of CUDA streams with unfinished work; None if unknown."""
    captured_groups: tuple[str, ...] = ()
    """The groups that have an operation in a CUDA graph."""
    root: int | None = None
    """The source or destination rank of the collective that the main thread is in."""
    loader_worker_pid: int | None = None
    """The DataLoader worker whose batch the main thread is waiting for."""
    trace: FlightRecorderTrace | None = None
    p2p_operations: tuple[P2POperation, ...] = ()
    p2p_counts: tuple[tuple[P2PChannel, int], ...] | None = ()
    """None if any operation was not counted."""
    profile: StackProfile | None = None
    suppressed_errors: dict[str, str] = {}
    """As in `Heartbeat`."""
