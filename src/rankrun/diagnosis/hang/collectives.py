"""Normalizes Flight Recorder entries to `CollectiveCall`s, and checks whether the calls of different ranks match."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Literal

from msgspec.structs import replace

from rankrun.diagnosis.frames import find_user_frame
from rankrun.model.observations import CONNECT_BACKEND, CollectiveCall, WorkerObservation
from rankrun.model.snapshots import FlightRecorderTrace, Operation, RecordedCall

ROOTED_COLLECTIVES = ("broadcast", "reduce", "gather", "scatter")

_COMPARABLE_NAMES = {
    *ROOTED_COLLECTIVES,
    *"all_reduce sparse_all_reduce all_gather reduce_scatter all_to_all barrier".split(),
}
"""Any other name, such as that of a batch or one from a later torch, is compatible with every call."""
_COALESCED = "coalesced"
_COALESCED_NAMES = {
    "all_gather_into_tensor_coalesced": "all_gather",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "allreduce_coalesced": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
}
"""FSDP2 and DTensor issue these. On NCCL, each is a batch of the plain collective, often of one."""
_CANONICAL_NAMES = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_allgather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "all_to_allv": "all_to_all",
}
"""Variants that are identical on the wire."""
_DDP_FORWARD_FUNCTIONS = ("_sync_buffers", "_sync_module_buffers", "_rebuild_buckets", "_pre_forward")
_MAX_PENDING_COUNT = 32


def summarize_trace(
    trace: FlightRecorderTrace, history_length: int
) -> tuple[list[CollectiveCall], list[Operation], dict[str, int]]:
    """Return `calls`, `operations` and `last_sequence_numbers` for a `WorkerObservation`.

    Only the last `history_length` collectives and the oldest pending ones are kept.
    """
    calls = trace.calls
    keys = [f"{call.group}/{call.backend}" for call in calls]
    collectives = [operation for operation in trace.operations if not calls[operation.call_index].is_p2p]
    last_sequence_numbers = {keys[operation.call_index]: operation.sequence_number for operation in collectives}
    # NCCL gives all operations of a batch one sequence number, and ranks may batch differently sized parts.
    batch_sizes = Counter((keys[operation.call_index], operation.sequence_number) for operation in collectives)
    completed_indexes = {operation.call_index for operation in collectives if operation.done}
    completed_stacks = {calls[index].stack for index in completed_indexes}
    split_index = max(0, len(collectives) - history_length)
    oldest_pending = [operation for operation in collectives[:split_index] if not operation.done][:_MAX_PENDING_COUNT]
    new_indexes: dict[tuple[int, bool], int] = {}
    operations = []
    for operation in oldest_pending + collectives[split_index:]:
        is_batched = batch_sizes[keys[operation.call_index], operation.sequence_number] > 1
        index = new_indexes.setdefault((operation.call_index, is_batched), len(new_indexes))
        operations.append(replace(operation, call_index=index))
    normalized_calls = [
        _normalize_call(calls[index], is_batched, calls[index].stack in completed_stacks)
        for index, is_batched in new_indexes
    ]
    return normalized_calls, operations, last_sequence_numbers


def collect_captured_groups(observations: Iterable[WorkerObservation]) -> set[str]:
    return {group for observation in observations for group in observation.captured_groups}


def get_signature(call: CollectiveCall) -> tuple[str, int | None, str]:
    return call.name, call.size, call.dtype


def has_mismatch(calls: Iterable[CollectiveCall]) -> bool:
    """Return whether any two of `calls` are incompatible. An unknown property (None or "") matches any value."""
    variants = {
        # NCCL implements a barrier as an all-reduce of one element.
        ("all_reduce", 1, "", None, "nccl")
        if (call.name, call.backend) == ("barrier", "nccl")
        else (*get_signature(call), call.root, call.backend)
        for call in calls
        if call.name in _COMPARABLE_NAMES and call.backend != CONNECT_BACKEND
    }
    return any(len(set(values) - {None, ""}) > 1 for values in zip(*variants, strict=True))


def _normalize_call(call: RecordedCall, is_batched: bool, has_completed_before: bool) -> CollectiveCall:
    name = _COALESCED if is_batched else _CANONICAL_NAMES.get(call.name, call.name)
    is_coalesced = call.backend == "nccl" and name in _COALESCED_NAMES
    name = _COALESCED_NAMES[name] if is_coalesced else name
    shapes = call.outputs if name == "scatter" else call.inputs
    sizes_may_differ = name not in _COMPARABLE_NAMES or name in ("barrier", "all_to_all", "sparse_all_reduce")
    sizes_may_differ |= call.backend == "nccl" and (call.has_uneven_shapes or (is_coalesced and len(shapes) > 1))
    sizes_may_differ |= call.backend == "nccl" and name in ("gather", "scatter")
    return CollectiveCall(
        group=call.group,
        backend=call.backend,
        name=name,
        size=None if sizes_may_differ else sum(map(prod, shapes)),
        dtype="" if name == "barrier" or (is_coalesced and len(shapes) > 1) else call.dtype.lower(),
        shape="" if sizes_may_differ else " ".join(str(list(shape)) for shape in shapes),
        frame=find_user_frame(call.stack),
        ddp_phase=_get_ddp_phase(call),
        has_completed_before=has_completed_before,
        timeout_seconds=call.timeout_seconds,
    )


def _get_ddp_phase(call: RecordedCall) -> Literal["", "forward", "backward"]:
    ddp_frames = (frame for frame in call.stack if frame.file.endswith("parallel/distributed.py"))
    if any(frame.function in _DDP_FORWARD_FUNCTIONS for frame in ddp_frames):
        return "forward"
    return "backward" if call.stack and call.stack[-1].function.endswith("backward") else ""
