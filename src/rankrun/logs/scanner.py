"""Extracts the excerpts of a log that need parsing, at disk speed and in bounded memory."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import hyperscan

_CONTEXT_BYTES = 2048
"""Kept on each side of a match: enough for the rest of a message, and to see whether the job continued."""
_MAX_EXCERPT_BYTES = 32 << 10
_MAX_RECENT_BYTES = 1 << 20
_MAX_UNIQUE_BYTES = 3 << 20
_MAX_LINE_HASH_COUNT = 200_000
_NUMERIC_CHARACTERS = b"0123456789abcdef .-"


class Excerpt(NamedTuple):
    line_number: int
    text: bytes
    has_unique_line: bool
    """Whether it contains a matching line that is not a duplicate of an earlier one."""


@dataclass(slots=True)
class _Window:
    start: int
    end: int
    has_unique_line: bool = False


class _ExcerptBuffer:
    """Holds the most recent excerpts, up to `max_bytes` in total."""

    def __init__(self, max_bytes: int) -> None:
        self.excerpts: deque[Excerpt] = deque()
        self._free_bytes = max_bytes

    def append(self, excerpt: Excerpt) -> list[Excerpt]:
        """Append `excerpt` and return the excerpts that it evicted."""
        self.excerpts.append(excerpt)
        self._free_bytes -= len(excerpt.text)
        evicted = []
        while self._free_bytes < 0:
            evicted.append(self.excerpts.popleft())
            self._free_bytes += len(evicted[-1].text)
        return evicted


class Scanner:
    def __init__(self, literals: Iterable[str], exact_line_literals: Iterable[str]) -> None:
        """Lines that differ only in their numbers are duplicates, unless they contain one of `exact_line_literals`."""
        expressions = list(exact_line_literals)
        self._exact_literal_count = len(expressions)
        expressions += sorted(set(literals) - set(expressions))
        self._database = hyperscan.Database()
        self._database.compile(
            expressions=[expression.encode() for expression in expressions],
            ids=list(range(len(expressions))),
            flags=0,
            literal=True,
        )

    def contains_literal(self, text: str) -> bool:
        ids: list[int] = []
        self._database.scan(text.encode(errors="replace"), match_event_handler=lambda id, *_: ids.append(id))
        return bool(ids)

    def extract_excerpts(self, chunks: Iterable[bytes]) -> list[Excerpt]:
        """Return all recent excerpts, preceded by the older ones that contain a unique line.

        The second buffer keeps megabytes of repeated secondary errors from evicting the first error.
        """
        unique, recent = _ExcerptBuffer(_MAX_UNIQUE_BYTES), _ExcerptBuffer(_MAX_RECENT_BYTES)
        line_hashes: set[int] = set()
        line_number = 1
        for chunk in chunks:
            offset = 0
            for window in self._find_windows(chunk, line_hashes):
                line_number += chunk.count(b"\n", offset, window.start)
                offset = window.start
                excerpt = Excerpt(line_number, chunk[window.start : window.end], window.has_unique_line)
                for evicted in recent.append(excerpt):
                    if evicted.has_unique_line:
                        unique.append(evicted)
            line_number += chunk.count(b"\n", offset)
            if len(line_hashes) > _MAX_LINE_HASH_COUNT:
                line_hashes.clear()
        return [*unique.excerpts, *recent.excerpts]

    def _find_windows(self, chunk: bytes, line_hashes: set[int]) -> list[_Window]:
        """Return the byte ranges around each match and at both ends of `chunk`, since a traceback can span chunks."""
        windows = [_Window(0, _find_line_end(chunk, _CONTEXT_BYTES))]
        line_end = 0

        def on_match(literal_id: int, _start: int, end: int, _flags: int, _context: object) -> None:
            nonlocal line_end
            if end > line_end or literal_id < self._exact_literal_count:
                line_start, line_end = _find_line_start(chunk, end), _find_line_end(chunk, end)
                line = chunk[line_start:line_end]
                is_exact = literal_id < self._exact_literal_count
                line_hash = hash(line if is_exact else line.translate(None, _NUMERIC_CHARACTERS))
                _add_range(windows, chunk, end - _CONTEXT_BYTES, end + _CONTEXT_BYTES)
                if line_start - windows[-1].start > _MAX_EXCERPT_BYTES:
                    windows.append(_Window(line_start, windows[-1].end))
                    windows[-2].end = line_start
                if line_hash not in line_hashes:
                    line_hashes.add(line_hash)
                    windows[-1].has_unique_line = True

        self._database.scan(chunk, match_event_handler=on_match)
        _add_range(windows, chunk, len(chunk) - 4 * _CONTEXT_BYTES, len(chunk))
        return windows


def _add_range(windows: list[_Window], chunk: bytes, start: int, end: int) -> None:
    """Extend the last window, or append a new one, so that `windows` includes `chunk[start:end]`."""
    last = windows[-1]
    if start > last.end:
        windows.append(_Window(max(last.end, _find_line_start(chunk, start)), _find_line_end(chunk, end)))
    elif end > last.end:
        last.end = _find_line_end(chunk, end + _CONTEXT_BYTES // 4)  # the margin saves extending it for each match


def _find_line_start(chunk: bytes, offset: int) -> int:
    """Search at most `_CONTEXT_BYTES` back from `offset`, because a progress bar can make a line megabytes long."""
    limit = max(0, offset - _CONTEXT_BYTES)
    return chunk.rfind(b"\n", limit, offset) + 1 or limit


def _find_line_end(chunk: bytes, offset: int) -> int:
    limit = min(len(chunk), offset + _CONTEXT_BYTES)
    return chunk.find(b"\n", offset, limit) + 1 or limit
