"""Derives a job's outcome and diagnosis from its parsed logs."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rankrun.diagnosis.frames import find_user_frame
from rankrun.diagnosis.logs.candidates import FailureKind, LogCandidate, Severity, collect_candidates
from rankrun.diagnosis.logs.log_tail import diagnose_log_tail
from rankrun.diagnosis.logs.progress import (
    drop_buffered_progress,
    has_completed,
    has_trailing_output,
    mark_stale_candidates,
)
from rankrun.diagnosis.logs.ranks import (
    RankResolver,
    find_root_cause_ranks,
    find_secondary_ranks,
    has_exited_successfully,
    infer_min_world_size,
    infer_rank_by_elimination,
    is_reported_by_peer,
)
from rankrun.diagnosis.logs.root_cause import select_root_cause
from rankrun.diagnosis.logs.run_boundaries import find_last_run_start
from rankrun.diagnosis.logs.streams import drop_stdout_progress, find_stderr_end
from rankrun.diagnosis.logs.timeouts import refine_timeout
from rankrun.logs.events import (
    FatalStackDump,
    LoggedException,
    ParsedLog,
    PatternMatch,
    ProcessExit,
    ProgressUpdate,
    WorldSizeReport,
)
from rankrun.model.diagnoses import Certainty, Diagnosis, Evidence, Message
from rankrun.model.exceptions import Frame
from rankrun.model.report import Outcome

logger = logging.getLogger(__name__)

_OUTCOMES: dict[str, Outcome] = {"terminated": "terminated", "collective-timeout": "hung", "rank-stalled": "hung"}
_MAX_EVIDENCE_COUNT = 4
_ENVIRONMENT_KEYWORD = re.compile(
    r"path|file|dir|folder|checkpoint|exist|found|install|gpu|cuda|device|rank|world|distributed|batch|memory|port\b",
    re.I,
)
"""An unclassified error with one of these may be a more specific cause that the script reports in its own wording."""


class LogDiagnosis(NamedTuple):
    outcome: Outcome
    diagnosis: Diagnosis | None = None
    footer: Message | None = None
    """Set only without a diagnosis: an error that the user may have seen, and why it is not the root cause."""


class _Run(NamedTuple):
    """The last run in one log."""

    log: ParsedLog
    candidates: list[LogCandidate]
    start_line: int
    earlier_candidates: list[LogCandidate]
    """The candidates of the preceding runs."""
    stderr_end_line: int | None
    """Set if the lines after it appear to be the job's stdout."""


def diagnose_logs(logs: Sequence[ParsedLog]) -> LogDiagnosis:
    runs = _resolve_ranks([_extract_last_run(log) for log in logs])
    candidates = [candidate for run in runs for candidate in run.candidates]
    is_completed = any(has_completed(run.log) for run in runs)
    root_cause = select_root_cause(candidates)
    if root_cause and not (is_completed and all(map(_is_harmless_after_completion, candidates))):
        logger.info(
            "Selected %s (%s) at line %d as the root cause among %d candidates",
            root_cause.case.id,
            root_cause.severity.name,
            root_cause.line_number,
            len(candidates),
        )
        diagnosis = _build_diagnosis(root_cause, candidates, runs)
        return LogDiagnosis(_OUTCOMES.get(diagnosis.id, "failed"), diagnosis)
    logger.info("None of %d candidates ended the job (completed: %s)", len(candidates), is_completed)
    # One file can end during startup while another file contains the training steps.
    has_progress_elsewhere = len(runs) > 1 and any(
        isinstance(event, ProgressUpdate) for run in runs for event in run.log.events
    )
    if not (is_completed or has_progress_elsewhere):
        for run in runs:
            if tail_diagnosis := diagnose_log_tail(run.log, run.candidates):
                return LogDiagnosis("unknown", tail_diagnosis)
    return LogDiagnosis("succeeded" if is_completed else "unknown", footer=_describe_recovered_error(runs))


def _extract_last_run(log: ParsedLog) -> _Run:
    candidates = list(collect_candidates(log.events, log.name))
    stderr_end_line = find_stderr_end(log, candidates)
    if stderr_end_line is not None:
        logger.info("Treating %s after line %d as the job's stdout", log.name, stderr_end_line)
        log = drop_stdout_progress(log, stderr_end_line)
    log = drop_buffered_progress(log, candidates)
    if start_line := find_last_run_start(log, candidates):
        logger.info("The last run in %s starts at line %d", log.name, start_line)
    log = replace(log, events=[event for event in log.events if event.line.number >= start_line])
    earlier = [candidate for candidate in candidates if candidate.line_number < start_line]
    current = mark_stale_candidates(log, candidates[len(earlier) :], stderr_end_line)
    return _Run(log, current, start_line, earlier, stderr_end_line)


def _resolve_ranks(runs: Sequence[_Run]) -> list[_Run]:
    """Return `runs` with each candidate's `rank` set. A candidate on the line of an exit has the rank of that exit."""
    exits = [event for run in runs for event in run.log.events if isinstance(event, ProcessExit)]
    is_single_node = len({event.host for event in exits if event.host and event.rank is not None}) < 2
    resolved_runs = []
    for run in runs:
        resolve_rank = RankResolver(run.log.events, is_single_node).resolve_rank
        exit_ranks = {event.line: resolve_rank(event) for event in run.log.events if isinstance(event, ProcessExit)}
        candidates = [
            replace(candidate, rank=exit_ranks.get(candidate.event.line, resolve_rank(candidate.event)))
            for candidate in run.candidates
        ]
        resolved_runs.append(run._replace(candidates=candidates))
    return resolved_runs


def _is_harmless_after_completion(candidate: LogCandidate) -> bool:
    """Ranks that have completed often log connection errors while their peers exit."""
    return (
        candidate.precedes_progress
        or candidate.severity <= Severity.CAUGHT
        or (candidate.case.id == "peer-lost" and candidate.severity < Severity.FATAL)
    )


def _describe_recovered_error(runs: Sequence[_Run]) -> Message | None:
    for candidate in reversed([candidate for run in runs for candidate in (*run.earlier_candidates, *run.candidates)]):
        if candidate.is_primary and (candidate.severity > Severity.WARNING or candidate.is_ignored):
            evidence = candidate.diagnosis.evidence[0]
            return Message(
                "log_recovered_error", {"file": evidence.file or "", "line": evidence.line or 0, "text": evidence.text}
            )
    return None


def _build_diagnosis(root_cause: LogCandidate, candidates: Sequence[LogCandidate], runs: Sequence[_Run]) -> Diagnosis:
    """Add ranks, certainty, location, evidence and details to the diagnosis of `root_cause`."""
    recent = [candidate for candidate in candidates if candidate is root_cause or not candidate.is_stale]
    logs = [run.log for run in runs]
    world_size = infer_min_world_size(logs, candidates)
    is_world_size_known = any(
        isinstance(event, WorldSizeReport) and event.world_size == world_size for log in logs for event in log.events
    )
    ranks = find_root_cause_ranks(root_cause, recent, world_size)
    if not ranks and is_world_size_known:
        ranks = infer_rank_by_elimination(root_cause, recent, world_size)
    diagnosis = replace(
        root_cause.diagnosis,
        ranks=ranks,
        certainty=_assess_certainty(root_cause, recent, runs),
        location=root_cause.diagnosis.location or _find_fallback_location(root_cause, ranks, recent, logs),
        evidence=tuple(replace(evidence, rank=root_cause.rank) for evidence in root_cause.diagnosis.evidence),
    )
    if diagnosis.id == "collective-timeout":
        diagnosis = refine_timeout(diagnosis, logs, world_size, is_world_size_known)
    if diagnosis.id == "peer-lost" and len(ranks) == 1 and has_exited_successfully(ranks[0], recent, world_size):
        diagnosis = replace(diagnosis, id="rank-left-early", case=None, certainty="likely")
    if diagnosis.ranks and is_reported_by_peer(root_cause):
        diagnosis = replace(diagnosis, location=None)  # the frame belongs to a waiting rank
    elif root_cause.is_primary:
        evidence = (*diagnosis.evidence, *_collect_secondary_evidence(root_cause, recent))
        diagnosis = replace(diagnosis, evidence=evidence[:_MAX_EVIDENCE_COUNT])
    if root_cause.kind is FailureKind.WRAPPER and any(isinstance(other.event, ProcessExit) for other in recent):
        diagnosis = replace(diagnosis, fixes=(*diagnosis.fixes, Message("log_capture_stderr")))
    return replace(diagnosis, details=(*diagnosis.details, *_build_details(root_cause, diagnosis, recent, runs)))


def _assess_certainty(root_cause: LogCandidate, recent: Sequence[LogCandidate], runs: Sequence[_Run]) -> Certainty:
    """Return the catalog's certainty, lowered unless the log shows that this error alone ended the job."""
    severity, certainty = root_cause.severity, root_cause.diagnosis.certainty
    if severity == Severity.WARNING or (root_cause.precedes_progress and severity < Severity.FATAL):
        return "possible"
    is_weak = root_cause.is_stale or severity == Severity.CAUGHT or root_cause.is_ambiguous
    has_competing_cause = any(
        candidate.kind is FailureKind.CAUSE
        and candidate.case.id != root_cause.case.id
        and candidate.severity > Severity.CAUGHT
        and not candidate.is_ambiguous
        for candidate in recent
    )
    has_later_output = any(
        root_cause in run.candidates and (run.stderr_end_line or has_trailing_output(run.log, run.candidates))
        for run in runs
    )
    # An exception handler may have logged a single line. Only an exit or a traceback confirms that a process failed.
    is_unconfirmed = (
        isinstance(root_cause.event, PatternMatch) and root_cause.kind is FailureKind.CAUSE and len(recent) == 1
    )
    error_message = str(root_cause.diagnosis.arguments.get("error")).partition(":")[2]
    may_have_other_id = root_cause.is_unclassified and (
        severity < Severity.FATAL or _ENVIRONMENT_KEYWORD.search(error_message)
    )
    is_uncertain = is_weak or has_competing_cause or has_later_output or is_unconfirmed or may_have_other_id
    return "likely" if is_uncertain and certainty == "certain" else certainty


def _find_fallback_location(
    root_cause: LogCandidate, ranks: Sequence[int], recent: Sequence[LogCandidate], logs: Sequence[ParsedLog]
) -> Frame | None:
    """Return a frame from another report of the same failure. A C++ or launcher message has no frames itself."""
    if root_cause.case.id == "native-crash":
        for dump in (event for log in logs for event in log.events if isinstance(event, FatalStackDump)):
            if dump.line.writer.rank in (None, *ranks) and (frame := find_user_frame(dump.stack)):
                return frame
    locations = (candidate.diagnosis.location for candidate in recent if candidate.case.id == root_cause.case.id)
    return next(filter(None, locations), None)


def _collect_secondary_evidence(root_cause: LogCandidate, recent: Sequence[LogCandidate]) -> Iterator[Evidence]:
    """Yield one line for each other cause id, so that the report includes the error that the user saw first."""
    seen_ids = {root_cause.case.id, "terminated", "unknown"}
    for candidate in sorted(recent, key=lambda candidate: not isinstance(candidate.event, LoggedException)):
        if (
            candidate.case.id not in seen_ids
            and candidate.event.line != root_cause.event.line
            and candidate.case.role != "wrapper"
            and candidate.severity > Severity.CAUGHT
        ):
            seen_ids.add(candidate.case.id)
            yield replace(candidate.diagnosis.evidence[0], rank=candidate.rank)


def _build_details(
    root_cause: LogCandidate, diagnosis: Diagnosis, recent: Sequence[LogCandidate], runs: Sequence[_Run]
) -> Iterator[Message]:
    secondary_ranks = sorted(rank for rank in find_secondary_ranks(recent) - set(diagnosis.ranks) if rank is not None)
    if secondary_ranks and root_cause.is_primary:
        yield Message("log_secondary_ranks", {"ranks": tuple(secondary_ranks)})
    if root_cause.is_stale:
        yield Message("log_stale_error")
    elif root_cause.severity == Severity.CAUGHT:
        yield Message("log_caught_exception")
    elif root_cause.severity == Severity.WARNING:
        yield Message("log_warning_only")
    if root_cause.kind is FailureKind.WRAPPER:
        is_truncated = any(
            isinstance(candidate.event, LoggedException) and not candidate.event.traceback.error.type
            for candidate in recent
        )
        yield Message("log_truncated_traceback" if is_truncated and diagnosis.location else "log_wrapper_only")
    if stderr_end_line := next((run.stderr_end_line for run in runs if root_cause in run.candidates), None):
        yield Message("log_stdout_follows", {"line": stderr_end_line})
    if start_line := max(run.start_line for run in runs if run.log.name == root_cause.diagnosis.evidence[0].file):
        yield Message("log_last_run", {"line": start_line})
