"""The RPC interfaces on an agent's Unix socket. `rankrun ps` imports this, so it must not import asyncio."""

from typing import Literal, Protocol

from rankrun.model.diagnoses import Language
from rankrun.model.overview import JobOverview
from rankrun.model.snapshots import Heartbeat, Snapshot, WorkerIdentity

TraceMode = Literal["never", "always", "if_safe"]
"""Whether a snapshot includes the Flight Recorder's trace. `if_safe` omits it if that could invalidate a CUDA graph
capture. `always` is for an idle worker, and also inspects its CUDA streams."""
DebuggerAction = Literal["step", "continue", "quit"]


class WorkerApi(Protocol):
    """Implemented by `worker.monitor_client.MonitorClient`."""

    def get_heartbeat(self) -> Heartbeat: ...

    def get_snapshot(self, trace_mode: TraceMode) -> Snapshot: ...


class AgentApi(Protocol):
    """A connection serves one client: a worker's monitor thread, one debugger prompt, or `rankrun ps`."""

    def register_worker(self, token: str) -> None:
        """The first message of a worker that the agent has started."""

    def register_external_worker(self, identity: WorkerIdentity) -> None:
        """The first message of a worker under `rankrun watch`."""

    def report_final_snapshot(self, snapshot: Snapshot) -> None: ...

    def report_monitor_failure(self, reason: str) -> None:
        """The monitor thread has stopped because of an unexpected exception."""

    async def acquire_terminal(self, token: str, is_post_mortem: bool) -> None:
        """Return once the debugger may use the terminal. The agent refuses by closing the connection."""

    def release_terminal(self, action: DebuggerAction) -> None:
        """The agent closes the connection once the worker may proceed."""

    async def get_overview(self, lang: Language) -> JobOverview | None:
        """Return None if the job has ended."""
