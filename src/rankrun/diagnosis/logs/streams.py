"""Detects stdout appended to stderr (`cat job.err job.out`), where a job's steps appear after its crash."""

from collections.abc import Sequence

from msgspec.structs import replace

from rankrun.diagnosis.logs.candidates import FailureKind, LogCandidate, Severity, is_raised_in_launcher
from rankrun.diagnosis.logs.progress import find_last_progress_line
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
from rankrun.logs.launchers import RANK_FAILED_LITERAL, STDOUT_LITERALS

_TRAINING_STEP_FUNCTIONS = {"_call_impl", "forward", "backward", "step", "training_step", "train_step", "_next_data"}


def find_stderr_end(log: ParsedLog, candidates: Sequence[LogCandidate]) -> int | None:
    """Return the number of the line that ends the job, if the rest of the log is its stdout and not another run."""
    progress_line = find_last_progress_line(log.events)
    end_lines = (candidate.line_number for candidate in candidates if _ends_job(candidate))
    end_line = max((number for number in end_lines if number < progress_line), default=None)
    if end_line is None:
        return None
    before = [event for event in log.events if event.line.number <= end_line]
    after = log.events[len(before) :]
    # torchrun also logs a failed rank before a restart. Only its failure summary ends the job.
    is_restart = any(RANK_FAILED_LITERAL in event.line.text and event.line.number == end_line for event in before)
    is_interleaved = _collect_series(before) & _collect_series(after) or any(map(_is_stdout_message, before))
    first_step_line = next(event.line.number for event in after if isinstance(event, ProgressUpdate))
    later_failures = (
        candidate.event
        for candidate in candidates
        if candidate.severity > Severity.CAUGHT and candidate.line_number > first_step_line
    )
    lifecycle_events = (event for event in after if isinstance(event, StartupBanner | CompletionMessage))
    is_another_run = not all(map(_is_stdout_message, (*later_failures, *lifecycle_events)))
    return None if is_restart or is_interleaved or is_another_run else end_line


def drop_stdout_progress(log: ParsedLog, stderr_end_line: int) -> ParsedLog:
    """Drop the banners and steps after `stderr_end_line`, which happened before the job ended."""
    events = [
        event
        for event in log.events
        if event.line.number <= stderr_end_line or not isinstance(event, ProgressUpdate | StartupBanner)
    ]
    return replace(log, events=events)


def _ends_job(candidate: LogCandidate) -> bool:
    event = candidate.event
    if isinstance(event, ProcessExit):
        return (event.rank, event.local_rank, event.host) != (None, None, None)
    if isinstance(event, LoggedException):
        # An auxiliary process can also print a complete traceback, but not one from inside a training step.
        error = event.traceback.error
        is_in_step = any(frame.function in _TRAINING_STEP_FUNCTIONS for frame in error.frames)
        is_job_process = event.line.writer.is_excepthook or is_raised_in_launcher(error) or is_in_step
        return candidate.severity == Severity.FATAL and is_job_process
    is_signal = candidate.kind in (FailureKind.TERMINATION, FailureKind.SIGNAL) or candidate.case.name == "oom-killer"
    return isinstance(event, PatternMatch) and is_signal and candidate.severity > Severity.WARNING


def _is_stdout_message(event: LogEvent) -> bool:
    return any(literal in event.line.text for literal in (*STDOUT_LITERALS, "NCCL WARN"))


def _collect_series(events: Sequence[LogEvent]) -> set[str]:
    return {event.series for event in events if isinstance(event, ProgressUpdate)}
