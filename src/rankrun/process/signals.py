"""Handles the signals that the agent receives. docs/torchrun.md describes the effect of each."""

import asyncio
import logging
import os
import signal
from collections.abc import Sequence
from typing import Protocol

from rankrun.model.attempts import AttemptResult, build_termination_result

_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

logger = logging.getLogger(__name__)


class SignalTarget(Protocol):
    """The processes that signals are passed to."""

    def signal_groups(self, signal_number: int) -> None: ...

    def forward_signal(self, signal_number: int) -> None:
        """Pass on a signal that does not stop the job."""

    def copy_window_size(self) -> None: ...

    def interrupt_debugger(self) -> bool:
        """Send SIGINT to the debugger that has the terminal. Returns False if there is none."""


class SignalHandler:
    def __init__(self, stop_signal_names: Sequence[str]) -> None:
        loop = asyncio.get_running_loop()
        self.stop_request: asyncio.Future[AttemptResult] = loop.create_future()
        """The first request to stop the job."""
        self.kill_requested = asyncio.Event()
        """Set by the third Ctrl-C."""
        self.target: SignalTarget | None = None
        self._has_escalated = False
        for signal_number in _FORWARDED_SIGNALS:
            loop.add_signal_handler(signal_number, self._forward_signal, signal_number)
        for signal_number in (signal.Signals[name.strip()] for name in stop_signal_names):
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # respects nohup
                loop.add_signal_handler(signal_number, self._handle_stop_signal, signal_number)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        loop.add_signal_handler(signal.SIGWINCH, self._handle_resize)
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            loop.add_signal_handler(signal.SIGTSTP, self._suspend_job)

    def request_stop(self, result: AttemptResult) -> None:
        if not self.stop_request.done():
            self.stop_request.set_result(result)

    def _handle_stop_signal(self, signal_number: signal.Signals) -> None:
        logger.info("Received %s", signal_number.name)
        if signal_number == signal.SIGINT and self.target and self.target.interrupt_debugger():
            return
        if not self.stop_request.done():
            self.request_stop(build_termination_result(signal_number))
        elif signal_number == signal.SIGINT:
            # Only Ctrl-C escalates: a scheduler repeats its SIGTERM while the workers are still saving.
            self._signal_groups(signal.SIGKILL if self._has_escalated else signal.SIGTERM)
            if self._has_escalated:
                self.kill_requested.set()
            self._has_escalated = True

    def _forward_signal(self, signal_number: int) -> None:
        if self.target:
            self.target.forward_signal(signal_number)

    def _handle_resize(self) -> None:
        if self.target:
            self.target.copy_window_size()

    def _suspend_job(self) -> None:
        """Workers lead their own sessions, which the terminal's Ctrl-Z does not reach."""
        self._signal_groups(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._signal_groups(signal.SIGCONT)

    def _signal_groups(self, signal_number: int) -> None:
        if self.target:
            self.target.signal_groups(signal_number)
