"""An agent's response to `rankrun ps`. It is a released format, specified in docs/watching.md."""

from msgspec import Struct, field

from rankrun.model.exceptions import Frame
from rankrun.model.observations import WorkerState
from rankrun.model.report import Cause, RunInfo
from rankrun.model.snapshots import Stack


class LastCollective(Struct, frozen=True):
    name: str
    sequence_number: int = field(name="number")
    age_seconds: float = field(name="age")
    """Time since the worker issued the collective."""
    finished: bool


class GpuUsage(Struct, frozen=True):
    index: int
    memory: int | None


class WorkerOverview(Struct, frozen=True):
    rank: int
    pid: int
    state: WorkerState
    exit_code: int | None = field(name="status")
    idle_seconds: float = field(name="still_for")
    location: Frame | None
    stack: Stack
    threads: tuple[Stack, ...]
    """The stacks of all threads except the main thread."""
    collective: LastCollective | None
    memory: int
    gpus: tuple[GpuUsage, ...] = ()


class JobOverview(Struct, frozen=True):
    run: RunInfo
    attempt: int | None = None
    """The current attempt's index; None until the first attempt starts."""
    age_seconds: float = field(default=0, name="age")
    """Time since the current attempt started."""
    world_size: int = 0
    ranks: tuple[WorkerOverview, ...] = ()
    """The workers on this node."""
    hang: Cause | None = field(default=None, name="stuck")
    straggler: Cause | None = field(default=None, name="slow")
    last_notice: str = field(default="", name="waiting")
    """The agent's latest notice; set only while no worker is running."""
