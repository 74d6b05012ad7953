"""Lets a forked worker exit without tearing down the preloaded libraries, if that has no observable effect.

Deallocating torch copies every page that the worker shares with the fork server, and takes longer than a short job.
Each part of the teardown is skipped only if the worker holds no resource that it would finalize.
"""

import atexit
import ctypes
import gc
import io
import os
import sys
import time
import weakref
from types import GeneratorType, ModuleType
from typing import Any

from rankrun.worker import torch_internals
from rankrun.worker.recorders import find_recorders, read_counters

_FLUSHABLE_FILE_TYPES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_TRIVIAL_FINALIZER_TYPES = (*_FLUSHABLE_FILE_TYPES, io.BytesIO, io.StringIO)
_BASE_THREAD_COUNT = 2
"""The main thread and the monitor thread."""
_COLLECTIVE_TIMEOUT_SECONDS = 1.0
"""About the time that a fresh worker takes to exit."""


class FastExit:
    """Create this before importing any library, so that its `atexit` handler runs last."""

    def __init__(self) -> None:
        self._preloaded_modules: set[str] = set()
        self._preloaded_native_libraries: set[str] = set()
        atexit.register(self._shorten_teardown)

    def record_preloaded_state(self) -> None:
        """Call this in the fork server after each import."""
        # The C10D module must be torn down: it holds the process groups, whose destructors wait for pending work.
        self._preloaded_modules = set(sys.modules) - {"__main__", torch_internals.C10D}
        self._preloaded_native_libraries = _list_native_libraries()
        library_class = getattr(sys.modules.get("torch.library"), "Library", None)
        for finalizer, owner in list_finalizers():
            if type(owner) is library_class:
                finalizer.atexit = False  # it only unregisters torch's operators from the exiting process's dispatcher

    def _shorten_teardown(self) -> None:
        _wait_for_collectives()
        worker_objects = gc.get_objects()  # excludes the preloaded objects, which are frozen
        finalizable_types = {cls for cls in set(map(type, worker_objects)) if hasattr(cls, "__del__")}
        finalizable_objects = [instance for instance in worker_objects if type(instance) in finalizable_types]
        if any(map(_needs_finalization, finalizable_objects)):
            gc.unfreeze()  # otherwise a frozen cache could keep such an object from being collected
            return
        for file in finalizable_objects:
            if type(file) in _FLUSHABLE_FILE_TYPES:
                try:
                    file.flush()
                except (OSError, ValueError):  # closed or unwritable; the file's own finalizer ignores this too
                    continue
        for name, module in list(sys.modules.items()):
            if name not in self._preloaded_modules and type(module) is ModuleType:
                # Python clears each module that survives the final collection, which also destroys native objects.
                vars(module)["__rankrun_module__"] = module
        try:
            if self._needs_native_exit_handlers():
                return
            _skip_static_destructors()
            # Any further thread belongs to a live process group, or could still import a module that is removed.
            if len(os.listdir("/proc/self/task")) <= _BASE_THREAD_COUNT:
                self._leak_preloaded_modules()
        except OSError:  # the worker may have run out of descriptors, and the full teardown is always correct
            return

    def _needs_native_exit_handlers(self) -> bool:
        """Return whether there is a profiler, a newly loaded library, a GPU driver or an open file (such as HDF5)."""
        links = [f"/proc/self/fd/{descriptor}" for descriptor in os.listdir("/proc/self/fd") if int(descriptor) > 2]
        return bool(
            os.environ.get("LD_PRELOAD")
            or any("/lib-dynload/" not in path for path in _list_native_libraries() - self._preloaded_native_libraries)
            or any(os.path.isfile(link) or _is_device(link) for link in links)
        )

    def _leak_preloaded_modules(self) -> None:
        """Move the preloaded libraries from `sys.modules`, where Python would clear them, to a list it never frees."""
        names = [name for name in self._preloaded_modules if name.partition(".")[0] not in sys.stdlib_module_names]
        modules = [sys.modules.pop(name, None) for name in names]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))


def list_finalizers() -> list[tuple[Any, Any]]:
    """Return each live `weakref.finalize`, with the object that it is attached to."""
    finalizers = list(getattr(weakref.finalize, "_registry", ()))
    return [(finalizer, state[0]) for finalizer in finalizers if (state := finalizer.peek())]


def _wait_for_collectives() -> None:
    """Give pending gloo collectives the time that a fresh worker's slower exit would give them.

    Since version 2.14, torch does not wait at exit for a collective that the script never waited for.
    """
    if hasattr(sys, "last_value") or "gloo" not in torch_internals.get_backends():
        return
    deadline = time.monotonic() + _COLLECTIVE_TIMEOUT_SECONDS
    while time.monotonic() < deadline and any(
        enqueued != completed for enqueued, completed in read_counters(find_recorders(["gloo"]))
    ):
        time.sleep(0.01)


def _needs_finalization(instance: object) -> bool:
    if isinstance(instance, GeneratorType):
        return instance.gi_frame is not None
    return type(instance) not in _TRIVIAL_FINALIZER_TYPES


def _list_native_libraries() -> set[str]:
    with open("/proc/self/maps", errors="replace") as maps:
        return {line[line.index("/") :] for line in maps if " r-xp " in line and "/" in line}


def _is_device(link: str) -> bool:
    return os.path.exists(link) and (path := os.readlink(link)).startswith("/dev/") and path != os.devnull


def _skip_static_destructors() -> None:
    """Make C's `exit`, which follows Python's shutdown, flush its streams and call `_exit` with the same exit code."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # only glibc has it
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
