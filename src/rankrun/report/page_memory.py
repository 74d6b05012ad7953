"""Builds the page's chart of memory usage over time, as SVG paths in a 100 x 100 view box."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from rankrun.model.report import MemoryRecord, MemorySample, Report
from rankrun.report.page_timeline import TimeAxis

_MAX_UNGROUPED_RANK_COUNT = 8
_LARGE_JOB_CURVE_COUNT = 3
_HEADROOM_FACTOR = 1.15

Point = tuple[float, int | None]
"""A time and the usage in bytes, which is None if the worker was not running."""


class MemoryCurve(NamedTuple):
    ranks: tuple[int, ...]
    kind: Literal["root-cause", "individual", "aggregate", "total"]
    """The CSS class. An `aggregate` curve is the maximum over the ranks that have no curve of their own."""
    peak: int
    points: Sequence[Point]


class MemoryChart(NamedTuple):
    axis: TimeAxis
    limit: int
    total: MemoryCurve
    curves: Sequence[MemoryCurve]

    @property
    def total_y_max(self) -> float:
        return _HEADROOM_FACTOR * max(self.limit, self.total.peak, 1)

    @property
    def max_rank_usage(self) -> int:
        return max(1, *(size or 0 for curve in self.curves for _, size in curve.points))

    @property
    def rank_y_max(self) -> float:
        return _HEADROOM_FACTOR * self.max_rank_usage

    def build_path(self, curve: MemoryCurve, y_max: float) -> str:
        """Return SVG path data, with gaps where the worker was not running. `h0` makes an isolated point visible."""
        commands, is_connected = [], False
        for time, size in curve.points:
            if size is not None:
                coordinates = f"{self.axis.get_position(time)},{100 - 100 * size / y_max:.1f}"
                commands.append(f"L{coordinates}" if is_connected else f"M{coordinates}h0")
            is_connected = size is not None
        return "".join(commands)


def build_memory_chart(record: MemoryRecord | None, report: Report) -> MemoryChart | None:
    """Return None if there are too few samples. Individual curves go to root cause ranks first, then by peak usage."""
    if record is None or len(samples := record.samples) < 2:
        return None
    peaks: dict[int, int] = {}
    for sample in samples:
        peaks |= {rank: size for rank, size in sample.ranks.items() if size > peaks.get(rank, 0)}
    if not peaks:
        return None
    # The kernel's high-water mark includes spikes between two samples.
    for result in (result for attempt in report.attempts for result in attempt.ranks if result.rank in peaks):
        peaks[result.rank] = max(peaks[result.rank], result.peak_memory or 0)
    root_cause_ranks = set(report.cause.ranks if report.cause else ())
    ranks = sorted(peaks, key=lambda rank: (rank not in root_cause_ranks, -peaks[rank]))
    curve_count = len(ranks) if len(ranks) <= _MAX_UNGROUPED_RANK_COUNT else _LARGE_JOB_CURVE_COUNT
    curves = [
        MemoryCurve(
            (rank,),
            "root-cause" if rank in root_cause_ranks else "individual",
            peaks[rank],
            _get_maxima(samples, [rank]),
        )
        for rank in sorted(ranks[:curve_count], key=lambda rank: (rank not in root_cause_ranks, rank))
    ]
    if other_ranks := tuple(ranks[curve_count:]):
        peak = max(peaks[rank] for rank in other_ranks)
        curves.append(MemoryCurve(other_ranks, "aggregate", peak, _get_maxima(samples, other_ranks)))
    total_points = [(sample.time, sample.used) for sample in samples]
    total = MemoryCurve((), "total", max(sample.used for sample in samples), total_points)
    start_time = min([samples[0].time, *(attempt.start_time for attempt in report.attempts[:1])])
    return MemoryChart(TimeAxis(start_time, samples[-1].time), record.limit, total, curves)


def _get_maxima(samples: Iterable[MemorySample], ranks: Sequence[int]) -> list[Point]:
    return [(sample.time, max(filter(None, map(sample.ranks.get, ranks)), default=None)) for sample in samples]
