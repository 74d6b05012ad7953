"""Evaluates an all-reduce, and searches for NCCL settings that fix a failed one."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping

from msgspec import Struct

from rankrun.model.checks import CheckResult, make_failure, make_pass
from rankrun.model.diagnoses import MessageArgument
from rankrun.services.check_interface import AllReduceResult, Backend

NCCL_OVERRIDES: tuple[dict[str, str], ...] = (
    {},
    {"NCCL_P2P_DISABLE": "1"},
    {"NCCL_IB_DISABLE": "1"},
    {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"},
)
"""Requests refer to these by index, so that no node can set arbitrary environment variables on another."""

logger = logging.getLogger(__name__)


class AllReduceGroup(Struct, frozen=True):
    backend: Backend
    world_size: int
    ranks: tuple[int, ...]
    """The global ranks that run on this node."""
    store_address: tuple[str, int]


def select_worst_result(results: Iterable[AllReduceResult]) -> AllReduceResult:
    """Return the most informative result. A wrong sum or an error precedes the hangs that it causes on other ranks."""
    return min(
        results,
        key=lambda result: (
            result.stage != "result",
            not result.error,
            result.completed,
            result.stage != "store",
            -result.loss_ratio,
        ),
    )


async def find_nccl_workaround(
    backend: Backend,
    result: AllReduceResult,
    retry_all_reduce: Callable[[int], Awaitable[AllReduceResult]],
    current_settings: Mapping[str, str],
) -> str:
    """Retry with each index of `NCCL_OVERRIDES`, and return the first override that succeeds, as "NAME=value ...".

    Returns "" if none succeeds, if `result` completed, or if it failed before NCCL was initialized.
    """
    if result.completed or backend != "nccl" or result.stage in ("device", "store"):
        return ""
    for index, override in enumerate(NCCL_OVERRIDES):
        if override and all(current_settings.get(name) != value for name, value in override.items()):
            workaround = " ".join(f"{name}={value}" for name, value in override.items())
            logger.info("Retrying the all-reduce with %s", workaround)
            if (await retry_all_reduce(index)).completed:
                return workaround
    return ""


def evaluate_all_reduce(
    name: str, backend: Backend, world_size: int, result: AllReduceResult, workaround: str, timeout_seconds: float
) -> CheckResult:
    arguments: dict[str, MessageArgument] = {"backend": backend, "count": world_size}
    if result.completed and world_size == 1:
        return make_pass(name, "reduce_one_gpu")
    if result.completed:
        bandwidth = result.bytes_per_second
        return make_pass(name, "reduce", **arguments, rate=format_bandwidth(bandwidth), bytes_per_second=bandwidth)
    arguments |= {"seconds": f"{timeout_seconds:g}", "rank": result.rank, "error": result.error, "setting": workaround}
    if result.stage == "device" and backend == "nccl":
        return make_failure(name, "reduce_kernel_error" if result.error else "reduce_kernel_hung", **arguments)
    if workaround:
        return make_failure(name, "reduce_error_mended" if result.error else "reduce_hung_mended", **arguments)
    if result.stage == "result":
        return make_failure(name, "reduce_wrong", **arguments)
    return make_failure(name, "reduce_error" if result.error else "reduce_hung", **arguments)


def format_bandwidth(bytes_per_second: int) -> str:
    megabytes = bytes_per_second / 1e6
    if megabytes < 1:
        return f"{bytes_per_second / 1e3:.0f} kB/s"
    return f"{megabytes / 1e3:.1f} GB/s" if megabytes >= 1000 else f"{megabytes:.{int(megabytes < 10)}f} MB/s"
