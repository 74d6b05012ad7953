"""The leader of a multi-node check: waits for the nodes, tests the links between them, and delivers the results."""

import asyncio
import logging
import socket
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeVar

from rankrun import __version__
from rankrun.check import all_reduce, comparison, pairing
from rankrun.check.pairing import Pair
from rankrun.check.protocol import FollowerApi, Handshake, NodeInfo, NodeReport, get_idle_timeout
from rankrun.cluster.endpoint import get_bind_host
from rankrun.model.checks import CheckConfig, CheckResult, make_failure, make_skip
from rankrun.rpc.connection import Connection, start_tcp_server
from rankrun.rpc.protocol import Call, RpcError, bind
from rankrun.services.check_interface import AllReduceResult, Backend
from rankrun.utils.errors import log_and_suppress

_R = TypeVar("_R")

_LAST_CALL_TIMEOUT_SECONDS = 10.0
"""How long an elastic job waits for more nodes once it has `min_nodes`."""

logger = logging.getLogger(__name__)


class _RemoteNode:
    def __init__(self, connection: Connection, info: NodeInfo) -> None:
        self.connection = connection
        self.info = info
        self.is_lost = False
        self.report = NodeReport((), {}, (), 0)

    async def request(self, call: Call[_R]) -> _R | None:
        """Return the result of `call`. If it fails, mark the node as lost and return None."""
        try:
            return await self.connection.request(call)
        except RpcError as error:
            logger.info("Lost node %s in %s: %s", self.info.hostname, call.method.__name__, error)
            self.is_lost = True
            return None

    async def fetch_report(self) -> None:
        self.report = await self.request(bind(FollowerApi.get_node_report)) or self.report

    async def deliver_results(self, results: list[CheckResult]) -> None:
        """Close the connection only after the response: a TCP reset could otherwise discard unread `results`."""
        await self.request(bind(FollowerApi.deliver_results, results))
        self.connection.close()

    def count_ranks(self, backend: Backend) -> int:
        return self.report.gpu_count if backend == "nccl" else 1


class Leader:
    """Methods refer to nodes by their index in `_nodes`, which is fixed once `join_closed` is set."""

    def __init__(self, config: CheckConfig) -> None:
        self._config = config
        self._rendezvous = config.spec.rendezvous
        self._nodes: list[_RemoteNode] = []
        self._node_names: list[str] = []
        self._min_nodes_joined = asyncio.Event()
        self.join_closed = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        try:
            await self._wait_for_nodes(listener)
            results = await self._check_nodes()
            reports = {name: node.report for name, node in zip(self._node_names, self._nodes, strict=True)}
            await asyncio.gather(
                *(
                    node.deliver_results([*comparison.collect_remote_problems(reports, name), *results])
                    for name, node in zip(self._node_names, self._nodes, strict=True)
                )
            )
        finally:
            for node in self._nodes:
                node.connection.close()

    async def _wait_for_nodes(self, listener: socket.socket) -> None:
        server = await start_tcp_server(listener, self._handle_connection)
        timeout_seconds = self._config.join_timeout_seconds
        with log_and_suppress(logger, "wait for all nodes", asyncio.TimeoutError):
            await asyncio.wait_for(self._min_nodes_joined.wait(), max(timeout_seconds, 1))
            await asyncio.wait_for(self.join_closed.wait(), min(timeout_seconds, _LAST_CALL_TIMEOUT_SECONDS))
        self.join_closed.set()
        server.close()  # frees the job's port for a node that launches as soon as its check exits
        self._nodes.sort(key=lambda node: (node.info.node_rank or 0, node.info.hostname, node.info.address))
        self._node_names = comparison.build_node_names([node.info for node in self._nodes])
        logger.info("Checking nodes %s", self._node_names)

    async def _handle_connection(self, connection: Connection) -> None:
        idle_timeout_seconds = get_idle_timeout(self._config)
        connection.notify(bind(Handshake.announce_version, __version__))
        connection.start_keepalive()
        # Python 3.11 prints a traceback for a connection handler that ends with CancelledError.
        with log_and_suppress(logger, "serve a node's connection", asyncio.CancelledError):
            info = await connection.receive_handshake(Handshake.register_node, idle_timeout_seconds)
            if info and not self.join_closed.is_set():
                self._add_node(_RemoteNode(connection, info))
                await connection.serve(idle_timeout_seconds=idle_timeout_seconds)
        connection.close()

    def _add_node(self, new_node: _RemoteNode) -> None:
        """Also drop disconnected nodes, so that a check that was stopped and restarted is not counted twice."""
        self._nodes = [*(node for node in self._nodes if node.connection.is_open), new_node]
        if len(self._nodes) >= self._rendezvous.min_nodes:
            self._min_nodes_joined.set()
        if len(self._nodes) >= self._rendezvous.max_nodes:
            self.join_closed.set()

    async def _check_nodes(self) -> list[CheckResult]:
        nodes, names = self._nodes, self._node_names
        await asyncio.gather(*(node.fetch_report() for node in nodes))
        infos = [node.info for node in nodes]
        results = list(comparison.check_membership(self._rendezvous, infos, names, self._config.join_timeout_seconds))
        if len(indexes := self._filter_connected(range(len(nodes)))) > 1:
            results += comparison.check_versions({names[index]: nodes[index].report for index in indexes})
            reachability_results, reachable_indexes = await self._check_reachability(indexes)
            results += [*reachability_results, *await self._check_all_reduce(self._filter_connected(reachable_indexes))]
        if lost_names := [name for name, node in zip(names, nodes, strict=True) if node.is_lost]:
            is_isolated = len(lost_names) == len(nodes) - 1 > 1
            lost = comparison.format_list(lost_names)
            results.append(make_failure("nodes", "nodes_all_lost" if is_isolated else "nodes_lost", nodes=lost))
        return results

    async def _check_reachability(self, indexes: list[int]) -> tuple[list[CheckResult], list[int]]:
        """Probe TCP ports between the nodes. Returns the results, and the nodes that were not found faulty."""
        nodes = self._nodes
        responses = await asyncio.gather(*(nodes[index].request(bind(FollowerApi.open_listener)) for index in indexes))
        ports = {index: port for index, port in zip(indexes, responses, strict=True) if port}
        probes = pairing.plan_probes(list(ports))
        failures: dict[Pair, str] = {}

        async def probe_from_node(source: int) -> None:
            pairs = [pair for pair in probes if pair[0] == source]
            addresses = [(nodes[target].info.address, ports[target]) for _, target in pairs]
            response = await nodes[source].request(bind(FollowerApi.probe_ports, addresses))
            failures.update({pair: failure or "" for pair, failure in zip(pairs, response or (), strict=False)})

        await asyncio.gather(*map(probe_from_node, ports))
        connected_failures = {pair: failures[pair] for pair in sorted(failures) if self._is_pair_connected(pair)}
        results, faulty_indexes = comparison.check_reachability(connected_failures, self._node_names)
        return results, [index for index in indexes if index not in faulty_indexes]

    async def _check_all_reduce(self, indexes: list[int]) -> list[CheckResult]:
        """All-reduce in pairs. Then retry a failed pair with NCCL overrides or, if none failed, run on all nodes."""
        indexes = [index for index in indexes if self._nodes[index].report.backends]
        if len(indexes) < 2:
            return [make_skip("pairs", "no_pairs")]
        backend: Backend = "nccl" if all("nccl" in self._nodes[index].report.backends for index in indexes) else "gloo"
        timeout_seconds = self._config.timeout_seconds
        pair_results = await self._run_pair_rounds(indexes, backend)
        results = list(comparison.check_pairs(pair_results, self._node_names, backend, timeout_seconds))
        failed_pair = next((pair for pair, result in pair_results.items() if not result.completed), None)
        group = failed_pair or self._filter_connected(indexes)
        if not failed_pair and len(group) <= 2:
            return results
        run_all_reduce = partial(self._run_all_reduce, group, backend)
        result = pair_results[failed_pair] if failed_pair else await run_all_reduce()
        workaround = await all_reduce.find_nccl_workaround(backend, result, run_all_reduce, {})
        if workaround or not failed_pair:
            world_size = sum(self._nodes[index].count_ranks(backend) for index in group)
            results.append(
                all_reduce.evaluate_all_reduce(
                    "job-all-reduce", backend, world_size, result, workaround, timeout_seconds
                )
            )
        return results

    async def _run_pair_rounds(self, indexes: list[int], backend: Backend) -> dict[Pair, AllReduceResult]:
        results: dict[Pair, AllReduceResult] = {}
        while pairs := pairing.plan_next_round(self._filter_connected(indexes), comparison.get_bandwidths(results)):
            logger.info("Running all-reduces over %s between the node pairs %s", backend, pairs)
            round_results = await asyncio.gather(*(self._run_all_reduce(pair, backend) for pair in pairs))
            results.update(zip(pairs, round_results, strict=True))
            results = {pair: result for pair, result in results.items() if self._is_pair_connected(pair)}
        return results

    async def _run_all_reduce(
        self, indexes: Sequence[int], backend: Backend, override_index: int = 0
    ) -> AllReduceResult:
        """Return the worst result of an all-reduce across the nodes at `indexes`. The first one serves the store."""
        nodes = [self._nodes[index] for index in indexes]
        lost_result = AllReduceResult(stage="store")
        if not (port := await nodes[0].request(bind(FollowerApi.open_listener))):
            return lost_result
        world_size = sum(node.count_ranks(backend) for node in nodes)
        requests, first_rank = [], 0
        for node in nodes:
            host = (get_bind_host(self._rendezvous) or "127.0.0.1") if node is nodes[0] else nodes[0].info.address
            ranks = tuple(range(first_rank, first_rank + node.count_ranks(backend)))
            group = all_reduce.AllReduceGroup(backend, world_size, ranks, (host, port))
            requests.append(node.request(bind(FollowerApi.run_all_reduce, group, override_index)))
            first_rank += len(ranks)
        return all_reduce.select_worst_result(result or lost_result for result in await asyncio.gather(*requests))

    def _filter_connected(self, indexes: Iterable[int]) -> list[int]:
        return [index for index in indexes if not self._nodes[index].is_lost]

    def _is_pair_connected(self, pair: Pair) -> bool:
        return not any(self._nodes[index].is_lost for index in pair)
