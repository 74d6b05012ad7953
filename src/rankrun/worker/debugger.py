"""Makes pdb usable in a worker. pdb first acquires the terminal from the agent, which grants it to one at a time."""

import _socket
import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from typing import Any

from rankrun.worker.errors import record_and_suppress
from rankrun.worker.import_hooks import add_import_hook
from rankrun.worker.monitor_client import MAX_AGENT_MESSAGE_BYTES, build_call, encode_message


class DebuggerClient:
    def __init__(self, agent_address: str, token: str, rank: int) -> None:
        self._agent_address = agent_address
        self._token = token
        self._prompt = f"(Pdb rank {rank}) "
        self._pid = os.getpid()
        self._has_terminal = False

    def install_hooks(self, post_mortem: bool) -> None:
        if os.isatty(0):
            add_import_hook("pdb", self._patch_pdb)
        if post_mortem:
            atexit.register(self._run_post_mortem)

    def _patch_pdb(self) -> None:
        """`breakpoint()`, `set_trace`, `post_mortem` and torch's own breakpoint all call `Pdb.interaction`."""
        pdb_class = sys.modules["pdb"].Pdb
        original = pdb_class.interaction

        @wraps(original)
        def interaction(pdb: Any, *args: Any) -> Any:
            is_interactive = pdb.use_rawinput and pdb.stdout is sys.stdout and os.isatty(0)
            with ExitStack() as stack:
                if is_interactive and not self._has_terminal:
                    with record_and_suppress("acquire the terminal", OSError):
                        stack.enter_context(self._acquire_terminal(pdb, is_post_mortem=False))
                return original(pdb, *args)

        pdb_class.interaction = interaction

    def _run_post_mortem(self) -> None:
        """Keep the exception's frames alive until the agent has selected the root cause; open pdb if it is this one."""
        error = getattr(sys, "last_value", None)
        if isinstance(error, Exception) and error.__traceback__ and os.getpid() == self._pid:
            pdb = import_module("pdb").Pdb(nosigint=True)
            pdb.reset()
            with (
                record_and_suppress("run the post-mortem", OSError, SystemExit),
                self._acquire_terminal(pdb, is_post_mortem=True),
            ):
                pdb.interaction(None, error.__traceback__)

    @contextmanager
    def _acquire_terminal(self, pdb: Any, is_post_mortem: bool) -> Iterator[None]:
        """Block until the agent grants the terminal. Raises OSError if it closes the connection instead."""
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.setblocking(True)
            connection.connect(self._agent_address)
            sys.stdout.flush()
            request = build_call("acquire_terminal", 0, token=self._token, is_post_mortem=is_post_mortem)
            connection.sendall(encode_message(request))
            if "result" not in json.loads(connection.recv(MAX_AGENT_MESSAGE_BYTES) or "{}"):
                raise ConnectionAbortedError("the agent did not grant the terminal")
            if pdb.prompt == "(Pdb) ":
                pdb.prompt = self._prompt
            self._has_terminal = True
            try:
                with _redirect_stdout_to_terminal():
                    yield
            finally:
                self._has_terminal = False
                _release_terminal(connection, pdb)
                if pdb.quitting and not is_post_mortem:
                    raise SystemExit(1)
        finally:
            connection.close()


def _release_terminal(connection: _socket.socket, pdb: Any) -> None:
    """Wait until the agent closes the connection: it must handle a quit before the other ranks see this one exit."""
    is_continuing = getattr(pdb, "stoplineno", -1) == -1 and not getattr(pdb, "returnframe", None)
    action = "quit" if pdb.quitting else "continue" if is_continuing else "step"
    with record_and_suppress("release the terminal", OSError):
        connection.sendall(encode_message(build_call("release_terminal", action=action)), _socket.MSG_NOSIGNAL)
        connection.recv(1)


@contextmanager
def _redirect_stdout_to_terminal() -> Iterator[None]:
    """Python enables line editing only if stdout is the terminal too, and with `--tee` it is a pipe."""
    saved_stdout = os.dup(1)
    if os.isatty(0):
        with record_and_suppress("redirect stdout to the terminal", OSError):
            os.write(0, b"")  # fails if stdin was opened read-only
            os.dup2(0, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)
