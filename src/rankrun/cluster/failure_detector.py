"""Decides when a disconnected node is lost. A closed agent connection alone never stops workers that make progress."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from signal import Signals
from typing import Literal, NamedTuple, Protocol

from msgspec.structs import replace

from rankrun.cluster.protocol import AgentInfo
from rankrun.host.network import ConnectFailure
from rankrun.model.attempts import AttemptResult
from rankrun.model.diagnoses import Diagnosis, Message, MessageArgument
from rankrun.model.events import NoticeIssued
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.utils.formatting import format_names
from rankrun.utils.tasks import get_loop_time

NodeLossReason = Literal["node-gone", "node-unreachable", "node-silent"]
"""The peer's agent has exited; its machine does not respond; its machine responds, but its agent does not."""

_POLL_INTERVAL_SECONDS = 0.1
_PROBE_INTERVAL_SECONDS = 1.0
_PROBE_TIMEOUT_SECONDS = 1.5
_UNRESPONSIVE_TIMEOUT_SECONDS = 15.0
"""For a peer whose machine responds, counted from when the local workers failed or finished."""
_PARTITION_TIMEOUT_SECONDS = 120.0
"""For a partition that would end the job: the workers' own connections can survive one."""

logger = logging.getLogger(__name__)


class PortProber(Protocol):
    """The signature of `host.network.probe_port`."""

    def __call__(self, host: str, port: int, timeout_seconds: float = ..., /) -> Awaitable[ConnectFailure | None]: ...


class Peer(NamedTuple):
    agent: AgentInfo
    ranks: range


async def wait_for_node_loss(
    peers: Sequence[Peer],
    is_connected: Callable[[], bool],
    node: NodeMonitor,
    probe_port: PortProber,
    *,
    is_fatal: bool,
    publish_notice: Callable[[NoticeIssued], None],
) -> NodeLossReason | None:
    """Probe the first of the disconnected `peers`. Return why it is lost, or None once `is_connected()` is true.

    Probes are sent only while the local `node` is obstructed. If the loss `is_fatal` to the job, a partition is
    reported through `publish_notice`, and tolerated for `_PARTITION_TIMEOUT_SECONDS`.
    """
    address = peers[0].agent.address
    start_time, workers_end_time, has_notified = get_loop_time(), None, False
    while not is_connected():
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if not node.is_obstructed:
            continue
        have_workers_ended = node.status.failed or node.status.finished
        if have_workers_ended and workers_end_time is None:
            workers_end_time = get_loop_time()
        # The adjacent port distinguishes a partitioned machine from a firewall rule that blocks only the agent's port.
        agent_failure, adjacent_failure = await asyncio.gather(
            *(probe_port(address.host, port, _PROBE_TIMEOUT_SECONDS) for port in (address.port, address.port ^ 1))
        )
        if is_connected():
            break
        if agent_failure == "refused":
            return "node-gone"
        if agent_failure and adjacent_failure not in (None, "refused") and node.is_obstructed:
            if have_workers_ended or not is_fatal or get_loop_time() - start_time > _PARTITION_TIMEOUT_SECONDS:
                return "node-unreachable"
            if not has_notified:
                has_notified = True
                logger.info("%s is unreachable; waiting for the network to recover", peers[0].agent.name)
                message = Message("waiting_for_network", {"seconds": round(_PARTITION_TIMEOUT_SECONDS)})
                publish_notice(NoticeIssued(message, build_loss_result("node-unreachable", peers).diagnosis))
        elif workers_end_time is not None and get_loop_time() - workers_end_time > _UNRESPONSIVE_TIMEOUT_SECONDS:
            return "node-silent"
        await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
    return None


def build_loss_result(reason: NodeLossReason, peers: Sequence[Peer]) -> AttemptResult:
    names = tuple(peer.agent.name for peer in peers)
    ranks = tuple(rank for peer in peers for rank in peer.ranks)
    # The machine of a silent node responds, so its store may still work.
    details = () if reason == "node-silent" else _describe_lost_stores([peer.agent for peer in peers])
    arguments: dict[str, MessageArgument] = {"host": format_names(names, 3)}
    diagnosis = Diagnosis("peer-lost", reason, "certain", ranks, arguments=arguments, details=details, hosts=names)
    return AttemptResult("failed", diagnosis, 1, is_fatal=bool(details))


def build_departure_result(agent: AgentInfo, result: AttemptResult) -> AttemptResult:
    """Convert the `result` of an agent that received a signal into the result for the other nodes."""
    arguments: dict[str, MessageArgument] = {"host": agent.name, "signal": Signals(result.stop_signal).name}
    details = _describe_lost_stores([agent])
    diagnosis = Diagnosis(
        "terminated", "node-signalled", "certain", arguments=arguments, details=details, hosts=(agent.name,)
    )
    return replace(result, diagnosis=diagnosis, is_fatal=agent.hosts_store)


def describe_unresponsive_peers(peers: Sequence[Peer]) -> Message:
    return Message("nodes_unresponsive", {"hosts": format_names([peer.agent.name for peer in peers])})


def _describe_lost_stores(agents: Sequence[AgentInfo]) -> tuple[Message, ...]:
    return tuple(Message("store_host_lost", {"host": agent.name}) for agent in agents if agent.hosts_store)
