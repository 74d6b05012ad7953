"""Stops processes: a catchable signal first, and SIGKILL after a grace period."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Iterable

from rankrun.utils.errors import log_and_suppress

SIGKILL_TIMEOUT_SECONDS = 5.0
"""A process that is stuck in a driver never exits, and is abandoned after this time."""

logger = logging.getLogger(__name__)


def signal_processes(pids: Iterable[int], signal_number: int) -> None:
    for pid in pids:
        with log_and_suppress(logger, f"send signal {signal_number} to PID {pid}", OSError):
            os.kill(pid, signal_number)


def start_termination(
    send_signal: Callable[[int], None],
    wait_for_exit: Callable[[float], Awaitable[bool]],
    grace_seconds: float,
    stop_signal: int = signal.SIGTERM,
) -> asyncio.Task[None]:
    """Send `stop_signal` now, and return a task that completes when the processes have exited.

    `wait_for_exit(timeout_seconds)` returns whether all of them have exited.
    """

    async def kill_after_grace_period() -> None:
        if not await wait_for_exit(grace_seconds):
            logger.info("Sending SIGKILL to the processes that did not exit after signal %d", stop_signal)
            send_signal(signal.SIGKILL)
            await wait_for_exit(SIGKILL_TIMEOUT_SECONDS)

    send_signal(stop_signal)
    send_signal(signal.SIGCONT)  # a stopped process handles no signal until it is continued
    return asyncio.create_task(kill_after_grace_period())
