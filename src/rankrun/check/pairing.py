"""Selects the node pairs to test, and locates faulty nodes and links from the results. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Pair = tuple[int, int]
Bandwidths = Mapping[Pair, int | None]
"""Bytes per second for each tested pair; None if its all-reduce failed."""

_MIN_HEALTHY_PARTNER_COUNT = 2
"""One bad result cannot distinguish a faulty node from a faulty link to its partner."""
_SLOW_BANDWIDTH_RATIO = 1 / 3
_MAX_PROBE_TARGET_COUNT = 8


class Faults(NamedTuple):
    nodes: list[int]
    links: list[Pair]
    """The bad pairs that include none of `nodes`."""


def plan_next_round(nodes: Sequence[int], bandwidths: Bandwidths) -> list[Pair]:
    """Return disjoint pairs to test concurrently, or [] if no further test is informative.

    A healthy job takes two rounds, or three with an odd node count.
    """
    healthy_nodes = _get_nodes(set(bandwidths) - {*find_failed_pairs(bandwidths), *find_slow_pairs(bandwidths)})
    undecided_nodes = [
        node
        for node in nodes
        if node not in healthy_nodes
        and len(_get_partners(node, bandwidths) & healthy_nodes) < _MIN_HEALTHY_PARTNER_COUNT
    ]
    if healthy_nodes:
        retests = [_make_pair(node, partner) for node in undecided_nodes for partner in sorted(healthy_nodes)]
    else:  # every pair of neighbours may include a faulty node, so try the pairs at distance 2
        retests = _build_ring(nodes, 2)
    for candidates in (_build_ring(nodes, 1), retests):
        selected_pairs: list[Pair] = []
        for pair in candidates:
            if pair not in bandwidths and not _get_nodes(selected_pairs) & set(pair):
                selected_pairs.append(pair)
        if selected_pairs:
            return selected_pairs
    return []


def find_failed_pairs(bandwidths: Bandwidths) -> list[Pair]:
    return [pair for pair, bandwidth in bandwidths.items() if bandwidth is None]


def compute_typical_bandwidth(bandwidths: Bandwidths) -> int:
    """Return the upper quartile. The median would not do: in a small job, one slow node is in most of the pairs."""
    measurements = sorted(bandwidth for bandwidth in bandwidths.values() if bandwidth is not None)
    return measurements[len(measurements) * 3 // 4] if measurements else 0


def find_slow_pairs(bandwidths: Bandwidths) -> list[Pair]:
    threshold = compute_typical_bandwidth(bandwidths) * _SLOW_BANDWIDTH_RATIO
    return [pair for pair, bandwidth in bandwidths.items() if bandwidth is not None and bandwidth < threshold]


def locate_faults(bad_pairs: Sequence[Pair], tested_pairs: Iterable[Pair]) -> Faults:
    """Attribute `bad_pairs` to nodes or links.

    A node is faulty if it is in no good pair, and in bad pairs with two nodes that are each in a good pair.
    """
    healthy_nodes = _get_nodes(set(tested_pairs) - set(bad_pairs))
    faulty_nodes = [
        node
        for node in sorted(_get_nodes(bad_pairs) - healthy_nodes)
        if len(_get_partners(node, bad_pairs) & healthy_nodes) >= _MIN_HEALTHY_PARTNER_COUNT
    ]
    return Faults(faulty_nodes, [pair for pair in bad_pairs if not set(pair) & set(faulty_nodes)])


def plan_probes(nodes: Sequence[int]) -> list[Pair]:
    """Return (source, target) pairs: all of them in a small job, and each node's next few nodes in a large one."""
    offsets = range(1, min(len(nodes), _MAX_PROBE_TARGET_COUNT + 1))
    return [(node, nodes[(index + offset) % len(nodes)]) for index, node in enumerate(nodes) for offset in offsets]


def locate_probe_faults(
    failed_probes: Sequence[Pair], all_probes: Sequence[Pair]
) -> tuple[list[int], list[int], list[Pair]]:
    """Return the nodes that accept no connection, the nodes that can open none, and the remaining failed probes."""
    # A node's outbound and inbound directions can fail separately, so the outbound one gets the id ~node.
    faults = locate_faults(
        [(~source, target) for source, target in failed_probes], [(~source, target) for source, target in all_probes]
    )
    inbound_blocked = [node for node in faults.nodes if node >= 0]
    outbound_blocked = sorted(~node for node in faults.nodes if node < 0)
    return inbound_blocked, outbound_blocked, [(~source, target) for source, target in faults.links]


def _build_ring(nodes: Sequence[int], distance: int) -> list[Pair]:
    neighbours = ((node, nodes[(index + distance) % len(nodes)]) for index, node in enumerate(nodes))
    return [_make_pair(node, partner) for node, partner in neighbours if node != partner]


def _make_pair(node: int, partner: int) -> Pair:
    return min(node, partner), max(node, partner)


def _get_partners(node: int, pairs: Iterable[Pair]) -> set[int]:
    return _get_nodes(pair for pair in pairs if node in pair) - {node}


def _get_nodes(pairs: Iterable[Pair]) -> set[int]:
    return {node for pair in pairs for node in pair}
