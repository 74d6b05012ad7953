"""The RPC interfaces of the service process. The agent imports these, and never their implementations."""

from typing import Any, Protocol

from rankrun.rpc.protocol import FileDescriptor


class AgentServiceApi(Protocol):
    """The parts of a launch that need torch."""

    def open_store(self, listener: FileDescriptor, host: str, port: int, keys: dict[str, str]) -> None:
        """Serve a new TCPStore on `listener`, initialized with `keys`."""

    def close_store(self) -> None: ...

    def count_devices(self, kind: str) -> int:
        """Resolve a value of `--nproc-per-node`, such as "gpu" or "auto"."""

    def get_cpus_near_gpus(self, mode: str, gpu_count: int) -> list[list[int]]:
        """Return the CPUs that `--numa-binding mode` selects for each GPU."""

    def plan_logs(self, plugin: str, settings: dict[str, Any], variables: list[dict[str, str]]) -> dict[str, Any]:
        """Return the `LogsDest` of a `torchrun.logs_specs` plugin, and the worker `variables` as it changed them."""

    def start_timer_server(self, path: str, run_id: str) -> None:
        """Start torch's `FileTimerServer`, unless it is running."""
