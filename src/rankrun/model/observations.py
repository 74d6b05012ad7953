"""The input of hang analysis: per-worker records, small enough to collect from thousands of workers."""

from typing import Literal

from msgspec import Struct

from rankrun.model.exceptions import Frame
from rankrun.model.snapshots import Members, Operation, P2PChannel, P2POperation, Stack

WorkerState = Literal["working", "waiting", "loading", "exiting", "debugging", "silent", "stopped", "unseen", "gone"]
"""`waiting`: blocked on other ranks. `loading`: blocked on a DataLoader. `silent`: holds the GIL, so its monitor
thread cannot respond. `unseen`: has no monitor thread. `gone`: has exited."""

INIT_BACKEND = "join"
"""Process group initialization is modeled as the group's first collective, on a pseudo-backend of this name."""
CONNECT_BACKEND = "connect"
"""The same, for the creation of an NCCL communicator inside the first collective of a group."""


class CollectiveCall(Struct, frozen=True, omit_defaults=True):
    """The properties of a collective call that must match across ranks, and its call site."""

    group: str
    backend: str
    name: str
    size: int | None = None
    """The element count; None if it may legally differ between ranks."""
    dtype: str = ""
    shape: str = ""
    root: int | None = None
    frame: Frame | None = None
    ddp_phase: Literal["", "forward", "backward"] = ""
    has_completed_before: bool = False
    """A call with the same stack has completed before, so the other ranks have issued it too."""
    timeout_seconds: float = 0

    @property
    def sequence_key(self) -> str:
        """The scope of sequence numbers: each group and backend counts its collectives separately."""
        return f"{self.group}/{self.backend}"


class LoopRange(Struct, frozen=True):
    file: str
    first_line: int
    last_line: int


class Hotspot(Struct, frozen=True, array_like=True):
    frame: Frame
    in_data_loader: bool
    time_fraction: float


class WaitProfile(Struct, frozen=True):
    """How a worker's main thread spent the last minute."""

    wait_fractions: tuple[float, ...]
    """For each time window, the fraction spent waiting for other ranks."""
    sample_count: int
    hotspots: tuple[Hotspot, ...]
    """The lines that account for most of the remaining time."""


class WorkerObservation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    rank: int
    state: WorkerState
    node_rank: int = 0
    progress_hash: int = 0
    """Changes whenever the worker makes progress."""
    idle_seconds: float = 0
    sleep_seconds: float = 0
    """Time since the main thread last used the CPU."""
    is_cpu_idle: bool = False
    """No other thread or descendant process is active."""
    is_blocked: bool = False
    """The worker is waiting for other ranks, and provably doing nothing else."""
    has_process_group: bool = False
    has_communicating_thread: bool = False
    """A thread other than the main thread could still issue a collective or P2P operation."""
    uses_nccl: bool = False
    is_in_gpu_wait: bool | None = None
    """The script is busy-waiting inside the GPU's driver or NCCL; None if its native code was not inspected."""
    is_serialized: bool = False
    """No NCCL operation of this worker, issued or not, can run before its pending ones complete."""
    has_left: bool = False
    """It is blocked while it destroys its NCCL groups or exits, and will issue no further operation."""
    captured_groups: tuple[str, ...] = ()
    """Sequence numbers are not comparable in these groups, because graph replays are not recorded."""
    frame: Frame | None = None
    stack: Stack = ()
    awaited_frame: Frame | None = None
    """The current frame of the DataLoader worker or thread that the main thread is waiting for."""
    loop: LoopRange | None = None
    pending_store_address: str = ""
    """The address of a store to which the worker has not connected yet."""
    calls: tuple[CollectiveCall, ...] = ()
    operations: tuple[Operation, ...] = ()
    """The most recent operations and the oldest pending ones. `call_index` is an index into `calls`."""
    last_sequence_numbers: dict[str, int] | None = None
    """By `CollectiveCall.sequence_key`; None if the Flight Recorder could not be read."""
    groups: dict[str, Members] = {}
    p2p_operations: tuple[P2POperation, ...] = ()
    """Peers are global ranks. NCCL operations have sequence number 0."""
    p2p_counts: tuple[tuple[P2PChannel, int], ...] | None = ()
    wait_profile: WaitProfile | None = None


class NodeStatus(Struct, frozen=True, omit_defaults=True):
    """The only state that a node pushes to the leader without a request."""

    failed: bool = False
    finished: bool = False
    blocked: bool = False
    """Every running worker on the node may be part of a deadlock."""
    stalled: bool = False
    """At least one worker has made no progress for longer than the stall threshold."""
