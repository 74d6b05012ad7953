"""Parses the messages of torch's NCCL watchdog, which report each rank's progress through its collectives."""

import re
import time
from collections.abc import Iterable, Iterator

from rankrun.logs.events import CollectiveCounts, CollectiveTimeout, LogEvent
from rankrun.logs.lines import LogLine

_TIMEOUT_LITERAL = "Watchdog caught collective operation timeout"
_COUNTS_LITERAL = "ast enqueued"
_NCCL2_TIMEOUT_LITERAL = "] Operation timed out after "
"""NCCL2 is the backend of torch 2.15 and later. Its lines start with `[TC]`."""
_NCCL2_ABORT_LITERAL = "] Aborting process "
SCAN_LITERALS = (_TIMEOUT_LITERAL, _COUNTS_LITERAL, _NCCL2_TIMEOUT_LITERAL)
_DUMP_LITERALS = ("preparing to dump debug info", "FlightRecorderHook: dumping trace")

_RANK = re.compile(r"\[(?:PG (?:ID )?(?P<id>\d+)(?: PG GUID (?P<guid>\w+)\S*)?[^\[\]]*? )?Rank (?P<rank>\d{1,9})\]")
_WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(?P<sequence>\d{1,18}), )?OpType=(?P<operation>\w+)(?:, NumelIn=(?P<numel>\d{1,18}),)?"
)
_COUNTS = re.compile(r"ast enqueued (?:NCCL )?work: (-?\d{1,20}),.*?last completed (?:NCCL )?work: (-?\d{1,20})")
_NCCL2_RANK = re.compile(r"\[TC\]\[rank=(?P<rank>\d{1,9})\]")
_ERROR_RECORD = re.compile(
    r"(?:\[rank(?P<rank>\d{1,9})\]:)?\[[EF]\d{0,4} (?P<time>[\d:]{8})[^\]\n]{1,99}\] (?P<message>.*)"
)


def extract_watchdog_output(output: str, rank: int) -> str:
    """Return the errors that the watchdog of `rank` logged, or "" unless `output` has a timeout or an abort."""
    if _TIMEOUT_LITERAL not in output and not announces_abort(output):
        return ""
    messages = (match["message"] for match in _ERROR_RECORD.finditer(output) if match["rank"] in (None, str(rank)))
    text = "\n".join(message for message in messages if _TIMEOUT_LITERAL in message or message.startswith("[TC]"))
    return text if _TIMEOUT_LITERAL in text or announces_abort(text) else ""


def announces_abort(output: str) -> bool:
    """Only NCCL2 announces its abort. The legacy backend logs the same lines whether or not it will abort."""
    return _NCCL2_ABORT_LITERAL in output


def has_recent_abort_record(output: str, max_age_seconds: int) -> bool:
    """Return whether `output` announces an abort in a record whose own timestamp is at most `max_age_seconds` old."""
    now = time.time()
    timestamps = {time.strftime("%H:%M:%S", time.localtime(now - age)) for age in range(max_age_seconds + 1)}
    return any(match["time"] in timestamps for match in _ERROR_RECORD.finditer(output) if announces_abort(match[0]))


def announces_dump(output: str) -> bool:
    return any(literal in output for literal in _DUMP_LITERALS)


def parse_watchdog_events(lines: Iterable[LogLine]) -> Iterator[LogEvent]:
    for line in lines:
        if _NCCL2_TIMEOUT_LITERAL in line.text and (match := _NCCL2_RANK.search(line.text)):
            rank = int(match["rank"]) if line.writer.rank is None else line.writer.rank
            yield CollectiveTimeout(line, rank, None, "", None)
        elif (_TIMEOUT_LITERAL in line.text or _COUNTS_LITERAL in line.text) and (match := _RANK.search(line.text)):
            # The line prefix has the global rank; the message has only the rank within the process group.
            rank = int(match["rank"]) if line.writer.rank is None else line.writer.rank
            group = match["guid"] or match["id"] or ""
            if counts := _COUNTS.search(line.text):
                yield CollectiveCounts(line, rank, group, int(counts[1]), int(counts[2]))
            elif work := _WORK.search(line.text):
                sequence_number, element_count = (int(n) if n else None for n in work.group("sequence", "numel"))
                yield CollectiveTimeout(line, rank, sequence_number, work["operation"], element_count)
