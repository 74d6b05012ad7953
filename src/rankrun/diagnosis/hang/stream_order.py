"""Determines which of a worker's pending NCCL operations can be running.

The CPU runs ahead of the GPU, so a worker may have issued an operation that its GPU cannot reach. For its peers, an
operation that is queued behind a blocked one is the same as one that was never issued.
"""

from collections.abc import Sequence

from rankrun.diagnosis.hang.stack_kinds import classify_stack
from rankrun.model.snapshots import FlightRecorderTrace, Operation, RecordedCall, Snapshot


def list_pending_nccl_operations(trace: FlightRecorderTrace | None) -> list[Operation]:
    if not trace:
        return []
    return [item for item in trace.operations if not item.done and trace.calls[item.call_index].backend == "nccl"]


def is_serialized(snapshot: Snapshot) -> bool:
    """Return whether the pending operations must run one after another, in the order in which they were issued.

    That holds if only one stream is busy. A blocking send or receive also occupies its communicator's stream.
    """
    if not snapshot.trace or snapshot.busy_stream_count is None:
        return False
    if snapshot.busy_stream_count == 0:  # the first transfer between two ranks blocks the host while it connects
        return classify_stack(snapshot) == "collective"
    calls = [snapshot.trace.calls[item.call_index] for item in list_pending_nccl_operations(snapshot.trace)]
    return snapshot.busy_stream_count <= 1 + len({call.group for call in calls if _is_blocking_p2p(call)})


def drop_queued_operations(trace: FlightRecorderTrace) -> FlightRecorderTrace:
    """Keep only the oldest pending NCCL operation of a serialized worker, and those that are in one batch with it."""
    pending = list_pending_nccl_operations(trace)
    queued_ids = set(map(id, pending[_count_first_batch(pending, trace.calls) :]))
    return FlightRecorderTrace(trace.calls, tuple(item for item in trace.operations if id(item) not in queued_ids))


def _count_first_batch(operations: Sequence[Operation], calls: Sequence[RecordedCall]) -> int:
    """Not every backend records which `isend` and `irecv` calls form a batch, so consecutive ones count as one."""

    def get_batch_key(operation: Operation) -> object:
        call = calls[operation.call_index]
        if call.is_p2p:
            return id(operation) if _is_blocking_p2p(call) else "p2p"
        return call.group, operation.sequence_number

    keys = list(map(get_batch_key, operations))
    return next((index for index, key in enumerate(keys) if key != keys[0]), len(keys))


def _is_blocking_p2p(call: RecordedCall) -> bool:
    return call.is_p2p and any(
        frame.function in ("send", "recv") and frame.file.endswith("distributed_c10d.py") for frame in call.stack[-5:]
    )
