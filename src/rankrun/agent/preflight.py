"""The checks of every launch, made while the fork server imports torch. Only a certain failure blocks the launch."""

import ast
import logging
import os
import shutil
import warnings
from collections.abc import Iterator

import psutil

from rankrun.host import gpus
from rankrun.model.attempts import AttemptResult
from rankrun.model.diagnoses import Diagnosis, Evidence, Message
from rankrun.model.spec import JobSpec
from rankrun.monitor.host_evidence import add_path_fixes
from rankrun.script_analysis.resource_usage import ResourceUsage, analyze_resource_usage
from rankrun.script_analysis.syntax import find_syntax_error, read_entry_source
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.formatting import format_size
from rankrun.utils.threads import run_with_timeout

SHARED_MEMORY = "/dev/shm"

_DRIVER_TIMEOUT_SECONDS = 5.0
_LOW_SHARED_MEMORY_BYTES = 128 << 20
_PREFETCH_FACTOR = 2
"""DataLoader's default number of batches per worker process."""
_SMALL_BATCH_BYTES = 4 << 20

logger = logging.getLogger(__name__)


def check_script(spec: JobSpec) -> AttemptResult | None:
    """Return a failure if the script does not exist or cannot be compiled."""
    is_on_path = spec.no_python and not spec.run_path and shutil.which(spec.script)
    if not (spec.as_module or "$" in spec.script or os.path.exists(spec.script) or is_on_path):
        evidence = (Evidence(f"No such file or directory: {spec.script!r}"),)
        missing = Diagnosis(
            "missing-file", "entry-script", "certain", evidence=evidence, arguments={"path": spec.script}
        )
        return AttemptResult("failed", add_path_fixes(missing, spec.script, os.getcwd(), spec.script), 2)
    diagnosis = find_syntax_error(spec)
    return AttemptResult("failed", diagnosis, 1) if diagnosis else None


async def collect_warnings(spec: JobSpec, local_world_size: int, gpus_are_shared: bool = False) -> list[Message]:
    """Check /dev/shm and the GPUs. This can take seconds, so the launch should not wait for it."""
    messages = _generate_warnings(spec, local_world_size, gpus_are_shared)
    return await run_with_timeout(2 * _DRIVER_TIMEOUT_SECONDS, lambda: list(messages)) or []


def _generate_warnings(spec: JobSpec, local_world_size: int, gpus_are_shared: bool) -> Iterator[Message]:
    free_bytes = _LOW_SHARED_MEMORY_BYTES + 1
    with log_and_suppress(logger, f"read the size of {SHARED_MEMORY}", OSError):
        disk_usage = shutil.disk_usage(SHARED_MEMORY)
        free_bytes = disk_usage.free if disk_usage.total else free_bytes  # a tmpfs without a limit has size 0
    if free_bytes > _LOW_SHARED_MEMORY_BYTES and not gpus.has_driver():
        return
    usage = _analyze_script(spec)
    batch_count = local_world_size * usage.loader_worker_count * _PREFETCH_FACTOR
    if batch_count and free_bytes <= min(_LOW_SHARED_MEMORY_BYTES, batch_count * _SMALL_BATCH_BYTES):
        yield Message("preflight_shared_memory", {"free": format_size(free_bytes), "batches": batch_count})
    if (usage.uses_gpu_per_rank or spec.nproc_per_node == "gpu") and gpus.has_driver():
        driver = gpus.read_driver(_DRIVER_TIMEOUT_SECONDS)
        yield from _generate_gpu_warnings(driver, local_world_size, gpus_are_shared or spec.backend == "gloo")


def _generate_gpu_warnings(driver: gpus.DriverInfo, local_world_size: int, gpus_are_shared: bool) -> Iterator[Message]:
    visible_gpus = gpus.get_visible_gpus(driver)
    if not driver.is_available or any(gpu.mig_devices is not None for gpu in visible_gpus):
        return
    # With no visible GPU, the user has chosen the CPU.
    if 0 < len(visible_gpus) < local_world_size and not gpus_are_shared:
        yield Message("preflight_too_few_gpus", {"count": local_world_size, "gpus": len(visible_gpus)})
    job_pids = {process.pid for process in psutil.Process().children(recursive=True)}
    are_used_gpus_known = gpus.is_device_order_known(driver) or local_world_size >= len(visible_gpus)
    used_gpus = visible_gpus[:local_world_size] if are_used_gpus_known else []
    full_gpus = [gpu for gpu in used_gpus if gpu.is_memory_full and not job_pids & {item.pid for item in gpu.processes}]
    if full_gpus:
        indexes, free_bytes = ", ".join(str(gpu.index) for gpu in full_gpus), min(gpu.free for gpu in full_gpus)
        yield Message("preflight_gpu_filled", {"gpus": indexes, "free": format_size(free_bytes)})


def _analyze_script(spec: JobSpec) -> ResourceUsage:
    script = read_entry_source(spec)
    errors = (SyntaxError, ValueError, RecursionError, MemoryError)
    with log_and_suppress(logger, "parse the script", *errors), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return analyze_resource_usage(ast.parse(script[1] if script else b""), spec.arguments)
    return ResourceUsage()
