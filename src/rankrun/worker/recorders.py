"""One interface to the Flight Recorders of gloo and of both NCCL backends, selected by feature detection.

A backend or a dump format that is not recognized has no recorder, so its collectives cannot prove a deadlock.
"""

import sys
from _thread import get_ident
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from rankrun.worker.errors import record_and_suppress

_SUPPORTED_FORMAT_PREFIXES = ("1.", "2.")
_HOOKED_NCCL_BUFFERS = ("nccl2", "nccl-lazy")


class Recorder(NamedTuple):
    backend: str
    """Either "gloo" or "nccl"."""
    dump_function: Callable[..., bytes]
    dump_arguments: tuple[str, ...] = ()
    is_legacy_nccl: bool = False
    """This backend creates communicators on first use, and a dump of its entries queries CUDA events."""

    def dump_counters(self) -> dict[str, Any]:
        return self._dump(include_entries=False)

    def dump_entries(self) -> list[dict[str, Any]]:
        """Return the entries with their stacks, each labelled with `backend`."""
        return [{**entry, "backend": self.backend} for entry in self._dump(include_entries=True).get("entries", ())]

    def _dump(self, include_entries: bool) -> dict[str, Any]:
        with (
            record_and_suppress(f"dump the {self.backend} Flight Recorder", Exception),
            _disable_lazy_imports() if include_entries else nullcontext(),
        ):
            # torch creates this pickle in this process, and only the pickle format includes stacks.
            data = self.dump_function(include_entries, include_entries, False, *self.dump_arguments)
            dump: dict[str, Any] = sys.modules["pickle"].loads(data)
            if not dump["version"].startswith(_SUPPORTED_FORMAT_PREFIXES):
                raise ValueError(f"unknown format version {dump['version']}")
            return dump
        return {}


def find_recorders(backends: Iterable[str]) -> list[Recorder]:
    """Return the recorders that this torch has for `backends`."""
    bindings = getattr(getattr(sys.modules.get("torch"), "_C", None), "_distributed_c10d", None)
    generic_dump, legacy_dump = (getattr(bindings, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace"))
    recorders = [Recorder("gloo", generic_dump)] if generic_dump else []
    new_nccl_class = getattr(bindings, "ProcessGroupNCCL2", None)
    if new_nccl_class and generic_dump and "backend:" in (generic_dump.__doc__ or ""):
        recorders += [Recorder("nccl", generic_dump, (name,)) for name in _HOOKED_NCCL_BUFFERS]
    # Where the legacy backend is not built, its class and its dump function are aliases of the new backend's.
    if legacy_dump and getattr(bindings, "ProcessGroupNCCL", new_nccl_class) is not new_nccl_class:
        recorders.append(Recorder("nccl", legacy_dump, is_legacy_nccl=True))
    return [recorder for recorder in recorders if recorder.backend in backends]


def read_counters(recorders: Iterable[Recorder]) -> list[tuple[object, object]]:
    """Return the last issued and the last completed operation of each group."""
    return [
        (group.get("last_enqueued_collective"), group.get("last_completed_collective"))
        for recorder in recorders
        for group in recorder.dump_counters().get("pg_status", {}).values()
    ]


@contextmanager
def _disable_lazy_imports() -> Iterator[None]:
    """Symbolizing a stack makes torch look up `torch._inductor`, which would import it and take seconds."""
    namespace, thread_id = vars(sys.modules["torch"]), get_ident()
    original = namespace["__getattr__"]

    def __getattr__(name: str) -> Any:
        if get_ident() == thread_id:
            raise AttributeError(name)
        return original(name)

    namespace["__getattr__"] = __getattr__
    try:
        yield
    finally:
        namespace["__getattr__"] = original
