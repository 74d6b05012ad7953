"""Extracts the lines around a diagnosis's evidence, from log files or from a run's output tails."""

import logging
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from rankrun.logs.decoding import BinaryFileError, read_chunks
from rankrun.model.diagnoses import Evidence
from rankrun.model.report import Cause
from rankrun.report.terminal import truncate_text
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.redaction import redact_text

logger = logging.getLogger(__name__)

_LINES_BEFORE, _LINES_AFTER = 14, 4
_MAX_EVIDENCE_COUNT = 8
_MAX_OUTPUT_TAIL_COUNT = 2
_MAX_LINE_BYTES = 64 << 10
_MAX_DISPLAYED_LENGTH = 600
_SEARCH_PREFIX_LENGTH = 80
_MAX_PIPE_CHUNK_COUNT = 32

_Key = TypeVar("_Key")


class ExcerptRow(NamedTuple):
    line_number: int | None
    text: str
    is_evidence: bool


class Excerpt(NamedTuple):
    file: str | None
    rank: int | None
    rows: Sequence[ExcerptRow]


class _NumberedChunk(NamedTuple):
    first_line: int
    last_line: int
    data: bytes


class LogSources:
    """Gives access to logs after they were analyzed: a file is read again, and the end of a pipe is buffered."""

    def __init__(self, buffer_pipes: bool) -> None:
        self.names: list[str] = []
        self._buffers_pipes = buffer_pipes
        self._paths: dict[str, Path] = {}
        self._pipe_buffers: dict[str, deque[_NumberedChunk]] = {}

    def register_log(self, name: str, path: Path | None, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Register the log `name` and yield its `chunks` unchanged. `path` is None for a pipe."""
        self.names.append(name)
        if path:
            self._paths[name] = path
        if path or not self._buffers_pipes:
            yield from chunks
            return
        buffer = self._pipe_buffers[name] = deque(maxlen=_MAX_PIPE_CHUNK_COUNT)
        for chunk in _number_chunks(chunks):
            buffer.append(chunk)
            yield chunk.data

    def read_lines(self, name: str, line_numbers: set[int]) -> dict[int, str]:
        """Return the requested lines of the log `name` that are still available, by line number."""
        lines: dict[int, bytes] = {}
        for first_line, last_line, data in self._reread_chunks(name):
            if first_line > max(line_numbers):
                break
            if numbers := [number for number in line_numbers if first_line <= number <= last_line]:
                chunk_lines = data.split(b"\n")
                for number in numbers:  # a long line may continue from the previous chunk
                    lines[number] = (lines.get(number, b"") + chunk_lines[number - first_line])[-_MAX_LINE_BYTES:]
        return {number: line.decode(errors="replace") for number, line in lines.items()}

    def _reread_chunks(self, name: str) -> Iterator[_NumberedChunk]:
        yield from self._pipe_buffers.get(name, ())
        if name in self._paths:
            # If the file was rotated in the meantime, the evidence is displayed without context.
            with (
                log_and_suppress(logger, f"reread {name}", OSError, EOFError, zlib.error, BinaryFileError),
                self._paths[name].open("rb") as file,
            ):
                yield from _number_chunks(read_chunks(file, lambda byte_count: None))


def extract_log_excerpts(cause: Cause | None, sources: LogSources) -> list[Excerpt]:
    """Return excerpts of the logs that contain the evidence of `cause`."""
    excerpts = []
    for file, group in _group_evidence(cause, lambda evidence: evidence.file).items():
        evidence_by_line = {evidence.line: evidence for evidence in group if evidence.line}
        lines = sources.read_lines(file, _get_context_numbers(evidence_by_line)) if file and evidence_by_line else {}
        if located := {number: evidence for number, evidence in evidence_by_line.items() if number in lines}:
            excerpts.append(Excerpt(file, None, _build_rows(lines, located)))
        excerpts += _build_without_context([evidence for evidence in group if evidence.line not in located], file)
    return excerpts


def extract_tail_excerpts(cause: Cause | None, get_tail_path: Callable[[int], Path]) -> list[Excerpt]:
    """Return excerpts of the output tails that contain the evidence of `cause`.

    They are followed by the evidence that no worker printed, and then by the last output of the root cause ranks.
    """
    excerpts, unlocated, displayed_ranks = [], [], set()
    for rank, group in _group_evidence(cause, lambda evidence: evidence.rank).items():
        lines = {} if rank is None else _read_tail(get_tail_path(rank))
        line_numbers = {evidence: _find_last_occurrence(evidence, lines) for evidence in group}
        if located := {number: evidence for evidence, number in line_numbers.items() if number}:
            excerpts.append(_build_tail_excerpt(rank, lines, located))
            displayed_ranks.add(rank)
        unlocated += [evidence for evidence in group if not line_numbers[evidence]]
    excerpts += _build_without_context(unlocated)
    for rank in cause.ranks[:_MAX_OUTPUT_TAIL_COUNT] if cause else ():
        if rank not in displayed_ranks and (lines := _read_tail(get_tail_path(rank))):
            excerpts.append(_build_tail_excerpt(rank, lines, {}))
    return excerpts


def _group_evidence(cause: Cause | None, key: Callable[[Evidence], _Key]) -> dict[_Key, list[Evidence]]:
    groups: dict[_Key, list[Evidence]] = {}
    for evidence in cause.evidence[:_MAX_EVIDENCE_COUNT] if cause else ():
        groups.setdefault(key(evidence), []).append(evidence)
    return groups


def _number_chunks(chunks: Iterable[bytes]) -> Iterator[_NumberedChunk]:
    last_line = 1
    for data in chunks:
        first_line, last_line = last_line, last_line + data.count(b"\n")
        yield _NumberedChunk(first_line, last_line, data)


def _get_context_numbers(line_numbers: Iterable[int]) -> set[int]:
    return {number + offset for number in line_numbers for offset in range(-_LINES_BEFORE, _LINES_AFTER + 1)}


def _read_tail(path: Path) -> dict[int, str]:
    text = ""
    with log_and_suppress(logger, f"read {path}", OSError):
        text = path.read_bytes().decode(errors="replace").rstrip()
    return dict(enumerate(text.split("\n"), 1)) if text else {}


def _find_last_occurrence(evidence: Evidence, lines: Mapping[int, str]) -> int | None:
    prefix = _get_search_prefix(evidence)
    return max((number for number, line in lines.items() if prefix and prefix in line), default=None)


def _get_search_prefix(evidence: Evidence) -> str:
    return evidence.text.strip().partition("\n")[0][:_SEARCH_PREFIX_LENGTH]


def _build_tail_excerpt(
    rank: int | None, lines: Mapping[int, str], evidence_by_line: Mapping[int, Evidence]
) -> Excerpt:
    """Build an excerpt without line numbers, because a tail starts at an arbitrary offset in the output."""
    numbers = _get_context_numbers(evidence_by_line or [len(lines)])
    context = {number: lines[number] for number in numbers if number in lines}
    return Excerpt(None, rank, [row._replace(line_number=None) for row in _build_rows(context, evidence_by_line)])


def _build_without_context(group: Sequence[Evidence], file: str | None = None) -> list[Excerpt]:
    rows = [
        ExcerptRow(evidence.line, _truncate_line(line), True)
        for evidence in group
        for line in redact_text(evidence.text).splitlines()[:_LINES_BEFORE]
    ]
    return [Excerpt(file, None, rows)] if rows else []


def _build_rows(lines: Mapping[int, str], evidence_by_line: Mapping[int, Evidence]) -> list[ExcerptRow]:
    numbers = sorted(lines)
    visible_text = "\n".join(_get_visible_text(lines[number], evidence_by_line.get(number)) for number in numbers)
    rows = []
    # Redact all lines at once, because a private key spans several. Redact before truncating, which could separate
    # a secret from the name that identifies it.
    for number, text in zip(numbers, redact_text(visible_text).rstrip().split("\n"), strict=False):
        if number > numbers[0] and number - 1 not in lines:
            rows.append(ExcerptRow(None, "⋯", False))
        rows.append(ExcerptRow(number, _truncate_line(text), number in evidence_by_line))
    return rows


def _get_visible_text(line: str, evidence: Evidence | None) -> str:
    """Return the text after the last carriage return, as a terminal displays a progress bar.

    For a line with `evidence`, return the segment that shows it, or else the evidence text itself.
    """
    segments = line.rstrip().split("\r")
    if evidence is None:
        return segments[-1]
    prefix = _get_search_prefix(evidence)
    matching = (segment for segment in segments if 0 <= segment.find(prefix) < _MAX_DISPLAYED_LENGTH // 2)
    return next(matching, evidence.text.partition("\n")[0])


def _truncate_line(line: str) -> str:
    return truncate_text(line.expandtabs(4), _MAX_DISPLAYED_LENGTH)
