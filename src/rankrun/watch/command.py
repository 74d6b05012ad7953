"""The process of the watched command. Its output and signals pass through unchanged."""

import asyncio
import os
import signal

from rankrun.model.attempts import build_termination_result
from rankrun.model.spec import STDERR, STDOUT
from rankrun.output.console import Console
from rankrun.output.stream import OutputStream
from rankrun.process.manager import ChildProcess, ProcessManager
from rankrun.process.signals import SignalHandler
from rankrun.process.termination import signal_processes
from rankrun.utils.tasks import wait_for_any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class WatchedCommand:
    def __init__(self, console: Console, signals: SignalHandler) -> None:
        self._console = console
        self._signals = signals
        self._process: ChildProcess | None = None
        self._streams_by_target = {target: OutputStream(target, b"", bytes) for target in console.targets.values()}
        self.streams = {descriptor: self._streams_by_target[target] for descriptor, target in console.targets.items()}
        console.broken_pipes.subscribe(lambda target: self._streams_by_target[target].close())

    def start(self, process_manager: ProcessManager, argv: list[str], environment: dict[str, str]) -> ChildProcess:
        write_ends = {stream: stream.open(target.is_terminal) for target, stream in self._streams_by_target.items()}
        stdout, stderr = (write_ends[self.streams[descriptor]] for descriptor in (STDOUT, STDERR))
        try:
            # Inherited descriptors, such as those of make or of a shell's <(...), are meant for the command.
            self._process = process_manager.spawn(argv, env=environment, stdout=stdout, stderr=stderr, close_fds=False)
        finally:
            for descriptor in write_ends.values():
                os.close(descriptor)
        self._signals.target = self
        for signal_number in _STOP_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(signal_number, self._handle_stop_signal, signal_number)
        return self._process

    def read_output_tails(self) -> list[bytes]:
        for stream in self._streams_by_target.values():
            stream.read_available()
        return [stream.tail.get_bytes() for stream in self._streams_by_target.values()]

    async def close(self) -> None:
        """Flush the output, and keep it open for processes that the command has left running."""
        self.read_output_tails()
        await wait_for_any(asyncio.create_task(self._console.drain()), self._signals.stop_request)
        for stream in self._streams_by_target.values():
            stream.detach()

    def reraise_sigint(self) -> None:
        """Die of SIGINT if the command did: only then does a shell leave its loop on Ctrl-C."""
        if self._process and self._process.exit.result().exit_code == -signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    def signal_groups(self, signal_number: int) -> None:
        if self._process:
            self._process.signal_group(signal_number)

    def forward_signal(self, signal_number: int) -> None:
        if self._process and not self._process.exit.done():
            signal_processes([self._process.pid], signal_number)

    def copy_window_size(self) -> None:
        for stream in self._streams_by_target.values():
            stream.copy_window_size()
        self.signal_groups(signal.SIGWINCH)

    def interrupt_debugger(self) -> bool:
        return False

    def _handle_stop_signal(self, signal_number: signal.Signals) -> None:
        self._signals.request_stop(build_termination_result(signal_number))
        self.signal_groups(signal_number)
