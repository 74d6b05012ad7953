"""A worker's connection to its agent: a monitor thread serves `WorkerApi`, and a final snapshot is sent at exit.

The interfaces are declared in `monitor.api`. A worker cannot import that module, because it depends on msgspec.
"""

import _socket
import _thread
import atexit
import faulthandler
import json
import os
import sys
import time
from select import POLLIN, poll

from rankrun.rpc.protocol import JsonObject, dispatch_request
from rankrun.worker import stacks, torch_internals
from rankrun.worker.errors import format_error, pop_suppressed_errors, record_and_suppress
from rankrun.worker.exit_hooks import install_exit_hooks
from rankrun.worker.gc_guard import GcGuard
from rankrun.worker.import_hooks import add_import_hook
from rankrun.worker.process_groups import ProcessGroupTracker
from rankrun.worker.sampler import StackSampler

MAX_AGENT_MESSAGE_BYTES = 4096
"""The agent has at most one message in flight on a connection, so one read of this size returns exactly one."""

_PR_SET_PTRACER = 0x59616D61
_EXIT_TIMEOUT_SECONDS = 2.0
_SEND_RETRY_SECONDS = 0.005
_IDLE_SAMPLE_INTERVAL_SECONDS = 0.5
"""The interval while there are no collective counters to sample."""


def build_call(method: str, request_id: int | None = None, **params: object) -> JsonObject:
    """Build a call of an `AgentApi` method: a request, or a notification if `request_id` is None."""
    return {"id": request_id, "method": method, "params": params}


def encode_message(message: JsonObject) -> bytes:
    return json.dumps(message).encode() + b"\n"


def start_monitor_client(agent_address: str, agent_pid: int, registration: JsonObject) -> bool:
    """Return False if the agent is unreachable, as when a wrapper has put the worker in another network namespace."""
    with record_and_suppress("connect to the agent", OSError):
        MonitorClient(agent_address, agent_pid, registration)
        return True
    return False


class MonitorClient:
    """Its public methods implement `WorkerApi`. The hooks and the thread that it creates keep it alive."""

    def __init__(self, agent_address: str, agent_pid: int, registration: JsonObject) -> None:
        connection = _socket.socket(_socket.AF_UNIX)
        connection.connect(agent_address)
        # A bare descriptor stays open during interpreter finalization, when native crashes also occur.
        self._descriptor = connection.detach()
        self._socket_inode = os.fstat(self._descriptor).st_ino
        self._agent_pid = agent_pid
        self._pid = os.getpid()
        self._main_thread_id = _thread.get_ident()
        self._main_thread_clock = time.pthread_getcpuclockid(self._main_thread_id)
        # Held while either thread inspects torch or sends. A thread that is inside torch when the interpreter
        # finalizes aborts the process, so `_send_final_snapshot` acquires this lock and never releases it.
        self._lock = _thread.allocate_lock()
        self._groups = ProcessGroupTracker()
        self._sampler = StackSampler()
        self._gc_guard = GcGuard()
        self._exit_call: JsonObject | None = None
        self._send_message(registration)
        if not faulthandler.is_enabled():
            faulthandler.enable(self._descriptor)
        install_exit_hooks(self._handle_exit_call)
        atexit.register(self._send_final_snapshot)
        os.register_at_fork(after_in_child=self._detach_forked_child)
        add_import_hook("torch.distributed", self._install_torch_hooks)
        # Not `threading`: it would list the thread, and some scripts join every listed thread.
        _thread.start_new_thread(self._run_monitor_thread, ())

    def get_heartbeat(self) -> JsonObject:
        return {
            "communication_hash": self._groups.compute_communication_hash(),
            "stack_hash": stacks.compute_stack_hash(self._main_thread_id),
            "cpu_nanoseconds": time.clock_gettime_ns(self._main_thread_clock),
            "has_process_group": bool(torch_internals.list_groups()),
            "monitor_thread_id": _thread.get_native_id(),
            "suppressed_errors": pop_suppressed_errors(),
        }

    def get_snapshot(self, trace_mode: str) -> JsonObject:
        exceptions = stacks.describe_exceptions(self._main_thread_id)
        if "CUDA error" in str(exceptions):  # after such an error, each query of a CUDA event prints another
            trace_mode = "never"
        return {
            "time": time.time(),
            **stacks.describe_threads(self._main_thread_id),
            **exceptions,
            **self._groups.describe_state(self._main_thread_id, trace_mode),
            "exit_call": self._exit_call,
            "is_final": False,
            "working_directory": "",
            "profile": self._sampler.describe_profile(),
            "suppressed_errors": pop_suppressed_errors(),
        }

    def _install_torch_hooks(self) -> None:
        self._allow_ptrace()
        self._groups.install_hooks()

    def _allow_ptrace(self) -> None:
        """Under Yama, py-spy can read a worker that holds the GIL only if the agent is declared as its ptracer."""
        if ctypes := sys.modules.get("ctypes"):
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(self._agent_pid), 0, 0, 0)

    def _run_monitor_thread(self) -> None:
        self._gc_guard.suspend_collection()
        try:
            self._serve_requests()
        except Exception as error:
            # If the error means that the script or the agent has closed the socket, nothing is delivered.
            with record_and_suppress("report the monitor thread's failure", Exception), self._lock:
                self._send_message(build_call("report_monitor_failure", reason=format_error(error)))
        self._gc_guard.resume_collection()

    def _serve_requests(self) -> None:
        """Respond to requests, and sample the stack between them, until the connection closes."""
        poller, next_sample_time = poll(), 0.0
        poller.register(self._descriptor, POLLIN)
        while self._is_connected():
            timeout_milliseconds = 1000 * max(0, next_sample_time - time.monotonic())
            if not self._gc_guard.wait_with_collection(poller.poll, timeout_milliseconds):
                with self._lock:
                    next_sample_time = time.monotonic() + self._sample_stack()
            elif self._is_connected() and (request := os.read(self._descriptor, MAX_AGENT_MESSAGE_BYTES)):
                # The main thread may modify what a request inspects. That yields one error response, and no more.
                with self._lock:
                    self._send_message(dispatch_request(self, json.loads(request.decode())))
            else:
                return

    def _sample_stack(self) -> float:
        """Return the seconds until the next sample."""
        with record_and_suppress("sample the stack", Exception):
            if state := self._groups.read_collective_state():
                self._sampler.record_sample(self._main_thread_id, *state)
                return self._sampler.compute_next_interval()
        return _IDLE_SAMPLE_INTERVAL_SECONDS

    def _handle_exit_call(self, call: JsonObject) -> None:
        # multiprocessing ends its child with a second exit call, which lacks the stack and exception of the first.
        is_from_multiprocessing = any("/multiprocessing/" in frame["file"] for frame in call["stack"][-1:])
        is_duplicate = is_from_multiprocessing and self._exit_call and self._exit_call["code"] == call["code"]
        if not is_duplicate and (_thread.get_ident() == self._main_thread_id or call["immediate"]):
            self._exit_call = call
        if call["immediate"]:  # `os._exit` runs no `atexit` handlers
            self._send_final_snapshot()

    def _send_final_snapshot(self) -> None:
        if os.getpid() == self._pid and self._lock.acquire(timeout=_EXIT_TIMEOUT_SECONDS):
            self._pid = 0
            with record_and_suppress("send the final snapshot", Exception):
                directory = _get_working_directory()
                snapshot = {**self.get_snapshot("final"), "is_final": True, "working_directory": directory}
                self._send_message(build_call("report_final_snapshot", snapshot=snapshot), _EXIT_TIMEOUT_SECONDS)

    def _detach_forked_child(self) -> None:
        """A forked child, such as a DataLoader worker, must not write to its parent's connection."""
        self._gc_guard.resume_collection()
        self._allow_ptrace()
        if self._is_connected():
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, self._descriptor, inheritable=False)
            os.close(null_descriptor)

    def _is_connected(self) -> bool:
        """Compare inodes: a script that closes every descriptor may reuse this number for a file of its own."""
        try:
            return os.fstat(self._descriptor).st_ino == self._socket_inode
        except OSError:
            return False

    def _send_message(self, message: JsonObject, timeout_seconds: float = float("inf")) -> None:
        if not self._is_connected():
            return
        data, deadline = memoryview(encode_message(message)), time.monotonic() + timeout_seconds
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, self._descriptor)
        try:
            connection.setblocking(True)  # overrides the script's socket.setdefaulttimeout
            while data and time.monotonic() < deadline:
                try:
                    data = data[connection.send(data, _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT) :]
                except BlockingIOError:
                    self._gc_guard.wait_with_collection(time.sleep, _SEND_RETRY_SECONDS)
        finally:
            connection.detach()


def _get_working_directory() -> str:
    with record_and_suppress("get the working directory", OSError):
        return stacks.escape_surrogates(os.getcwd())
    return ""
