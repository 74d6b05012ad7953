"""Finds tracebacks in a worker's raw output, to omit duplicates and those that Ctrl-C caused."""

import re
from collections.abc import Callable

HEADER = b"Traceback (most recent call last):"

_PREFIX = rb"(?:\[[\w.-]{1,40}\]: ?){0,2}"
"""The prefixes of `--tee` and of torch.distributed, as in `[default0]:[rank0]: `."""
_TRACEBACK = rb"%b%b\n(?:%b(?<!:) .*\n)+%b[^\s\[].*\n" % (_PREFIX, re.escape(HEADER), _PREFIX, _PREFIX)
_CHAIN_SEPARATOR = rb"%b\n%b(?:During handling of|The above exception was) .*\n%b\n" % (_PREFIX, _PREFIX, _PREFIX)
_EXTRA_LINES = rb"(?:(?:\[[\w.-]{1,40}\]:)?\[rank\d+\]: (?!Traceback).*\n)*"
"""The remaining lines of a multi-line exception message."""
_TRACEBACK_CHAIN = re.compile(
    rb"^%b(?:%b%b%b)*%b" % (_TRACEBACK, _EXTRA_LINES, _CHAIN_SEPARATOR, _TRACEBACK, _EXTRA_LINES), re.MULTILINE
)
_WORKER_SPECIFIC_TEXT = re.compile(rb"^%b|(?<=\]):\d+|0x[0-9a-f]{6,}" % _PREFIX, re.MULTILINE)
_INTERRUPT_ERROR = re.compile(rb"KeyboardInterrupt|Connection (?:closed|reset) by peer")
_NON_FINAL_LINE = re.compile(rb"%b(?:(?<!:) |\n|Traceback|During handling of|The above exception)" % _PREFIX)
_MAX_TRACEBACK_COUNT = 64


def ends_with_exception_line(data: bytearray) -> bool:
    """Return whether the last line of `data` is complete and could be the final line of a traceback."""
    return data.endswith(b"\n") and not _NON_FINAL_LINE.match(data, data.rfind(b"\n", 0, -1) + 1)


class TracebackDeduplicator:
    """Tracks the tracebacks of one attempt, and calls `on_duplicate(rank, first_rank)` for each duplicate it omits."""

    def __init__(self, on_duplicate: Callable[[int, int], None]) -> None:
        self.interrupted = False
        self._on_duplicate = on_duplicate
        self._first_rank_by_traceback: dict[bytes, int] = {}

    def rewrite(self, rank: int, is_terminal: bool, data: bytes) -> bytes:
        """Return `data` without tracebacks that an interrupt caused, or that a terminal has shown for another rank."""

        def filter_traceback(match: re.Match[bytes]) -> bytes:
            if self.interrupted and _INTERRUPT_ERROR.search(match[0]):
                return b""
            normalized = _WORKER_SPECIFIC_TEXT.sub(b"", match[0])
            first_rank = self._first_rank_by_traceback.get(normalized, rank)
            if first_rank != rank:
                self._on_duplicate(rank, first_rank)
                return b""
            if is_terminal and len(self._first_rank_by_traceback) < _MAX_TRACEBACK_COUNT:
                self._first_rank_by_traceback[normalized] = rank
            return match[0]

        return _TRACEBACK_CHAIN.sub(filter_traceback, data) if is_terminal or self.interrupted else data
