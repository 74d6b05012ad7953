"""The attempt monitor and its detectors, driven by a fake node and a fake clock."""

import asyncio
import logging

import pytest
from fake_clock import run_with_fake_clock
from msgspec.structs import replace

from rankrun.model.diagnoses import Diagnosis
from rankrun.model.events import DiagnosisUpdated, NoticeIssued
from rankrun.model.exceptions import Frame
from rankrun.model.failures import FailureCandidate, FailurePriority
from rankrun.model.observations import CollectiveCall, NodeStatus, WorkerObservation
from rankrun.model.snapshots import Operation
from rankrun.model.spec import MonitorConfig
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.monitor.detectors import DETECTOR_TYPES
from rankrun.monitor.detectors.base import Detector
from rankrun.monitor.job_monitor import JobMonitor
from rankrun.utils.publisher import Publisher
from rankrun.utils.tasks import get_loop_time

CONFIG = MonitorConfig(
    command=(),
    script="train.py",
    arguments=(),
    no_python=False,
    report_path=None,
    stall_notice_seconds=30,
    hang_timeout_seconds=None,
    lang="en",
)
WORLD_SIZE = 3


def build_waiting(rank, name="all_reduce", is_done=False):
    frame = Frame("train.py", 10 + (name != "all_reduce"))
    call = CollectiveCall("0:0", "gloo", name, 4, "float", "[4]", frame=frame, timeout_seconds=1800)
    return WorkerObservation(
        rank=rank,
        state="working" if is_done else "waiting",
        is_blocked=not is_done,
        frame=frame,
        calls=(call,),
        operations=(Operation(0, 1, is_done),),
        last_sequence_numbers={call.sequence_key: 1},
        groups={"0:0": ((0, WORLD_SIZE, 1),)},
    )


def build_working(rank):
    return WorkerObservation(rank=rank, state="working", frame=Frame("train.py", 5), last_sequence_numbers={})


DEADLOCK = [build_waiting(0), build_waiting(1), build_waiting(2, "broadcast")]
STALL = [build_waiting(0), build_waiting(1), build_working(2)]
HEALTHY = [build_working(rank) for rank in range(WORLD_SIZE)]


class FakeNode:
    def __init__(self):
        self.status_changes = Publisher()
        self.events, self.failures, self.request_times = [], [], []
        self.is_advancing = False
        self.set_state(HEALTHY)

    def set_state(self, observations, **status):
        self._observations, self._change_time, self.status = observations, get_loop_time(), NodeStatus(**status)
        self.status_changes.publish(None)

    async def collect_worker_states(self, history_length, dump_stacks):
        self.request_times.append(get_loop_time())
        idle_seconds, progress_hash = get_loop_time() - self._change_time, len(self.request_times) * self.is_advancing
        return [replace(item, idle_seconds=idle_seconds, progress_hash=progress_hash) for item in self._observations]

    async def collect_failures(self, extended_wait):
        return self.failures

    def publish(self, event):
        self.events.append(event)

    @property
    def notice_keys(self):
        return [event.message.key for event in self.events if isinstance(event, NoticeIssued)]


def run_attempt(steps, monitor=None, max_seconds=600):
    """Apply each (seconds, observations, status) in turn. Returns the node, the result or None, and the duration."""

    async def run():
        node, start_time = FakeNode(), get_loop_time()
        for seconds, observations, status in steps:
            asyncio.get_running_loop().call_later(seconds, lambda o=observations, s=status: node.set_state(o, **s))
        task = asyncio.create_task((monitor or AttemptMonitor(CONFIG)).wait_for_result(JobMonitor([node], WORLD_SIZE)))
        await asyncio.wait([task], timeout=max_seconds)
        return node, task.result() if task.done() else None, get_loop_time() - start_time

    return run_with_fake_clock(run())


def test_confirmed_deadlock_stops_the_attempt_within_a_second():
    _, result, seconds = run_attempt([(1, DEADLOCK, {"blocked": True})])
    assert (result.outcome, result.exit_code, result.is_deadlock) == ("hung", 124, True)
    assert (result.diagnosis.id, result.diagnosis.ranks) == ("collective-mismatch", (2,))
    assert seconds < 2


def test_deadlock_is_not_confirmed_if_a_worker_progresses_between_observations(monkeypatch):
    monkeypatch.setattr(FakeNode, "is_advancing", property(lambda _: True, lambda *_: None), raising=False)
    node, result, _ = run_attempt([(1, DEADLOCK, {"blocked": True})], max_seconds=60)
    assert result is None
    assert len(node.request_times) > 2


def test_no_hang_is_diagnosed_while_a_rank_is_unobserved():
    node, result, _ = run_attempt([(1, DEADLOCK[1:], {"blocked": True, "stalled": True})])
    assert (result, node.events) == (None, [])


def test_stall_gets_one_notice_and_never_stops_the_attempt():
    node, result, _ = run_attempt([(1, STALL, {"stalled": True})])
    assert (result, node.notice_keys) == (None, ["stalled"])
    assert (node.events[-1].diagnosis.id, node.events[-1].diagnosis.ranks) == ("rank-stalled", (2,))


def test_stall_that_ends_is_retracted_and_not_reported_again_in_a_later_attempt():
    steps, monitor = [(1, STALL, {"stalled": True}), (41, HEALTHY, {})], AttemptMonitor(CONFIG)
    node, _, _ = run_attempt(steps, monitor, max_seconds=60)
    assert node.notice_keys == ["stalled", "stall_over"]
    assert [bool(event.diagnosis) for event in node.events if isinstance(event, DiagnosisUpdated)] == [True, False]
    assert run_attempt(steps, monitor, max_seconds=60)[0].notice_keys == []


def test_hang_timeout_stops_a_stall():
    monitor = AttemptMonitor(replace(CONFIG, hang_timeout_seconds=100))
    _, result, seconds = run_attempt([(0, STALL, {"stalled": True})], monitor)
    assert (result.outcome, result.is_deadlock, result.footer.key) == ("hung", False, "stall_stopped")
    assert 100 <= seconds < 102


def test_stall_with_a_remedy_is_stopped_after_four_notice_periods():
    _, result, seconds = run_attempt([(0, STALL, {"stalled": True})], AttemptMonitor(CONFIG, lambda diagnosis: True))
    assert result.outcome == "hung"
    assert 120 <= seconds < 122


def test_healthy_job_is_observed_once_per_interval_and_gets_no_notice():
    node, result, _ = run_attempt([(95, HEALTHY, {"finished": True})])
    assert (result.outcome, node.events) == ("succeeded", [])
    assert len(node.request_times) == 10


def test_completed_mismatch_gets_one_notice_and_the_job_succeeds():
    completed = [build_waiting(rank, "broadcast" if rank == 1 else "all_reduce", True) for rank in range(WORLD_SIZE)]
    node, result, _ = run_attempt([(1, completed, {}), (50, completed, {"finished": True})])
    assert (result.outcome, node.notice_keys) == ("succeeded", ["silent_mismatch"])
    assert node.events[0].diagnosis.ranks == (1,)


@pytest.mark.parametrize(("exit_code", "outcome"), [(143, "terminated"), (255, "failed")])
def test_worker_that_reports_a_signal_ends_the_job_with_its_exit_code(monkeypatch, exit_code, outcome):
    candidate = FailureCandidate(FailurePriority.FAILED, Diagnosis("terminated", None, "certain", (0,)), 0, exit_code)
    monkeypatch.setattr(FakeNode, "collect_failures", lambda *_: asyncio.sleep(0, [candidate]))
    _, result, _ = run_attempt([(1, HEALTHY, {"failed": True})])
    assert (result.outcome, result.exit_code) == (outcome, exit_code)


def test_detector_that_raises_is_disabled_with_one_notice_and_the_others_continue(caplog):
    class BrokenDetector(Detector):
        feature_key = "feature_straggler_detection"

        def __init__(self, context):
            pass

        async def poll(self):
            raise KeyError("planted")

    monitor = AttemptMonitor(CONFIG, detector_types=(BrokenDetector, *DETECTOR_TYPES))
    with caplog.at_level(logging.ERROR):
        node, result, _ = run_attempt([(5, DEADLOCK, {"blocked": True})], monitor)
    assert (result.outcome, node.notice_keys) == ("hung", ["detector_disabled"])
    assert caplog.text.count("KeyError: 'planted'") == 1
    assert run_attempt([(5, HEALTHY, {"finished": True})], monitor)[0].notice_keys == []
