"""A pseudo-terminal that runs a job in its foreground process group."""

import fcntl
import os
import signal
import struct
import termios
from contextlib import suppress

from launching import wait_until


class Terminal:
    def __init__(self, jobs):
        self._jobs = jobs
        self._master_fd, self.device = os.openpty()
        self._output = b""
        os.set_blocking(self._master_fd, False)
        self.resize(100)

    def start(self, *argv):
        def acquire_controlling_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.job = self._jobs.start(
            *argv, start_new_session=True, preexec_fn=acquire_controlling_terminal, env={"TERM": "xterm"}, **streams
        )

    @property
    def text(self):
        with suppress(BlockingIOError):
            while True:
                self._output += os.read(self._master_fd, 1 << 16)
        return self._output.decode()

    def wait_for_text(self, text, count=1):
        wait_until(lambda: self.text.count(text) >= count, lambda: f"for {text!r} in {self.text!r}")

    def send_keys(self, keys):
        os.write(self._master_fd, keys.encode())

    def resize(self, columns):
        fcntl.ioctl(self._master_fd, termios.TIOCSWINSZ, struct.pack("4H", 30, columns, 0, 0))

    def wait_for_exit(self):
        wait_until(lambda: (self.text, self.job.exit_code is not None)[1], lambda: self.text)
        return self.job.exit_code

    def close(self):
        os.close(self._master_fd)
        os.close(self.device)
