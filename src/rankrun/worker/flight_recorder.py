"""Converts the Flight Recorder's entries to a `model.snapshots.FlightRecorderTrace`."""

from collections.abc import Iterable
from typing import Any

from rankrun.rpc.protocol import JsonObject
from rankrun.worker import stacks
from rankrun.worker.errors import record_and_suppress
from rankrun.worker.recorders import Recorder

_MAX_FRAME_COUNT = 40
_MAX_TENSOR_COUNT = 8


def format_group_key(generation: int, name: str) -> str:
    """Return a unique key for a group. `generation` is the number of default groups destroyed before its creation."""
    return f"{generation}:{name}"


def read_trace(recorders: Iterable[Recorder], destroy_times_ns: list[int], is_in_nccl_call: bool) -> JsonObject | None:
    """`is_in_nccl_call` means that the main thread has not returned from a recorded call of the legacy backend."""
    entries = [entry for recorder in recorders for entry in recorder.dump_entries()]
    if is_in_nccl_call and entries and entries[-1]["backend"] == "nccl" and entries[-1].get("state") == "completed":
        # While NCCL connects on the host, the call's CUDA event has not been recorded, and so counts as completed.
        entries[-1]["state"] = "scheduled"
    return build_trace(entries, destroy_times_ns)


def build_trace(entries: list[dict[str, Any]], destroy_times_ns: list[int]) -> JsonObject | None:
    """Build the trace; None if there are no entries, or if this torch's entries have no sequence numbers.

    A training loop repeats a few calls, so each distinct call is described once, and operations refer to it by index.
    """
    call_indexes: dict[object, int] = {}
    calls: list[JsonObject] = []
    operations, generation = [], 0
    with record_and_suppress("parse the Flight Recorder's entries", KeyError, TypeError):
        for entry in _resolve_batches(sorted(entries, key=lambda entry: entry["time_created_ns"])):
            while generation < len(destroy_times_ns) and destroy_times_ns[generation] <= entry["time_created_ns"]:
                generation += 1
            group = format_group_key(generation, entry["process_group"][0])
            frames = entry.get("frames", ())[:_MAX_FRAME_COUNT]
            # The pickle shares one object among all occurrences of a frame, so `id` identifies it.
            key = group, entry["profiling_name"], str((entry["input_sizes"], entry["input_dtypes"])), *map(id, frames)
            if key not in call_indexes:
                call_indexes[key] = len(calls)
                calls.append(_describe_call(entry, group, frames))
            issue_time, has_started = entry["time_created_ns"] / 1e9, entry["state"] == "started"
            operations.append((call_indexes[key], entry["collective_seq_id"], _is_done(entry), issue_time, has_started))
        return {"calls": calls, "operations": operations} if operations else None
    return None


def _is_done(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _resolve_batches(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give the parts of each batch the state of its "coalesced" entry: the legacy NCCL backend never retires them.

    That entry is dropped if the parts are sends and receives, because it then is not a collective.
    """
    resolved: list[dict[str, Any]] = []
    for entry in entries:
        parts = _pop_batch_parts(resolved, entry) if entry["profiling_name"] == "nccl:coalesced" else []
        resolved += [{**part, "retired": entry["retired"], "state": entry["state"]} for part in parts]
        if not any(part["is_p2p"] for part in parts):
            resolved.append(entry)
    return resolved


def _pop_batch_parts(entries: list[dict[str, Any]], batch: dict[str, Any]) -> list[dict[str, Any]]:
    def get_key(entry: dict[str, Any]) -> object:
        return entry["process_group"], entry["collective_seq_id"], entry.get("p2p_seq_id")

    parts: list[dict[str, Any]] = []
    while entries and get_key(entries[-1]) == get_key(batch) and not _is_done(entries[-1]):
        parts.append(entries.pop())
    return parts[::-1]


def _describe_call(entry: dict[str, Any], group: str, frames: list[dict[str, Any]]) -> JsonObject:
    shape_lists = entry["input_sizes"], entry["output_sizes"]
    return {
        "group": group,
        "backend": entry["backend"],
        "name": entry["profiling_name"].partition(":")[2],
        "has_uneven_shapes": any(shape != shapes[0] for shapes in shape_lists for shape in shapes),
        "inputs": entry["input_sizes"][:_MAX_TENSOR_COUNT],
        "outputs": entry["output_sizes"][:_MAX_TENSOR_COUNT],
        "dtype": next(iter(entry["input_dtypes"] or entry["output_dtypes"]), ""),
        "stack": [stacks.describe_frame(frame["filename"], frame["line"], frame["name"]) for frame in reversed(frames)],
        "timeout_seconds": entry.get("timeout_ms", 0) / 1000,
        "is_p2p": entry.get("is_p2p", False),
    }
