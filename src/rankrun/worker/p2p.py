"""Counts sends and receives of CPU tensors, which gloo's Flight Recorder omits."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from rankrun.rpc.protocol import JsonObject
from rankrun.worker import torch_internals
from rankrun.worker.errors import record_and_suppress

_MAX_CHANNEL_COUNT = 4096
"""Counting stops at this limit, as with a new tag for every message. A deadlock can then no longer be proven."""

_Channel = tuple[str, bool, int | None, int]
"""The fields of `model.snapshots.P2PChannel`, with the group's name instead of its key."""


class P2PTracker:
    def __init__(self) -> None:
        self.operation_count = 0
        self._counts: dict[_Channel, int] = {}
        self._timeouts: dict[str, float] = {}
        self._works: Any = {}
        """The channel, sequence number and size of each operation, by its Work object."""
        self._are_counts_complete = True

    def install_hooks(self, process_group_class: Any) -> None:
        self.reset_counts()
        for name in ("send", "recv", "recv_anysource"):
            setattr(process_group_class, name, self._wrap_method(getattr(process_group_class, name), name))

    def reset_counts(self) -> None:
        # Weak keys, because a Work object keeps its tensor alive. weakref is left for torch to import.
        self._counts, self._timeouts, self._works = {}, {}, sys.modules["weakref"].WeakKeyDictionary()

    def describe_operations(self, get_group_key: Callable[[str], str]) -> list[JsonObject]:
        """Return a `P2POperation` for each incomplete send or receive."""
        operations = []
        for reference in self._works.keyrefs() if self._works else ():
            if (work := reference()) is None or not (record := self._works.get(work)) or work.is_completed():
                continue
            channel, sequence_number, size = record
            if (timeout_seconds := self._timeouts.get(channel[0])) is not None:
                operations.append(
                    {
                        "channel": (get_group_key(channel[0]), *channel[1:]),
                        "sequence_number": sequence_number,
                        "size": size,
                        "timeout_seconds": timeout_seconds,
                        "frame": None,
                    }
                )
        return operations

    def describe_counts(self, get_group_key: Callable[[str], str]) -> list[tuple[_Channel, int]] | None:
        """Return the number of operations on each channel, or None if any operation was not counted."""
        if not self._are_counts_complete:
            return None
        return [((get_group_key(channel[0]), *channel[1:]), count) for channel, count in list(self._counts.items())]

    def _wrap_method(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        suppress_errors = record_and_suppress(f"count a call of ProcessGroup.{name}", Exception)

        @wraps(method)
        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            work = method(group, *args, **kwargs)
            self.operation_count += 1
            were_complete, self._are_counts_complete = self._are_counts_complete, False
            with suppress_errors:
                tensors, peer, tag = (args[0], None, args[1]) if name == "recv_anysource" else args
                if were_complete and tensors[0].is_cpu:
                    self._record_operation(group, work, name == "send", peer, tag, tensors[0].nbytes)
                self._are_counts_complete = were_complete and len(self._counts) < _MAX_CHANNEL_COUNT
            return work

        return wrapper

    def _record_operation(self, group: Any, work: Any, is_send: bool, peer: int | None, tag: int, size: int) -> None:
        name = torch_internals.get_group_name(group) or ""
        if name not in self._timeouts:
            self._timeouts[name] = torch_internals.get_gloo_timeout(group)
        channel = name, is_send, peer, tag
        sequence_number = self._counts[channel] = self._counts.get(channel, 0) + 1
        self._works[work] = channel, sequence_number, size
