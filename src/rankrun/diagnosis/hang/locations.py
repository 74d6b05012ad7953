"""Groups ranks by source location."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rankrun.diagnosis.hang.wait_graph import Wait, index_waits_by_rank
from rankrun.model.diagnoses import RankLocation
from rankrun.model.exceptions import Frame
from rankrun.model.observations import WorkerObservation

_MAX_LOCATION_COUNT = 16


def build_rank_locations(
    observations: Mapping[int, WorkerObservation], waits: Sequence[Wait], rank_sets: Iterable[Iterable[int]]
) -> tuple[RankLocation, ...]:
    """Return the locations of each of `rank_sets` in order, followed by those of the remaining waiting ranks."""
    # NCCL collectives are asynchronous, so the relevant frame is the collective's call site, not the current one.
    call_sites = {
        rank: wait.calls[rank].frame for wait in waits for rank in wait.waiting_ranks if observations[rank].uses_nccl
    }
    call_sites |= {rank: call.frame for wait in waits if wait.is_mismatched for rank, call in wait.calls.items()}
    waits_by_rank = index_waits_by_rank(waits)
    waiting_ranks = [rank for rank, observation in observations.items() if observation.state == "waiting"]
    locations: list[RankLocation] = []
    visited: set[int] = set()
    for rank_set in (*rank_sets, waiting_ranks):
        ranks_by_frame: dict[Frame, list[int]] = defaultdict(list)
        for rank in sorted(set(rank_set) - visited):
            visited.add(rank)
            if frame := observations[rank].awaited_frame or call_sites.get(rank) or observations[rank].frame:
                ranks_by_frame[frame].append(rank)
        largest_first = sorted(ranks_by_frame.items(), key=lambda item: -len(item[1]))
        for frame, ranks in largest_first[: _MAX_LOCATION_COUNT - len(locations)]:
            own_waits = {wait for rank in ranks for wait in waits_by_rank.get(rank, ())}
            awaited = {rank for wait in own_waits for rank in _list_awaited_ranks(wait, ranks[0])}
            locations.append(RankLocation(tuple(ranks), frame, observations[ranks[0]].stack, tuple(sorted(awaited))))
    return tuple(locations)


def _list_awaited_ranks(wait: Wait, rank: int) -> list[int]:
    """Return the ranks that have not issued their call and, in a mismatch, those whose call differs from `rank`'s."""
    own_call = wait.calls.get(rank)
    conflicting = [peer for peer, call in wait.calls.items() if call != own_call] if wait.is_mismatched else []
    return wait.missing_ranks + conflicting
