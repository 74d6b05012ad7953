"""Implements `CheckServiceApi`. Imports torch once, and forks for any operation that may hang or initialize CUDA."""

import multiprocessing
import os
import signal
import socket
import struct
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from rankrun.rpc import channel
from rankrun.rpc.protocol import JsonObject
from rankrun.services.tcp_store import start_store_server

_ReportFields = Callable[..., None]
"""Sends keyword arguments to the parent process, which merges them into the task's result."""
_Task = Callable[[_ReportFields], None]

_INITIAL_ELEMENT_COUNT = 1024
_MAX_TENSOR_BYTES = {"gloo": 16 << 20, "nccl": 64 << 20}
_MIN_MEASUREMENT_SECONDS = 0.1
_MEASUREMENT_COUNT = 3
_TCP_INFO_COUNTERS = struct.Struct("100xI52xI56xI")
"""The fields total_retrans, data_segs_out and dsack_dups of Linux's `struct tcp_info`."""
_MIN_LOST_SEGMENT_COUNT = 10
_ERROR_GRACE_SECONDS = 1.0
_EXIT_TIMEOUT_SECONDS = 5.0
"""A process that is blocked in a hung driver never exits, even after SIGKILL."""


class CheckService:
    """Each method returns the JSON form of the record that `CheckServiceApi` declares."""

    def get_torch_build(self) -> JsonObject:
        import torch
        import torch.distributed as dist

        names = ("gloo", "nccl", "xccl", "mpi", "ucc") if dist.is_available() else ()
        backends = [name for name in names if getattr(dist, f"is_{name}_available", bool)()]
        return {
            "version": str(torch.__version__),
            "cuda": torch.version.cuda or "",
            "hip": torch.version.hip or "",
            "backends": backends,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if "nccl" in backends else "",
        }

    def list_cuda_devices(self, timeout_seconds: float) -> JsonObject:
        return _run_in_child_processes({0: _list_cuda_devices}, {}, timeout_seconds)[0]

    def run_all_reduce(
        self,
        listener: int | None,
        backend: str,
        world_size: int,
        ranks: list[int],
        store_address: tuple[str, int],
        environment: dict[str, str],
        timeout_seconds: float,
    ) -> list[JsonObject]:
        tasks = {
            rank: partial(_run_rank, backend, world_size, rank, local_rank, store_address, listener)
            for local_rank, rank in enumerate(ranks)
        }
        try:
            return _run_in_child_processes(tasks, environment, timeout_seconds)
        finally:
            if listener is not None:
                os.close(listener)


def _list_cuda_devices(report_fields: _ReportFields) -> None:
    import torch

    torch.cuda.init()
    capabilities = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    report_fields(capabilities=capabilities, architectures=torch.cuda.get_arch_list())


def _run_rank(
    backend: str,
    world_size: int,
    rank: int,
    local_rank: int,
    store_address: tuple[str, int],
    listener: int | None,
    report_fields: _ReportFields,
) -> None:
    import torch
    import torch.distributed as dist

    device = "cuda" if backend == "nccl" else "cpu"
    report_fields(stage="device")
    if backend == "nccl":
        torch.cuda.set_device(local_rank)
    torch.arange(2, device=device).sum().item()

    def time_all_reduce(element_count: int) -> float:
        """Verify one all-reduce, and return the slowest rank's duration, so that all ranks take the same branches."""
        # Sums of small integers are exact in float32.
        pattern = torch.arange(251, dtype=torch.float32, device=device).repeat(element_count // 251 + 1)[:element_count]
        tensor = pattern + rank
        reduce_maximum(0.0)  # a barrier
        start_time = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[-1].item()  # synchronizes with the GPU
        seconds = time.perf_counter() - start_time
        if not torch.equal(tensor, pattern.mul_(world_size).add_(world_size * (world_size - 1) // 2)):
            report_fields(stage="result")
            raise ArithmeticError(f"{int(tensor.ne(pattern).sum())} of {element_count} sums are wrong")
        return reduce_maximum(seconds)

    def reduce_maximum(value: float) -> float:
        maximum = torch.tensor([value], device=device)
        dist.all_reduce(maximum, dist.ReduceOp.MAX)
        return float(maximum.item())

    report_fields(stage="store")
    timeout = timedelta(hours=1)  # the parent process enforces the real timeout
    if rank == 0 and listener is not None:
        store = start_store_server(listener, *store_address, timeout=timeout)
    else:
        store = dist.TCPStore(*store_address, timeout=timeout)
    report_fields(stage="connect")
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    reduce_maximum(0.0)
    report_fields(stage="transfer")
    # The tensor grows only while the all-reduce is fast, so that a slow link is measured and does not time out.
    # Each size gets two attempts: one outlier would leave the tensor small, and a fast link would measure as slow.
    element_count = _INITIAL_ELEMENT_COUNT
    while element_count * 4 < _MAX_TENSOR_BYTES[backend] and any(
        time_all_reduce(element_count) < _MIN_MEASUREMENT_SECONDS for _ in range(2)
    ):
        element_count *= 4
    seconds = min(time_all_reduce(element_count) for _ in range(_MEASUREMENT_COUNT))
    bus_bandwidth = element_count * 4 / seconds * 2 * (world_size - 1) / world_size  # as nccl-tests defines it
    report_fields(bytes_per_second=round(bus_bandwidth), loss_ratio=_read_loss_ratio())


def _read_loss_ratio() -> float:
    """Return the fraction of this process's TCP segments that were lost. The fastest of a few timings hides loss."""
    lost_count = sent_count = 0
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                tcp_info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_COUNTERS.size)
            retransmit_count, segment_count, spurious_count = _TCP_INFO_COUNTERS.unpack(tcp_info)
        except (OSError, struct.error):  # not a TCP socket, or the kernel lacks these counters
            continue
        lost_count += max(0, retransmit_count - spurious_count)
        sent_count += segment_count
    return lost_count / sent_count if sent_count >= lost_count >= _MIN_LOST_SEGMENT_COUNT else 0.0


def _run_in_child_processes(
    tasks_by_rank: Mapping[int, _Task], environment: dict[str, str], timeout_seconds: float
) -> list[JsonObject]:
    """Return the fields that each task reported, with `completed` or `error` unless it timed out.

    Failed tasks come first, in the order in which they failed.
    """
    _kill_processes(multiprocessing.active_children())
    context = multiprocessing.get_context("fork")
    children: dict[Connection, BaseProcess] = {}
    results: dict[Connection, JsonObject] = {}
    for rank, task in tasks_by_rank.items():
        pipe, child_pipe = context.Pipe()
        children[pipe] = context.Process(target=_run_task, args=(task, environment, child_pipe))
        children[pipe].start()
        child_pipe.close()
        results[pipe] = {"rank": rank}
    deadline, pending_pipes, failed_pipes = time.monotonic() + timeout_seconds, set(children), []
    while pending_pipes and (remaining_seconds := deadline - time.monotonic()) > 0:
        ready_pipes = wait(pending_pipes, remaining_seconds)
        for pipe in [pipe for pipe in children if pipe in ready_pipes]:
            try:
                results[pipe].update(pipe.recv())
            except EOFError:
                children[pipe].join(_ERROR_GRACE_SECONDS)
                exit_code = children[pipe].exitcode or 0
                results[pipe]["error"] = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
            if "error" in results[pipe]:
                failed_pipes.append(pipe)
                deadline = min(deadline, time.monotonic() + _ERROR_GRACE_SECONDS)
            if results[pipe].keys() & {"error", "completed"}:
                pending_pipes.discard(pipe)
    # Completed children live until the next request, since a rank on another node may still be reading from them.
    _kill_processes([child for pipe, child in children.items() if "completed" not in results[pipe]])
    return [results[pipe] for pipe in dict.fromkeys([*failed_pipes, *children])]


def _run_task(task: _Task, environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    try:
        task(lambda **fields: pipe.send(fields))
        pipe.send({"completed": True})
    except Exception as error:
        pipe.send({"error": " ".join(str(error).partition("Exception raised from")[0].split()) or repr(error)})
    while True:
        signal.pause()


def _kill_processes(children: Sequence[BaseProcess]) -> None:
    for child in children:
        child.kill()
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    for child in children:
        child.join(max(0.0, deadline - time.monotonic()))


if __name__ == "__main__":
    channel.serve_requests(socket.socket(fileno=int(sys.argv[1])), CheckService())
