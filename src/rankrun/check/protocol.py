"""The RPC interfaces between the nodes of a check. Every node, including the leader's, is a follower of the leader.

Both ends send keepalives and serve with an idle timeout: the kernel acknowledges TCP segments for a frozen process,
so the other nodes would otherwise wait for it indefinitely.
"""

from typing import Protocol

from msgspec import Struct

from rankrun.check.all_reduce import AllReduceGroup
from rankrun.host.network import ConnectFailure
from rankrun.model.checks import CheckConfig, CheckResult
from rankrun.rpc.connection import TCP_TIMEOUT_SECONDS
from rankrun.services.check_interface import AllReduceResult


class NodeInfo(Struct, frozen=True):
    hostname: str
    address: str
    node_rank: int | None
    """None unless the rendezvous backend is static."""
    nnodes: str


class NodeReport(Struct, frozen=True):
    """The outcome of one node's local checks."""

    results: tuple[CheckResult, ...]
    versions: dict[str, str]
    """By component. These should be equal on all nodes."""
    backends: tuple[str, ...]
    """The backends on which the node can run an all-reduce."""
    gpu_count: int
    """The number of GPUs that an NCCL all-reduce uses on the node."""


class Handshake(Protocol):
    """The first notification in each direction."""

    def announce_version(self, version: str) -> None:
        """From the leader. It sends first, so that a follower never writes to the store of a running job."""

    def register_node(self, node: NodeInfo) -> None:
        """From the follower, once it has received the leader's version."""


class FollowerApi(Protocol):
    """The leader's requests, of which at most one is pending for each follower."""

    async def get_node_report(self) -> NodeReport: ...

    def open_listener(self) -> int:
        """Listen on a free port, and return it. The listener stays open until the next call."""

    async def probe_ports(self, addresses: list[tuple[str, int]]) -> list[ConnectFailure | None]:
        """Return why the connection to each address failed, or None where it succeeded."""

    async def run_all_reduce(self, group: AllReduceGroup, override_index: int) -> AllReduceResult:
        """Run with `NCCL_OVERRIDES[override_index]`. Rank 0 serves the store on the open listener."""

    def deliver_results(self, results: list[CheckResult]) -> None:
        """The last request: the results of the multi-node checks."""


def get_idle_timeout(config: CheckConfig) -> float:
    return max(config.timeout_seconds, TCP_TIMEOUT_SECONDS)
