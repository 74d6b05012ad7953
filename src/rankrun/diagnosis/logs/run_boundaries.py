"""Finds the start of the last run in a log that several runs appended to."""

from collections.abc import Iterator, Sequence

from rankrun.diagnosis.logs.candidates import FailureKind, LogCandidate, Severity, is_raised_in_launcher
from rankrun.diagnosis.logs.progress import ProgressTracker
from rankrun.logs.events import LoggedException, ParsedLog, PatternMatch, ProcessExit, ProgressUpdate, StartupBanner
from rankrun.logs.launchers import LAUNCHER_BANNERS

_MIN_RUN_LINES = 4
"""The legacy launcher's banner is buffered and appears after its own run, so a new run needs more lines after it."""
_MIN_STARTUP_LINES = 20
_MAX_EXCEPTION_TYPE_COUNT = 3
"""The number of distinct fatal exception types that the ranks of one run can plausibly raise."""
_INVALID_COMMAND_CASES = {("bad-arguments", None), ("missing-file", "script"), ("missing-file", "command")}


def find_last_run_start(log: ParsedLog, candidates: Sequence[LogCandidate]) -> int:
    """Return the number of the last run's first line, or 0 if the log contains a single run."""
    start_lines = (
        *_find_starts_at_banners(log, candidates),
        *_find_starts_after_exit_reports(log, candidates),
        *_find_starts_at_fatal_exceptions(log, candidates),
        *_find_starts_after_failed_launches(candidates),
    )
    return max(start_lines, default=0)


def _find_starts_at_banners(log: ParsedLog, candidates: Sequence[LogCandidate]) -> Iterator[int]:
    """Every node prints a banner, so a banner starts a new run only after a failure."""
    fatal_ids = {
        id(candidate.event)
        for candidate in candidates
        if candidate.severity == Severity.FATAL or candidate.kind is FailureKind.TERMINATION
    }
    error_ids = {id(candidate.event) for candidate in candidates if candidate.severity > Severity.WARNING}
    last_fatal_line = max((event.line.number for event in log.events if id(event) in fatal_ids), default=0)
    last_line = max((line.number for line in log.last_lines), default=0)
    seen_banners: set[tuple[str, str]] = set()
    has_error = has_fatal = has_exit = False
    for event in log.events:
        if isinstance(event, StartupBanner):
            prefix, line_number = event.line.writer.prefix, event.line.number
            is_repeated = (event.banner, prefix) in seen_banners
            seen_banners.add((event.banner, prefix))
            is_launcher = event.banner in LAUNCHER_BANNERS
            follows_failure = (has_fatal and is_repeated) or (not prefix and (has_exit or (has_error and is_launcher)))
            min_line_count = _MIN_RUN_LINES if is_launcher else _MIN_STARTUP_LINES
            if follows_failure and (line_number < last_fatal_line or last_line - line_number > min_line_count):
                yield line_number
                has_error = has_fatal = has_exit = False
        has_error = has_error or id(event) in error_ids
        has_fatal = has_fatal or id(event) in fatal_ids
        has_exit = has_exit or isinstance(event, ProcessExit)


def _find_starts_at_fatal_exceptions(log: ParsedLog, candidates: Sequence[LogCandidate]) -> Iterator[int]:
    """In a log without exit reports, a writer's second fatal exception belongs to a new run: a process exits once.

    Exceptions without a prefix can come from several ranks of one run, unless startup output separates them or they
    have too many distinct types.
    """
    if any(isinstance(event, ProcessExit) for event in log.events):
        return
    last_by_prefix: dict[str, LogCandidate] = {}
    exception_types = set()
    for candidate in candidates:
        event = candidate.event
        if not isinstance(event, LoggedException) or candidate.severity != Severity.FATAL:
            continue
        exception_types.add(event.traceback.error.type)
        writer = event.line.writer
        previous, last_by_prefix[writer.prefix] = last_by_prefix.get(writer.prefix), candidate
        is_certain_cause = candidate.kind is FailureKind.CAUSE and candidate.case.certainty == "certain"
        if previous and is_certain_cause and not candidate.is_ambiguous:
            is_separated = event.first_line_number - previous.line_number > _MIN_STARTUP_LINES
            has_too_many_types = len(exception_types) > _MAX_EXCEPTION_TYPE_COUNT
            is_different = previous.diagnosis.arguments.get("error") != candidate.diagnosis.arguments["error"]
            if is_different and (is_separated or has_too_many_types or writer.is_excepthook):
                yield event.first_line_number


def _find_starts_after_failed_launches(candidates: Sequence[LogCandidate]) -> Iterator[int]:
    """An invalid command runs no code, and a launcher whose port is in use starts no rank.

    A later exception or rank exit therefore belongs to a new run.
    """
    has_exit = any(isinstance(candidate.event, ProcessExit) for candidate in candidates)
    invalid_command_line = port_in_use_line = None
    for candidate in candidates:
        event, case = candidate.event, candidate.case
        if isinstance(event, PatternMatch) and (case.id, case.name) in _INVALID_COMMAND_CASES and not has_exit:
            invalid_command_line = event.line.number
        elif isinstance(event, LoggedException):
            is_own_failure = candidate.kind in (FailureKind.CAUSE, FailureKind.TERMINATION)
            if case.id == "port-in-use" and is_raised_in_launcher(event.traceback.error):
                port_in_use_line = event.line.number
            elif invalid_command_line and candidate.severity == Severity.FATAL and is_own_failure:
                yield invalid_command_line + 1
        elif port_in_use_line and isinstance(event, ProcessExit) and event.local_rank is not None:
            yield port_in_use_line + 1


def _find_starts_after_exit_reports(log: ParsedLog, candidates: Sequence[LogCandidate]) -> Iterator[int]:
    """Without a banner, a new run starts after a launcher's exit report if progress or a second report follows.

    A second report can also come from another node, or from a restart that failed on stale store keys. Both produce
    only symptoms, so a report without a host name counts only if a new cause precedes it.
    """
    is_single_host = len({event.host for event in log.events if isinstance(event, ProcessExit) and event.host}) < 2
    candidates_by_event_id = {id(candidate.event): candidate for candidate in candidates}
    report_ends: dict[tuple[str, str, str | None], list[int]] = {}
    report_end = [0]  # the last line number of the latest report; mutable, and shared by all its messages
    in_report = False
    tracker = ProgressTracker()
    last_cause_line = 0
    for event in log.events:
        candidate, writer = candidates_by_event_id.get(id(event)), event.line.writer
        if isinstance(event, ProcessExit):
            key = (event.format_literal, writer.prefix, event.host)
            previous_end = report_ends.get(key) if event.is_first_failure else None
            if previous_end and (event.host or (is_single_host and last_cause_line > previous_end[0])):
                yield previous_end[0] + 1
                report_ends.clear()
            report_end = report_end if in_report and not previous_end else [event.line.number]
            if event.is_first_failure:
                report_ends[key] = report_end
            in_report, tracker = True, ProgressTracker()
        elif isinstance(event, ProgressUpdate) and report_end[0]:
            if is_single_host and tracker.record_step(event):
                yield report_end[0] + 1
                in_report = False
        elif isinstance(event, LoggedException) and candidate and not writer.is_relayed:
            in_report = in_report and candidate.kind is FailureKind.WRAPPER
            if candidate.kind is FailureKind.CAUSE and not candidate.is_ambiguous:
                last_cause_line = event.line.number
        if in_report and candidate and (isinstance(event, ProcessExit) or writer.is_relayed):
            report_end[0] = event.line.number
