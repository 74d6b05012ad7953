"""Parses one log into its events."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from rankrun.causes.catalog import load_cases
from rankrun.causes.matching import match_case, normalize_quotes
from rankrun.logs import launchers, watchdog
from rankrun.logs.events import (
    CompletionMessage,
    FatalStackDump,
    LogEvent,
    LoggedException,
    ParsedLog,
    PatternMatch,
    ProgressUpdate,
)
from rankrun.logs.lines import LogLine, Writer, split_lines
from rankrun.logs.scanner import Scanner
from rankrun.logs.traceback_styles import normalize_tracebacks
from rankrun.logs.tracebacks import FATAL_ERROR_HEADER, ParsedTraceback, parse_fatal_stack, parse_tracebacks

_LAST_LINE_COUNT = 4
_MAX_STACK_DUMP_LINES = 2000
_MAX_SERIES_NAME_LENGTH = 20
_TRACEBACK_LITERALS = (
    "Traceback",
    'File "',
    "File \x1b",
    "❱",
    "Error:",
    "Error\x1b",
    "Exception:",
    "Exception\x1b",
    FATAL_ERROR_HEADER,
)
_IGNORED_EXCEPTION_HEADER = re.compile(r"Exception ignored|Exception in thread|Error in atexit|--- Logging error ---")
_HYDRA_ERROR_HEADER = "Error executing job with overrides"
_FINALIZER_FUNCTIONS = {"_run_finalizers", "__del__"}
"""An exception whose traceback starts in one of these is ignored, but has no header that says so."""
_RETRY = re.compile(
    r"\b(?:retrying|will retry|skipping (?:this |the )?batch|falling back|attempting to recover)\b", re.I
)
_WARNING = re.compile(r"\wWarning: |\b(?i:skip|skipping|skipped)\b")
_COUNTER = re.compile(
    r"\| *(?P<done>\d{1,18})/(?P<total>\d+) \["
    r"|(?<![a-z])(?:step|iter|iteration|epoch|batch|update)s?\W{1,12}(?P<count>\d{1,18})(?:\.(?P<part>\d{1,18}))?"
    r"|(?<![a-z])loss\W{1,12}(?P<loss>\d[\d.]*)"
)
_COMPLETION = re.compile(
    r"(?:training|train|run|job) (?:has |is )?(?:complete|finished|done|succeeded)|(?:finished|done) training"
    r"|after training is done|`trainer\.fit` stopped|exits successfully|worker group successfully finished"
    r"|'train_runtime'|^training time \d|^\W*(?:all )?(?:done|finished)\W*$"
)


def read_log(name: str, chunks: Iterable[bytes], writer: Writer) -> ParsedLog:
    """Parse the UTF-8 `chunks` of one log. `writer` is the default for lines without a prefix."""
    lines_by_prefix: dict[str, list[LogLine]] = {}
    last_lines: list[LogLine] = []
    for excerpt in _get_scanner().extract_excerpts(chunks):
        lines = list(split_lines(excerpt.text.decode(errors="replace").removesuffix("\n"), excerpt.line_number, writer))
        for line in lines:
            lines_by_prefix.setdefault(line.writer.prefix, []).append(line)
        last_lines = [*last_lines, *(line for line in lines if any(map(str.isalpha, line.text)))][-_LAST_LINE_COUNT:]
    events = [event for lines in lines_by_prefix.values() for event in _parse_events(lines)]
    return ParsedLog(name, writer, sorted(events, key=lambda event: event.line.number), last_lines)


@cache
def _get_scanner() -> Scanner:
    catalog_literals = (pattern.literal for case in load_cases() for pattern in case.patterns)
    literals = (*catalog_literals, *_TRACEBACK_LITERALS, *launchers.SCAN_LITERALS)
    return Scanner(literals, exact_line_literals=watchdog.SCAN_LITERALS)


def _parse_events(writer_lines: list[LogLine]) -> Iterator[LogEvent]:
    lines = list(launchers.attribute_summary_tracebacks(normalize_tracebacks(writer_lines)))
    yield from launchers.parse_launcher_events(lines)
    yield from watchdog.parse_watchdog_events(lines)
    index = 0
    for traceback in parse_tracebacks(lines):
        yield from _parse_plain_lines(lines, [*range(index, traceback.start), *traceback.unrelated_indices])
        if traceback.message_lines or traceback.has_header or len(traceback.error.frames) > 1:
            preceding_lines = lines[max(index, traceback.start - 1) : traceback.start]
            yield _build_exception_event(traceback, lines, preceding_lines)
        index = traceback.end
    yield from _parse_plain_lines(lines, range(index, len(lines)))


def _build_exception_event(
    traceback: ParsedTraceback, lines: list[LogLine], preceding_lines: list[LogLine]
) -> LoggedException:
    if traceback.message_lines:
        event_line = traceback.message_lines[0]
    else:
        event_line = next(line for line in reversed(lines[traceback.start : traceback.end]) if line.text)
    # A retry message directly after the exception is parsed as the last line of the exception's message.
    is_retried = any(_RETRY.search(line.text) for line in [*preceding_lines, *traceback.message_lines[1:][-1:]])
    is_in_finalizer = any(frame.function in _FINALIZER_FUNCTIONS for frame in traceback.error.frames[:1])
    has_ignored_header = any(_IGNORED_EXCEPTION_HEADER.search(line.text) for line in preceding_lines)
    return LoggedException(
        event_line,
        traceback,
        first_line_number=lines[traceback.start].number,
        is_ignored=is_retried or is_in_finalizer or has_ignored_header,
        is_from_exit_handler=any(_HYDRA_ERROR_HEADER in line.text for line in preceding_lines),
    )


def _parse_plain_lines(lines: list[LogLine], indices: Iterable[int]) -> Iterator[LogEvent]:
    """Yield the events of the lines at `indices`, which are outside any traceback."""
    for index in indices:
        line = lines[index]
        if FATAL_ERROR_HEADER in line.text:
            yield FatalStackDump(line, parse_fatal_stack(lines[index + 1 : index + _MAX_STACK_DUMP_LINES]))
        if _get_scanner().contains_literal(normalize_quotes(line.text)) and (match := match_case(line.text)):
            yield PatternMatch(line, match, bool(_WARNING.search(line.text) or _RETRY.search(line.text)))
        elif _COMPLETION.search(text := line.text.lower()):
            yield CompletionMessage(line)
        elif not text.startswith("wandb:") and (counter_matches := list(_COUNTER.finditer(text))):
            yield _build_progress_update(line, counter_matches)


def _build_progress_update(line: LogLine, matches: list[re.Match[str]]) -> ProgressUpdate:
    """The series is named after a progress bar's total, or else after the letters before the first counter."""
    first = matches[0]
    series = first["total"] or "".join(filter(str.isalpha, first.string[: first.end()]))[-_MAX_SERIES_NAME_LENGTH:]
    counters = tuple(int(digits) for match in matches for digits in match.group("done", "count", "part") if digits)
    return ProgressUpdate(line, series, counters, tuple(match["loss"] for match in matches if match["loss"]))
