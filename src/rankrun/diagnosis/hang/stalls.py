"""Diagnoses a job that makes no progress but is not deadlocked."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rankrun.diagnosis.hang.locations import build_rank_locations
from rankrun.diagnosis.hang.wait_graph import Wait, collect_missing_ranks
from rankrun.model.diagnoses import Certainty, Diagnosis, MessageArgument
from rankrun.model.observations import CONNECT_BACKEND, INIT_BACKEND, WorkerObservation

_CASE_BY_STATE = {"loading": "loader-worker", "exiting": "at-exit", "silent": "holds-gil", "stopped": "stopped"}


def diagnose_waiting_job(observations: Mapping[int, WorkerObservation], waits: Sequence[Wait]) -> Diagnosis | None:
    """Diagnose a job in which at least one rank is waiting for its peers."""
    waiting = [observation for observation in observations.values() if observation.state == "waiting"]
    other_ranks = {rank for rank, observation in observations.items() if observation.state not in ("waiting", "gone")}
    if late_ranks := other_ranks & collect_missing_ranks(waits):
        return _diagnose_late_ranks(observations, waits, late_ranks, "certain")
    if other_ranks:
        # Without the Flight Recorder, or before NCCL has connected, it is unknown which peers a rank is waiting for.
        recorded_ranks = {rank for wait in waits for rank in wait.waiting_ranks}
        if all(observation.rank in recorded_ranks for observation in waiting):
            return None
        return _diagnose_late_ranks(observations, waits, other_ranks, "likely")
    if late_ranks := _find_unstarted_ranks(observations, waits):
        return _diagnose_late_ranks(observations, waits, late_ranks, "likely", default_case="kernel-running")
    if all(item.uses_nccl or item.pending_store_address or item.sleep_seconds for item in waiting):
        return _diagnose_all_waiting(observations, waits, waiting)
    return None


def diagnose_idle_job(observations: Mapping[int, WorkerObservation]) -> tuple[Diagnosis, float] | None:
    """Diagnose a job in which no rank waits for a peer, yet all are stalled. Also return the duration in seconds."""
    running = [observation for observation in observations.values() if observation.state != "gone"]
    seconds = min(map(_get_stall_seconds, running))
    if not seconds:
        return None
    ranks = {observation.rank for observation in running}
    return _diagnose_late_ranks(observations, [], ranks, "likely", default_case="idle"), seconds


def _find_unstarted_ranks(observations: Mapping[int, WorkerObservation], waits: Sequence[Wait]) -> set[int]:
    """Return the ranks whose GPU has not reached a collective that is already running on another rank's."""
    started = {
        rank for rank, item in observations.items() if any(op.has_started and not op.done for op in item.operations)
    }
    return {rank for wait in waits if started.intersection(wait.waiting_ranks) for rank in wait.waiting_ranks} - started


def _get_stall_seconds(observation: WorkerObservation) -> float:
    match observation.state:
        case "stopped":
            return observation.idle_seconds
        case "silent" if observation.has_process_group:
            return observation.idle_seconds
        case "loading":
            return observation.sleep_seconds
        case "exiting" if observation.is_cpu_idle:
            return observation.idle_seconds
        case "working" if observation.is_in_gpu_wait:
            return observation.idle_seconds
        case "working" if observation.is_cpu_idle and observation.has_process_group:
            return observation.sleep_seconds
    return 0


def _diagnose_late_ranks(
    observations: Mapping[int, WorkerObservation],
    waits: Sequence[Wait],
    late_ranks: set[int],
    certainty: Certainty,
    default_case: str = "elsewhere",
) -> Diagnosis:
    # A rank that cannot make progress is more informative than one that is merely behind.
    primary = min(
        (observations[rank] for rank in late_ranks),
        key=lambda late: (late.state not in _CASE_BY_STATE, -round(late.idle_seconds), late.rank),
    )
    is_initializing = bool(waits) and all(wait.call.name == "init_process_group" for wait in waits)
    default_case = "kernel-running" if primary.is_in_gpu_wait else "not-joined" if is_initializing else default_case
    case = _CASE_BY_STATE.get(primary.state, default_case)
    others = tuple(
        sorted(
            rank
            for rank, observation in observations.items()
            if observation.state == "waiting" and rank not in late_ranks
        )
    )
    arguments: dict[str, MessageArgument] = {"others": others, "call": waits[0].call.name if waits else ""}
    same_state_ranks = [rank for rank in late_ranks if observations[rank].state == primary.state]
    locations = build_rank_locations(observations, waits, [same_state_ranks, late_ranks])
    frame = primary.awaited_frame or primary.frame
    return Diagnosis("rank-stalled", case, certainty, tuple(sorted(late_ranks)), frame, (), arguments, locations)


def _diagnose_all_waiting(
    observations: Mapping[int, WorkerObservation], waits: Sequence[Wait], waiting: Sequence[WorkerObservation]
) -> Diagnosis:
    locations = build_rank_locations(observations, waits, [])
    frame = locations[0].frame if locations else None
    if addresses := Counter(filter(None, (observation.pending_store_address for observation in waiting))):
        arguments: dict[str, MessageArgument] = {"address": addresses.most_common()[-1][0]}
        return Diagnosis("rendezvous-unreachable", None, "likely", (), frame, (), arguments, locations)
    is_initializing = bool(waits) and all(wait.call.backend == INIT_BACKEND for wait in waits)
    has_nccl_succeeded = any(
        observation.calls[operation.call_index].backend == "nccl" and (operation.done or operation.sequence_number > 1)
        for observation in waiting
        for operation in observation.operations
    )
    is_recorded = is_initializing or any(observation.last_sequence_numbers is not None for observation in waiting)
    all_use_nccl = all(observation.uses_nccl for observation in waiting)
    is_on_gpu = all(observation.is_in_gpu_wait for observation in waiting)
    if any(wait.call.backend == CONNECT_BACKEND for wait in waits) or (is_initializing and all_use_nccl):
        cause_id, case = "rank-stalled", "creating-communicator"
    elif all_use_nccl and not has_nccl_succeeded and (is_recorded or len(locations) == 1):
        cause_id, case = "nccl-p2p", "first-collective"
    elif is_initializing:
        cause_id, case = "network-interface", "cannot-connect"
    elif is_on_gpu and is_recorded:
        cause_id, case = "rank-stalled", "waiting-for-gpu"
    elif not waits and len(locations) > 1 and not (all_use_nccl and is_recorded):
        cause_id, case = "collective-mismatch", "different-lines"
    else:
        cause_id, case = "rank-stalled", "all-arrived"
    return Diagnosis(
        cause_id, case, "possible", (), frame, (), {"call": waits[0].call.name if waits else ""}, locations
    )
