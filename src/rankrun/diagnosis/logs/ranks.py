"""Resolves the process identifiers in a log to global ranks, and finds the root cause ranks."""

import re
import signal
from collections.abc import Sequence

from rankrun.diagnosis.logs.candidates import FailureKind, LogCandidate, Severity
from rankrun.logs.events import (
    CollectiveCounts,
    CollectiveTimeout,
    LogEvent,
    LoggedException,
    ParsedLog,
    ProcessExit,
    WorldSizeReport,
)
from rankrun.logs.lines import Writer

_RANK_IN_MESSAGE = re.compile(r"\[rank:? ?(\d{1,9})\]", re.IGNORECASE)
_RANK_IN_DDP_ERROR = re.compile(r"did not receive grad for rank (\d{1,9})")
_PEER_REPORTED_CAUSE_IDS = {"rank-stalled", "rank-left-early", "collective-mismatch"}


class RankResolver:
    """Resolves the events of one log. A local rank needs its node's base rank, derived from lines with both ranks."""

    def __init__(self, events: Sequence[LogEvent], is_single_node: bool) -> None:
        processes = [_identify_process(event) for event in events]
        self._base_ranks_by_task: dict[int | None, set[int]] = {}
        for process in processes:
            if process.rank is not None and process.local_rank is not None:
                self._base_ranks_by_task.setdefault(process.task, set()).add(process.rank - process.local_rank)
        launcher_tasks = {process.task for process in processes if process.local_rank is not None}
        self._tasks_are_ranks = not launcher_tasks and all(
            process.rank in (None, process.task) or process.task is None for process in processes
        )
        self._is_single_node = is_single_node and len(launcher_tasks) < 2

    def resolve_rank(self, event: LogEvent) -> int | None:
        process = _identify_process(event)
        if process.rank is not None:
            return process.rank
        if process.local_rank is not None:
            base_ranks = self._base_ranks_by_task.get(process.task, {0} if self._is_single_node else set())
            return process.local_rank + min(base_ranks) if len(base_ranks) == 1 else None
        message = event.traceback.error.message if isinstance(event, LoggedException) else event.line.text
        if match := _RANK_IN_MESSAGE.search(event.line.text) or _RANK_IN_DDP_ERROR.search(message):
            return int(match[1])
        return process.task if self._tasks_are_ranks else None


def _identify_process(event: LogEvent) -> Writer:
    """Return the process that `event` describes: the failed process for an exit, otherwise the line's writer."""
    writer = event.line.writer
    if isinstance(event, ProcessExit):
        return Writer("", event.rank, event.local_rank, writer.task if event.task is None else event.task)
    return writer


def infer_min_world_size(logs: Sequence[ParsedLog], candidates: Sequence[LogCandidate]) -> int:
    """Return a lower bound of the world size, which the logs do not always report."""
    events = [event for log in logs for event in log.events]
    ranks = [
        *(candidate.rank for candidate in candidates),
        *(rank for log in logs for rank in (log.writer.rank, log.writer.local_rank)),
        *(event.line.writer.rank for event in events),
        *(event.rank for event in events if isinstance(event, CollectiveTimeout | CollectiveCounts)),
        *(event.world_size - 1 for event in events if isinstance(event, WorldSizeReport)),
    ]
    return 1 + max((rank for rank in ranks if rank is not None), default=0)


def find_first_exit(candidates: Sequence[LogCandidate]) -> LogCandidate | None:
    """Return the exit with a known rank that a launcher reports as the first failure, or else the earliest."""
    exits = [other for other in candidates if isinstance(other.event, ProcessExit) and other.rank is not None]
    first_failures = (exit for exit in exits if isinstance(exit.event, ProcessExit) and exit.event.is_first_failure)
    return next(first_failures, exits[0] if exits else None)


def find_secondary_ranks(candidates: Sequence[LogCandidate]) -> set[int | None]:
    """Return the ranks that logged a secondary failure. None represents any unidentified rank."""
    return {
        candidate.rank
        for candidate in candidates
        if candidate.kind is FailureKind.SECONDARY and candidate.severity > Severity.WARNING
    }


def is_reported_by_peer(candidate: LogCandidate) -> bool:
    """Return whether a waiting rank logged the error. A stalled rank reports only a DataLoader timeout itself."""
    is_peer_cause = candidate.case.id in _PEER_REPORTED_CAUSE_IDS and candidate.case.name != "loader-timeout"
    return is_peer_cause or candidate.kind is FailureKind.SECONDARY


def find_root_cause_ranks(
    root_cause: LogCandidate, candidates: Sequence[LogCandidate], world_size: int
) -> tuple[int, ...]:
    if root_cause.kind is FailureKind.TERMINATION:
        return ()
    if is_reported_by_peer(root_cause):
        is_peer_lost = root_cause.case.id == "peer-lost"
        return parse_awaited_ranks(root_cause) or (_find_lost_peers(candidates, world_size) if is_peer_lost else ())
    ranks = {other.rank for other in candidates if other.rank is not None and _is_same_failure(other, root_cause)}
    if ranks and root_cause.kind is not FailureKind.WRAPPER:
        return tuple(sorted(ranks - find_secondary_ranks(candidates) or ranks))
    return _infer_ranks_from_exits(candidates) or tuple(sorted(ranks))


def infer_rank_by_elimination(
    root_cause: LogCandidate, candidates: Sequence[LogCandidate], world_size: int
) -> tuple[int, ...]:
    """Attribute an error without a prefix to the only rank that logged no secondary failure."""
    secondary_ranks = find_secondary_ranks(candidates) - {None}
    is_own_error = root_cause.kind is FailureKind.CAUSE and not is_reported_by_peer(root_cause)
    if not is_own_error or not 0 < len(secondary_ranks) == world_size - 1:
        return ()
    return tuple(rank for rank in range(world_size) if rank not in secondary_ranks)


def has_exited_successfully(rank: int, candidates: Sequence[LogCandidate], world_size: int) -> bool:
    """If torchrun's summary lists even the ranks that it sent SIGTERM, it omits only those that exited with code 0."""
    exits = [candidate.event for candidate in candidates if isinstance(candidate.event, ProcessExit)]
    summary_entries = [event for event in exits if event.host and event.rank is not None]
    return (
        any(entry.return_code == -signal.SIGTERM for entry in summary_entries)
        and all(entry.rank == entry.local_rank for entry in summary_entries)
        and {entry.rank for entry in summary_entries} == set(range(world_size)) - {rank}
    )


def parse_awaited_ranks(candidate: LogCandidate) -> tuple[int, ...]:
    """Return the ranks that the error message reports as missing, if it lists any."""
    rank_list = str(candidate.diagnosis.arguments.get("awaited_ranks", ""))
    return tuple(sorted({int(digits) for digits in re.findall(r"\d{1,9}", rank_list)}))


def _is_same_failure(first: LogCandidate, second: LogCandidate) -> bool:
    if first.case.id != second.case.id:
        return False
    error_types = (str(candidate.diagnosis.arguments.get("error")).partition(":")[0] for candidate in (first, second))
    return first.case.id != "script-error" or len(set(error_types)) == 1


def _infer_ranks_from_exits(candidates: Sequence[LogCandidate]) -> tuple[int, ...]:
    """Attribute an error without a prefix to the first exit, unless a secondary failure may have exited sooner."""
    first = find_first_exit(candidates)
    if first is None or first.rank is None or not isinstance(first.event, ProcessExit):
        return ()
    ranks_with_same_code = {
        candidate.rank
        for candidate in candidates
        if isinstance(candidate.event, ProcessExit)
        and candidate.event.return_code == first.event.return_code
        and candidate.rank is not None
    }
    secondary_ranks = find_secondary_ranks([other for other in candidates if isinstance(other.event, LoggedException)])
    if None in secondary_ranks:
        return (first.rank,) if len(ranks_with_same_code) == 1 else ()
    return tuple(sorted(ranks_with_same_code - secondary_ranks))


def _find_lost_peers(candidates: Sequence[LogCandidate], world_size: int) -> tuple[int, ...]:
    """Return the ranks that exited without logging a secondary failure, or else the only rank with no candidate."""
    secondary_ranks = find_secondary_ranks(candidates)
    if None in secondary_ranks:
        return ()
    if failed_ranks := _infer_ranks_from_exits(candidates):
        return failed_ranks
    reporting_ranks = {candidate.rank for candidate in candidates} - {None}
    if len(secondary_ranks) > 1 and len(reporting_ranks) == world_size - 1:
        return tuple(set(range(world_size)) - reporting_ranks)
    return ()
