"""Diagnoses mismatched collectives and wait cycles: selects the root cause ranks and the catalog case."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rankrun.diagnosis.hang.collectives import collect_captured_groups, get_signature, has_mismatch
from rankrun.diagnosis.hang.locations import build_rank_locations
from rankrun.diagnosis.hang.wait_graph import Wait, collect_missing_ranks
from rankrun.model.diagnoses import Diagnosis, Evidence, MessageArgument
from rankrun.model.observations import CONNECT_BACKEND, INIT_BACKEND, CollectiveCall, WorkerObservation

_MAX_EVIDENCE_COUNT = 3


class _Partition(NamedTuple):
    """Ranks that issued equivalent calls."""

    ranks: tuple[int, ...]
    call: CollectiveCall


def diagnose_mismatch(observations: Mapping[int, WorkerObservation], waits: Sequence[Wait], wait: Wait) -> Diagnosis:
    """Diagnose `wait`, in which ranks issued incompatible calls with the same sequence number."""
    roots_differ = len({call.root for call in wait.calls.values()} - {None}) > 1
    partitions = _partition_ranks(wait.calls, lambda call: (get_signature(call), roots_differ and call.root))
    outlier, reference = partitions[0], partitions[-1]
    is_tie = len(outlier.ranks) == len(reference.ranks)
    cause_id, case = "collective-mismatch", _classify_difference(outlier.call, reference.call)
    if is_tie and (_has_exited_loop(observations, reference, outlier) or _is_new_forward_call(reference)):
        outlier, reference = reference, outlier
    if _has_exited_loop(observations, outlier, reference):
        cause_id, case, is_tie = "rank-left-early", "left-loop", False
    elif _has_exited_loop(observations, reference, outlier):
        case = "extra-steps"
    elif _is_new_forward_call(outlier) and not _is_new_forward_call(reference):
        case, is_tie = "lone-forward", False
    evidence = tuple(_build_evidence(partition, wait.sequence_number) for partition in (outlier, reference))
    diagnosis = _build_diagnosis(observations, waits, outlier, reference, is_tie)
    return replace(diagnosis, id=cause_id, case=case, evidence=evidence)


def diagnose_cycle(
    observations: Mapping[int, WorkerObservation], waits: Sequence[Wait], cycle: Sequence[Wait]
) -> Diagnosis:
    """Diagnose `cycle`, in which each rank waits for a peer that is blocked in a different operation."""
    missing_ranks = collect_missing_ranks(cycle)
    pending = [(rank, wait.calls[rank]) for wait in cycle for rank in wait.waiting_ranks if rank in missing_ranks]
    # A rank with several pending calls is blocked in the one at its current frame.
    calls = dict(pending) | {rank: call for rank, call in pending if call.frame == observations[rank].frame}
    partitions = _partition_ranks(calls, lambda call: (call.name, call.group, call.frame))
    names = {call.name for call in calls.values()}
    if any(call.backend == INIT_BACKEND for call in calls.values()):
        case = "new-group"
    elif names <= {"send", "recv"}:
        case = "transfer-cycle"
    else:
        case = "unpaired-transfer" if names & {"send", "recv"} else "group-order"
    is_tie = len(partitions) == 1 or len(partitions[0].ranks) == len(partitions[1].ranks)
    diagnosis = _build_diagnosis(observations, waits, partitions[0], partitions[-1], is_tie)
    arguments = {"all": tuple(sorted(calls)), **(diagnosis.arguments if len(partitions) > 1 else {})}
    evidence = tuple(_build_evidence(partition) for partition in partitions[:_MAX_EVIDENCE_COUNT])
    return replace(diagnosis, case=case, arguments=arguments, evidence=evidence)


def find_mismatch_in_history(observations: Sequence[WorkerObservation]) -> Diagnosis | None:
    """Diagnose the earliest mismatched collective in the recorded history, whether or not it completed."""
    history: dict[tuple[str, int], dict[int, CollectiveCall]] = defaultdict(dict)
    for observation in observations:
        keys = [call.sequence_key for call in observation.calls]
        for operation in observation.operations:
            index = operation.call_index
            history[keys[index], operation.sequence_number][observation.rank] = observation.calls[index]
    captured_groups = collect_captured_groups(observations)
    for (_, sequence_number), calls in sorted(history.items(), key=lambda item: item[0][1]):
        if has_mismatch(calls.values()) and next(iter(calls.values())).group not in captured_groups:
            wait = Wait([], calls=calls, sequence_number=sequence_number, is_mismatched=True)
            participants = {observation.rank: observation for observation in observations if observation.rank in calls}
            return diagnose_mismatch(participants, [wait], wait)
    return None


def _partition_ranks(
    calls: Mapping[int, CollectiveCall], key: Callable[[CollectiveCall], Hashable]
) -> list[_Partition]:
    """Partition the ranks by the `key` of their call, smallest partition first."""
    ranks_by_key: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(calls):
        ranks_by_key[key(calls[rank])].append(rank)
    return [_Partition(tuple(ranks), calls[ranks[0]]) for ranks in sorted(ranks_by_key.values(), key=len)]


def _build_diagnosis(
    observations: Mapping[int, WorkerObservation],
    waits: Sequence[Wait],
    outlier: _Partition,
    reference: _Partition,
    is_tie: bool,
) -> Diagnosis:
    arguments: dict[str, MessageArgument] = {}
    for prefix, (ranks, call) in (("odd", outlier), ("usual", reference)):
        arguments |= {prefix: ranks, f"{prefix}_call": call.name, f"{prefix}_tensor": call.dtype + call.shape}
    locations = build_rank_locations(observations, waits, (outlier.ranks, reference.ranks))
    frame = locations[0].frame if locations else None
    root_cause_ranks = () if is_tie else outlier.ranks
    return Diagnosis("collective-mismatch", None, "certain", root_cause_ranks, frame, (), arguments, locations)


def _classify_difference(first: CollectiveCall, second: CollectiveCall) -> str:
    if first.name != second.name or first.ddp_phase != second.ddp_phase:
        return "different-calls"
    return "different-roots" if get_signature(first) == get_signature(second) else "different-tensors"


def _is_new_forward_call(partition: _Partition) -> bool:
    """Return whether the call is a DDP forward pass from a call site that has never completed one."""
    return partition.call.ddp_phase == "forward" and not partition.call.has_completed_before


def _has_exited_loop(observations: Mapping[int, WorkerObservation], exited: _Partition, looping: _Partition) -> bool:
    """Return whether `exited` is outside a loop that all ranks had entered, and in which `looping` still iterates."""
    loop, stack = observations[looping.ranks[0]].loop, observations[exited.ranks[0]].stack
    if not (loop and stack and looping.call.has_completed_before):
        return False
    return not any(frame.file == loop.file and loop.first_line <= frame.line <= loop.last_line for frame in stack)


def _build_evidence(partition: _Partition, sequence_number: int = 0) -> Evidence:
    rank, call = partition.ranks[0], partition.call
    fields = (
        f"rank {rank}:",
        call.name if call.backend in (INIT_BACKEND, CONNECT_BACKEND) else f"{call.backend}:{call.name}",
        call.dtype + call.shape,
        f"root={call.root}" if call.root is not None else "",
        f"group={call.group.partition(':')[2]}",
        f"seq={sequence_number}" if sequence_number else "",
    )
    return Evidence(" ".join(filter(None, fields)), rank)
