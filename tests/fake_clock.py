"""An event loop with a fake clock: when nothing is ready to run, time jumps to the next timer."""

import asyncio
import selectors

MAX_FAKE_SECONDS = 100_000


class _FakeClockSelector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        if ready := super().select(0):
            return ready
        assert timeout is not None, "every task is blocked, and no timer is pending"
        assert self.now < MAX_FAKE_SECONDS, "the test did not finish in fake time"
        self.now += timeout
        return []


def run_with_fake_clock(coroutine):
    """Run `coroutine` to completion. It may use socket pairs, but no threads or child processes."""
    selector = _FakeClockSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    try:
        return loop.run_until_complete(coroutine)
    finally:
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        loop.close()
