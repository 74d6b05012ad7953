"""Correlates hangs with failures: an exception can cause a deadlock, and a stall can end in a timeout."""

from collections.abc import Sequence

from msgspec.structs import replace

from rankrun.diagnosis.crash.root_cause import select_root_cause
from rankrun.diagnosis.hang import mismatch
from rankrun.diagnosis.hang.analysis import diagnose_hang
from rankrun.diagnosis.hang.locations import build_rank_locations
from rankrun.model.diagnoses import Diagnosis, Message, RankLocation
from rankrun.model.failures import FailureCandidate, FailurePriority
from rankrun.model.observations import WorkerObservation

_TIMEOUT_CAUSE_IDS = ("collective-timeout", "rank-stalled", "rendezvous-unreachable")


def correlate_hang(hang: Diagnosis, candidates: Sequence[FailureCandidate]) -> Diagnosis:
    """Return the exception that caused `hang`, if a rank raised one and is now blocked in cleanup code.

    Otherwise return `hang`, with a detail for a traceback that one of its ranks printed recently.
    """
    hung_ranks = {rank for location in hang.rank_locations for rank in location.ranks}
    # An exception that all ranks share is ignored: a whole program can run inside an `except` block.
    failing = [
        candidate
        for candidate in candidates
        if candidate.priority <= FailurePriority.FAILING
        and (len(hung_ranks) < 2 or not hung_ranks <= set(candidate.diagnosis.ranks))
    ]
    if failing:
        diagnosis = select_root_cause(failing).diagnosis
        locations = _get_own_location(diagnosis) + hang.rank_locations
        detail = Message("hung_in_cleanup", {"ranks": diagnosis.ranks})
        return replace(diagnosis, rank_locations=locations, details=(*diagnosis.details, detail))
    printed = [candidate for candidate in candidates if candidate.priority is FailurePriority.PRINTED_TRACEBACK]
    return _add_error_detail(hang, "printed_before", printed)


def correlate_stall(stall: Diagnosis, candidates: Sequence[FailureCandidate]) -> Diagnosis:
    """Add a detail for an exception that a late rank is handling.

    The exception does not replace the diagnosis: the rank may be cleaning up, or may recover as intended.
    """
    failing = [candidate for candidate in candidates if candidate.priority <= FailurePriority.FAILING]
    return _add_error_detail(stall, "handling", failing)


def needs_observations(root_cause: FailureCandidate) -> bool:
    """Return whether the workers' errors are inconclusive, so that `correlate_failure` should be called."""
    return (
        root_cause.priority >= FailurePriority.EXITED
        or root_cause.diagnosis.id == "collective-mismatch"
        or root_cause.diagnosis.case == "too-few-joined"
    )


def correlate_failure(
    root_cause: FailureCandidate,
    candidates: Sequence[FailureCandidate],
    stall: Diagnosis | None,
    observations: Sequence[WorkerObservation],
) -> Diagnosis:
    """Refine `root_cause` with the workers' collective history, and with the `stall` that preceded the failure."""
    diagnosis = root_cause.diagnosis
    timeout = next((item.diagnosis for item in candidates if item.diagnosis.id in _TIMEOUT_CAUSE_IDS), None)
    if past_mismatch := mismatch.find_mismatch_in_history(observations):
        return replace(past_mismatch, evidence=(timeout or diagnosis).evidence[:1] + past_mismatch.evidence)
    if diagnosis.id == "collective-mismatch":
        return _attribute_gloo_mismatch(diagnosis, observations)
    if timeout is None:
        is_mesh_error = "connectFullMesh" in str(diagnosis.arguments.get("error"))
        if is_mesh_error and root_cause.priority is FailurePriority.SECONDARY:
            # Every rank joined and none failed on its own, so the connection was refused at a wrong address.
            return replace(diagnosis, id="network-interface", case="mesh", certainty="likely")
        return diagnosis
    stall = stall or _reconstruct_stall(candidates, observations)
    if stall is None or (not stall.ranks and stall.id == "rank-stalled"):
        return diagnosis
    certainty = "likely" if stall.certainty == "possible" and stall.case != "different-lines" else stall.certainty
    detail = Message("timed_out_waiting", {"ranks": timeout.ranks})
    return replace(stall, certainty=certainty, evidence=timeout.evidence[:1] + stall.evidence, details=(detail,))


def _add_error_detail(hang: Diagnosis, message_key: str, candidates: Sequence[FailureCandidate]) -> Diagnosis:
    """Add a detail that quotes the first error on one of `hang.ranks`.

    Without the Flight Recorder a hang names no rank, and an error on any rank is then the best evidence.
    """
    for diagnosis in (candidate.diagnosis for candidate in candidates):
        if diagnosis.evidence and (not hang.ranks or set(diagnosis.ranks) & set(hang.ranks)):
            detail = Message(message_key, {"ranks": diagnosis.ranks, "error": diagnosis.evidence[0].text})
            return replace(hang, details=(*hang.details, detail))
    return hang


def _reconstruct_stall(
    candidates: Sequence[FailureCandidate], observations: Sequence[WorkerObservation]
) -> Diagnosis | None:
    """Diagnose the stall that preceded a timeout, by treating every rank with a secondary failure as waiting.

    A rank that torch's watchdog aborted, or that failed during initialization, has no record of its pending operation.
    """
    secondary = [candidate for candidate in candidates if candidate.priority is FailurePriority.SECONDARY]
    ranks = {rank for candidate in secondary for rank in candidate.diagnosis.ranks}
    hang = diagnose_hang([replace(item, state="waiting") if item.rank in ranks else item for item in observations])
    return hang.diagnosis if hang and hang.diagnosis.id in ("rank-stalled", "collective-mismatch") else None


def _attribute_gloo_mismatch(diagnosis: Diagnosis, observations: Sequence[WorkerObservation]) -> Diagnosis:
    """Keep `diagnosis.ranks` only if they are a minority: gloo aborts whichever rank has the smaller tensor."""
    others = {observation.rank: observation for observation in observations if observation.rank not in diagnosis.ranks}
    ranks = diagnosis.ranks if len(diagnosis.ranks) < len(others) else ()
    locations = _get_own_location(diagnosis) + build_rank_locations(others, [], [others])
    return replace(diagnosis, ranks=ranks, rank_locations=locations)


def _get_own_location(diagnosis: Diagnosis) -> tuple[RankLocation, ...]:
    return (RankLocation(diagnosis.ranks, diagnosis.location),) if diagnosis.location else ()
