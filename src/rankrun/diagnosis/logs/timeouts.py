"""Refines a collective timeout by comparing the NCCL watchdog messages of all ranks."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from rankrun.diagnosis.logs.candidates import build_evidence
from rankrun.logs.events import CollectiveCounts, CollectiveTimeout, ParsedLog
from rankrun.model.diagnoses import Diagnosis, Message

_SYMMETRIC_OPERATIONS = ("ALLREDUCE", "BROADCAST", "ALLGATHER", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE", "REDUCE")
"""These must be identical on every rank. Send, receive and all-to-all differ between ranks by design."""

# Each event is paired with the name of its log.
_TimeoutsByRank = dict[int, tuple[str, CollectiveTimeout]]
_Counts = list[tuple[str, CollectiveCounts]]


def refine_timeout(
    diagnosis: Diagnosis, logs: Sequence[ParsedLog], world_size: int, is_world_size_known: bool
) -> Diagnosis:
    """Add the root cause ranks or a more specific cause. `world_size` is a lower bound unless `is_world_size_known`."""
    timeouts: _TimeoutsByRank = {}
    counts: _Counts = []
    for log in logs:
        for event in log.events:
            if isinstance(event, CollectiveTimeout):
                timeouts.setdefault(event.rank, (log.name, event))
            elif isinstance(event, CollectiveCounts):
                counts.append((log.name, event))
    if not timeouts:
        return diagnosis
    return (
        _diagnose_mismatch(timeouts, counts)
        or _diagnose_late_ranks(diagnosis, timeouts, counts)
        or _diagnose_missing_ranks(diagnosis, timeouts, counts, world_size, is_world_size_known)
    )


def _is_symmetric(call: CollectiveTimeout) -> bool:
    """A batch of sends and receives is also coalesced, but has no element count: torch prints 2**64 - 1."""
    is_coalesced_collective = call.operation.endswith("COALESCED") and bool(call.element_count)
    return call.operation in _SYMMETRIC_OPERATIONS or is_coalesced_collective


def _diagnose_mismatch(timeouts: _TimeoutsByRank, counts: _Counts) -> Diagnosis | None:
    """Detect calls with the same process group and sequence number but a different operation or element count."""
    calls = [call for _, call in timeouts.values() if _is_symmetric(call)]
    groups = {count.group for _, count in counts if count.rank in timeouts}
    signatures = Counter((call.operation, call.element_count) for call in calls)
    if len(groups) > 1 or len(signatures) < 2 or len({call.sequence_number for call in calls}) > 1:
        return None
    if (sequence_number := calls[0].sequence_number) is None:
        return None
    (majority_signature, majority_count), (_, second_count) = signatures.most_common(2)
    outliers = [call for call in calls if (call.operation, call.element_count) != majority_signature]
    majority_call = next(call for call in calls if call not in outliers)
    examples = sorted((majority_call, outliers[0]), key=lambda call: call.line.number)
    return Diagnosis(
        "collective-mismatch",
        None,
        "likely",
        ranks=tuple(sorted(call.rank for call in outliers)) if majority_count > second_count else (),
        evidence=tuple(build_evidence(call.line, timeouts[call.rank][0]) for call in examples),
        details=(Message("log_collectives_differ", {"sequence_number": sequence_number}),),
    )


def _diagnose_late_ranks(diagnosis: Diagnosis, timeouts: _TimeoutsByRank, counts: _Counts) -> Diagnosis | None:
    """Detect ranks whose counters, printed on a dump signal, show that they never enqueued the pending collective."""
    pending_by_group = {
        count.group: count.completed + 1
        for _, count in counts
        if count.rank in timeouts and count.enqueued > count.completed
    }
    evidence_by_rank = {
        count.rank: build_evidence(count.line, file)
        for file, count in counts
        if count.rank not in timeouts and count.enqueued == count.completed < pending_by_group.get(count.group, -1)
    }
    if not evidence_by_rank:
        return None
    late_ranks = tuple(sorted(evidence_by_rank))
    evidence = (*diagnosis.evidence[:1], evidence_by_rank[late_ranks[0]])
    detail = Message("log_late_ranks", {"late_ranks": late_ranks, "waiting_ranks": tuple(sorted(timeouts))})
    return Diagnosis("rank-stalled", None, "likely", late_ranks, None, evidence, details=(detail,))


def _diagnose_missing_ranks(
    diagnosis: Diagnosis, timeouts: _TimeoutsByRank, counts: _Counts, world_size: int, is_world_size_known: bool
) -> Diagnosis:
    """Attribute the timeout to the ranks that did not report it.

    This requires a report from most ranks, because the first abort can end the job before other watchdogs print theirs.
    """
    waiting_ranks = set(timeouts) | {count.rank for _, count in counts if count.enqueued > count.completed}
    if world_size > 2 * len(waiting_ranks):
        return diagnosis
    missing_ranks = tuple(sorted(set(range(world_size)) - waiting_ranks))
    if not missing_ranks:
        is_same_call = len({(call.sequence_number, call.operation) for _, call in timeouts.values()}) == 1
        if is_world_size_known and is_same_call and all(call.operation for _, call in timeouts.values()):
            return replace(diagnosis, fixes=(Message("log_all_ranks_waiting"),))
        return diagnosis
    if len(missing_ranks) > 1 and 4 * len(missing_ranks) > world_size:
        return diagnosis
    detail = Message(
        "log_missing_ranks", {"missing_ranks": missing_ranks, "waiting_ranks": tuple(sorted(waiting_ranks))}
    )
    return replace(diagnosis, ranks=missing_ranks, details=(detail,))
