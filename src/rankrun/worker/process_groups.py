"""Tracks the state of a worker's process groups, and describes it in the form of `model.snapshots`."""

import sys
import time
from functools import wraps
from types import FrameType
from typing import Any

from rankrun.rpc.protocol import JsonObject
from rankrun.worker import flight_recorder, stacks, torch_internals
from rankrun.worker.cuda_state import CudaInspector, prepare_thread
from rankrun.worker.errors import record_and_suppress
from rankrun.worker.import_hooks import add_import_hook
from rankrun.worker.p2p import P2PTracker
from rankrun.worker.recorders import Recorder, find_recorders, read_counters


class ProcessGroupTracker:
    def __init__(self) -> None:
        self._p2p = P2PTracker()
        self._members: dict[str, list[list[int]]] = {}
        """Cached, because torch clears its registry before the last groups are destroyed."""
        self._backends: set[str] = set()
        self._rank: int | None = None
        self._destroy_times_ns: list[int] = []
        """When each default group was destroyed. torch then restarts group names and sequence numbers from 0."""
        self._destroy_call: JsonObject | None = None
        self._is_destroying = False
        self._cuda = CudaInspector(self._read_operation_counts)

    def install_hooks(self) -> None:
        """Wrap `destroy_process_group`, the P2P methods and graph capture, and enable the Flight Recorder."""
        c10d: Any = sys.modules[torch_internals.C10D]
        original = c10d.destroy_process_group

        @wraps(original)
        def destroy_process_group(group: Any = None, *args: Any, **kwargs: Any) -> None:
            is_default_group = group is None
            with record_and_suppress("record a call of destroy_process_group", Exception):
                is_default_group = is_default_group or group is c10d.GroupMember.WORLD
                self._refresh_groups()
                if is_default_group:
                    # Peers fail as soon as the sockets close, so only a time taken now is sure to precede theirs.
                    self._destroy_call = {
                        "handled_exception": stacks.describe_raised_exception(sys.exc_info()[1]),
                        "time": time.time(),
                        "stack": stacks.describe_stack(sys._getframe(1)),
                        "code": 0,
                        "message": "",
                        "immediate": False,
                    }
            self._is_destroying = is_default_group
            try:
                original(group, *args, **kwargs)
            finally:
                self._is_destroying = False
            if is_default_group:
                self._destroy_times_ns.append(time.time_ns())
                self._p2p.reset_counts()

        for module in (c10d, sys.modules["torch.distributed"]):
            vars(module)["destroy_process_group"] = destroy_process_group
        self._p2p.install_hooks(c10d.ProcessGroup)
        torch_internals.enable_flight_recorder()
        torch_internals.name_nccl_threads()
        add_import_hook("torch.cuda", self._cuda.install_hooks)

    def compute_communication_hash(self) -> int:
        """Return a value that changes whenever the worker issues or completes an operation."""
        counters = _read_active_counters() or map(torch_internals.get_sequence_number, torch_internals.list_groups())
        return hash((*counters, self._p2p.operation_count))

    def read_collective_state(self) -> tuple[bool, int] | None:
        """Return whether a collective is pending, and a hash of the counters.

        The result is None without counters, and after any P2P operation, since those make the counters unreliable.
        """
        counters = [] if self._p2p.operation_count else _read_active_counters()
        return (any(issued != done for issued, done in counters), hash(tuple(counters))) if counters else None

    def describe_state(self, main_thread_id: int, trace_mode: str) -> JsonObject:
        """Return the fields of `Snapshot` that concern process groups."""
        has_process_group = self._refresh_groups()
        frames = list(stacks.walk_stack(sys._current_frames().get(main_thread_id)))
        if initializing := torch_internals.find_initializing_group(frames):
            initializing["group"] = self._get_group_key(initializing["group"])
            initializing["members"] = _compress_members(initializing["members"])
        operations = self._p2p.describe_operations(self._get_group_key)
        if operations and not (
            torch_internals.is_in_p2p_call(frames) or _list_recorded_groups(find_recorders(["gloo"]))
        ):
            operations = []  # the worker may be blocked in an unrecorded collective instead of any of these
        recorders = find_recorders(self._backends)
        has_trace = trace_mode != "never" and _prepare_dump(recorders, trace_mode)
        is_nccl_idle = trace_mode == "always" and "nccl" in self._backends
        call = self._describe_current_call(frames, recorders) if is_nccl_idle else None
        is_in_call = bool(call and call["has_communicator"])
        return {
            "current_call": call,
            "busy_stream_count": self._cuda.count_busy_streams() if is_nccl_idle else None,
            "captured_groups": sorted(self._cuda.captured_groups),
            "is_destroying": self._is_destroying,
            "p2p_operations": operations,
            "p2p_counts": self._p2p.describe_counts(self._get_group_key),
            "rank": self._rank,
            "has_process_group": has_process_group,
            "backends": sorted(self._backends),
            "groups": dict(self._members),
            "initializing_group": initializing,
            "root": torch_internals.find_collective_root(frames),
            "loader_worker_pid": torch_internals.find_awaited_loader_pid(frames),
            "destroy_call": None if has_process_group else self._destroy_call,
            "trace": flight_recorder.read_trace(recorders, self._destroy_times_ns, is_in_call) if has_trace else None,
        }

    def _describe_current_call(self, frames: list[FrameType], recorders: list[Recorder]) -> JsonObject | None:
        """The legacy NCCL backend creates a communicator inside the first call that needs it, before recording it."""
        legacy_recorders = [recorder for recorder in recorders if recorder.is_legacy_nccl]
        if not (legacy_recorders and (call := torch_internals.find_current_nccl_call(frames))):
            return None
        has_communicator = call["group"] in _list_recorded_groups(recorders)
        return {**call, "group": self._get_group_key(call["group"]), "has_communicator": has_communicator}

    def _read_operation_counts(self) -> dict[str, object]:
        return {
            self._get_group_key(torch_internals.get_group_name(group) or ""): (
                torch_internals.get_sequence_number(group),
                self._p2p.operation_count,
            )
            for group in torch_internals.list_groups()
        }

    def _refresh_groups(self) -> bool:
        """Update the cached state from torch's registry, and return whether any group exists."""
        groups = torch_internals.get_group_members()
        self._members.update({self._get_group_key(name): _compress_members(ranks) for name, ranks in groups.items()})
        self._backends |= torch_internals.get_backends()
        if groups:
            with record_and_suppress("get the rank", Exception):
                self._rank = sys.modules[torch_internals.C10D].get_rank()
        return bool(groups)

    def _get_group_key(self, name: str) -> str:
        return flight_recorder.format_group_key(len(self._destroy_times_ns), name)


def _read_active_counters() -> list[tuple[object, object]]:
    return read_counters(find_recorders(torch_internals.get_backends()))


def _list_recorded_groups(recorders: list[Recorder]) -> set[str]:
    """Return the groups that have registered with a recorder. None have if the recorder is disabled."""
    return {name for recorder in recorders for name in recorder.dump_counters().get("pg_config", ())}


def _prepare_dump(recorders: list[Recorder], trace_mode: str) -> bool:
    """Return whether the entries may be dumped. A legacy NCCL dump could invalidate a graph capture in progress."""
    legacy_recorders = [recorder for recorder in recorders if recorder.is_legacy_nccl]
    if trace_mode == "final":  # on the thread that exits, whose CUDA state must not be changed
        return True
    if not legacy_recorders or prepare_thread() or trace_mode == "always":
        return True
    counters = read_counters(legacy_recorders)  # an old Flight Recorder has entries but no counters
    return bool(counters) and all(issued == done for issued, done in counters)


def _compress_members(members: list[int]) -> list[list[int]]:
    """Encode evenly spaced ranks as [start, stop, step], so that a group of thousands takes three integers."""
    ranges: list[list[int]] = []
    for member in members:
        if ranges and ranges[-1][1] == member:
            ranges[-1][1] += ranges[-1][2]
        elif ranges and ranges[-1][1] - ranges[-1][0] == ranges[-1][2] and member > ranges[-1][0]:
            step = member - ranges[-1][0]
            ranges[-1][1:] = member + step, step
        else:
            ranges.append([member, member + 1, 1])
    return ranges
