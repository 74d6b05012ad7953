"""Parses printed tracebacks and faulthandler dumps into exceptions and stacks."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from rankrun.logs.lines import LogLine, split_lines
from rankrun.logs.traceback_styles import FRAME_PATTERN, TRACEBACK_HEADER, normalize_tracebacks
from rankrun.model.exceptions import ExceptionInfo, Frame

FATAL_ERROR_HEADER = "Fatal Python error"

_MAX_MESSAGE_LINES = 40
"""Excludes the lines of a nested traceback."""
_MAX_CHAIN_LENGTH = 50
_MAX_NESTING_DEPTH = 4
_MAX_GAP_LINES = 12
"""The number of consecutive unrelated lines that ends a traceback."""

_STANDARD_TYPE = r"(?:[A-Za-z_][\w<>]*\.)*(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt|Exit|ExceptionGroup)(?:\(\w+\))?"
_STANDARD_EXCEPTION = re.compile(rf" *(?P<type>{_STANDARD_TYPE})(?:: ?(?P<message>.*)|$)")
# An exception class can have any name (`queue.Empty`, `socket.timeout`), so a looser pattern applies after a frame.
_ANY_EXCEPTION = re.compile(
    r" {0,2}(?P<type>(?:[a-z_][\w<>]*\.)+(?:_?[A-Z]\w*|\w*error|timeout)|[A-Z][a-z]+(?:[A-Z][a-z\d]*)+)"
    r"(?:: (?P<message>.*)|:?$)"
)
_CHAIN_SEPARATORS = {
    "The above exception was the direct cause of the following exception": True,
    "During handling of the above exception, another exception occurred": False,
}
"""The value is `ExceptionInfo.has_explicit_cause`."""
_LOG_RECORD = re.compile(
    r"\W{0,2}(?:[IWEF]\d{3,4} |[WE] \w+\.cpp|\d\d[:/-]\d\d|\d{4}[/-]\d\d|(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL)\b)"
    r"|(?:srun|slurmstepd|wandb|Process \S+):|Exception (?:ignored|in thread)|terminate called|Fatal Python error"
    r"|[=*]{20}"
    r"|.{0,20}?(?i:\b(?:step|iter|iteration|epoch|loss)\W{1,3}\d)"
    r"|.{0,200}?(?:\d%\||NCCL (?:INFO|WARN)|\d: \w+Warning: )"
)
_NESTED_TRACEBACK_HEADER = re.compile(r'terminated with the following error:$|^"""$|^ray::| \d+ -{16}$')
_EXCEPTION_GROUP_SEPARATOR = re.compile(r" *\+[-+]+(?: \d+ -+)?$")
_THREAD_HEADER = re.compile(r"(?P<current>Current thread|Stack) .*most recent call first|Thread 0x")


class ParsedTraceback(NamedTuple):
    """An exception chain in a log. `error.type` is empty if the text is truncated before the exception line."""

    error: ExceptionInfo
    start: int
    end: int
    """`lines[start:end]` of the parser's input contains the whole chain."""
    message_lines: list[LogLine]
    """The lines that contain an exception's type or message."""
    unrelated_indices: list[int]
    """The indices of other output interleaved with the traceback."""
    has_header: bool


def find_exceptions(text: str) -> list[ExceptionInfo]:
    """Return the exceptions with a traceback in one rank's `text`, in order. A chain is linked through `previous`."""
    errors = (traceback.error for traceback in parse_tracebacks(list(normalize_tracebacks(split_lines(text)))))
    return [error for error in errors if error.type and (error.frames or error.previous)]


def find_fatal_stack(text: str) -> tuple[Frame, ...]:
    """Return the crashed thread's stack from the last faulthandler dump in `text`, outermost frame first."""
    _, header, dump = text.rpartition(FATAL_ERROR_HEADER)
    return parse_fatal_stack(split_lines(dump)) if header else ()


def parse_fatal_stack(dump: Iterable[LogLine]) -> tuple[Frame, ...]:
    """Return the current thread's stack. A native thread has none; then return the main thread's, which is last."""
    stack: list[Frame] = []
    is_current_thread = False
    for line in dump:
        if match := _THREAD_HEADER.search(line.text):
            if is_current_thread and stack:
                break
            stack, is_current_thread = [], bool(match["current"])
        elif match := FRAME_PATTERN.search(line.text):
            stack.append(_build_frame(match))
        elif TRACEBACK_HEADER in line.text or line.text.startswith("Extension modules"):
            break
    return tuple(reversed(stack))


def parse_tracebacks(lines: list[LogLine]) -> Iterator[ParsedTraceback]:
    """Yield the exceptions in one writer's normalized `lines`, including those printed without a traceback."""
    index = 0
    while index < len(lines):
        text = lines[index].text
        if _starts_traceback(text) or _STANDARD_EXCEPTION.match(text):
            parser = _ChainParser(lines, index, depth=0)
            error = parser.parse_chain()
            yield ParsedTraceback(
                error, index, parser.index, parser.message_lines, parser.unrelated_indices, TRACEBACK_HEADER in text
            )
            index = parser.index
        else:
            index += 1


def _starts_traceback(text: str) -> bool:
    return TRACEBACK_HEADER in text or bool(FRAME_PATTERN.search(text))


def _match_exception_line(text: str, allow_any_type: bool) -> re.Match[str] | None:
    return _STANDARD_EXCEPTION.match(text) or (_ANY_EXCEPTION.match(text) if allow_any_type else None)


def _build_frame(match: re.Match[str]) -> Frame:
    return Frame(match["file"], int(match["line"]), match["function"] or "")


class _ChainParser:
    """Parses one exception chain that starts at `index`, and advances `index` past it."""

    def __init__(self, lines: list[LogLine], index: int, depth: int) -> None:
        self.index = index
        self.message_lines: list[LogLine] = []
        self.unrelated_indices: list[int] = []
        self._lines = lines
        self._depth = depth

    def parse_chain(self) -> ExceptionInfo:
        error = self._parse_exception()
        for _ in range(_MAX_CHAIN_LENGTH):
            separator_index = self._find_nonblank_line(self.index)
            has_explicit_cause = _CHAIN_SEPARATORS.get(self._get_text(separator_index).strip().rstrip(":*"))
            start = self._find_nonblank_line(separator_index + 1)
            text = self._get_text(start)
            if has_explicit_cause is None or not (_starts_traceback(text) or _match_exception_line(text, True)):
                break
            self.index = start
            next_error = self._parse_exception()
            if next_error.type:
                error = replace(next_error, previous=error, has_explicit_cause=has_explicit_cause)
        return error

    def _parse_exception(self) -> ExceptionInfo:
        frames, match = self._parse_frames()
        if match is None:
            return ExceptionInfo("", frames=frames)
        self.message_lines.append(self._lines[self.index])
        self.index += 1
        # Without a colon there is no message, unless another rank's newline separated the type from the colon.
        has_message = ":" in match[0] or self._get_text(self._find_nonblank_line(self.index)).startswith(":")
        return ExceptionInfo(match["type"], self._parse_message(match["message"] or "") if has_message else "", frames)

    def _parse_frames(self) -> tuple[tuple[Frame, ...], re.Match[str] | None]:
        """Return the frames and the exception line's match. Advance to that line, or past a truncated traceback."""
        frames: list[Frame] = []
        start = index = self.index
        is_interleaved = False
        exception_match = None
        while index < min(len(self._lines), self.index + _MAX_GAP_LINES):
            text = self._get_text(index)
            is_adjacent = index == self.index
            if TRACEBACK_HEADER in text:
                is_interleaved = is_interleaved or index > start
            elif frame_match := FRAME_PATTERN.search(text):
                frames.append(_build_frame(frame_match))
            elif exception_match := _match_exception_line(text, allow_any_type=is_adjacent):
                self._skip_unrelated_lines(index)
                break
            elif frames and text and is_adjacent and not frames[-1].source and not _LOG_RECORD.match(text):
                frames[-1] = replace(frames[-1], source=text.strip())
            elif not (is_adjacent and (not text or text.startswith(("  ", "\t")))):
                index += 1
                continue
            self._skip_unrelated_lines(index)
            self.index = index = index + 1
        if is_interleaved:
            # Ranks without prefixes print the same frames concurrently. The first occurrences are in stack order.
            frames = list({(frame.file, frame.line): frame for frame in frames}.values())
        return tuple(frames), exception_match

    def _skip_unrelated_lines(self, end: int) -> None:
        self.unrelated_indices += range(self.index, end)
        self.index = end

    def _parse_message(self, first_line: str) -> str:
        parts = [first_line]
        for _ in range(_MAX_MESSAGE_LINES):
            index = self._find_nonblank_line(self.index)
            text = self._get_text(index)
            blank_lines = [""] * (index - self.index)
            if self._starts_nested_traceback(parts[-1], text):
                parts += blank_lines + self._parse_nested_traceback(index)
            elif _EXCEPTION_GROUP_SEPARATOR.match(text) and "sub-exception" not in first_line:
                break  # the next member of the enclosing exception group
            elif not text or _ends_message(text) or (blank_lines and parts[-1] and not parts[-1].endswith(":")):
                break
            else:
                parts += [*blank_lines, text]
                self.message_lines.append(self._lines[index])
                self.index = index + 1
        return "\n".join(parts).strip().removeprefix(": ")

    def _starts_nested_traceback(self, previous_text: str, text: str) -> bool:
        if self._depth >= _MAX_NESTING_DEPTH:
            return False
        if _EXCEPTION_GROUP_SEPARATOR.match(previous_text) and _STANDARD_EXCEPTION.match(text):
            return True
        return text.lstrip().startswith("Original " + TRACEBACK_HEADER) or (
            _starts_traceback(text) and bool(_NESTED_TRACEBACK_HEADER.search(previous_text))
        )

    def _parse_nested_traceback(self, start: int) -> list[str]:
        """Advance past the nested traceback at `start`, and return its lines."""
        parser = _ChainParser(self._lines, start, self._depth + 1)
        parser.parse_chain()
        self.index = parser.index
        self.message_lines += parser.message_lines
        self.unrelated_indices += parser.unrelated_indices
        return [line.text for line in self._lines[start : parser.index]]

    def _find_nonblank_line(self, start: int) -> int:
        end = min(len(self._lines), start + _MAX_GAP_LINES)
        return next((index for index in range(start, end) if self._lines[index].text), end)

    def _get_text(self, index: int) -> str:
        return self._lines[index].text if index < len(self._lines) else ""


def _ends_message(text: str) -> bool:
    return bool(
        _starts_traceback(text)
        or _STANDARD_EXCEPTION.match(text)
        or _LOG_RECORD.match(text)
        or text.strip().rstrip(":*") in _CHAIN_SEPARATORS
    )
