"""Builds the page's timelines: for each attempt, rows of ranks on a time axis, with the root cause first."""

import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankrun.model.report import Attempt, Cause, Report, WorkerResult

_MAX_UNGROUPED_RANK_COUNT = 16
_MAX_ROW_COUNT = 24
_TERMINATION_EXIT_CODES = (-signal.SIGTERM, -signal.SIGKILL, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT)
_TICK_SECONDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 21600, 43200)
_MAX_TICK_COUNT = 6
_SECONDS_PER_DAY = 86400


class TimeAxis(NamedTuple):
    start: float
    end: float

    def get_position(self, time: float) -> float:
        """Return the position of `time` as a percentage of the axis length."""
        return round(100 * min(1, max(0, (time - self.start) / max(self.end - self.start, 0.001))), 2)

    def get_ticks(self) -> list[tuple[float, float]]:
        """Return (position, seconds since `start`) pairs. The last 10% has no tick, as its label would overflow."""
        length = max(0, self.end - self.start)
        multi_day_step = _SECONDS_PER_DAY * (1 + length // (_SECONDS_PER_DAY * _MAX_TICK_COUNT))
        step = next((step for step in _TICK_SECONDS if length / step <= _MAX_TICK_COUNT), multi_day_step)
        offsets = [index * step for index in range(int(0.9 * length / step) + 1)]
        return [(self.get_position(self.start + offset), offset) for offset in offsets]


class TimelineRow(NamedTuple):
    ranks: tuple[int, ...]
    state: str
    """The CSS class: `root-cause`, `failed`, `stopped`, `finished`, `ended` (exit code unknown) or `running`."""
    was_stopped: bool
    """Whether rankrun terminated these workers, which can also be true of a root cause rank."""
    exit_code: int | None
    first_end_time: float | None
    last_end_time: float | None


class AttemptTimeline(NamedTuple):
    attempt: Attempt
    cause: Cause | None
    axis: TimeAxis
    rows: Sequence[TimelineRow]
    omitted_rank_count: int
    first_failure: TimelineRow | None
    """The first row that failed before rankrun terminated the workers."""
    remote_root_cause_ranks: tuple[int, ...]


def build_timelines(report: Report, end_time: float) -> list[AttemptTimeline]:
    """Build one timeline per attempt. An unfinished attempt extends to `end_time`."""
    return [
        _build_timeline(attempt, attempt.cause if attempt.end_time else report.cause, end_time)
        for attempt in report.attempts
    ]


def get_last_event_time(report: Report) -> float:
    times = [notice.time for notice in report.notices]
    for attempt in report.attempts:
        times.append(attempt.end_time or attempt.diagnosis_time or attempt.start_time)
        times += [result.end_time or 0 for result in attempt.ranks]
    return max(times, default=0)


def _build_timeline(attempt: Attempt, cause: Cause | None, end_time: float) -> AttemptTimeline:
    root_cause_ranks = set(cause.ranks if cause else ())
    rows = sorted(
        _build_rows(attempt, root_cause_ranks),
        key=lambda row: (row.state != "root-cause", row.first_end_time or float("inf")),
    )
    remote_ranks = tuple(sorted(root_cause_ranks - {result.rank for result in attempt.ranks}))
    first_failure = None
    if attempt.outcome != "terminated" and not remote_ranks:
        cutoff_time = attempt.diagnosis_time or end_time
        failed_rows = [
            row for row in rows if row.exit_code and row.first_end_time and row.first_end_time <= cutoff_time
        ]
        first_failure = min(failed_rows, key=lambda row: row.first_end_time or 0, default=None)
    omitted_count = sum(len(row.ranks) for row in rows[_MAX_ROW_COUNT:])
    axis = TimeAxis(attempt.start_time, attempt.end_time or end_time)
    return AttemptTimeline(attempt, cause, axis, rows[:_MAX_ROW_COUNT], omitted_count, first_failure, remote_ranks)


def _build_rows(attempt: Attempt, root_cause_ranks: set[int]) -> Iterator[TimelineRow]:
    """Yield one row per rank. In a large job, group ranks by state and exit code, except for the first failure."""
    failures = [result for result in attempt.ranks if result.end_time and _get_state(result, attempt) == "failed"]
    first_failure = min(failures, key=lambda result: result.end_time or 0, default=None)
    groups: dict[tuple[str, bool, int | None, int | None], list[WorkerResult]] = defaultdict(list)
    for result in attempt.ranks:
        has_own_row = len(attempt.ranks) <= _MAX_UNGROUPED_RANK_COUNT or result is first_failure
        state = _get_state(result, attempt)
        row_state = "root-cause" if result.rank in root_cause_ranks else state
        groups[row_state, state == "stopped", result.exit_code, result.rank if has_own_row else None].append(result)
    for (state, was_stopped, exit_code, _), results in groups.items():
        times = [result.end_time for result in results if result.end_time]
        ranks = tuple(result.rank for result in results)
        yield TimelineRow(ranks, state, was_stopped, exit_code, min(times, default=None), max(times, default=None))


def _get_state(result: WorkerResult, attempt: Attempt) -> str:
    if result.exit_code is None:
        return "ended" if result.end_time or attempt.end_time else "running"
    exited_after_diagnosis = attempt.diagnosis_time and result.end_time and result.end_time >= attempt.diagnosis_time
    if exited_after_diagnosis and (result.exit_code in _TERMINATION_EXIT_CODES or result.exit_code == 0):
        return "stopped"
    return "failed" if result.exit_code else "finished"
