"""The job configuration, parsed from the command line."""

from typing import Literal

from msgspec import Struct

from rankrun.model.diagnoses import Language, Message

STDOUT, STDERR = 1, 2
"""File descriptor numbers, which are also the bit flags of `--redirects` and `--tee`."""


class UsageError(Exception):
    """The command line is invalid. The message is a single line that is shown to the user."""


class StreamSelection(Struct, frozen=True):
    """The value of `--redirects` or `--tee`."""

    default: int = 0
    by_local_rank: dict[int, int] = {}

    def get_streams(self, local_rank: int) -> int:
        return self.by_local_rank.get(local_rank, self.default)

    @property
    def choices(self) -> set[int]:
        return {self.default, *self.by_local_rank.values()}


class LogSpec(Struct, frozen=True, kw_only=True):
    directory: str | None
    redirects: StreamSelection
    tee: StreamSelection
    console_ranks: frozenset[int]
    """The local ranks whose output goes to the console; empty means all."""
    duplicate_filters: dict[int, tuple[str, ...]]
    """Keyed by file descriptor."""
    plugin: str | None
    event_handler: str
    prefix: str | None = None


class RendezvousSpec(Struct, frozen=True, kw_only=True):
    min_nodes: int
    max_nodes: int
    backend: str
    host: str
    port: int
    """0 selects a free port."""
    run_id: str
    settings: dict[str, str]
    node_rank: int | None
    """Binding for the static backend; only an ordering hint for the others."""
    local_address: str | None
    raw_endpoint: str
    """The unparsed `--rdzv-endpoint`: a backend plugin or a file store defines its own syntax."""

    @property
    def nnodes(self) -> str:
        return str(self.max_nodes) if self.min_nodes == self.max_nodes else f"{self.min_nodes}:{self.max_nodes}"


def get_timeout_key(backend: str) -> str:
    """Return the `--rdzv-conf` key that sets the rendezvous timeout of `backend`."""
    return "timeout" if backend in ("static", "etcd") else "join_timeout"


class MonitorConfig(Struct, frozen=True, kw_only=True):
    """The settings for monitoring a job, whether rankrun or another launcher starts its workers."""

    command: tuple[str, ...]
    """The original command line, which is stored in the report."""
    script: str
    arguments: tuple[str, ...]
    as_module: bool = False
    no_python: bool
    monitor_interval: float = 0
    report_path: str | None
    stall_notice_seconds: float
    hang_timeout_seconds: float | None
    lang: Language

    @property
    def min_stall_seconds(self) -> float:
        return min(self.stall_notice_seconds, self.hang_timeout_seconds or self.stall_notice_seconds)


class JobSpec(MonitorConfig, frozen=True, kw_only=True):
    run_path: bool
    start_method: str
    nproc_per_node: int | str
    """A worker count, or the type of device to count."""
    role: str
    rendezvous: RendezvousSpec
    logs: LogSpec
    max_restarts: int
    numa_binding: str | None
    signals: tuple[str, ...]
    shutdown_timeout: float
    virtual_local_rank: bool
    warm_start: bool
    backend: str | None = None
    share_gpus: bool = False
    shared_gpu_count: int = 0
    """If nonzero, this many GPUs are assigned to the workers round-robin."""
    nccl_host_scope: Literal["rank", "node"] | None = None
    """What gets its own NCCL_HOSTID. NCCL accepts two ranks on one GPU only if their host ids differ."""
    shrink_on_oom: str | None = None
    auto_fix: bool = False
    pdb: bool = False
    unused_flag_notices: tuple[Message, ...]
    """One message for each specified flag that has no effect on this job."""

    @property
    def can_retry_without_restart(self) -> bool:
        """Whether another attempt is possible after `max_restarts` is exhausted."""
        return self.rendezvous.min_nodes < self.rendezvous.max_nodes or self.auto_fix or bool(self.shrink_on_oom)
