"""asyncio helpers."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

_T = TypeVar("_T")


def get_loop_time() -> float:
    """Return the event loop's monotonic time. State machines use this clock, so that tests can replace it."""
    return asyncio.get_running_loop().time()


async def wait_for_any(*futures: asyncio.Future[Any], timeout: float | None = None) -> bool:
    """Return whether any of `futures` is done within `timeout` seconds. None of them is cancelled."""
    return bool((await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0])


async def run_until_first(*awaitables: Awaitable[_T]) -> _T:
    """Return the result of whichever finishes first, and cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await wait_for_any(*tasks)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
