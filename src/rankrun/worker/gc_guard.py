"""Prevents garbage collection in the monitor thread.

The collector runs in whichever thread allocates. It would run the script's finalizers in the monitor thread, which
crashes some libraries. On Python 3.11 it can also deadlock inside `sys._current_frames`.
"""

import gc
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


class GcGuard:
    """Sets the threshold to 0. Unlike with `gc.disable`, a concurrent change by the script is detected and kept."""

    def __init__(self) -> None:
        self._is_suspended = False
        self._saved_threshold = 0

    def suspend_collection(self) -> None:
        self._saved_threshold = gc.get_threshold()[0]
        self._is_suspended = True
        gc.set_threshold(0)

    def resume_collection(self) -> None:
        if self._is_suspended and not gc.get_threshold()[0]:
            gc.set_threshold(self._saved_threshold)
        self._is_suspended = False

    def wait_with_collection(self, wait: Callable[[float], _T], timeout: float) -> _T:
        """Return `wait(timeout)`. Collection is enabled while it blocks."""
        was_suspended = self._is_suspended
        self.resume_collection()
        try:
            return wait(timeout)
        finally:
            if was_suspended:
                self.suspend_collection()
