"""Selects the root cause among a run's candidates."""

from collections.abc import Callable, Sequence

from rankrun.diagnosis.logs.candidates import FailureKind, LogCandidate, Severity
from rankrun.diagnosis.logs.ranks import find_first_exit, find_secondary_ranks
from rankrun.logs.events import LoggedException, ProcessExit
from rankrun.logs.launchers import SUMMARY_EXIT_CODE_LITERAL

_UNDERLYING_CAUSE_IDS = {
    "backend-unavailable": {"cuda-version-mismatch", "gpu-hardware"},
    "cuda-kernel-fault": {"gpu-hardware"},
    "ddp-model-mismatch": {"gpu-hardware", "network-interface", "shm-exhausted"},
    "disk-full": {"shm-exhausted"},
}
"""Maps an error that appears conclusive to the other causes that are known to produce it."""
_MIN_CRITICAL_WEIGHT = 65
"""A process rarely recovers from a case with at least this weight."""


def select_root_cause(candidates: Sequence[LogCandidate]) -> LogCandidate | None:
    """Return the candidate that best explains the end of the job, or None. `candidates` must be in log order."""
    recent = [candidate for candidate in candidates if not candidate.is_stale]
    failures = [candidate for candidate in recent if candidate.severity > Severity.WARNING]
    if not failures:
        return None
    cause = _select_cause(failures, recent)
    crash = _select_best(
        failures, lambda failure: failure.kind is FailureKind.SIGNAL and not _is_killed_by_launcher(failure, failures)
    )
    symptom = _select_best(failures, lambda failure: failure.kind in (FailureKind.SECONDARY, FailureKind.NONSPECIFIC))
    termination = None
    if _is_terminated_externally(failures):
        termination = _select_best(failures, lambda failure: failure.kind is FailureKind.TERMINATION)
    if termination and (cause is None or _is_weak_evidence(cause)):
        return termination
    if cause and not (crash and _overrides_cause(crash, cause, failures)) and not _follows_symptom(cause, failures):
        return cause
    if crash and not (symptom and _is_secondary_crash(crash, symptom, failures)):
        return crash
    return (
        _select_stale_failure(candidates)
        or _select_warning(recent, symptom)
        or symptom
        or termination
        or find_first_exit(failures)
        or failures[0]
    )


def _select_best(candidates: Sequence[LogCandidate], predicate: Callable[[LogCandidate], bool]) -> LogCandidate | None:
    """Return the deepest match of `predicate`. Ties go to the rank that exited first, then to the earliest line."""
    first_exit = find_first_exit(candidates)

    def get_priority(candidate: LogCandidate) -> tuple[object, ...]:
        is_first = candidate.rank is None or (first_exit is not None and candidate.rank == first_exit.rank)
        is_exit = isinstance(candidate.event, ProcessExit) or SUMMARY_EXIT_CODE_LITERAL in candidate.event.line.text
        return candidate.case.priority[:2], is_first or candidate.kind is FailureKind.SECONDARY, not is_exit

    return max(filter(predicate, candidates), key=get_priority, default=None)


def _select_cause(failures: Sequence[LogCandidate], recent: Sequence[LogCandidate]) -> LogCandidate | None:
    """Return the best candidate of kind CAUSE. An exception with a certain case takes precedence over any line."""
    causes = [failure for failure in failures if failure.kind is FailureKind.CAUSE]
    exception = _select_exception([cause for cause in causes if isinstance(cause.event, LoggedException)])
    line_match = _select_best(causes, lambda cause: not isinstance(cause.event, LoggedException))
    cause = exception or line_match
    if (
        exception
        and line_match
        and line_match.case.weight > exception.case.weight
        and (_is_weak_evidence(exception) or exception.case.certainty != "certain")
    ):
        cause = line_match
    if cause and cause.is_ambiguous:
        # A critical error in a background thread surfaces in the main thread as an ambiguous exception.
        earlier = recent[: recent.index(cause)]
        cause = (
            _select_best(earlier, lambda other: isinstance(other.event, LoggedException) and _is_critical(other))
            or cause
        )
    cause_ids = _UNDERLYING_CAUSE_IDS.get(cause.case.id, set()) if cause else set()
    return (
        _select_best(recent, lambda other: other.case.id in cause_ids and other.case.certainty != "possible") or cause
    )


def _select_exception(exceptions: Sequence[LogCandidate]) -> LogCandidate | None:
    """Return the best uncaught exception, or else the last caught one. Among duplicates, prefer one with a location."""
    uncaught = [exception for exception in exceptions if exception.severity > Severity.CAUGHT]
    has_fatal = any(exception.severity == Severity.FATAL and not exception.is_ambiguous for exception in uncaught)
    best = _select_best(
        uncaught, lambda exception: not has_fatal or exception.severity == Severity.FATAL or _is_critical(exception)
    )
    if best is None:
        return exceptions[-1] if exceptions else None
    error_text = best.diagnosis.arguments["error"]
    duplicates = [exception for exception in uncaught if exception.diagnosis.arguments["error"] == error_text]
    return next((duplicate for duplicate in duplicates if duplicate.diagnosis.location), best)


def _is_critical(candidate: LogCandidate) -> bool:
    return candidate.case.weight >= _MIN_CRITICAL_WEIGHT


def _is_weak_evidence(cause: LogCandidate) -> bool:
    return cause.is_ambiguous or cause.severity == Severity.CAUGHT


def _is_killed_by_launcher(crash: LogCandidate, failures: Sequence[LogCandidate]) -> bool:
    """After one rank fails, a launcher sends SIGKILL to the ranks that do not exit."""
    first = find_first_exit(failures)
    return crash.case.id == "killed" and first is not None and first.case.id != "killed" and crash.rank is not None


def _is_terminated_externally(failures: Sequence[LogCandidate]) -> bool:
    """Return whether a termination request precedes every fatal failure.

    Only the order is informative: a termination signal often follows the real failure, and often causes errors itself.
    """
    first_exit = find_first_exit(failures)
    for failure in failures:
        if failure.kind is FailureKind.TERMINATION:
            return True
        is_recoverable = failure.severity == Severity.CAUGHT or (failure.is_bare_exception and failure.is_ambiguous)
        is_own_error = failure.kind is not FailureKind.WRAPPER and not is_recoverable
        if is_own_error or failure is first_exit or failure.has_return_code:
            return False
    return False


def _overrides_cause(crash: LogCandidate, cause: LogCandidate, failures: Sequence[LogCandidate]) -> bool:
    if cause.severity == Severity.CAUGHT:
        return not _is_critical(cause)
    return not crash.is_abort and (
        cause.is_bare_exception or (cause.is_ambiguous and _happened_before(crash, cause, failures))
    )


def _happened_before(crash: LogCandidate, other: LogCandidate, failures: Sequence[LogCandidate]) -> bool:
    """Log order is not enough: a launcher reports a crash at its next poll, after other ranks have logged errors."""
    if failures.index(crash) < failures.index(other):
        return True
    if other.rank is not None and crash.rank is not None:
        return other.rank != crash.rank and other.case.id != "collective-timeout"
    return other.case.id == "peer-lost" or other.kind is FailureKind.NONSPECIFIC


def _is_secondary_crash(crash: LogCandidate, symptom: LogCandidate, failures: Sequence[LogCandidate]) -> bool:
    """Return whether `crash` results from a symptom. An error in a C++ thread, such as the NCCL watchdog, aborts."""
    secondary_ranks = find_secondary_ranks(failures)
    is_rank_unknown = crash.rank is None or None in secondary_ranks or not secondary_ranks
    if crash.rank in secondary_ranks - {None} or (crash.is_abort and is_rank_unknown):
        return True
    return not _happened_before(crash, symptom, failures)


def _follows_symptom(cause: LogCandidate, failures: Sequence[LogCandidate]) -> bool:
    """Return whether `cause` is ambiguous, and its rank had already lost a peer or timed out."""
    earlier = failures[: failures.index(cause)] if cause.is_ambiguous else ()
    return any(failure.kind is FailureKind.SECONDARY and failure.rank == cause.rank for failure in earlier)


def _select_stale_failure(candidates: Sequence[LogCandidate]) -> LogCandidate | None:
    """Return an early failure that may have ended a rank. Its peers can log thousands of lines before they notice."""

    def may_be_fatal(candidate: LogCandidate) -> bool:
        if not (candidate.is_primary and candidate.is_stale):
            return False
        severity = candidate.severity
        return severity == Severity.FATAL or (severity == Severity.ERROR and _is_critical(candidate))

    return _select_best(candidates[::-1], may_be_fatal)


def _select_warning(recent: Sequence[LogCandidate], symptom: LogCandidate | None) -> LogCandidate | None:
    """A warning takes precedence over a wrapper or a nonspecific error, but not over a secondary failure."""
    if symptom and symptom.kind is FailureKind.SECONDARY:
        return None
    kinds = (FailureKind.CAUSE, FailureKind.SECONDARY)
    return _select_best(
        recent,
        lambda candidate: (
            candidate.severity == Severity.WARNING and candidate.kind in kinds and not candidate.is_ignored
        ),
    )
