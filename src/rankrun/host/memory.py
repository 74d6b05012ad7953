"""Reads this process's memory limit, the usage under that limit, and the kernel's OOM kill counters."""

import logging
import mmap
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from rankrun.host.kernel_files import read_kernel_file
from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)

PROC = Path("/proc")

# Each pair is the file's name in cgroup v2 and in cgroup v1.
_OOM_KILL_FILES = ("memory.events", "memory.oom_control")
_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")
_USAGE_FILES = ("memory.current", "memory.usage_in_bytes")


class OomKillCounts(NamedTuple):
    """A count is None if the kernel does not expose it."""

    cgroup: int | None
    host: int | None


class MemoryLimit(NamedTuple):
    size_bytes: int
    cgroup: Path | None
    """None if the limit is the host's physical memory."""

    def read_usage(self) -> int:
        """Return the usage in bytes, excluding the reclaimable page cache."""
        if self.cgroup is None:
            return self.size_bytes - psutil.virtual_memory().available
        stats = dict(
            re.findall(r"^(\w*active_file) (\d+)", read_kernel_file(self.cgroup / "memory.stat"), re.MULTILINE)
        )
        cached = sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file"))
        return max(0, next(_read_integers(self.cgroup, _USAGE_FILES), 0) - cached)


class MemoryInfo:
    def __init__(self) -> None:
        self._cgroups = _find_cgroup_directories()

    def read_oom_kills(self) -> OomKillCounts:
        counts = (_read_field(cgroup / name, "oom_kill") for cgroup in self._cgroups for name in _OOM_KILL_FILES)
        return OomKillCounts(
            next((count for count in counts if count is not None), None), _read_field(PROC / "vmstat", "oom_kill")
        )

    def read_limit_bytes(self) -> int:
        return self.find_tightest_limit().size_bytes

    def find_tightest_limit(self) -> MemoryLimit:
        """Return the lowest limit among this cgroup, its ancestors and the host's physical memory."""
        limits = [
            MemoryLimit(size, cgroup) for cgroup in self._cgroups for size in _read_integers(cgroup, _LIMIT_FILES)
        ]
        return min([MemoryLimit(psutil.virtual_memory().total, None), *limits], key=lambda limit: limit.size_bytes)


def read_resident_bytes(pid: int) -> int:
    """Return the RSS, or 0 if the process has exited. Unlike smaps, statm takes no lock that could block it."""
    page_counts = read_kernel_file(Path(f"/proc/{pid}/statm")).split()
    return int(page_counts[1]) * mmap.PAGESIZE if page_counts else 0


def read_peak_bytes(pid: int) -> int:
    """Return the peak RSS, or 0 if the process has exited."""
    return (_read_field(Path(f"/proc/{pid}/status"), "VmHWM:") or 0) * 1024


def _find_cgroup_directories() -> list[Path]:
    """Return this process's memory cgroup and its ancestors, innermost first.

    v1 takes precedence: a hybrid host also mounts v2, but keeps the memory controller in v1.
    """
    lines = read_kernel_file(PROC / "self/cgroup").splitlines()
    entries = [line.split(":", 2) for line in lines if line.count(":") >= 2]
    v1_path = next((path for _, controllers, path in entries if "memory" in controllers.split(",")), None)
    cgroup_path = v1_path or next((path for hierarchy_id, _, path in entries if hierarchy_id == "0"), None)
    if not cgroup_path:
        return []
    for line in read_kernel_file(PROC / "self/mountinfo").splitlines():
        with log_and_suppress(logger, f"locate cgroup {cgroup_path} in a mountinfo entry", ValueError):
            mount_fields, filesystem_fields = (part.split() for part in line.split(" - "))
            filesystem, options = filesystem_fields[0], filesystem_fields[-1].split(",")
            if (filesystem == "cgroup" and "memory" in options) if v1_path else filesystem == "cgroup2":
                # In a container, the root of the mount is the container's cgroup.
                mount_root, mount_point = map(_unescape_mount_path, mount_fields[3:5])
                relative_path = PurePosixPath(cgroup_path).relative_to(mount_root)
                return [Path(mount_point, path) for path in (relative_path, *relative_path.parents)]
    return []


def _unescape_mount_path(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_integers(directory: Path, file_names: tuple[str, ...]) -> Iterator[int]:
    return (int(text) for name in file_names if (text := read_kernel_file(directory / name).strip()).isdigit())


def _read_field(path: Path, name: str) -> int | None:
    match = re.search(rf"^{name}\s+(\d+)", read_kernel_file(path), re.MULTILINE)
    return int(match[1]) if match else None
