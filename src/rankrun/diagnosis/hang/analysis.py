"""Determines whether the job is deadlocked or stalled, and which ranks are the root cause."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from rankrun.diagnosis.hang import mismatch, stalls
from rankrun.diagnosis.hang.collectives import ROOTED_COLLECTIVES
from rankrun.diagnosis.hang.locations import build_rank_locations
from rankrun.diagnosis.hang.wait_graph import Wait, collect_missing_ranks, find_cyclic_waits, find_waits
from rankrun.model.diagnoses import Diagnosis, Message
from rankrun.model.observations import INIT_BACKEND, CollectiveCall, WorkerObservation

_MIN_PROOF_TIMEOUT_SECONDS = 300.0
"""A script that sets a shorter collective timeout may intend to catch it."""
_MAX_BUFFERED_ELEMENT_COUNT = 32 << 20


class Hang(NamedTuple):
    diagnosis: Diagnosis
    stall_seconds: float
    """How long the job has been blocked."""
    is_proved: bool = False
    """The hang is a deadlock that only torch's timeout can end."""
    timeout_seconds: float = 0
    deadlock_seconds: float = inf
    """How long every rank has been part of the deadlock."""


def diagnose_hang(all_observations: Sequence[WorkerObservation]) -> Hang | None:
    """Return the job's deadlock or stall, if any. `all_observations` must include every rank of the job."""
    observations = {observation.rank: observation for observation in all_observations}
    if any(item.is_blocked and not item.has_left for item in all_observations):
        observations |= {item.rank: replace(item, state="gone") for item in all_observations if item.has_left}
    running = [observation for observation in observations.values() if observation.state != "gone"]
    if not running or any(observation.state == "debugging" for observation in running):
        return None
    waiting = [observation for observation in running if observation.state == "waiting"]
    if not waiting:
        stall = stalls.diagnose_idle_job(observations)
        return stall and Hang(*stall)
    waits = find_waits(observations)
    seconds = max(observation.idle_seconds for observation in waiting)
    if len(waiting) == len(running) and (diagnosis := _diagnose_deadlock(observations, waits)):
        timeout_seconds = min(wait.call.timeout_seconds for wait in waits)
        deadlock_seconds = min(observation.idle_seconds for observation in waiting)
        if reason := _find_unproved_reason(running, waits, timeout_seconds, diagnosis):
            certainty = "likely" if any(wait.is_mismatched for wait in waits) else "possible"
            diagnosis = replace(diagnosis, certainty=certainty, details=(Message(reason),))
            return Hang(diagnosis, seconds, deadlock_seconds=deadlock_seconds)
        return Hang(diagnosis, seconds, True, timeout_seconds, deadlock_seconds)
    diagnosis = stalls.diagnose_waiting_job(observations, waits)
    return Hang(diagnosis, seconds) if diagnosis else None


def _diagnose_deadlock(observations: Mapping[int, WorkerObservation], waits: list[Wait]) -> Diagnosis | None:
    if mismatched := [wait for wait in waits if wait.is_mismatched]:
        return mismatch.diagnose_mismatch(observations, waits, min(mismatched, key=lambda wait: wait.sequence_number))
    if any(wait.may_complete for wait in waits):
        return None
    if exited := tuple(sorted(rank for rank in collect_missing_ranks(waits) if observations[rank].state == "gone")):
        case = "never-joined" if all(wait.call.backend == INIT_BACKEND for wait in waits) else "finished"
        others = tuple(sorted({rank for wait in waits for rank in wait.waiting_ranks}))
        frame, locations = observations[exited[0]].frame, build_rank_locations(observations, waits, [exited])
        return Diagnosis("rank-left-early", case, "certain", exited, frame, (), {"others": others}, locations)
    cycle = find_cyclic_waits(waits)
    return mismatch.diagnose_cycle(observations, waits, cycle) if cycle else None


def _find_unproved_reason(
    running: Sequence[WorkerObservation], waits: Sequence[Wait], timeout_seconds: float, diagnosis: Diagnosis
) -> str | None:
    """Return the key of the message that explains why the deadlock is not proved, or None if it is proved."""
    has_mismatch = any(wait.is_mismatched for wait in waits)
    completable = [wait for wait in waits if wait.may_complete]
    # On a GPU, a mismatch blocks every operation queued behind it, including correctly matched ones.
    is_queued_behind_mismatch = has_mismatch and all(wait.call.backend == "nccl" for wait in completable)
    waiting_ranks = {rank for wait in waits for rank in wait.waiting_ranks}
    are_all_waiting = not completable and all(observation.rank in waiting_ranks for observation in running)
    if not (all(observation.is_blocked for observation in running) and (are_all_waiting or is_queued_behind_mismatch)):
        return "unproved_busy"
    if timeout_seconds < _MIN_PROOF_TIMEOUT_SECONDS:
        return "unproved_timeout"
    if has_mismatch:
        return None
    if diagnosis.id != "rank-left-early" and any(observation.uses_nccl for observation in running):
        if any(wait.call.backend == "nccl" for wait in waits) and not all(item.is_serialized for item in running):
            return "unproved_streams"
        if any(_may_be_buffered(wait.call) for wait in waits):
            return "unproved_buffered"
    return "unproved_threads" if any(observation.has_communicating_thread for observation in running) else None


def _may_be_buffered(call: CollectiveCall) -> bool:
    """Return whether NCCL may complete the sender's part of `call` alone, once a slow kernel before it has ended."""
    is_one_way = call.backend == "nccl" and call.name in ("send", *ROOTED_COLLECTIVES)
    return is_one_way and (call.size or 0) <= _MAX_BUFFERED_ELEMENT_COUNT
