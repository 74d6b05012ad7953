"""Builds the page's wait-for graph between groups of ranks."""

from typing import NamedTuple

from rankrun.model.diagnoses import RankLocation
from rankrun.model.report import Cause

_MIN_GRID_RANK_COUNT, _MAX_GRID_RANK_COUNT = 17, 8192


class WaitEdge(NamedTuple):
    waiter: RankLocation
    awaited_locations: list[RankLocation]
    """The known source locations of the ranks in `waiter.waits_for`."""
    is_mutual: bool


def build_wait_edges(cause: Cause) -> list[WaitEdge]:
    """Return one edge per waiting group. Two groups that wait only for each other share one edge."""
    edges = []
    merged: list[RankLocation] = []
    for waiter in cause.rank_locations:
        if not waiter.waits_for or waiter in merged:
            continue
        awaited_ranks = set(waiter.waits_for)
        awaited = [location for location in cause.rank_locations if awaited_ranks.intersection(location.ranks)]
        is_mutual = len(awaited) == 1 and (awaited[0].ranks, awaited[0].waits_for) == (waiter.waits_for, waiter.ranks)
        if is_mutual:
            merged += awaited
        edges.append(WaitEdge(waiter, awaited, is_mutual))
    return edges


def build_rank_grid(cause: Cause) -> list[str]:
    """Return each rank's CSS class in rank order, for a job whose rank lists are too long to read; otherwise []."""
    states = {
        rank: "waiting" if location.waits_for else "other"
        for location in cause.rank_locations
        for rank in location.ranks
    }
    states |= dict.fromkeys(cause.ranks, "root-cause")
    rank_count = max(states, default=0) + 1
    if not _MIN_GRID_RANK_COUNT <= rank_count <= _MAX_GRID_RANK_COUNT:
        return []
    return [states.get(rank, "other") for rank in range(rank_count)]
