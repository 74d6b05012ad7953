"""Builds a `WorkerObservation` from a worker's snapshot and the agent's measurements."""

import re
from math import prod

from msgspec.structs import replace

from rankrun.diagnosis.frames import find_user_frame
from rankrun.diagnosis.hang import collectives, stack_kinds, stream_order
from rankrun.diagnosis.stragglers import build_wait_profile
from rankrun.model.exceptions import Frame
from rankrun.model.observations import CONNECT_BACKEND, INIT_BACKEND, CollectiveCall, WorkerObservation, WorkerState
from rankrun.model.snapshots import (
    FlightRecorderTrace,
    Operation,
    P2PChannel,
    P2POperation,
    Snapshot,
    Stack,
    expand_members,
)
from rankrun.utils.source_paths import is_torch_or_stdlib_file

_NCCL_MIN_IDLE_SECONDS = 2.0
"""A CUDA wait spins on the CPU, so a worker that is blocked on NCCL is detectable only by its lack of progress."""
_MAX_FRAME_COUNT = 8
_MAX_P2P_ENTRY_COUNT = 256
_NCCL_P2P_NAME = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


def may_be_waiting(snapshot: Snapshot, measured: WorkerObservation) -> bool:
    """Return whether an idle worker may be waiting for other ranks."""
    kind = stack_kinds.classify_stack(snapshot)
    if kind in ("collective", "wait") or _has_left(snapshot):
        return True
    # Until its native code has been inspected, any main thread that is busy on one line may be in a CUDA wait.
    is_in_gpu_wait = not measured.sleep_seconds if measured.is_in_gpu_wait is None else measured.is_in_gpu_wait
    return kind == "other" and "nccl" in snapshot.backends and measured.idle_seconds > 0 and is_in_gpu_wait


def may_be_blocked(snapshot: Snapshot, measured: WorkerObservation) -> bool:
    """Check the conditions for `is_blocked` that do not require a Flight Recorder trace."""
    if not may_be_waiting(snapshot, measured) or stack_kinds.has_own_deadline(snapshot.stack):
        return False
    if any(map(stack_kinds.has_unfinished_work, snapshot.threads)) or not measured.is_cpu_idle:
        return False
    is_asleep = measured.sleep_seconds >= 1
    if "nccl" not in snapshot.backends:
        return is_asleep
    is_in_wait = measured.is_in_gpu_wait or is_asleep or stack_kinds.classify_stack(snapshot) == "collective"
    return measured.idle_seconds >= _NCCL_MIN_IDLE_SECONDS and (is_in_wait or _has_left(snapshot))


def build_observation(
    snapshot: Snapshot, measured: WorkerObservation, history_length: int, failed: bool = False
) -> WorkerObservation:
    """Complete `measured`, which has the rank, the idle times and `is_cpu_idle`, with the contents of `snapshot`.

    If `failed` is set, the worker had a secondary failure, and its state just before that failure is reconstructed.
    """
    trace, is_serialized = snapshot.trace, stream_order.is_serialized(snapshot)
    if trace and is_serialized:
        trace = stream_order.drop_queued_operations(trace)
    calls, operations, last_sequence_numbers = (
        collectives.summarize_trace(trace, history_length) if trace else ([], [], {})
    )
    groups, initializing, stack = dict(snapshot.groups), snapshot.initializing_group, snapshot.stack
    if failed and operations:
        operations[-1] = replace(operations[-1], done=False)
    if failed and (raised := snapshot.uncaught_exception or snapshot.handled_exception):
        stack = raised.exception.frames
    if initializing:
        group, timeout_seconds = initializing.group, initializing.timeout_seconds
        name = "init_process_group" if group.endswith(":0") else "new_group"
        groups[group] = initializing.members
        calls.append(
            CollectiveCall(group, INIT_BACKEND, name, frame=find_user_frame(stack), timeout_seconds=timeout_seconds)
        )
        operations.append(Operation(len(calls) - 1, 1, False))
    elif (current := snapshot.current_call) and not current.has_communicator and current.peer is None:
        frame, timeout_seconds = find_user_frame(stack), current.timeout_seconds
        calls.append(
            CollectiveCall(current.group, CONNECT_BACKEND, current.name, frame=frame, timeout_seconds=timeout_seconds)
        )
        operations.append(Operation(len(calls) - 1, 1, False))
        last_sequence_numbers[calls[-1].sequence_key] = 1
    elif snapshot.root is not None and operations and not operations[-1].done and trace is snapshot.trace:
        calls.append(replace(calls[operations[-1].call_index], root=snapshot.root))
        operations[-1] = replace(operations[-1], call_index=len(calls) - 1)
    last_sequence_numbers.update({f"{group}/{INIT_BACKEND}": 1 for group in groups})
    connected_groups = {call.group for call in snapshot.trace.calls if not call.is_p2p} if snapshot.trace else ()
    last_sequence_numbers.update({f"{group}/{CONNECT_BACKEND}": 1 for group in connected_groups})
    p2p_operations, p2p_counts = _collect_p2p_state(snapshot, trace)
    has_pending = bool(p2p_operations) or not all(operation.done for operation in operations)
    state = "waiting" if failed else _classify_state(snapshot, measured, has_pending)
    # If the script gave torch a rank other than RANK, its operations would be compared with the wrong peers'.
    rank_matches = (initializing.rank if initializing else snapshot.rank) in (None, measured.rank)
    is_recorded = rank_matches and bool(snapshot.trace or has_pending or not groups)
    # A worker that is blocked on the host, with nothing in its streams, cannot issue any other operation either.
    is_blocked_on_host = has_pending and not stream_order.list_pending_nccl_operations(trace)
    return replace(
        measured,
        state=state,
        is_blocked=state == "waiting" and has_pending and is_recorded and may_be_blocked(snapshot, measured),
        has_process_group=snapshot.has_process_group,
        has_communicating_thread=any(map(stack_kinds.could_communicate, snapshot.threads)),
        uses_nccl="nccl" in snapshot.backends or bool(initializing and "nccl" in initializing.backend),
        is_serialized=is_serialized or is_blocked_on_host,
        has_left=_has_left(snapshot) and not has_pending and may_be_blocked(snapshot, measured),
        captured_groups=snapshot.captured_groups,
        **summarize_stack(stack),
        awaited_frame=_find_non_daemon_frame(snapshot) if state == "exiting" else None,
        pending_store_address=initializing.store_address if initializing else "",
        calls=tuple(calls),
        operations=tuple(operations) if rank_matches else (),
        last_sequence_numbers=last_sequence_numbers if is_recorded else None,
        groups={call.group: groups[call.group] for call in calls if call.group in groups},
        p2p_operations=p2p_operations if rank_matches else (),
        p2p_counts=p2p_counts,
        wait_profile=build_wait_profile(snapshot),
    )


def summarize_stack(stack: Stack) -> dict[str, Frame | Stack | None]:
    """Return an observation's `frame` and `stack`, without torch and standard library frames except the innermost."""
    outer_frames = [frame for frame in stack[:-1] if not is_torch_or_stdlib_file(frame.file)][-_MAX_FRAME_COUNT:]
    return {"frame": find_user_frame(stack) or (stack[-1] if stack else None), "stack": (*outer_frames, *stack[-1:])}


def _classify_state(snapshot: Snapshot, measured: WorkerObservation, has_pending: bool) -> WorkerState:
    kind = stack_kinds.classify_stack(snapshot)
    match kind:
        case "loading" | "exiting" | "debugging":
            return kind
        case "collective":
            return "waiting"
    if snapshot.has_process_group and (has_pending or not snapshot.trace) and may_be_waiting(snapshot, measured):
        # A backward pass has the same stack whether it is computing or waiting.
        return "waiting" if "nccl" in snapshot.backends or measured.sleep_seconds else "working"
    return "working"


def _has_left(snapshot: Snapshot) -> bool:
    """Destroying an NCCL communicator waits for the other ranks, both in `destroy_process_group` and at exit."""
    return "nccl" in snapshot.backends and (snapshot.is_destroying or snapshot.is_final)


def _find_non_daemon_frame(snapshot: Snapshot) -> Frame | None:
    return next(filter(None, (find_user_frame(thread.stack) for thread in snapshot.threads if not thread.daemon)), None)


def _collect_p2p_state(
    snapshot: Snapshot, trace: FlightRecorderTrace | None
) -> tuple[tuple[P2POperation, ...], tuple[tuple[P2PChannel, int], ...] | None]:
    """Return the pending gloo and NCCL P2P operations and the count per channel, with peers as global ranks."""
    operations, counts = list(snapshot.p2p_operations), snapshot.p2p_counts
    if trace:
        pending_calls = (trace.calls[item.call_index] for item in stream_order.list_pending_nccl_operations(trace))
        for call in dict.fromkeys(pending_calls):
            if call.is_p2p and (match := _NCCL_P2P_NAME.match(call.name)):
                channel = P2PChannel(call.group, match[1] == "send", int(match[2]), 0)
                size = sum(map(prod, call.inputs or call.outputs))
                operations.append(P2POperation(channel, 0, size, call.timeout_seconds, find_user_frame(call.stack)))
    if (current := snapshot.current_call) and current.peer is not None:
        channel = P2PChannel(current.group, "send" in current.name, current.peer, 0)
        if all(operation.channel != channel for operation in operations):  # its communicator is being created
            operations.append(P2POperation(channel, 0, 0, current.timeout_seconds))
    if counts is not None and len(counts) > _MAX_P2P_ENTRY_COUNT:
        counts = None
    groups = {operation.channel.group for operation in operations} | {channel.group for channel, _ in counts or ()}
    members_by_group = {group: expand_members(snapshot.groups.get(group, ())) for group in groups}

    def translate_peer(channel: P2PChannel) -> P2PChannel:
        if channel.peer is None:
            return channel
        members = members_by_group[channel.group]
        return replace(channel, peer=members[channel.peer] if 0 <= channel.peer < len(members) else -1)

    del operations[_MAX_P2P_ENTRY_COUNT:]
    return (
        tuple(replace(operation, channel=translate_peer(operation.channel)) for operation in operations),
        None if counts is None else tuple((translate_peer(channel), count) for channel, count in counts),
    )
