"""Parses the memory statistics in torch's CUDA out-of-memory message, to determine why the allocation failed."""

import re

from msgspec import Struct
from msgspec.structs import replace

from rankrun.causes.catalog import find_case
from rankrun.model.diagnoses import Diagnosis, Message

_BYTES_PER_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"(\d{{1,12}}(?:\.\d{{1,3}})?) ({'|'.join(_BYTES_PER_UNIT)})"
_MAX_MESSAGE_LENGTH = 16_384
"""Enough for one sentence about each of 256 processes."""

_CONTEXT_ALLOWANCE_BYTES = 2 * 2**30
"""The assumed size of a worker's CUDA context and NCCL buffers, when the message does not include it."""
# A full GPU always has some memory in both categories, so smaller fractions of its capacity explain nothing.
_MIN_FOREIGN_FRACTION = 0.1
_MIN_UNUSED_FRACTION = 0.05


class _MemoryStats(Struct, frozen=True):
    """All values are in bytes."""

    requested: float
    total: float
    free: float
    allocated: float
    unused: float
    """Reserved by torch's allocator, but not allocated to a tensor."""
    process_total: float | None
    """This process's usage, including memory outside torch."""
    allowed: float | None
    """The limit set by `set_per_process_memory_fraction`."""

    @property
    def reserved(self) -> float:
        return self.allocated + self.unused

    @property
    def foreign(self) -> float:
        """Memory used by other processes."""
        return self.total - self.free - (self.process_total or self.reserved + _CONTEXT_ALLOWANCE_BYTES)


def refine_cuda_oom(diagnosis: Diagnosis, message: str) -> Diagnosis:
    """Narrow a generic `cuda-oom` diagnosis to the case that the statistics in `message` indicate."""
    if (diagnosis.id, diagnosis.case) != ("cuda-oom", None):
        return diagnosis
    # Normalize whitespace, because pasted messages are often line-wrapped.
    message = " ".join(message[max(0, message.rfind("out of memory. ")) :][:_MAX_MESSAGE_LENGTH].split())
    if "more than 1EB" in message:
        return _set_case(diagnosis, "huge-allocation", Message("gpu_memory_check_shapes", {"size": "1 EB"}))
    stats = _parse_stats(message)
    if stats is None:
        return diagnosis
    sizes = {name: _format_size(getattr(stats, name)) for name in ("requested", "total", "free", "allocated", "unused")}
    diagnosis = replace(diagnosis, details=(*diagnosis.details, Message("gpu_memory_figures", {**sizes})))
    selection = _select_case_and_fix(stats, message)
    return _set_case(diagnosis, *selection) if selection else diagnosis


def _select_case_and_fix(stats: _MemoryStats, message: str) -> tuple[str | None, Message] | None:
    shortfall = stats.requested - stats.free
    if stats.requested > stats.total:
        return "huge-allocation", Message("gpu_memory_check_shapes", {"size": _format_size(stats.requested)})
    if stats.allowed is not None and shortfall <= 0:
        return None, Message("gpu_memory_raise_cap", {"allowed": _format_size(stats.allowed)})
    if stats.foreign >= max(shortfall, stats.unused, _MIN_FOREIGN_FRACTION * stats.total):
        return "other-process", Message("gpu_memory_find_others", {"foreign": _format_size(stats.foreign)})
    if stats.unused >= max(shortfall, _MIN_UNUSED_FRACTION * stats.total):
        # torch 2.1 introduced both expandable segments and the phrase "but unallocated".
        setting = "expandable_segments:True" if "but unallocated" in message else "max_split_size_mb:128"
        unused = _format_size(stats.unused)
        return "fragmentation", Message("gpu_memory_defragment", {"setting": setting, "unused": unused})
    outside_torch = (stats.process_total or 0) - stats.reserved
    if outside_torch >= max(shortfall, _CONTEXT_ALLOWANCE_BYTES, _MIN_FOREIGN_FRACTION * stats.total):
        return None, Message("gpu_memory_outside_torch", {"outside": _format_size(outside_torch)})
    return ("too-big", Message("gpu_memory_shrink", {"shortfall": _format_size(shortfall)})) if shortfall > 0 else None


def _parse_stats(message: str) -> _MemoryStats | None:
    def find_size(*patterns: str) -> float | None:
        return next((size for pattern in patterns for size in _find_sizes(pattern, message)), None)

    # The patterns are for, in order: torch >= 2.1, torch <= 2.0, and the cudaMallocAsync backend.
    requested = find_size("Tried to allocate {}", "Requested : {}")
    total = find_size("total capaci?ty of {}", "{} total capacity", "Device limit : {}")
    free = find_size("{} is free", "{} free;", r"Free \(according to CUDA\): {}")
    allocated = find_size("{} is allocated by PyTorch", "{} already allocated", "Currently allocated : {}")
    if requested is None or total is None or free is None or allocated is None:
        return None
    unused = find_size("{} is reserved by PyTorch but unallocated", "{} cached")
    if unused is None:
        unused = max(0, (find_size("{} reserved in total") or 0) - allocated)
    # In a container torch does not know its host PID, and lists its own process among the others.
    process_sizes = _find_sizes("this process has {}", message) or [
        size for size in _find_sizes(r"Process \d+ has {}", message) if size >= allocated + unused
    ]
    # Under WSL, NVML has no per-process usage, and torch prints its sentinel value: 17179869184.00 GiB.
    process_total = min((size for size in process_sizes if 0 < size <= total), default=None)
    return _MemoryStats(requested, total, free, allocated, unused, process_total, find_size("{} allowed;"))


def _find_sizes(pattern: str, message: str) -> list[float]:
    return [float(number) * _BYTES_PER_UNIT[unit] for number, unit in re.findall(pattern.format(_SIZE), message)]


def _format_size(byte_count: float) -> str:
    """Like `formatting.format_size`, but GiB have two decimals so that they match the values in torch's message."""
    return f"{byte_count / 2**30:.2f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MiB"


def _set_case(diagnosis: Diagnosis, case: str | None, fix: Message) -> Diagnosis:
    certainty = find_case(diagnosis.id, case).certainty if diagnosis.certainty == "certain" else diagnosis.certainty
    return replace(diagnosis, case=case, certainty=certainty, fixes=(fix, *diagnosis.fixes))
