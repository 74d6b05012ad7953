"""Converts tracebacks from Rich, IPython, Ray, loggers and damaged pastes to Python's standard format."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from rankrun.logs.lines import LogLine

TRACEBACK_HEADER = "Traceback (most recent call last)"
FRAME_PATTERN = re.compile(
    r'File ["“](?P<file>[^"”]{1,500})["”], line (?P<line>\d{1,9})(?:,? in ?(?P<function>[\w<>.]*))?'
)

_HEADER_VARIANTS = re.compile(rf"(?:Original |Exception Group )?{re.escape(TRACEBACK_HEADER)}:?")
_EXCEPTION_GROUP_MARGIN = re.compile(r"^ +[|+](?: |$)")
_CARET_LINE = re.compile(r" +~*\^[~^]*")
_RICH_BORDERS = ("│", "╭", "╰")
_RICH_FRAME = re.compile(r"(?P<file>\S.*?):(?P<line>\d{1,9}) ?in ?(?P<function>[\w<>.]+)$")
_RICH_SOURCE = re.compile(r"(?P<current>❱)? *\d+(?: |$)[│ ]*(?P<source>.*)")
_IPYTHON_FRAME = re.compile(
    r"(?:File )?(?P<file>Cell In ?\[\d+\]|<ipython-input-[\w-]+>|[^\s\"]{1,500}\.py)(?::\d+|, line \d+|(?= in ))"
    r"(?:,? in (?P<function>[\w<>.]+)|$)"
)
_IPYTHON_SOURCE = re.compile(r"(?P<current>-+>)? *(?P<line>\d{1,9})(?: +(?P<source>.*)|$)")
_MISSING_NEWLINE = re.compile(r'(?=File "[^"]{1,500}", line \d)|(?<= )(?=[\w.]{1,80}(?:Error|Exception): )')


def normalize_tracebacks(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    # Ray removes its own frames but not their caret lines, which would separate a message from its traceback.
    lines = (line for line in _strip_logger_prefix(lines) if not _CARET_LINE.fullmatch(line.text))
    for is_rich, group in groupby(lines, lambda line: line.text.lstrip().startswith(_RICH_BORDERS)):
        block = list(group)
        yield from _convert_rich_traceback(block) if is_rich else _convert_ipython_traceback(_restore_newlines(block))


def _strip_logger_prefix(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    """Treat the text before a frame as a logger's prefix, and strip it from later lines even if its numbers change."""
    prefix_pattern = None
    for line in lines:
        if prefix_pattern and (match := prefix_pattern.match(line.text)):
            line = line._replace(text=line.text[match.end() :])
        elif (end := line.text.find('  File "', 0, 200)) > 0 and _can_be_prefix(prefix := line.text[:end]):
            prefix_pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", prefix.rstrip()))) + " ?")
            line = line._replace(text=line.text[end:])
        yield line._replace(text=_EXCEPTION_GROUP_MARGIN.sub("", line.text))


def _can_be_prefix(text: str) -> bool:
    return not text.startswith(" ") and TRACEBACK_HEADER not in text and 'File "' not in text


def _restore_newlines(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    for line in lines:
        if header := _HEADER_VARIANTS.search(line.text):
            leading_text = line.text[: header.start()].strip()
            if " " in leading_text:  # a single word is IPython's title, which repeats the exception type
                yield line._replace(text=leading_text)
            yield line._replace(text=header[0])
            if header.end() == len(line.text):
                continue
            line = line._replace(text=line.text[header.end() :])
        if (frame := FRAME_PATTERN.search(line.text)) and (
            frame.end() < len(line.text) or line.text[: frame.start()].strip()
        ):
            for segment in filter(str.strip, _MISSING_NEWLINE.split(line.text)):
                yield from _split_frame_and_source(line._replace(text=segment))
        else:
            yield line


def _split_frame_and_source(line: LogLine) -> Iterator[LogLine]:
    if frame := FRAME_PATTERN.match(line.text):
        yield line._replace(text=frame[0])
        if source := line.text[frame.end() :].strip():
            yield line._replace(text="    " + source)
    else:
        yield line


def _convert_rich_traceback(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    """Keep only the marked source line of each frame: the context lines did not raise and must not match as errors."""
    wrapped_text = ""
    for line in lines:
        text = line.text.strip().removeprefix("│").removesuffix("│").strip()
        if TRACEBACK_HEADER in text:
            yield line._replace(text=TRACEBACK_HEADER)
        elif frame := _RICH_FRAME.match(wrapped_text + text):
            yield line._replace(text=_format_frame(frame, frame["line"]))
        elif source := _RICH_SOURCE.match(text):
            if source["current"]:
                yield line._replace(text="    " + source["source"])
        elif text and not text.startswith(_RICH_BORDERS):
            wrapped_text = (wrapped_text + text)[-500:]
            continue
        wrapped_text = ""


def _convert_ipython_traceback(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    """Keep only the source line that IPython marks with an arrow in each frame. Other text is unchanged."""
    frame = None
    for line in lines:
        if frame and (source := _IPYTHON_SOURCE.match(line.text)):
            if source["current"]:
                yield line._replace(text=_format_frame(frame, source["line"]))
                yield line._replace(text=f"    {source['source'] or ''}")
        elif not (frame := _IPYTHON_FRAME.match(line.text)):
            yield line


def _format_frame(frame: re.Match[str], line_number: str) -> str:
    return f'  File "{frame["file"]}", line {line_number}, in {frame["function"] or ""}'
