"""Builds check results by comparing the nodes of a job. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from rankrun.check import pairing
from rankrun.check.all_reduce import format_bandwidth, select_worst_result
from rankrun.check.pairing import Pair
from rankrun.check.protocol import NodeInfo, NodeReport
from rankrun.host.network import is_loopback
from rankrun.model.checks import CheckResult, make_failure, make_pass, make_warning
from rankrun.model.diagnoses import MessageArgument
from rankrun.model.spec import RendezvousSpec
from rankrun.services.check_interface import AllReduceResult

_MAX_LISTED_COUNT = 6
_MIN_REPORTED_LOSS_RATIO = 0.01
"""TCP congestion control loses a few segments on a healthy link."""


def format_list(items: Iterable[object]) -> str:
    """Join the first few items with commas, followed by the number omitted: "a, b (+3)"."""
    texts = list(map(str, items))
    omitted_count = len(texts) - _MAX_LISTED_COUNT
    return ", ".join(texts[:_MAX_LISTED_COUNT]) + (f" (+{omitted_count})" if omitted_count > 0 else "")


def build_node_names(nodes: Sequence[NodeInfo]) -> list[str]:
    """Return the hostnames, qualified as far as needed to make them unique: containers may share a hostname."""
    hostnames = [node.hostname for node in nodes]
    with_rank = [f"{node.hostname} (node {node.node_rank})" for node in nodes if node.node_rank is not None]
    with_address = [f"{node.hostname} ({node.address})" for node in nodes]
    with_index = [f"{name} #{index}" for index, name in enumerate(with_address)]
    return next(names for names in (hostnames, with_rank, with_address, with_index) if len(set(names)) == len(nodes))


def check_membership(
    rendezvous: RendezvousSpec, nodes: Sequence[NodeInfo], names: Sequence[str], join_timeout_seconds: float
) -> Iterator[CheckResult]:
    """Check that `min_nodes` nodes joined, with the same `--nnodes` and distinct values of `--node-rank`."""
    named_nodes = list(zip(names, nodes, strict=True))
    if mismatched_names := [name for name, node in named_nodes if node.nnodes != rendezvous.nnodes]:
        yield make_failure("nodes", "nodes_disagree", nodes=format_list(mismatched_names))
    rank_counts = Counter(node.node_rank for node in nodes if node.node_rank is not None)
    for rank in (rank for rank, count in rank_counts.items() if count > 1):
        duplicates = format_list(name for name, node in named_nodes if node.node_rank == rank)
        yield make_failure("nodes", "nodes_same_rank", rank=rank, nodes=duplicates)
    arguments: dict[str, MessageArgument] = {"count": len(nodes), "nodes": format_list(names)}
    if len(nodes) >= rendezvous.min_nodes:
        yield make_pass("nodes", "nodes", **arguments)
        return
    arguments |= {
        "wanted": rendezvous.min_nodes,
        "seconds": f"{join_timeout_seconds:g}",
        "host": rendezvous.host,
        "port": rendezvous.port,
    }
    if rendezvous.backend.startswith("etcd"):
        yield make_failure("nodes", "nodes_missing_etcd", **arguments, id=rendezvous.run_id)
    elif is_loopback(rendezvous.host):
        yield make_failure("nodes", "nodes_missing_loopback", **arguments)
    elif rank_counts:
        missing_ranks = sorted(set(range(rendezvous.min_nodes)) - set(rank_counts))
        yield make_failure("nodes", "nodes_missing_ranks", **arguments, missing=format_list(missing_ranks))
    else:
        yield make_failure("nodes", "nodes_missing", **arguments)


def check_versions(reports: Mapping[str, NodeReport]) -> list[CheckResult]:
    """Warn about each component whose version differs between the nodes. `reports` is keyed by node name."""
    results = []
    for component in next(iter(reports.values())).versions:
        names_by_version: dict[str, list[str]] = {}
        for name, report in reports.items():
            names_by_version.setdefault(report.versions.get(component, "-"), []).append(name)
        if len(names_by_version) > 1:
            rarest_first = sorted(names_by_version.items(), key=lambda item: len(item[1]))
            summary = "; ".join(f"{version}: {format_list(names)}" for version, names in rarest_first)
            results.append(make_warning("versions", "versions_differ", what=component, found=summary))
    return results or [make_pass("versions", "versions")]


def collect_remote_problems(reports: Mapping[str, NodeReport], local_name: str) -> list[CheckResult]:
    """Return the other nodes' failures and warnings, deduplicated. Omits those that node `local_name` also has."""
    problems: dict[str, tuple[CheckResult, list[str]]] = {}
    for name, report in reports.items():
        for result in report.results:
            if result.status in ("failed", "warned") and result not in reports[local_name].results:
                problems.setdefault(repr(result), (result, []))[1].append(name)
    return [replace(result, node=format_list(names)) for result, names in problems.values()]


def check_reachability(failures: Mapping[Pair, str], names: Sequence[str]) -> tuple[list[CheckResult], set[int]]:
    """Return the results and the faulty nodes. `failures` holds each probe's `ConnectFailure`, or "" on success."""
    failed_probes = [pair for pair, failure in failures.items() if failure]
    inbound_blocked, outbound_blocked, links = pairing.locate_probe_faults(failed_probes, list(failures))
    results = []
    for case, pair_index, nodes in (("node_closed", 1, inbound_blocked), ("node_mute", 0, outbound_blocked)):
        for node in nodes:
            failure = next(failures[pair] for pair in failed_probes if pair[pair_index] == node)
            results.append(make_failure("reachability", case, culprit=names[node], trouble=failure))
    if links:
        link_names = format_list(f"{names[source]} → {names[target]}" for source, target in links)
        results.append(make_failure("reachability", "links_closed", links=link_names, trouble=failures[links[0]]))
    faulty_nodes = {*inbound_blocked, *outbound_blocked}
    return results or [make_pass("reachability", "reachable", count=len(failures))], faulty_nodes


def get_bandwidths(pair_results: Mapping[Pair, AllReduceResult]) -> pairing.Bandwidths:
    return {pair: result.bytes_per_second if result.completed else None for pair, result in pair_results.items()}


def check_pairs(
    pair_results: Mapping[Pair, AllReduceResult], names: Sequence[str], backend: str, timeout_seconds: float
) -> Iterator[CheckResult]:
    """Report the nodes and links whose all-reduces failed, lost packets or were slow."""
    bandwidths = get_bandwidths(pair_results)
    completed = {pair: bandwidth for pair, bandwidth in bandwidths.items() if bandwidth is not None}
    lossy_pairs = {pair for pair in completed if pair_results[pair].loss_ratio >= _MIN_REPORTED_LOSS_RATIO}

    def format_links(links: Sequence[Pair]) -> str:
        return format_list(f"{names[first]} ↔ {names[second]}" for first, second in links)

    def make_pair_failure(prefix: str, pairs: Iterable[Pair], **arguments: MessageArgument) -> CheckResult:
        error = select_worst_result(pair_results[pair] for pair in pairs).error
        arguments |= {"backend": backend, "error": error, "seconds": f"{timeout_seconds:g}"}
        return make_failure("pairs", f"{prefix}_error" if error else f"{prefix}_hung", **arguments)

    def make_pair_warning(prefix: str, pairs: Sequence[Pair], **arguments: MessageArgument) -> CheckResult:
        if loss_ratios := [pair_results[pair].loss_ratio for pair in pairs if pair in lossy_pairs]:
            return make_warning("pairs", f"{prefix}_lossy", **arguments, loss=f"{max(loss_ratios):.0%}")
        maximum = format_bandwidth(max(completed[pair] for pair in pairs))
        typical = format_bandwidth(pairing.compute_typical_bandwidth(bandwidths))
        return make_warning("pairs", f"{prefix}_slow", **arguments, rate=maximum, usual=typical)

    failed = pairing.locate_faults(pairing.find_failed_pairs(bandwidths), bandwidths)
    for node in failed.nodes:
        yield make_pair_failure("node", (pair for pair in pair_results if node in pair), culprit=names[node])
    if failed.links:
        yield make_pair_failure("links", failed.links, links=format_links(failed.links))
    degraded = pairing.locate_faults(sorted({*pairing.find_slow_pairs(bandwidths), *lossy_pairs}), completed)
    for node in degraded.nodes:
        yield make_pair_warning("node", [pair for pair in completed if node in pair], culprit=names[node])
    for is_lossy in (True, False):
        if links := [pair for pair in degraded.links if (pair in lossy_pairs) == is_lossy]:
            yield make_pair_warning("links", links, links=format_links(links))
    if completed and not any((*failed, *degraded)):
        minimum, maximum = format_bandwidth(min(completed.values())), format_bandwidth(max(completed.values()))
        bandwidth_range = minimum if minimum == maximum else f"{minimum} – {maximum}"
        yield make_pass("pairs", "pairs", backend=backend, count=len(completed), rate=bandwidth_range)
