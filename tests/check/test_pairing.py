"""Fault localization, for every position of the faulty nodes in small jobs."""

from itertools import combinations

import pytest

from rankrun.check import comparison, pairing
from rankrun.check.protocol import NodeInfo, NodeReport
from rankrun.model.checks import make_failure, make_warning
from rankrun.report.checks import render_json
from rankrun.services.check_interface import AllReduceResult

NAMES = "abcdefghijklmnop"


def simulate_rounds(node_count, get_bandwidth):
    bandwidths, round_count = {}, 0
    while pairs := pairing.plan_next_round(range(node_count), bandwidths):
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs), "no node is in two pairs at once"
        bandwidths |= {pair: get_bandwidth(pair) for pair in pairs}
        round_count += 1
    pair_results = {
        pair: AllReduceResult(bytes_per_second=bandwidth or 0, completed=bandwidth is not None)
        for pair, bandwidth in bandwidths.items()
    }
    checks = list(comparison.check_pairs(pair_results, NAMES, "gloo", 30))
    assert render_json(checks, "zh")
    return [
        (check.case, check.arguments.get("culprit") or check.arguments.get("links")) for check in checks
    ], round_count


@pytest.mark.parametrize(("node_count", "round_count"), [(2, 1), (3, 3), (4, 2), (7, 3), (16, 2)])
def test_healthy_job_takes_at_most_three_rounds(node_count, round_count):
    assert simulate_rounds(node_count, lambda pair: 100 + 5 * sum(pair)) == ([("pairs", None)], round_count)


@pytest.mark.parametrize(("bandwidth", "case"), [(None, "node_hung"), (10, "node_slow")])
@pytest.mark.parametrize("node_count", range(3, 9))
def test_one_hung_or_slow_node_is_identified(node_count, bandwidth, case):
    for faulty in range(node_count):
        assert simulate_rounds(node_count, lambda pair, faulty=faulty: bandwidth if faulty in pair else 100)[0] == [
            (case, NAMES[faulty])
        ]


@pytest.mark.parametrize("node_count", range(4, 9))
def test_exactly_the_two_faulty_nodes_are_identified(node_count):
    for faulty in combinations(range(node_count), 2):
        faults, _ = simulate_rounds(node_count, lambda pair, faulty=faulty: None if set(pair) & set(faulty) else 100)
        assert faults == [("node_hung", NAMES[node]) for node in faulty]


def test_ambiguous_results_report_links_instead_of_nodes():
    assert simulate_rounds(2, lambda pair: None)[0] == [("links_hung", "a ↔ b")]
    assert simulate_rounds(5, lambda pair: None if pair == (1, 2) else 100)[0] == [("links_hung", "b ↔ c")]
    assert simulate_rounds(5, lambda pair: 1 if pair == (1, 2) else 100)[0] == [("links_slow", "b ↔ c")]
    assert [case for case, _ in simulate_rounds(6, lambda pair: None)[0]] == ["links_hung"]


@pytest.mark.parametrize(
    ("node_count", "is_blocked", "expected"),
    [
        (12, lambda source, target: target == 3, [("node_closed", "d")]),
        (3, lambda source, target: source == 0, [("node_mute", "a")]),
        (4, lambda source, target: 1 in (source, target), [("node_closed", "b"), ("node_mute", "b")]),
        (2, lambda source, target: target == 1, [("links_closed", None)]),
        (3, lambda source, target: True, [("links_closed", None)]),
        (3, lambda source, target: False, [("reachable", None)]),
    ],
)
def test_firewall_is_located(node_count, is_blocked, expected):
    failures = {pair: "no_answer" * is_blocked(*pair) for pair in pairing.plan_probes(range(node_count))}
    checks, _ = comparison.check_reachability(failures, NAMES)
    assert render_json(checks, "en")
    assert [(check.case, check.arguments.get("culprit")) for check in checks] == expected


def test_rarest_version_is_listed_first_and_remote_problems_are_deduplicated():
    small_shm, full_disk = (
        make_warning("shared-memory", "shm_small", total="64 MiB"),
        make_failure("disk", "disk_low", path="/", free="0"),
    )
    reports = {
        "a": NodeReport((small_shm,), {"torch": "2.9"}, (), 0),
        "b": NodeReport((small_shm, full_disk), {"torch": "2.9"}, (), 0),
        "c": NodeReport((full_disk,), {"torch": "2.8"}, (), 0),
    }
    assert [check.arguments["found"] for check in comparison.check_versions(reports)] == ["2.8: c; 2.9: a, b"]
    assert [(check.name, check.node) for check in comparison.collect_remote_problems(reports, "a")] == [
        ("disk", "b, c")
    ]


def test_nodes_with_the_same_hostname_get_unique_names():
    first, second = (NodeInfo("pod", address, None, "2") for address in ("10.0.0.1", "10.0.0.2"))
    assert comparison.build_node_names([first, second]) == ["pod (10.0.0.1)", "pod (10.0.0.2)"]
    assert len(set(comparison.build_node_names([first] * 3))) == 3
