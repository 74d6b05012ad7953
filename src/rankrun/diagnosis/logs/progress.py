"""Determines whether a job made progress after an error."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from rankrun.diagnosis.logs.candidates import FailureKind, LogCandidate, Severity
from rankrun.logs.events import (
    CompletionMessage,
    LogEvent,
    LoggedException,
    ParsedLog,
    PatternMatch,
    ProcessExit,
    ProgressUpdate,
    StartupBanner,
)

_MIN_PROGRESS_STEPS = 3
"""A terminating job still redraws its progress bars and flushes one or two lines."""
_LONG_OUTPUT_LINES = 500
_MAX_TRAILING_LINES = 100
_MAX_SHUTDOWN_LINES = 6
"""The number of lines that a launcher or scheduler prints after it reports the end of the job."""


class ProgressTracker:
    def __init__(self) -> None:
        self._steps_by_series: dict[str, set[object]] = {}

    def record_step(self, event: ProgressUpdate) -> bool:
        """Record `event`, and return whether its series has enough distinct steps to count as progress."""
        steps = self._steps_by_series.setdefault(event.series, set())
        steps.add((event.counters, event.losses))
        return len(steps) >= _MIN_PROGRESS_STEPS


def find_last_progress_line(events: Sequence[LogEvent]) -> int:
    """Return the number of the last line from which the job still made progress, or 0."""
    tracker = ProgressTracker()
    for event in reversed(events):
        if isinstance(event, ProgressUpdate) and tracker.record_step(event):
            return event.line.number
    return 0


def drop_buffered_progress(log: ParsedLog, candidates: Sequence[LogCandidate]) -> ParsedLog:
    """Drop the steps that directly continue after the job's end: they are buffered or from a grace period."""
    end_lines = {candidate.line_number for candidate in candidates if _is_confirmed_end(candidate)}
    last_failure_line = _find_last_failure_line(candidates)
    counters_by_series: dict[str, tuple[int, ...]] = {}
    events = []
    end_line, drop_until_line = None, 0
    for event in log.events:
        line_number = event.line.number
        if isinstance(event, ProgressUpdate):
            if end_line is not None and line_number - end_line <= _MAX_SHUTDOWN_LINES:
                previous = counters_by_series.get(event.series)
                is_continuation = event.counters >= previous if previous else line_number > last_failure_line
                drop_until_line = end_line + _LONG_OUTPUT_LINES if is_continuation else 0
            counters_by_series[event.series], end_line = event.counters, None
            if line_number < drop_until_line:
                continue
        elif isinstance(event, StartupBanner):
            end_line, drop_until_line = None, 0
        elif line_number in end_lines:
            end_line = line_number
        events.append(event)
    return replace(log, events=events)


def mark_stale_candidates(
    log: ParsedLog, candidates: Sequence[LogCandidate], stderr_end_line: int | None
) -> list[LogCandidate]:
    """Return `candidates` with `precedes_progress` and `precedes_long_output` set."""
    progress_line = find_last_progress_line(log.events)
    line_numbers = [*(candidate.line_number for candidate in candidates), *(line.number for line in log.last_lines)]
    line_numbers = sorted(number for number in line_numbers if stderr_end_line is None or number <= stderr_end_line)
    gap_line = max((start for start, end in pairwise(line_numbers) if end - start > _LONG_OUTPUT_LINES), default=0)
    # A job script may print "done" regardless of the exit code. So a completion message counts as progress only for
    # caught errors, and only if no fatal error lies between the two.
    done_line = max((event.line.number for event in log.events if isinstance(event, CompletionMessage)), default=0)
    fatal_lines = (candidate.line_number for candidate in candidates if candidate.severity == Severity.FATAL)
    fatal_line = max((number for number in fatal_lines if number < done_line), default=0)
    marked = []
    for candidate in candidates:
        line_number, severity = candidate.line_number, candidate.severity
        precedes_completion = fatal_line < line_number < done_line and severity <= Severity.CAUGHT
        marked.append(
            replace(
                candidate,
                precedes_progress=line_number < progress_line or precedes_completion,
                precedes_long_output=line_number <= gap_line and severity < Severity.FATAL,
            )
        )
    return marked


def has_completed(log: ParsedLog) -> bool:
    progress_line = find_last_progress_line(log.events)
    return any(isinstance(event, CompletionMessage) and event.line.number >= progress_line for event in log.events)


def has_trailing_output(log: ParsedLog, candidates: Sequence[LogCandidate]) -> bool:
    """Return whether enough lines follow the last failure to be another run, whose steps were not recognized."""
    last_failure_line = _find_last_failure_line(candidates)
    return any(line.number - last_failure_line > _MAX_TRAILING_LINES for line in log.last_lines)


def _find_last_failure_line(candidates: Sequence[LogCandidate]) -> int:
    return max((candidate.line_number for candidate in candidates if candidate.severity > Severity.WARNING), default=0)


def _is_confirmed_end(candidate: LogCandidate) -> bool:
    event = candidate.event
    is_termination = candidate.kind is FailureKind.TERMINATION
    if isinstance(event, LoggedException) and not is_termination:
        return event.line.writer.is_excepthook
    return isinstance(event, ProcessExit) or (is_termination and isinstance(event, PatternMatch))
