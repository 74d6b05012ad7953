"""The fork server's process: `python -u SCRIPT`, paused during interpreter startup to preload libraries and fork.

A forked worker returns from `ForkServer.serve`, and the interpreter then runs the script in the normal way.
"""

import ctypes
import gc
import json
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rankrun.forkserver.fast_exit import FastExit
from rankrun.forkserver.interface import ForkServerApi, PreloadResult
from rankrun.forkserver.preload import Preloader, UnsafePreloadError
from rankrun.rpc import channel
from rankrun.rpc.protocol import JsonObject

_BLOCKED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class _WorkerForked(BaseException):
    """Exits the request loop in a forked worker. The loop would convert an `Exception` into an error response."""


class ForkServer:
    def __init__(self, descriptor: int, padding_variable: str) -> None:
        """`descriptor` is the channel to the agent. `padding_variable` must still be in the environment."""
        self._channel = socket.socket(fileno=descriptor)
        self._environ_padding = _EnvironPadding(padding_variable)

    def serve(self) -> Any:
        """Serve requests. Returns only in a forked worker, with its bootstrap config; the server itself exits."""
        try:
            gc.disable()
            channel.serve_requests(self._channel, _RequestHandler(self._channel, self._environ_padding))
        except _WorkerForked as forked:
            return forked.args[0]
        except BaseException:  # normally EOFError, when the agent has closed the channel
            os._exit(1)


class _EnvironPadding:
    """The bytes of one variable in the initial environment block, which is what /proc/PID/environ shows.

    `setenv` does not change that block, so a worker overwrites these bytes to make RANK visible to other processes.
    """

    def __init__(self, variable: str) -> None:
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        prefix_size = len(f"{variable}=")
        self._address = getenv(variable.encode()) - prefix_size
        self._size = prefix_size + len(os.environ[variable])

    def write(self, environment: dict[str, str]) -> None:
        entries = b"".join(os.fsencode(f"{name}={value}\0") for name, value in environment.items())
        ctypes.memmove(self._address, entries.ljust(self._size, b"\0"), self._size)


class _RequestHandler(ForkServerApi):
    def __init__(self, agent_channel: socket.socket, environ_padding: _EnvironPadding) -> None:
        self._channel = agent_channel
        self._environ_padding = environ_padding
        self._log_messages: list[str] = []
        self._preloader = Preloader(self._log_messages.append)
        self._fast_exit = FastExit()
        # A scheduler may signal every process of the job, but only the agent may terminate the fork server.
        self._original_signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)

    def preload(
        self, steps: Sequence[Sequence[str]], forbidden_variables: list[str], project_path: list[str], is_optional: bool
    ) -> PreloadResult:
        def run_steps() -> PreloadResult:
            try:
                self._preloader.run_steps(steps, forbidden_variables, project_path, _fork_process)
            except UnsafePreloadError as error:
                return self._build_result(str(error))
            except Exception as error:  # an unknown Python or library version must disable warm start, not the job
                return self._build_result(f"the warm start checks failed: {error!r}")
            self._fast_exit.record_preloaded_state()
            return self._build_result()

        if self._preloader.is_imported(steps):
            return self._build_result()
        return _run_with_rollback(run_steps) if is_optional else run_steps()

    def fork_worker(
        self,
        stdout: int,
        stderr: int,
        start_pipe: int,
        worker_environment: dict[str, str],
        arguments: list[str] | None,
        bootstrap_config: JsonObject,
    ) -> int:
        if pid := self._fork_agent_child(stdout, stderr, start_pipe):
            return pid
        with _exit_on_error("rankrun: warm start of this worker failed; try --warm-start off"):
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            # The agent writes once it has registered this PID. If it died first, nothing would terminate the worker.
            if not os.read(start_pipe, 1):
                os._exit(1)
            for descriptor in (stdout, stderr, start_pipe):
                os.close(descriptor)
            self._environ_padding.write(worker_environment)
            if arguments is not None:
                sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] = sys.argv[1:] = arguments
            self._preloader.initialize_worker(worker_environment)
            gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, self._original_signal_mask)
        raise _WorkerForked(bootstrap_config)

    def fork_service(self, service_channel: int) -> int:
        pid = self._fork_agent_child(service_channel)
        if pid == 0:
            with _exit_on_error():
                from rankrun.services import agent_service

                gc.enable()
                agent_service.serve(service_channel)  # never returns
        return pid

    def _build_result(self, unsafe_reason: str = "") -> PreloadResult:
        # A path can contain surrogate escapes, which the agent's JSON decoder rejects.
        unsafe_reason, *log_messages = (
            text.encode(errors="backslashreplace").decode() for text in (unsafe_reason, *self._log_messages)
        )
        self._log_messages.clear()
        return PreloadResult(unsafe_reason, log_messages)

    def _fork_agent_child(self, *child_descriptors: int) -> int:
        """Return 0 in the new process. In the fork server, close `child_descriptors` and return the new PID.

        The double fork reparents the process to the agent, a subreaper, so it has the parent that torchrun gives it.
        """
        gc.freeze()  # otherwise each worker's first full collection would copy every shared page
        read_descriptor, write_descriptor = os.pipe()
        if intermediate_pid := _fork_process():
            for descriptor in (write_descriptor, *child_descriptors):
                os.close(descriptor)
            os.waitpid(intermediate_pid, 0)
            with open(read_descriptor, "rb") as pipe:
                return int(pipe.readline())
        with _exit_on_error():
            os.close(read_descriptor)
            if _fork_process():
                os._exit(0)
            os.setsid()
            self._channel.close()
            os.write(write_descriptor, b"%d\n" % os.getpid())
            os.close(write_descriptor)
        return 0


def _run_with_rollback(run_steps: Callable[[], PreloadResult]) -> PreloadResult:
    """Call `run_steps` in a forked copy, because an import cannot be undone.

    Exactly one process returns and continues as the fork server: the copy if the steps are safe, else the original.
    """
    read_descriptor, write_descriptor = os.pipe()
    if _fork_process():
        os.close(write_descriptor)
        with open(read_descriptor, "rb") as pipe:
            data = pipe.read()
        result = PreloadResult(*json.loads(data)) if data else PreloadResult("the import terminated the process", [])
        if not result.unsafe_reason:
            os._exit(0)
        os.wait()
        return result
    with _exit_on_error():
        os.close(read_descriptor)
        result = run_steps()
        with open(write_descriptor, "wb") as pipe:
            pipe.write(json.dumps(result).encode())
    return os._exit(0) if result.unsafe_reason else result


@contextmanager
def _exit_on_error(message: str = "") -> Iterator[None]:
    """Exit a forked process on any exception, which would otherwise reach its copy of the request loop."""
    try:
        yield
    except BaseException as error:
        try:
            if message:
                os.write(2, f"{message}: {error!r}\n".encode())
        finally:
            os._exit(1)


def _fork_process() -> int:
    """Fork without Python's warning about threads, which BLAS's fork-safe ones trigger. `Preloader` detects others."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
