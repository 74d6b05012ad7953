"""The leader's admission of followers, rank assignment and decisions, on a fake clock."""

import asyncio
import signal

import pytest
from cluster.fakes import (
    DYNAMIC_FLAGS,
    STORE_PORT,
    FakeCluster,
    build_agent_info,
    create_connection_pair,
    measure_duration,
    use_fake_clock,
)

from rankrun.cluster.protocol import EndCommand, LeaderApi, StartCommand
from rankrun.cluster.rank_assignment import assign_ranks, order_agents
from rankrun.cluster.remote_agent import RemoteAgent
from rankrun.model.attempts import AttemptResult, AttemptState, RestartDecision, StartupError, build_termination_result
from rankrun.rpc.protocol import bind


def test_new_node_takes_the_node_rank_of_a_lost_node():
    agents = [build_agent_info(rank, preferred_node_rank=value) for rank, value in enumerate([3, None, 0, None, 2])]
    assert [agent.rendezvous_rank for agent in order_agents(agents)] == [2, 1, 4, 0, 3]


@use_fake_clock
async def test_new_leader_adopts_the_state_and_the_node_ranks_of_its_followers():
    cluster, state = FakeCluster(*DYNAMIC_FLAGS), AttemptState(3, 2)
    cluster.add_follower(1, preferred_node_rank=0)
    assignments = await cluster.join_all(AttemptState(), state)
    assert [assignment.node_rank for assignment in assignments] == [1, 0]
    for assignment in assignments:
        assert (assignment.state, assignment.store_host, assignment.store_port) == (state, "10.77.0.2", STORE_PORT + 1)


@pytest.mark.parametrize(
    ("overrides", "expected_case"),
    [
        ({"protocol_version": 0}, "launchers-differ"),
        ({"nnodes": "3"}, "nnodes-differ"),
        ({"run_id": "OTHER"}, "ids-differ"),
        ({"agent_id": "duplicate"}, "node-rank-taken"),
    ],
)
@use_fake_clock
async def test_incompatible_agent_is_rejected_with_a_diagnosis(overrides, expected_case):
    cluster = FakeCluster()
    await cluster.join_all()
    with pytest.raises(StartupError) as error:
        await cluster.add_follower(1, **overrides).join(AttemptState())
    assert (error.value.result.exit_code, error.value.result.diagnosis.case) == (2, expected_case)


@use_fake_clock
async def test_dynamic_round_defers_an_agent_with_a_duplicate_rank():
    cluster = FakeCluster(*DYNAMIC_FLAGS)
    await cluster.join_all()
    assert await cluster.add_follower(1, agent_id="duplicate").join(AttemptState()) is None


@use_fake_clock
async def test_static_round_reports_missing_ranks_on_every_node_until_it_times_out():
    cluster = FakeCluster("--rdzv-conf=timeout=30", node_count=3)
    joins = [agent.join(AttemptState()) for agent in (cluster.leader, cluster.add_follower(1))]
    errors, seconds = await measure_duration(asyncio.gather(*joins, return_exceptions=True))
    assert 30 < seconds < 36
    assert [error.result.diagnosis.case for error in errors] == ["too-few-joined"] * 2
    for node in cluster.nodes[:2]:
        assert [event.message.arguments["missing"] for event in node.events] == ["2", "2"]


@use_fake_clock
async def test_dynamic_round_ends_if_a_follower_never_connects():
    cluster = FakeCluster(*DYNAMIC_FLAGS, "--nnodes=1:3", node_count=3)
    follower = cluster.add_follower(1)
    joins = asyncio.gather(cluster.leader.join(AttemptState()), follower.join(AttemptState()))
    assert await measure_duration(joins) == ([None, None], pytest.approx(20.3, abs=0.3))
    assert (follower.is_round_over, follower.expected_node_count) == (True, 2)


@use_fake_clock
async def test_dynamic_round_ends_if_a_follower_does_not_reconnect():
    cluster = FakeCluster(*DYNAMIC_FLAGS)
    await cluster.join_all()
    cluster.disconnect_follower(1)
    assert await measure_duration(cluster.leader.join(AttemptState(1))) == (None, pytest.approx(2.3, abs=0.3))


@use_fake_clock
async def test_failure_on_a_follower_gives_every_node_the_same_decision():
    cluster = FakeCluster("--max-restarts=1")
    tasks = await cluster.start_attempt()
    cluster.nodes[0].fail_worker("peer-lost")
    cluster.nodes[1].fail_worker()
    decision, follower_decision = await asyncio.gather(*tasks)
    assert decision == follower_decision
    diagnosis = decision.result.diagnosis
    assert (diagnosis.id, diagnosis.hosts, decision.restart_count) == ("script-error", ("node1 (10.77.0.2)",), 1)


@pytest.mark.parametrize(("cause_id", "expected_case"), [("peer-lost", "node-silent"), ("script-error", None)])
@use_fake_clock
async def test_unresponsive_follower_is_named_and_delays_the_leader_only_once(cause_id, expected_case):
    cluster = FakeCluster()
    tasks = await cluster.start_attempt()
    cluster.nodes[1].response_delay_seconds = 60
    cluster.nodes[0].fail_worker(cause_id)
    decision, seconds = await measure_duration(tasks[0])
    diagnosis = decision.result.diagnosis
    assert (diagnosis.id, diagnosis.case, seconds) == (cause_id, expected_case, pytest.approx(2))
    assert "node1" in str(diagnosis.hosts if expected_case else diagnosis.details)


@use_fake_clock
async def test_late_response_marks_a_follower_as_responsive_again():
    cluster = FakeCluster()
    await cluster.start_attempt()
    cluster.nodes[1].response_delay_seconds = 3
    remote_agent = cluster.leader._followers[1]
    await remote_agent.collect_failures(False)
    assert not remote_agent.is_responsive
    await asyncio.sleep(1.5)
    assert remote_agent.is_responsive


@use_fake_clock
async def test_elastic_job_continues_without_a_lost_follower():
    cluster = FakeCluster(*DYNAMIC_FLAGS, "--nnodes=1:2")
    tasks = await cluster.start_attempt()
    cluster.disconnect_follower(1, "refused")
    cluster.nodes[0].fail_worker("peer-lost")
    decision = await tasks[0]
    assert (decision.result.diagnosis.case, decision.expected_node_count) == ("node-gone", 1)


@pytest.mark.parametrize("leaving_rank", [0, 1])
@use_fake_clock
async def test_signalled_node_ends_the_attempt_on_the_other_node(leaving_rank):
    cluster = FakeCluster()
    tasks = await cluster.start_attempt()
    cluster.agents[leaving_rank].leave(AttemptState(), build_termination_result(signal.SIGTERM))
    result = (await tasks[1 - leaving_rank]).result
    assert (result.exit_code, result.diagnosis.case) == (128 + signal.SIGTERM, "node-signalled")
    assert result.diagnosis.hosts == (build_agent_info(leaving_rank).name,)


@use_fake_clock
async def test_waiting_node_is_admitted_only_while_all_followers_are_connected():
    cluster = FakeCluster(*DYNAMIC_FLAGS, "--nnodes=2:3")
    tasks = await cluster.start_attempt()
    cluster.disconnect_follower(1)
    cluster.joining_count = 2
    await asyncio.sleep(10)
    assert not tasks[0].done()
    cluster.restore_network()
    for decision in await asyncio.gather(*tasks):
        assert (decision.expected_node_count, decision.restart_count) == (3, 0)


@pytest.mark.parametrize(("attempt_index", "is_ready"), [(1, True), (0, False)])
@use_fake_clock
async def test_follower_that_abandons_an_attempt_before_the_leader_is_ready_for_the_next(attempt_index, is_ready):
    """A report for attempt 0 is one that was resent on a new connection, before the start command arrived."""
    leader_connection, follower_connection = await create_connection_pair()
    info = build_agent_info(1)
    remote_agent = RemoteAgent(info, lambda: None)
    assignment = assign_ranks([info], AttemptState(), "", 0, True)[info]
    remote_agent.send_command(StartCommand(assignment, build_agent_info(0), (0, 0)))
    serve_task = asyncio.create_task(remote_agent.serve_connection(leader_connection))
    await asyncio.sleep(0.1)
    follower_connection.notify(bind(LeaderApi.report_ready, AttemptState(attempt_index)))
    await asyncio.sleep(0.1)
    follower_connection.close()
    await serve_task
    remote_agent.send_command(EndCommand(0, RestartDecision(AttemptResult("failed"))))
    assert (remote_agent.ready_state is not None) == is_ready
