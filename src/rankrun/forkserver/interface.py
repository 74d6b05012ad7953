"""The RPC interface of the fork server. The agent imports this, and never the implementation."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from rankrun.rpc.protocol import FileDescriptor, JsonObject


class PreloadResult(NamedTuple):
    unsafe_reason: str
    """Why a worker could detect that the steps ran before the fork. Empty if the steps are safe."""
    log_messages: list[str]
    """The errors that the fork server suppressed, and the side effects that it allowed."""


class ForkServerApi(Protocol):
    """After an error response, the state of the fork server is undefined, and the caller must kill it."""

    def preload(
        self, steps: Sequence[Sequence[str]], forbidden_variables: list[str], project_path: list[str], is_optional: bool
    ) -> PreloadResult:
        """Run `steps`, and check their side effects. Each step has one of these forms:

            ["import", module, *members]        ["set", variable, value]
            ["default", variable, value]        ["ignore", message, category, module]  (a warning filter)

        No import may read or set one of `forbidden_variables`, whose values will differ in a worker, or depend on a
        module that `project_path`, the worker's additions to `sys.path`, would provide. Unsafe steps are rolled back
        if `is_optional`; otherwise the fork server must not be used again.
        """

    def fork_worker(
        self,
        stdout: FileDescriptor,
        stderr: FileDescriptor,
        start_pipe: FileDescriptor,
        worker_environment: dict[str, str],
        arguments: list[str] | None,
        bootstrap_config: JsonObject,
    ) -> int:
        """Fork a worker, and return its PID. It is a child of the agent, and leads its own session.

        The worker waits for one byte on `start_pipe`, and exits if the pipe is closed first. `arguments` replaces
        `sys.argv[1:]` unless it is None.
        """

    def fork_service(self, service_channel: FileDescriptor) -> int:
        """Fork a process that serves `AgentServiceApi` on `service_channel`, and return its PID."""
