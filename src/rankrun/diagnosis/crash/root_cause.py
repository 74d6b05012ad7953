"""Separates the root cause of a failure from the secondary failures."""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rankrun.diagnosis.certainty import cap_at_likely
from rankrun.model.diagnoses import Diagnosis, Message, RankLocation
from rankrun.model.failures import FailureCandidate, FailurePriority

_MAX_OTHER_FAILURE_COUNT = 2
_MAX_CANDIDATE_COUNT = 16
_PARAMETER_COUNT_MISMATCH = re.compile(r"but Rank \d+ has (\d+) params")
"""DDP's error when models differ. The group is the parameter count of the rank that raised it."""


def merge_candidates(candidates: Iterable[FailureCandidate]) -> list[FailureCandidate]:
    """Merge the candidates of ranks that failed the same way, and sort them by priority, then earliest first."""
    groups: dict[object, list[FailureCandidate]] = {}
    for candidate in sorted(candidates, key=lambda candidate: (candidate.priority, candidate.time)):
        diagnosis = candidate.diagnosis
        # A worker that is still cleaning up is merged with those that have already exited with the same error.
        priority = max(candidate.priority, FailurePriority.FAILING)
        error = str(diagnosis.arguments.get("error", ""))
        mismatch = _PARAMETER_COUNT_MISMATCH.search(error)
        error_key = mismatch[1] if mismatch else error.partition(":")[0]
        groups.setdefault((priority, diagnosis.id, diagnosis.case, diagnosis.location, error_key), []).append(candidate)
    merged = [
        _replace_ranks(group[0], _collect_ranks(candidate.diagnosis for candidate in group))
        for group in groups.values()
    ]
    if all(candidate.collective_count for candidate in merged if candidate.priority is FailurePriority.FAILED):
        merged.sort(key=_get_progress_sort_key)
    kept, dropped = merged[:_MAX_CANDIDATE_COUNT], merged[_MAX_CANDIDATE_COUNT:]
    return kept + [candidate for candidate in dropped if candidate.priority is FailurePriority.SECONDARY][:1]


def select_root_cause(candidates: Sequence[FailureCandidate]) -> FailureCandidate:
    """Return the highest-priority candidate, with the other failures summarized in its diagnosis."""
    merged = merge_candidates(candidates)
    root_cause, diagnosis = merged[0], merged[0].diagnosis
    secondary = _filter_diagnoses(merged, FailurePriority.SECONDARY)
    if root_cause.priority is FailurePriority.SECONDARY:
        return replace(root_cause, diagnosis=replace(diagnosis, ranks=(), rank_locations=_collect_locations(secondary)))
    if _PARAMETER_COUNT_MISMATCH.search(str(diagnosis.arguments.get("error"))):
        return _select_minority_model([candidate for candidate in merged if candidate.diagnosis.id == diagnosis.id])
    details = []
    if root_cause.priority is FailurePriority.EXITED:
        exited = _filter_diagnoses(merged, FailurePriority.EXITED)
        diagnosis = replace(
            diagnosis,
            ranks=_collect_ranks(exited),
            rank_locations=_collect_locations(exited + secondary),
            evidence=secondary[0].evidence[:1] if secondary else (),
            arguments={"others": _collect_ranks(secondary)},
        )
    elif secondary:
        details.append(Message("victims", {"ranks": _collect_ranks(secondary)}))
    if other_failures := _filter_diagnoses(merged[1:], FailurePriority.FAILED):
        diagnosis = cap_at_likely(diagnosis)
        for other in other_failures[:_MAX_OTHER_FAILURE_COUNT]:
            error = other.evidence[0].text if other.evidence else other.id
            details.append(Message("also_failed", {"ranks": other.ranks, "error": error}))
    return replace(root_cause, diagnosis=replace(diagnosis, details=(*diagnosis.details, *details)))


def _get_progress_sort_key(candidate: FailureCandidate) -> tuple[FailurePriority, int]:
    return candidate.priority, candidate.collective_count if candidate.priority is FailurePriority.FAILED else 0


def _select_minority_model(candidates: list[FailureCandidate]) -> FailureCandidate:
    """Select the ranks with the least common model, or no rank on a tie. Every rank raises when the models differ."""
    smallest, *others = sorted(candidates, key=lambda candidate: len(candidate.diagnosis.ranks))
    is_minority = others and len(smallest.diagnosis.ranks) < len(others[0].diagnosis.ranks)
    return smallest if is_minority else _replace_ranks(smallest, ())


def _filter_diagnoses(candidates: Iterable[FailureCandidate], priority: FailurePriority) -> list[Diagnosis]:
    return [candidate.diagnosis for candidate in candidates if candidate.priority is priority]


def _replace_ranks(candidate: FailureCandidate, ranks: tuple[int, ...]) -> FailureCandidate:
    return replace(candidate, diagnosis=replace(candidate.diagnosis, ranks=ranks))


def _collect_ranks(diagnoses: Iterable[Diagnosis]) -> tuple[int, ...]:
    return tuple(sorted({rank for diagnosis in diagnoses for rank in diagnosis.ranks}))


def _collect_locations(diagnoses: Iterable[Diagnosis]) -> tuple[RankLocation, ...]:
    return tuple(RankLocation(diagnosis.ranks, diagnosis.location) for diagnosis in diagnoses if diagnosis.location)
