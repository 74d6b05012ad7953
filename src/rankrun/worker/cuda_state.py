"""Inspects CUDA from the monitor thread, without creating a context or invalidating a graph capture."""

import _thread
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from rankrun.worker.errors import record_and_suppress

_CAPTURE_MODE_RELAXED = 2
_NOT_READY = 600
_QUERY_TIMEOUT_SECONDS = 0.4
"""The driver can block a query behind a lock that the main thread holds while it waits for the GPU."""
_POOL_STREAM_IDS = [index << 5 | priority << 1 | 1 for priority in range(1, 5) for index in range(32)]
"""The ids of the streams in torch's pools, which `torch.cuda.Stream()` and the NCCL backends use."""


class CudaInspector:
    def __init__(self, read_counts: Callable[[], dict[str, object]]) -> None:
        """`read_counts` returns, by group, a value that changes whenever an operation is issued on it."""
        self.captured_groups: set[str] = set()
        """Groups with an operation in a CUDA graph. Replays are not recorded, so their ranks' counts may differ."""
        self._read_counts = read_counts
        self._counts_by_graph: dict[int, dict[str, object]] = {}
        """For each capture in progress, the counts at its start."""
        self._query_lock = _thread.allocate_lock()

    def install_hooks(self) -> None:
        graph_class = sys.modules["torch.cuda"].CUDAGraph
        begin, end = graph_class.capture_begin, graph_class.capture_end

        @wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            with record_and_suppress("record the start of a graph capture", Exception), self._wait_for_query():
                self._counts_by_graph[id(graph)] = {}
                self._counts_by_graph[id(graph)] = self._read_counts()
            return begin(graph, *args, **kwargs)

        @wraps(end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return end(graph, *args, **kwargs)
            finally:
                with record_and_suppress("record the end of a graph capture", Exception):
                    before = self._counts_by_graph.pop(id(graph))
                    self.captured_groups.update(group for group, _ in self._read_counts().items() - before.items())

        graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end

    def count_busy_streams(self) -> int | None:
        """Return how many of torch's streams have unfinished work; None if that cannot be determined safely."""
        counts: list[int] = []
        finished = _thread.allocate_lock()

        def query_streams() -> None:
            with record_and_suppress("query the CUDA streams", Exception):
                if not self._counts_by_graph:  # querying a stream that is being captured invalidates the capture
                    counts.append(_count_busy_streams())
            self._query_lock.release()
            finished.release()

        if self._query_lock.acquire(blocking=False):  # otherwise the previous query is still blocked
            finished.acquire()
            _thread.start_new_thread(query_streams, ())
            finished.acquire(timeout=_QUERY_TIMEOUT_SECONDS)
        return counts[0] if counts else None

    @contextmanager
    def _wait_for_query(self) -> Iterator[None]:
        is_locked = self._query_lock.acquire(timeout=_QUERY_TIMEOUT_SECONDS)
        try:
            yield
        finally:
            if is_locked:
                self._query_lock.release()


def prepare_thread() -> bool:
    """Let this thread query CUDA events while another captures a graph. Returns whether that succeeded.

    The thread is also bound to a context that is in use: otherwise the CUDA runtime would create one on GPU 0.
    """
    with record_and_suppress("prepare a thread for CUDA queries", Exception):
        return next(_bind_active_devices(_load_driver()), None) is not None
    return False


def _load_driver() -> Any:
    return sys.modules["ctypes"].CDLL("libcuda.so.1", sys.modules["os"].RTLD_NOLOAD)


def _bind_active_devices(driver: Any) -> Iterator[int]:
    """Relax this thread's capture mode, then bind it to each GPU that has a context, and yield its index."""
    ctypes = sys.modules["ctypes"]
    device_count, flags, is_active, context = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int(), ctypes.c_void_p()
    _check_status(driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))))
    _check_status(driver.cuDeviceGetCount(ctypes.byref(device_count)))
    for device in range(device_count.value):
        _check_status(driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active)))
        if is_active.value:
            _check_status(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
            status = driver.cuCtxSetCurrent(context)
            driver.cuDevicePrimaryCtxRelease_v2(device)  # the runtime's own reference keeps the context alive
            _check_status(status)
            yield device


def _count_busy_streams() -> int:
    driver, busy_count = _load_driver(), 0
    for device in _bind_active_devices(driver):
        for handle in {0, *_list_pool_streams(device)}:
            status = driver.cuStreamQuery(sys.modules["ctypes"].c_void_p(handle))
            if status == _NOT_READY:
                busy_count += 1
            else:
                _check_status(status)
    return busy_count


def _list_pool_streams(device: int) -> Iterator[int]:
    """Yield the handles of the pooled streams. Addressing them by id does not advance the pools' counters."""
    cuda = sys.modules["torch.cuda"]
    device_type = cuda.default_stream(device).device_type
    for stream_id in _POOL_STREAM_IDS:
        try:
            yield cuda.Stream(stream_id=stream_id, device_index=device, device_type=device_type).cuda_stream
        except RuntimeError:  # the pools have not been created, or the GPU has fewer priorities
            return


def _check_status(status: int) -> None:
    if status:
        raise RuntimeError(f"CUDA driver error {status}")
