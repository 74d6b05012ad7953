"""When a disconnected node counts as lost, on a fake clock."""

import math

import pytest
from cluster.fakes import FakeNode, FakeProber, build_agent_info, measure_duration, use_fake_clock

from rankrun.cluster.failure_detector import Peer, build_loss_result, wait_for_node_loss
from rankrun.utils.tasks import get_loop_time

PEERS = [Peer(build_agent_info(1, hosts_store=True), range(1, 2))]


async def detect_loss(node, prober, is_fatal=False, reconnect_seconds=math.inf):
    reconnect_time = get_loop_time() + reconnect_seconds
    return await measure_duration(
        wait_for_node_loss(
            PEERS,
            lambda: get_loop_time() >= reconnect_time,
            node,
            prober,
            is_fatal=is_fatal,
            publish_notice=node.publish,
        )
    )


@use_fake_clock
async def test_peer_is_not_probed_while_local_workers_make_progress():
    prober = FakeProber("refused")
    reason, _ = await detect_loss(FakeNode(), prober, reconnect_seconds=200)
    assert (reason, prober.probe_count) == (None, 0)


@pytest.mark.parametrize(
    ("failures", "expected_reason"),
    [(("refused", "refused"), "node-gone"), (("no_answer", "no_route"), "node-unreachable")],
)
@use_fake_clock
async def test_exited_or_unreachable_peer_is_lost_immediately(failures, expected_reason):
    node = FakeNode()
    node.is_idle = True
    assert await detect_loss(node, FakeProber(*failures)) == (expected_reason, pytest.approx(0.1))


@use_fake_clock
async def test_fatal_partition_is_reported_once_and_tolerated_for_two_minutes():
    node = FakeNode()
    node.is_idle = True
    result = await detect_loss(node, FakeProber("no_answer", "no_answer"), is_fatal=True)
    assert result == ("node-unreachable", pytest.approx(120.6, abs=0.6))
    assert [event.message.key for event in node.events] == ["waiting_for_network"]


@use_fake_clock
async def test_blocked_agent_port_is_a_loss_only_after_local_workers_have_ended():
    node, prober = FakeNode(), FakeProber("no_answer", "refused")
    node.is_idle = True
    assert (await detect_loss(node, prober, reconnect_seconds=200))[0] is None
    node.finish_worker()
    assert await detect_loss(node, prober) == ("node-silent", pytest.approx(15.7, abs=0.6))


def test_unresponsive_store_host_does_not_prevent_a_restart():
    assert build_loss_result("node-gone", PEERS).is_fatal
    assert not build_loss_result("node-silent", PEERS).is_fatal
