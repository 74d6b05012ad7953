"""Hang analysis on simulated ranks: generated gloo schedules, and Flight Recorder entries in NCCL's format."""

from typing import NamedTuple

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun.causes.formatting import describe_diagnosis
from rankrun.diagnosis.hang.analysis import diagnose_hang
from rankrun.diagnosis.hang.mismatch import find_mismatch_in_history
from rankrun.diagnosis.hang.observation import build_observation
from rankrun.model.observations import WorkerObservation
from rankrun.model.snapshots import Snapshot
from rankrun.report.terminal import render_diagnosis
from rankrun.worker.flight_recorder import build_trace

C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"


def make_entry(name, sequence_number, done, size=(4,), line=10, group="0", dtype="Float", p2p=False):
    """Return a Flight Recorder entry in the format of ProcessGroupNCCL and ProcessGroupGloo."""
    return {
        "process_group": (group, "default_pg"),
        "collective_seq_id": sequence_number,
        "backend": name.partition(":")[0],
        "profiling_name": name,
        "time_created_ns": 0,
        "input_sizes": [list(size)],
        "input_dtypes": [dtype],
        "output_sizes": [list(size)],
        "output_dtypes": [dtype],
        "state": "completed" if done and name.startswith("nccl") else "scheduled",
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": p2p,
        "frames": [{"filename": C10D, "line": 1, "name": "call"}, {"filename": "t.py", "line": line, "name": "main"}],
    }


def make_observation(
    rank, entries, groups, expression="work.wait()", file="t.py", backend="nccl", is_probed=True, **fields
):
    snapshot = {
        "time": 0,
        "stack": [{"file": "t.py", "line": 99}] + [{"file": file, "line": 1}] * (file != "t.py"),
        "current_expression": expression,
        "rank": rank,
        "has_process_group": True,
        "backends": [backend],
        "groups": {f"0:{name}": [(member, member + 1, 1) for member in members] for name, members in groups.items()},
        "trace": build_trace(entries, []),
        **fields,
    }
    measured = WorkerObservation(
        rank=rank,
        state="working",
        idle_seconds=40,
        sleep_seconds=40 * (backend == "gloo"),
        is_cpu_idle=True,
        is_in_gpu_wait=expression == "loss.item()" if backend == "nccl" and is_probed else None,
    )
    return build_observation(msgspec.convert(snapshot, Snapshot), measured, 4)


def make_nccl_observations(*histories, **options):
    groups = {"0": range(len(histories)), "1": range(len(histories))}
    return [
        make_observation(rank, history, groups, **{"expression": "loss.item()", **options})
        for rank, history in enumerate(histories)
    ]


COMPLETED_ENTRY = make_entry("nccl:all_reduce", 1, True)


def test_nccl_location_is_oldest_pending_collective():
    majority = [
        COMPLETED_ENTRY,
        make_entry("nccl:all_reduce", 2, False, line=20),
        make_entry("nccl:all_reduce", 3, False, line=21),
    ]
    outlier = [
        COMPLETED_ENTRY,
        make_entry("nccl:broadcast", 2, False, line=30),
        make_entry("nccl:all_reduce", 3, False, line=21),
    ]
    hang = diagnose_hang(make_nccl_observations(majority, outlier, majority))
    assert hang.is_proved
    assert (hang.diagnosis.ranks, hang.diagnosis.location.line) == ((1,), 30)
    locations = hang.diagnosis.rank_locations
    assert [(location.ranks, location.frame.line) for location in locations] == [((1,), 30), ((0, 2), 20)]


def test_nccl_deadlock_is_not_proved_while_a_rank_saves_checkpoint():
    observations = make_nccl_observations(
        [COMPLETED_ENTRY, make_entry("nccl:all_reduce", 2, False)],
        [COMPLETED_ENTRY, make_entry("nccl:broadcast", 2, False)],
    )
    saving = make_observation(
        0,
        [COMPLETED_ENTRY, make_entry("nccl:all_reduce", 2, False)],
        {"0": range(2)},
        "",
        "/env/torch/serialization.py",
    )
    hang = diagnose_hang([saving, observations[1]])
    assert not (hang and hang.is_proved)


@pytest.mark.parametrize(
    ("rank_0_entries", "rank_1_entries"),
    [
        ([make_entry("nccl:all_reduce_barrier", 2, False, (1,))], [make_entry("nccl:all_reduce", 2, False, (1,))]),
        ([make_entry("nccl:all_to_all", 2, False, (3,))], [make_entry("nccl:all_to_all", 2, False, (9,))]),
        ([make_entry("nccl:all_gather", 2, False)], [make_entry("nccl:_all_gather_base", 2, False)]),
        ([make_entry("nccl:_broadcast_oop", 2, False, (3,))], [make_entry("nccl:coalesced", 2, False, (9,))]),
        (
            [make_entry("nccl:all_reduce", 2, False, (n,)) for n in (1, 2)],
            [make_entry("nccl:all_reduce", 2, False, (3,))] * 2,
        ),
    ],
)
def test_compatible_nccl_calls_are_not_a_mismatch(rank_0_entries, rank_1_entries):
    observations = make_nccl_observations([COMPLETED_ENTRY, *rank_0_entries], [COMPLETED_ENTRY, *rank_1_entries])
    assert find_mismatch_in_history(observations) is None
    hang = diagnose_hang(observations)
    assert (hang.is_proved, hang.diagnosis.case, hang.diagnosis.certainty) == (False, "waiting-for-gpu", "possible")


def test_nccl_cycle_on_unknown_streams_is_reported_but_not_proved():
    group_cycle = make_nccl_observations(
        [COMPLETED_ENTRY, make_entry("nccl:all_reduce", 2, False)],
        [COMPLETED_ENTRY, make_entry("nccl:all_reduce", 1, False, group="1")],
    )
    send_cycle = make_nccl_observations(
        *([COMPLETED_ENTRY, make_entry(f"nccl:send {rank}->{1 - rank}", 1, False, p2p=True)] for rank in range(2))
    )
    for observations, expected_case in ((group_cycle, "group-order"), (send_cycle, "transfer-cycle")):
        hang = diagnose_hang(observations)
        assert (hang.is_proved, hang.diagnosis.case) == (False, expected_case)


def make_opposite_orders(name="nccl:all_reduce"):
    first, second = make_entry(name, 2, False), make_entry("nccl:all_reduce", 1, False, group="1")
    return [COMPLETED_ENTRY, first, second], [COMPLETED_ENTRY, second, first]


@pytest.mark.parametrize(("busy_stream_count", "is_proved"), [(1, True), (2, False), (None, False)])
def test_nccl_cycle_is_proved_only_on_a_single_stream(busy_stream_count, is_proved):
    hang = diagnose_hang(make_nccl_observations(*make_opposite_orders(), busy_stream_count=busy_stream_count))
    assert hang.is_proved == is_proved


def test_nccl_cycle_through_a_broadcast_that_can_be_buffered_is_not_proved():
    hang = diagnose_hang(make_nccl_observations(*make_opposite_orders("nccl:broadcast"), busy_stream_count=1))
    assert (hang.is_proved, hang.diagnosis.details[0].key) == (False, "unproved_buffered")


MISMATCH = [[COMPLETED_ENTRY, make_entry(f"nccl:{name}", 2, False)] for name in ("all_reduce", "broadcast")]


def test_nccl_mismatch_is_reported_but_not_proved_where_ptrace_is_denied():
    hang = diagnose_hang(make_nccl_observations(*MISMATCH, is_probed=False))
    assert (hang.is_proved, hang.diagnosis.id, hang.diagnosis.certainty) == (False, "collective-mismatch", "likely")


def test_group_with_a_captured_collective_on_any_rank_is_not_compared():
    observations = [make_nccl_observations(*MISMATCH, captured_groups=["0:0"])[0], make_nccl_observations(*MISMATCH)[1]]
    assert find_mismatch_in_history(observations) is None
    assert diagnose_hang(observations).diagnosis.case == "waiting-for-gpu"


def test_collective_with_an_unknown_name_is_not_a_mismatch():
    histories = [[COMPLETED_ENTRY, make_entry(f"nccl:{name}", 2, False)] for name in ("all_gather", "all_gather_v2")]
    assert not diagnose_hang(make_nccl_observations(*histories)).is_proved


def test_uneven_all_gather_is_not_a_mismatch():
    histories = [[{**make_entry("nccl:all_gather", 1, True, (size,)), "output_sizes": [[2], [3]]}] for size in (2, 3)]
    assert find_mismatch_in_history(make_nccl_observations(*histories)) is None


def test_parts_of_a_completed_p2p_batch_are_not_pending():
    parts = [make_entry(f"nccl:{name}", 1, False, p2p=True) for name in ("send 0->1", "recv 0<-1")]
    trace = build_trace([COMPLETED_ENTRY, *parts, make_entry("nccl:coalesced", 1, True)], [])
    assert [operation[2] for operation in trace["operations"]] == [True] * 3


def test_late_nccl_rank_is_root_cause():
    hang = diagnose_hang(
        make_nccl_observations([COMPLETED_ENTRY, make_entry("nccl:all_reduce", 2, False)], [COMPLETED_ENTRY])
    )
    assert (hang.is_proved, hang.diagnosis.id, hang.diagnosis.ranks) == (False, "rank-stalled", (1,))


def test_all_ranks_blocked_in_first_nccl_call_suggests_p2p_failure():
    for history in ([], [make_entry("nccl:all_gather", 1, False)]):
        hang = diagnose_hang(make_nccl_observations(history, history, file=C10D))
        assert (hang.is_proved, hang.diagnosis.id, hang.diagnosis.certainty) == (False, "nccl-p2p", "possible")


def test_stacks_identify_late_rank_without_flight_recorder():
    groups = {"0": range(2)}
    hang = diagnose_hang(
        [make_observation(0, [], groups, file=C10D), make_observation(1, [], groups, expression="time.sleep(9)")]
    )
    assert (hang.is_proved, hang.diagnosis.ranks, hang.diagnosis.certainty) == (False, (1,), "likely")


def test_rank_in_debugger_is_not_a_stall():
    waiting = make_nccl_observations([COMPLETED_ENTRY, make_entry("nccl:all_reduce", 2, False)], [COMPLETED_ENTRY])[0]
    stack = [{"file": "/usr/lib/python3.11/pdb.py", "line": 1, "function": "interaction"}]
    assert diagnose_hang([waiting, make_observation(1, [COMPLETED_ENTRY], {"0": range(2)}, stack=stack)]) is None


def test_diagnosis_of_thousands_of_ranks_fits_one_screen(tmp_path):
    groups = {"0:0": ((0, 4096, 1),)}
    histories = [[make_entry("gloo:all_reduce", 1, False)], [make_entry("gloo:broadcast", 1, False, line=7)]]
    variants = [make_observation(0, history, {}, backend="gloo") for history in histories]
    observations = [
        msgspec.structs.replace(variants[rank % 7 == 3], rank=rank, groups=groups, is_blocked=True)
        for rank in range(4096)
    ]
    hang = diagnose_hang(observations)
    assert (hang.is_proved, hang.diagnosis.ranks) == (True, tuple(range(3, 4096, 7)))
    with open(tmp_path / "output", "w") as stream:
        assert len(render_diagnosis(describe_diagnosis(hang.diagnosis, "en"), "en", stream)) < 24 * 80


class Instruction(NamedTuple):
    name: str
    target: str | int
    """The group of a collective, or the peer of a P2P operation."""
    is_blocking: bool


class Call(NamedTuple):
    name: str
    target: str | int
    sequence_number: int

    @property
    def is_p2p(self):
        return self.name in ("send", "recv")


class Simulation:
    """Models gloo: a collective completes once all members issue the same call, a P2P operation once both peers do."""

    def __init__(self, programs, groups):
        self.programs, self.groups = programs, groups
        self.issued = [[] for _ in programs]
        self.completed = set()

    def list_pending_calls(self, rank):
        return [call for call in self.issued[rank] if (rank, call) not in self.completed]

    def is_waiting(self, rank):
        """A rank waits for a blocking call, and for all pending calls at the end of its program."""
        calls, pending = self.issued[rank], self.list_pending_calls(rank)
        is_at_end = len(calls) == len(self.programs[rank])
        is_blocked = calls and self.programs[rank][len(calls) - 1].is_blocking and calls[-1] in pending
        return bool(is_blocked or (is_at_end and pending))

    def iterate_transitions(self):
        """Yield (rank, call) if `call` can complete, and (rank, None) if `rank` can issue its next instruction."""
        for rank, program in enumerate(self.programs):
            if len(self.issued[rank]) < len(program) and not self.is_waiting(rank):
                yield rank, None
            yield from ((rank, call) for call in self.list_pending_calls(rank) if self.can_complete(rank, call))

    def can_complete(self, rank, call):
        name, target, sequence_number = call
        if call.is_p2p:
            return Call("send" if name == "recv" else "recv", rank, sequence_number) in self.issued[target]
        pending = self.list_pending_calls(rank)
        has_earlier = any(other.target == target and other.sequence_number < sequence_number for other in pending)
        return not has_earlier and all(call in self.issued[member] for member in self.groups[target])

    def apply_transition(self, rank, completed_call):
        if completed_call:
            self.completed.add((rank, completed_call))
            return
        name, target, _ = self.programs[rank][len(self.issued[rank])]
        count = sum(call.target == target and (not call.is_p2p or call.name == name) for call in self.issued[rank])
        self.issued[rank].append(Call(name, target, count + 1))

    def observe_ranks(self):
        return [self.observe_rank(rank) for rank in range(len(self.programs))]

    def observe_rank(self, rank):
        calls, pending = self.issued[rank], self.list_pending_calls(rank)
        entries = [
            make_entry(f"gloo:{call.name}", call.sequence_number, call not in pending, group=call.target)
            for call in calls
            if not call.is_p2p
        ]
        channels = {call: ("0:0", call.name == "send", call.target, 0) for call in calls if call.is_p2p}
        p2p_operations = [
            {"channel": channel, "sequence_number": call.sequence_number, "size": 1 << 20, "timeout_seconds": 1800}
            for call, channel in channels.items()
            if call in pending
        ]
        counts = list({channel: call.sequence_number for call, channel in channels.items()}.items())
        groups = {name: members for name, members in self.groups.items() if rank in members}
        expression = "work.wait()" if self.is_waiting(rank) else "time.sleep(1)"
        return make_observation(
            rank, entries, groups, expression, backend="gloo", p2p_operations=p2p_operations, p2p_counts=counts
        )


@st.composite
def simulations(draw):
    """Generate programs that can complete, then permute the instructions of up to two ranks."""
    world_size = draw(st.integers(2, 4))
    ranks = st.integers(0, world_size - 1)
    groups = {"0": list(range(world_size)), "1": sorted(draw(st.sets(ranks, min_size=2)))}
    programs = [[] for _ in range(world_size)]
    for _ in range(draw(st.integers(1, 6))):
        if draw(st.booleans()):
            name, group = draw(st.sampled_from(["all_reduce", "barrier"])), draw(st.sampled_from("01"))
            participants = [(member, name, group) for member in groups[group]]
        else:
            sender, receiver = draw(st.lists(ranks, min_size=2, max_size=2, unique=True))
            participants = [(sender, "send", receiver), (receiver, "recv", sender)]
        for rank, name, target in participants:
            programs[rank].append(Instruction(name, target, draw(st.booleans())))
    for rank in draw(st.sets(ranks, max_size=2)):
        programs[rank] = draw(st.permutations(programs[rank]))
    return Simulation([[*program, Instruction("barrier", "0", True)] for program in programs], groups)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(simulations(), st.randoms(use_true_random=False))
def test_deadlock_is_proved_exactly_when_no_transition_is_possible(simulation, random):
    while transitions := list(simulation.iterate_transitions()):
        hang = diagnose_hang(simulation.observe_ranks())
        assert not (hang and hang.is_proved)
        simulation.apply_transition(*random.choice(transitions))
    if all(map(simulation.is_waiting, range(len(simulation.programs)))):
        assert diagnose_hang(simulation.observe_ranks()).is_proved
