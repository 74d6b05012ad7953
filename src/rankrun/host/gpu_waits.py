"""Finds the threads that are busy-waiting inside the GPU's driver or inside NCCL.

Such a wait uses a whole core and has no Python frame of its own, so only the native code tells it from computation.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from rankrun.host.kernel_files import read_kernel_file

PROBE_TIMEOUT_SECONDS = 3.0

_PROBE_SCRIPT = os.path.join(os.path.dirname(__file__), "thread_probe.py")
_GPU_LIBRARY = re.compile(r"lib(cuda|cudart|nccl|amdhip64|hsa-runtime64|rccl)[.-]")
_MIN_SAMPLE_FRACTION = 0.7
_MAX_THREAD_COUNT = 32
_AUTOGRAD_THREAD_PREFIX = "pt_autograd"


class GpuWaits(NamedTuple):
    thread_ids: frozenset[int]
    blocks_script: bool
    """One of them is the main thread, or the autograd thread that a backward pass waits for."""


def find_gpu_waits(pid: int) -> GpuWaits:
    """Sample the running threads of `pid`. Raises if ptrace is denied."""
    running_names = {}
    for directory in Path(f"/proc/{pid}/task").iterdir():
        name, _, fields = read_kernel_file(directory / "stat").partition("(")[2].rpartition(") ")
        if fields.startswith("R") and not name.startswith("NCCL"):
            running_names[int(directory.name)] = name
    if not running_names:
        return GpuWaits(frozenset(), False)
    argv = [sys.executable, "-I", "-S", _PROBE_SCRIPT, *map(str, (pid, *sorted(running_names)[:_MAX_THREAD_COUNT]))]
    result = subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, timeout=PROBE_TIMEOUT_SECONDS)
    if not result.stdout:
        raise RuntimeError(f"the thread probe failed: {result.stderr.decode(errors='replace')[-200:]}")
    thread_ids = frozenset(
        int(thread_id)
        for thread_id, counts in json.loads(result.stdout).items()
        if sum(count for name, count in counts.items() if _GPU_LIBRARY.match(name))
        >= _MIN_SAMPLE_FRACTION * sum(counts.values())
    )
    is_in_autograd = any(running_names[thread_id].startswith(_AUTOGRAD_THREAD_PREFIX) for thread_id in thread_ids)
    return GpuWaits(thread_ids, pid in thread_ids or is_in_autograd)
