"""One node's part in the multi-node checks: it connects to the leader and serves the leader's requests."""

import asyncio
import logging
import socket
from collections.abc import Awaitable

from rankrun.check import discovery
from rankrun.check.all_reduce import NCCL_OVERRIDES, AllReduceGroup
from rankrun.check.protocol import FollowerApi, Handshake, NodeInfo, NodeReport, get_idle_timeout
from rankrun.check.service_client import CheckServiceClient
from rankrun.cluster import endpoint
from rankrun.host import network
from rankrun.model.checks import CheckConfig, CheckResult, make_failure, make_skip
from rankrun.rpc.connection import Connection
from rankrun.rpc.protocol import bind
from rankrun.services.check_interface import AllReduceResult

_PROBE_ATTEMPT_COUNT = 3
_PROBE_TIMEOUT_SECONDS = 1.5

logger = logging.getLogger(__name__)


async def run_cluster_checks(
    config: CheckConfig, service: CheckServiceClient, pending_report: Awaitable[NodeReport]
) -> list[CheckResult]:
    """Check the rendezvous endpoint and, for a multi-node job, the nodes against each other."""
    rendezvous = config.spec.rendezvous
    if rendezvous.max_nodes == 1:
        return await discovery.check_single_node_port(rendezvous)
    if not endpoint.is_network_endpoint(rendezvous):
        return [make_skip("nodes", "other_backend")]
    uses_etcd = rendezvous.backend.startswith("etcd")
    leader_discovery = discovery.EtcdLeaderDiscovery(config) if uses_etcd else discovery.LeaderDiscovery(config)
    try:
        connection, endpoint_result = await leader_discovery.connect_to_leader()
    except discovery.EndpointError as error:
        logger.info("Cannot join the multi-node check: %s", error.result)
        return [error.result]
    results = await _Follower(config, service, pending_report).serve_leader(connection)
    if leader_discovery.leader_task:
        await leader_discovery.leader_task
    return [endpoint_result, *(results or [make_failure("nodes", "leader_lost")])]


class _Follower(FollowerApi):
    def __init__(self, config: CheckConfig, service: CheckServiceClient, pending_report: Awaitable[NodeReport]) -> None:
        self._config = config
        self._service = service
        self._pending_report = pending_report
        self._listener: socket.socket | None = None
        self._results: list[CheckResult] = []

    async def serve_leader(self, connection: Connection) -> list[CheckResult]:
        """Serve requests until `connection` closes. Returns the leader's results, or [] if it delivered none."""
        rendezvous = self._config.spec.rendezvous
        node_rank = rendezvous.node_rank if rendezvous.backend == "static" else None
        address = await discovery.find_public_address(rendezvous)
        node = NodeInfo(socket.gethostname(), address, node_rank, rendezvous.nnodes)
        connection.notify(bind(Handshake.register_node, node))
        connection.start_keepalive()
        try:
            await connection.serve(FollowerApi, self, get_idle_timeout(self._config))
        finally:
            self._close_listener()
        return self._results

    async def get_node_report(self) -> NodeReport:
        return await self._pending_report

    def open_listener(self) -> int:
        self._close_listener()
        self._listener = network.create_listener(endpoint.get_bind_host(self._config.spec.rendezvous), 0)
        return int(self._listener.getsockname()[1])

    async def probe_ports(self, addresses: list[tuple[str, int]]) -> list[network.ConnectFailure | None]:
        return await asyncio.gather(*(_probe_port_with_retries(host, port) for host, port in addresses))

    async def run_all_reduce(self, group: AllReduceGroup, override_index: int) -> AllReduceResult:
        listener = self._listener if 0 in group.ranks else None
        return await self._service.run_all_reduce(group, listener, NCCL_OVERRIDES[override_index])

    def deliver_results(self, results: list[CheckResult]) -> None:
        self._results = results

    def _close_listener(self) -> None:
        if self._listener:
            self._listener.close()


async def _probe_port_with_retries(host: str, port: int) -> network.ConnectFailure | None:
    """Retry after a timeout, so that packet loss is not reported as a firewall."""
    for _ in range(_PROBE_ATTEMPT_COUNT):
        if (failure := await network.probe_port(host, port, _PROBE_TIMEOUT_SECONDS)) != "no_answer":
            break
    return failure
