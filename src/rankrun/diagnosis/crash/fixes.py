"""Refines a diagnosis with information about the job that the error text lacks."""

import difflib
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rankrun.model.diagnoses import Certainty, Diagnosis, Evidence, Message
from rankrun.utils.formatting import format_size

_FLAG = re.compile(r"(?<![\w-])--?[A-Za-z][\w.-]*")
_BATCH_SIZE_ARGUMENT = re.compile(r"(?:^| )-{0,2}([\w.-]*(?:batch[\w-]*|bs))[= ](\d+)(?= |$)", re.IGNORECASE)
_PER_DEVICE_NAME = re.compile(r"micro|per[_-]?(device|gpu|rank)|local", re.IGNORECASE)
_NORMALIZED_LAUNCHER_FLAGS = ("nprocpernode", "nnodes", "masterport", "masteraddr", "standalone", "noderank")
_MAX_FLAG_COUNT = 4
_MAX_PEAK_COUNT = 8
EXACT_KERNEL_LINE_KEY = "kernel_line_exact"
"""The key of the detail which states that a kernel fault's location is the line that launched the kernel."""


def add_fixes(diagnosis: Diagnosis, *fixes: Message) -> Diagnosis:
    return replace(diagnosis, fixes=(*diagnosis.fixes, *fixes))


def suggest_batch_sizes(
    diagnosis: Diagnosis, world_size: int, sizes_in_scope: Mapping[str, int], argv: Sequence[str]
) -> Diagnosis:
    """Add a fix that names the nearest batch sizes divisible by `world_size`.

    The global batch size is taken from `sizes_in_scope` (the variables at the failed check), else from `argv`, else
    from the error message.
    """
    sizes_in_argv = {name: int(size) for name, size in _BATCH_SIZE_ARGUMENT.findall(" ".join(argv))}
    numbers_in_error = re.findall(r"(?<![\w.])\d{1,9}(?!\w|\.\d)", str(diagnosis.arguments.get("error", "")))
    sources = (sizes_in_scope, sizes_in_argv, {"": max(map(int, numbers_in_error), default=0)})
    global_sizes = [[size for name, size in source.items() if not _PER_DEVICE_NAME.search(name)] for source in sources]
    size = next((max(sizes) for sizes in global_sizes if sizes), 0)
    if size % world_size == 0:  # another value failed the check, or the divisor is a multiple of the world size
        return add_fixes(diagnosis, Message("batch_multiple", {"world": world_size}))
    lower = size - size % world_size or world_size
    divisor = next(count for count in range(world_size - 1, 0, -1) if size % count == 0)
    arguments = {"size": size, "world": world_size, "lower": lower, "upper": lower + world_size, "fewer": divisor}
    return add_fixes(diagnosis, Message("batch_sizes", {**arguments}))


def suggest_arguments(diagnosis: Diagnosis, output: str) -> Diagnosis:
    """Add a fix for each unrecognized flag. argparse prints the valid flags in the usage text before its error."""
    usage, separator, unrecognized = output.rpartition("unrecognized arguments:")
    if not separator:
        return diagnosis
    valid_flags = {_normalize_flag(flag): flag for flag in _FLAG.findall(usage[usage.lower().rfind("usage:") :])}
    fixes = []
    for flag in _FLAG.findall(unrecognized.partition("\n")[0])[:_MAX_FLAG_COUNT]:
        if matches := difflib.get_close_matches(_normalize_flag(flag), valid_flags, 1, 0.7):
            fixes.append(Message("argument_meant", {"given": flag, "meant": valid_flags[matches[0]]}))
        elif _normalize_flag(flag) in _NORMALIZED_LAUNCHER_FLAGS:
            fixes.append(Message("argument_is_ours", {"given": flag}))
    return add_fixes(diagnosis, *fixes)


def diagnose_sigkill(
    diagnosis: Diagnosis,
    cgroup_kill_count: int | None,
    host_kill_count: int | None,
    peak_bytes: Mapping[int, int],
    limit_bytes: int,
) -> Diagnosis:
    """Determine whether the OOM killer sent the SIGKILL, and add each rank's peak memory as a detail.

    The counts are recent increases of the kernel's OOM kill counters, or None where a counter is unavailable.
    """
    ranks = sorted(peak_bytes, key=lambda rank: (rank not in diagnosis.ranks, -peak_bytes[rank]))[:_MAX_PEAK_COUNT]
    peaks = ", ".join(f"{rank}: {format_size(peak_bytes[rank])}" for rank in sorted(ranks))
    peaks += ", ..." * (len(peak_bytes) > len(ranks))
    total, limit = format_size(sum(peak_bytes.values())), format_size(limit_bytes)
    diagnosis = replace(diagnosis, details=(Message("peak_memory", {"peaks": peaks, "total": total, "limit": limit}),))
    certainty: Certainty
    if cgroup_kill_count:
        counter, certainty = f"oom_kill +{cgroup_kill_count} (cgroup)", "certain"
    elif host_kill_count and cgroup_kill_count is None:  # the host's counter also includes other jobs
        counter, certainty = f"oom_kill +{host_kill_count} (/proc/vmstat)", "likely"
    else:
        return replace(diagnosis, case="not-for-memory") if 0 in (cgroup_kill_count, host_kill_count) else diagnosis
    evidence = (*diagnosis.evidence, Evidence(counter))
    return replace(diagnosis, id="host-oom", case="counted", certainty=certainty, evidence=evidence)


def _normalize_flag(flag: str) -> str:
    return re.sub(r"[-_.]", "", flag.lower())
