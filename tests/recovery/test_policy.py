"""The restart policy, driven by attempt results."""

import signal

import pytest

from rankrun.cli.parser import LaunchParser
from rankrun.cli.run import build_job_spec
from rankrun.model.attempts import AttemptResult, AttemptState, build_termination_result
from rankrun.model.diagnoses import Diagnosis
from rankrun.model.exceptions import Frame
from rankrun.recovery.policy import RestartPolicy

ELASTIC_FLAGS = ("--nnodes=2:4", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost")


def create_policy(*flags, arguments=()):
    return RestartPolicy(build_job_spec(LaunchParser().parse_command_line([*flags, "train.py", *arguments])))


def build_failure(cause_id="script-error", case=None, certainty="certain", line=1, is_fatal=False):
    diagnosis = Diagnosis(cause_id, case, certainty, (0,), Frame("train.py", line))
    return AttemptResult("failed", diagnosis, 1, is_fatal=is_fatal)


def replay_results(policy, results, **options):
    """Return each decision, applying it to the state as the agent does."""
    state, decisions = AttemptState(), []
    for result in results:
        decisions.append(policy.decide(state, result, **options))
        state = decisions[-1].get_next_state(state)
    return decisions


def test_job_restarts_until_max_restarts():
    decisions = replay_results(create_policy("--max-restarts=2"), [build_failure()] * 3)
    assert [decision.restart_count for decision in decisions[:2]] == [1, 2]
    assert [bool(decision.restart_message) for decision in decisions] == [True, True, False]


@pytest.mark.parametrize(
    "result", [AttemptResult("succeeded"), build_termination_result(signal.SIGTERM), build_failure(is_fatal=True)]
)
def test_success_signal_and_fatal_failure_end_the_job(result):
    decision = create_policy("--max-restarts=5").decide(AttemptState(), result)
    assert (decision.result, decision.restart_message) == (result, None)


def test_hang_counts_as_a_restart():
    decision = create_policy("--max-restarts=1").decide(AttemptState(), AttemptResult("hung", None, 124))
    assert (decision.restart_count, decision.restart_message.key) == (1, "restarting")


def test_remedy_is_tried_once_and_does_not_count_as_a_restart(monkeypatch):
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    first, second = replay_results(create_policy("--auto-fix"), [build_failure("nccl-p2p")] * 2)
    assert (first.remedy, first.restart_count, bool(first.restart_message)) == ("disable-p2p", 0, True)
    assert (second.remedy, second.restart_message) == (None, None)


def test_remedy_needs_its_flag_and_is_skipped_if_already_set(monkeypatch):
    assert create_policy().decide(AttemptState(), build_failure("nccl-p2p")).remedy is None
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert create_policy("--auto-fix").decide(AttemptState(), build_failure("nccl-p2p")).remedy is None


def test_flag_is_halved_down_to_one():
    policy = create_policy("--shrink-on-oom=--batch", arguments=["--batch=4"])
    decisions = replay_results(policy, [build_failure("cuda-oom")] * 3)
    assert [decision.remedy for decision in decisions] == ["halve-flag", "halve-flag", None]


def test_elastic_job_continues_without_a_lost_node_even_with_no_restart_left():
    decision = create_policy(*ELASTIC_FLAGS).decide(AttemptState(), build_failure("peer-lost"), 3, 1)
    assert (decision.expected_node_count, decision.restart_count, bool(decision.restart_message)) == (2, 0, True)


@pytest.mark.parametrize(("max_restarts", "continues"), [(0, False), (1, True)])
def test_job_below_min_nodes_waits_for_a_replacement_only_with_a_restart_left(max_restarts, continues):
    policy = create_policy(*ELASTIC_FLAGS, f"--max-restarts={max_restarts}")
    decision = policy.decide(AttemptState(), build_failure("peer-lost"), 2, 1)
    assert (bool(decision.restart_message), decision.expected_node_count) == (continues, 2 * continues)
    assert policy.can_continue_without(AttemptState(), 1, 2) == continues


def test_join_does_not_count_as_a_restart():
    state = AttemptState(attempt_index=3, restart_count=1)
    decision = create_policy(*ELASTIC_FLAGS).decide_after_join(state, 4)
    assert (decision.expected_node_count, decision.get_next_state(state)) == (4, AttemptState(4, 1))


def test_node_is_evicted_after_three_consecutive_failures_but_not_its_successor_for_the_same_fault():
    policy = create_policy(*ELASTIC_FLAGS, "--max-restarts=9")
    decisions = replay_results(policy, [build_failure()] * 3, node_count=4, suspect_node=(1, "a"))
    assert [decision.evicted_node_rank for decision in decisions] == [None, None, 1]
    decisions = replay_results(policy, [build_failure()] * 3, node_count=3, suspect_node=(1, "b"))
    assert [decision.evicted_node_rank for decision in decisions] == [None] * 3


@pytest.mark.parametrize(
    ("certainty", "node_count", "evicted_node_rank"), [("certain", 3, 2), ("possible", 3, None), ("certain", 2, None)]
)
def test_gpu_hardware_fault_evicts_at_once_if_enough_nodes_remain(certainty, node_count, evicted_node_rank):
    result = build_failure("gpu-hardware", certainty=certainty)
    decision = create_policy(*ELASTIC_FLAGS).decide(AttemptState(), result, node_count, 0, (2, "a"))
    assert decision.evicted_node_rank == evicted_node_rank
