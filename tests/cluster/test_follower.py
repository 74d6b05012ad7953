"""The follower's reconnection, and its decisions when the leader is lost, on a fake clock."""

import asyncio

import pytest
from cluster.fakes import DYNAMIC_FLAGS, FakeCluster, FakeNode, measure_duration, use_fake_clock

from rankrun.cluster.protocol import EndCommand, RejectCommand
from rankrun.model.attempts import AttemptResult, AttemptState, NodeNotNeeded, RestartDecision


@use_fake_clock
async def test_status_is_resent_after_a_reconnection():
    cluster = FakeCluster()
    tasks = await cluster.start_attempt()
    cluster.disconnect_follower(1)
    await asyncio.sleep(1)
    cluster.nodes[1].fail_worker()
    await asyncio.sleep(5)
    assert not tasks[0].done()
    cluster.restore_network()
    assert [decision.result.diagnosis.ranks for decision in await asyncio.gather(*tasks)] == [(1,), (1,)]


@use_fake_clock
async def test_decision_is_resent_after_a_reconnection():
    cluster = FakeCluster()
    tasks = await cluster.start_attempt()
    cluster.disconnect_follower(1)
    cluster.nodes[0].fail_worker()
    decision = await tasks[0]
    cluster.restore_network()
    assert await tasks[1] == decision


@use_fake_clock
async def test_resent_decision_of_the_previous_attempt_is_ignored():
    cluster = FakeCluster("--max-restarts=1")
    tasks = await cluster.start_attempt()
    cluster.nodes[0].fail_worker()
    state = (await tasks[1]).get_next_state(AttemptState())
    cluster.disconnect_follower(1)
    cluster.restore_network()
    assert [assignment.state for assignment in await cluster.join_all(state, state)] == [AttemptState(1, 1)] * 2


@use_fake_clock
async def test_request_waits_until_local_workers_have_started():
    cluster = FakeCluster()
    assignments = await cluster.join_all()
    cluster.nodes[0].fail_worker("peer-lost")
    leader_task = asyncio.create_task(cluster.leader.monitor_attempt(assignments[0], cluster.nodes[0]))
    await asyncio.sleep(1)
    cluster.nodes[1].fail_worker()
    decision = await cluster.agents[1].monitor_attempt(assignments[1], cluster.nodes[1])
    assert decision == await leader_task
    assert decision.result.diagnosis.id == "script-error"


@pytest.mark.parametrize(("failure", "expected_seconds"), [("refused", 0.3), ("no_answer", 10.2)])
@use_fake_clock
async def test_join_ends_when_the_leader_is_unavailable(failure, expected_seconds):
    cluster = FakeCluster(*DYNAMIC_FLAGS)
    await cluster.join_all()
    cluster.disconnect_follower(1, failure)
    follower = cluster.agents[1]
    assert await measure_duration(follower.join(AttemptState(1))) == (None, pytest.approx(expected_seconds))
    assert follower.is_round_over == (failure == "refused")


@use_fake_clock
async def test_join_raises_node_not_needed_if_the_job_has_succeeded():
    follower = FakeCluster().add_follower(1)
    follower.enqueue_command(EndCommand(0, RestartDecision(AttemptResult("succeeded"))))
    with pytest.raises(NodeNotNeeded):
        await follower.join(AttemptState())


@pytest.mark.parametrize("hosts_store", [False, True])
@use_fake_clock
async def test_elastic_job_survives_a_lost_leader_unless_it_hosts_the_store(hosts_store):
    cluster = FakeCluster(*DYNAMIC_FLAGS, "--nnodes=1:2", hosts_store=hosts_store)
    tasks = await cluster.start_attempt()
    cluster.disconnect_follower(1, "refused")
    cluster.nodes[1].is_idle = True
    decision = await tasks[1]
    assert (decision.result.diagnosis.case, decision.result.diagnosis.ranks) == ("node-gone", (0,))
    assert (decision.restart_message is None) == hosts_store
    assert cluster.agents[1].is_round_over


@use_fake_clock
async def test_both_nodes_succeed_if_only_their_agents_are_disconnected():
    cluster = FakeCluster()
    tasks = await cluster.start_attempt()
    cluster.disconnect_follower(1)
    await asyncio.sleep(1)
    for node in cluster.nodes:
        node.finish_worker()
    assert await asyncio.gather(*tasks) == [RestartDecision(AttemptResult("succeeded"))] * 2
    assert [event.message.key for node in cluster.nodes for event in node.events] == ["nodes_unresponsive"] * 2


@use_fake_clock
async def test_follower_decides_locally_if_the_leader_sends_no_decision():
    cluster, node = FakeCluster(), FakeNode(1)
    assignments = await cluster.join_all()
    node.fail_worker()
    decision, seconds = await measure_duration(cluster.agents[1].monitor_attempt(assignments[1], node))
    assert (decision.result.diagnosis.id, decision.result.footer.key) == ("script-error", "nodes_unresponsive")
    assert seconds == pytest.approx(20)
    assert not cluster.agents[1].is_round_over


@use_fake_clock
async def test_follower_rejoins_if_it_is_rejected_during_an_attempt():
    cluster = FakeCluster(*DYNAMIC_FLAGS)
    tasks = await cluster.start_attempt()
    cluster.agents[1].enqueue_command(RejectCommand())
    decision = await tasks[1]
    assert (decision.restart_message.key, decision.expected_node_count, decision.restart_count) == ("rejoining", 2, 0)
