"""Checks memory, disks and resource limits. Any check may block."""

import os
import resource
import shutil
import tempfile

import psutil

from rankrun.host.memory import MemoryInfo
from rankrun.model.checks import CheckResult, make_failure, make_pass, make_skip, make_warning
from rankrun.utils.formatting import format_size

_SHARED_MEMORY_PATH = "/dev/shm"
_MIN_MEMORY_BYTES_PER_RANK = 512 << 20
"""Approximately the memory that importing torch takes."""
_LOW_SPACE_BYTES = 1 << 30
_MIN_SPACE_BYTES = 1 << 20
_MIN_OPEN_FILE_COUNT = 4096
_MIN_LOCKED_MEMORY_BYTES = 1 << 30


def check_memory(local_world_size: int) -> CheckResult:
    memory, limit_bytes = psutil.virtual_memory(), MemoryInfo().read_limit_bytes()
    required_bytes = local_world_size * _MIN_MEMORY_BYTES_PER_RANK
    if limit_bytes < min(memory.total, required_bytes):
        return make_warning("memory", "memory_limit_low", limit=format_size(limit_bytes), count=local_world_size)
    if memory.available < required_bytes:
        return make_warning("memory", "memory_low", free=format_size(memory.available), count=local_world_size)
    if limit_bytes < memory.total:
        return make_pass("memory", "memory_limited", limit=format_size(limit_bytes), total=format_size(memory.total))
    return make_pass("memory", "memory", free=format_size(memory.available), total=format_size(memory.total))


def check_shared_memory() -> CheckResult:
    name = "shared-memory"
    if not os.access(_SHARED_MEMORY_PATH, os.W_OK):
        return make_warning(name, "shm_missing")
    usage = shutil.disk_usage(_SHARED_MEMORY_PATH)
    if not usage.total:
        return make_pass(name, "shm_unlimited")
    arguments = {"free": format_size(usage.free), "total": format_size(usage.total)}
    if usage.free < _MIN_SPACE_BYTES:
        return make_failure(name, "shm_full", **arguments)
    if usage.free < _LOW_SPACE_BYTES:
        return make_warning(name, "shm_small" if usage.total < 2 * _LOW_SPACE_BYTES else "shm_full", **arguments)
    return make_pass(name, "shm", **arguments)


def check_disk(name: str, directory: str) -> CheckResult:
    """Check the nearest existing ancestor of `directory`. Read-only is only a warning: the job may write elsewhere."""
    while not os.path.exists(directory):
        directory = os.path.dirname(directory) or "."
    usage, path = os.statvfs(directory), os.path.abspath(directory)
    free_bytes = usage.f_bavail * usage.f_frsize
    if usage.f_flag & os.ST_RDONLY or not os.access(directory, os.W_OK):
        return make_warning(name, "disk_read_only", path=path)
    if not usage.f_blocks:
        return make_skip(name, "disk_size_unknown", path=path)
    if usage.f_files and not usage.f_favail:
        return make_failure(name, "disk_no_inodes", path=path)
    arguments = {"path": path, "free": format_size(free_bytes)}
    if free_bytes < _LOW_SPACE_BYTES:
        return (make_failure if free_bytes < _MIN_SPACE_BYTES else make_warning)(name, "disk_low", **arguments)
    return make_pass(name, "disk", **arguments)


def check_temporary_directory() -> CheckResult:
    """Check TMPDIR if it is set, since `tempfile.gettempdir` silently skips a directory that is full."""
    return check_disk("temp", os.environ.get("TMPDIR") or tempfile.gettempdir())


def check_open_file_limit() -> CheckResult:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit >= _MIN_OPEN_FILE_COUNT:
        return make_pass("open-files", "files", limit=soft_limit)
    can_raise = hard_limit >= _MIN_OPEN_FILE_COUNT
    return make_warning("open-files", "files_low" if can_raise else "files_capped", limit=soft_limit, most=hard_limit)


def check_locked_memory_limit(uses_infiniband: bool) -> CheckResult:
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit_bytes == resource.RLIM_INFINITY:
        return make_pass("locked-memory", "locked_unlimited")
    limit = format_size(limit_bytes) if limit_bytes >= 1 << 20 else f"{limit_bytes >> 10} KiB"
    if uses_infiniband and limit_bytes < _MIN_LOCKED_MEMORY_BYTES:
        return make_warning("locked-memory", "locked_low", limit=limit)
    return make_pass("locked-memory", "locked" if uses_infiniband else "locked_unneeded", limit=limit)
