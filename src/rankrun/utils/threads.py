"""Runs blocking calls off the event loop. A host query can block forever on a dead network mount or a hung driver."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


async def run_with_timeout(timeout_seconds: float, function: Callable[[], _T]) -> _T | None:
    """Call `function` in a thread and return its result, or None if it raises or `timeout_seconds` expires.

    Each call gets its own daemon thread, which can be abandoned on timeout. A pool's thread would be joined at exit.
    """
    future: Future[_T | None] = Future()
    future.set_running_or_notify_cancel()
    # Not repr(function): that of a partial includes its arguments, which can be large or contain secrets.
    name = getattr(getattr(function, "func", function), "__qualname__", "a function")

    def run() -> None:
        result = None
        with log_and_suppress(logger, f"call {name}", Exception):
            result = function()
        future.set_result(result)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), timeout_seconds)
    except asyncio.TimeoutError:
        logger.info("Abandoned the call of %s after %g s", name, timeout_seconds)
        return None
