"""Diagnoses a log that contains no failure from its last lines."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from rankrun.diagnosis.logs.candidates import LogCandidate, build_evidence
from rankrun.diagnosis.logs.ranks import parse_awaited_ranks
from rankrun.logs.events import ParsedLog, PatternMatch
from rankrun.model.diagnoses import Diagnosis, Message

_LAST_LINE_PATTERNS = {
    # The next operation is the first collective, which is the first use of the GPUs' peer-to-peer links.
    "nccl-p2p": re.compile(r"All (?:distributed|DDP) processes registered|NCCL INFO .* via P2P/"),
    "rendezvous-unreachable": re.compile(
        r"GLOBAL_RANK: \d+, MEMBER: \d+/(?!1$)\d+$|Waiting in store based barrier|Rendezvous'ing worker group"
    ),
}


def diagnose_log_tail(log: ParsedLog, candidates: Sequence[LogCandidate]) -> Diagnosis | None:
    """Return a diagnosis with certainty "possible", since the job may still be running, or None."""
    if not log.last_lines:
        return None
    details = (Message("log_ends_without_error"),)
    for candidate in reversed(candidates):
        is_in_tail = candidate.line_number >= log.last_lines[0].number and not candidate.precedes_progress
        if is_in_tail and isinstance(candidate.event, PatternMatch) and candidate.case.role != "wrapper":
            # In a multi-line warning, prefer the line that lists the missing ranks.
            same_case = (other for other in reversed(candidates) if other.case is candidate.case)
            best = next(
                (other for other in same_case if not other.precedes_progress and parse_awaited_ranks(other)), candidate
            )
            return replace(best.diagnosis, certainty="possible", ranks=parse_awaited_ranks(best), details=details)
    line = log.last_lines[-1]
    for cause_id, pattern in _LAST_LINE_PATTERNS.items():
        if pattern.search(line.text):
            return Diagnosis(cause_id, None, "possible", evidence=(build_evidence(line, log.name),), details=details)
    return None
