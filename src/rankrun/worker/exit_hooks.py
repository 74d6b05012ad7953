"""Records a script's exit calls. By `atexit`, Python has discarded their stack and the exception being handled."""

import builtins
import os
import sys
import time
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from rankrun.rpc.protocol import JsonObject
from rankrun.worker import stacks
from rankrun.worker.errors import record_and_suppress


def install_exit_hooks(handle_exit_call: Callable[[JsonObject], None]) -> None:
    """Wrap `sys.exit`, `exit`, `quit` and `os._exit`, so that each first passes an `ExitCall` to `handle_exit_call`."""
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit"), (os, "_exit")):
        if hasattr(module, name):
            setattr(module, name, _ExitWrapper(getattr(module, name), handle_exit_call, is_immediate=module is os))


class _ExitWrapper:
    """A callable object instead of a function: like the built-in, it must not become a method in a class body."""

    def __init__(
        self, original: Callable[..., Any], handle_exit_call: Callable[[JsonObject], None], is_immediate: bool
    ) -> None:
        update_wrapper(self, original)
        self._original = original
        self._handle_exit_call = handle_exit_call
        self._is_immediate = is_immediate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with record_and_suppress("record an exit call", Exception):
            code = args[0] if args else next(iter(kwargs.values()), None)
            exception = code if isinstance(code, Exception) else sys.exc_info()[1]
            self._handle_exit_call(
                {
                    "time": time.time(),
                    "stack": stacks.describe_stack(sys._getframe(1)),
                    "code": 0 if code is None else code % 256 if isinstance(code, int) else 1,
                    "message": "" if code is None or isinstance(code, int) else stacks.format_value(code),
                    "handled_exception": stacks.describe_raised_exception(exception),
                    "immediate": self._is_immediate,
                }
            )
        return self._original(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> Any:
        return self._original.__reduce__()
