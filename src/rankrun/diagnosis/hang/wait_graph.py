"""Builds the wait-for graph between ranks from their pending operations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rankrun.diagnosis.hang.collectives import ROOTED_COLLECTIVES, collect_captured_groups, has_mismatch
from rankrun.model.observations import CONNECT_BACKEND, INIT_BACKEND, CollectiveCall, WorkerObservation
from rankrun.model.snapshots import Members, P2PChannel, P2POperation, expand_members

_LARGE_TRANSFER_SIZE = 1 << 18
"""In elements or bytes. A smaller matched transfer within one node completes before its ranks count as idle."""


@dataclass(eq=False)
class Wait:
    """A pending collective, or one rank's pending send or receive."""

    waiting_ranks: list[int]
    missing_ranks: list[int] = field(default_factory=list)
    """The ranks that have not issued the matching call yet."""
    calls: dict[int, CollectiveCall] = field(default_factory=dict)
    """The call that each rank issued, where it is known."""
    sequence_number: int = 0
    is_mismatched: bool = False
    may_complete: bool = False
    """The operation may complete without any rank issuing another call."""

    @property
    def call(self) -> CollectiveCall:
        return self.calls[self.waiting_ranks[0]]


def find_waits(observations: Mapping[int, WorkerObservation]) -> list[Wait]:
    """Return each waiting rank's oldest pending collective per sequence key, and its pending P2P operations."""
    ranks_by_collective: dict[tuple[str, int, Members], list[int]] = defaultdict(list)
    p2p_waits: list[Wait] = []
    captured_groups = collect_captured_groups(observations.values())
    for observation in observations.values():
        if observation.state != "waiting":
            continue
        oldest_pending = {
            observation.calls[operation.call_index].sequence_key: operation
            for operation in reversed(observation.operations)
            if not operation.done and observation.calls[operation.call_index].group not in captured_groups
        }
        for sequence_key, operation in oldest_pending.items():
            members = observation.groups.get(observation.calls[operation.call_index].group, ())
            ranks_by_collective[sequence_key, operation.sequence_number, members].append(observation.rank)
        for p2p_operation in observation.p2p_operations:
            wait = _build_p2p_wait(observations, observation, p2p_operation)
            if wait and p2p_operation.channel.group not in captured_groups:
                p2p_waits.append(wait)
    return [_build_collective_wait(observations, *key, ranks) for key, ranks in ranks_by_collective.items()] + p2p_waits


def collect_missing_ranks(waits: Iterable[Wait]) -> set[int]:
    return {rank for wait in waits for rank in wait.missing_ranks}


def index_waits_by_rank(waits: Iterable[Wait]) -> dict[int, list[Wait]]:
    waits_by_rank: dict[int, list[Wait]] = {}
    for wait in waits:
        for rank in wait.waiting_ranks:
            waits_by_rank.setdefault(rank, []).append(wait)
    return waits_by_rank


def find_cyclic_waits(waits: list[Wait]) -> list[Wait]:
    """Return the waits that belong to a cycle or a mismatch, by repeatedly removing the ranks with in-degree 0."""
    in_degrees = Counter(rank for wait in waits for rank in wait.missing_ranks)
    remaining_counts = {wait: len(wait.waiting_ranks) for wait in waits}
    waits_by_rank = index_waits_by_rank(waits)
    removable_ranks = [rank for rank in waits_by_rank if not in_degrees[rank]]
    while removable_ranks:
        for wait in waits_by_rank[removable_ranks.pop()]:
            remaining_counts[wait] -= 1
            if not remaining_counts[wait] and not wait.is_mismatched:
                in_degrees.subtract(wait.missing_ranks)
                removable_ranks += (
                    rank for rank in wait.missing_ranks if not in_degrees[rank] and rank in waits_by_rank
                )
    return [wait for wait in waits if remaining_counts[wait] or wait.is_mismatched]


def _build_collective_wait(
    observations: Mapping[int, WorkerObservation],
    sequence_key: str,
    sequence_number: int,
    members: Members,
    waiting_ranks: list[int],
) -> Wait:
    wait = Wait(waiting_ranks, sequence_number=sequence_number, may_complete=not members)

    def record_call(observation: WorkerObservation) -> None:
        for operation in observation.operations:
            call = observation.calls[operation.call_index]
            if operation.sequence_number == sequence_number and call.sequence_key == sequence_key:
                wait.calls[observation.rank] = call

    for rank in expand_members(members) or waiting_ranks:
        if (peer := observations.get(rank)) is None:  # a member outside this job may still issue the call
            wait.may_complete = True
        elif peer.last_sequence_numbers is None or peer.last_sequence_numbers.get(sequence_key, 0) < sequence_number:
            wait.missing_ranks.append(rank)
        else:
            record_call(peer)
    for rank in waiting_ranks:
        if rank not in wait.calls:
            record_call(observations[rank])
    wait.is_mismatched = has_mismatch(wait.calls.values())
    is_rooted = wait.call.name in ROOTED_COLLECTIVES and wait.call.backend not in (INIT_BACKEND, CONNECT_BACKEND)
    if is_rooted and len(wait.calls) > 1 and not wait.is_mismatched:
        # Two ranks can complete their part of a rooted collective without the other members.
        spans_nodes = len({observations[rank].node_rank for rank in wait.calls}) > 1
        wait.may_complete |= spans_nodes or (wait.call.size or 0) >= _LARGE_TRANSFER_SIZE
    wait.may_complete |= not (wait.missing_ranks or wait.is_mismatched)
    return wait


def _build_p2p_wait(
    observations: Mapping[int, WorkerObservation], observation: WorkerObservation, operation: P2POperation
) -> Wait | None:
    """Return None if `operation` has completed, and the script has only not called `wait()` on it yet."""
    channel, own_rank = operation.channel, observation.rank
    name, backend = "send" if channel.is_send else "recv", "gloo" if operation.sequence_number else "nccl"
    frame, size = operation.frame or observation.frame, operation.size if backend == "nccl" else None
    call = CollectiveCall(channel.group, backend, name, size, frame=frame, timeout_seconds=operation.timeout_seconds)
    wait = Wait([own_rank], calls={own_rank: call})
    peer_ranks = [channel.peer] if channel.peer is not None else [rank for rank in observations if rank != own_rank]
    if not (peers := [observations[rank] for rank in peer_ranks if rank in observations]):
        wait.may_complete = True
    elif matched_peers := [peer for peer in peers if _has_matching_operation(peer, own_rank, operation)]:
        has_counts = observation.p2p_counts is not None and all(peer.p2p_counts is not None for peer in matched_peers)
        is_same_node = all(peer.node_rank == observation.node_rank for peer in matched_peers)
        if has_counts and is_same_node and operation.sequence_number and operation.size < _LARGE_TRANSFER_SIZE:
            return None
        wait.may_complete = True
    else:
        wait.missing_ranks = [peer.rank for peer in peers]
    return wait


def _has_matching_operation(peer: WorkerObservation, rank: int, operation: P2POperation) -> bool:
    """Return whether `peer` has, or may have, issued the counterpart of `rank`'s `operation`."""
    own = operation.channel
    counterparts = [P2PChannel(own.group, not own.is_send, source, own.tag) for source in (rank, None)]
    if not operation.sequence_number or own.peer is None:
        return any(pending.channel in counterparts for pending in peer.p2p_operations)
    if peer.p2p_counts is None:
        return True
    return sum(count for channel, count in peer.p2p_counts if channel in counterparts) >= operation.sequence_number
