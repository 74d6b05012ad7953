"""Checks the torch build, the NVIDIA driver, the CUDA runtime and each GPU."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence

import psutil

from rankrun.check.service_client import MIN_IMPORT_TIMEOUT_SECONDS
from rankrun.host import gpus
from rankrun.host.gpus import DriverInfo, Gpu, GpuProcessInfo
from rankrun.model.checks import CheckResult, make_failure, make_pass, make_skip, make_warning
from rankrun.model.diagnoses import MessageArgument
from rankrun.services.check_interface import CudaDevices, TorchBuild
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.formatting import format_size

_MAX_LISTED_PROCESS_COUNT = 3
_MAX_IDLE_MEMORY_RATIO = 0.1
"""The driver reserves up to about 3% of an idle GPU's memory, and a desktop uses slightly more."""

logger = logging.getLogger(__name__)


def check_torch_build(build: TorchBuild, driver: DriverInfo, timeout_seconds: float) -> CheckResult:
    if not build.version:
        if build.error:
            return make_failure("torch", "torch_broken", python=sys.executable, error=build.error)
        return make_failure("torch", "torch_hung", seconds=f"{max(MIN_IMPORT_TIMEOUT_SECONDS, timeout_seconds):g}")
    if not build.backends:
        return make_failure("torch", "torch_no_backend", version=build.version)
    if gpus.get_visible_gpus(driver) and not build.cuda:
        return make_warning("torch", "torch_cannot_use_gpus", version=build.version)
    backends = ", ".join(f"nccl {build.nccl}" if name == "nccl" else name for name in build.backends)
    return make_pass("torch", "torch", version=build.version, python=sys.version.split()[0], backends=backends)


def check_driver(driver: DriverInfo, build: TorchBuild, has_device: bool, timeout_seconds: float) -> CheckResult:
    if driver.hung and not driver.version:
        return make_failure("driver", "driver_hung", seconds=f"{timeout_seconds:g}")
    if driver.error_code in (gpus.LIBRARY_NOT_FOUND, gpus.DRIVER_NOT_LOADED):
        # Not a failure: a CPU node may share an image with GPU nodes, and a container may have no GPU on purpose.
        if has_device and build.cuda:
            return make_warning("driver", "driver_missing", error=driver.error)
        return make_skip("driver", "no_driver")
    if driver.error:
        case = "driver_mismatch" if driver.error_code == gpus.VERSION_MISMATCH else "driver_error"
        return make_failure("driver", case, error=driver.error)
    return make_pass("driver", "driver", version=driver.version, cuda=_format_cuda_version(driver), count=driver.count)


def check_cuda(
    build: TorchBuild, devices: CudaDevices | None, driver: DriverInfo, timeout_seconds: float
) -> CheckResult:
    """Check that CUDA initialized, and that torch has kernels for each GPU.

    Versions are compared only after an error, since a compatibility package lets an old driver run a newer runtime.
    """
    runtime = build.cuda or build.hip
    if devices is None:
        return make_skip("cuda", "no_cuda" if build.version and not runtime else "no_gpu")
    if devices.error and build.cuda and 0 < driver.cuda // 1000 < int(build.cuda.partition(".")[0]):
        max_version = _format_cuda_version(driver)
        return make_failure("cuda", "cuda_too_new", runtime=runtime, version=driver.version, cuda=max_version)
    if devices.error:
        return make_failure("cuda", "cuda_error", error=devices.error)
    if not devices.completed:
        return make_failure("cuda", "cuda_hung", seconds=f"{timeout_seconds:g}")
    architectures = " ".join(devices.architectures)
    for major, minor in devices.capabilities if build.cuda and architectures else ():
        if not supports_capability(devices.architectures, (major, minor)):
            return make_failure("cuda", "cuda_architecture", needed=f"sm_{major}{minor}", built=architectures)
    return make_pass("cuda", "cuda", runtime=runtime, count=len(devices.capabilities))


def supports_capability(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """Return whether code compiled for any of `architectures` runs on a GPU of compute `capability`.

    Machine code (sm_) runs on later GPUs of the same major version, and PTX (compute_) on all later GPUs.
    A target with the suffix `a` runs only on its exact capability.
    """
    for match in filter(None, (re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name) for name in architectures)):
        target, suffix = (int(match[2]), int(match[3])), match[4]
        is_portable = match[1] == "compute" and not suffix
        is_forward_compatible = suffix != "a" and (is_portable or target[0] == capability[0])
        if target == capability or (target < capability and is_forward_compatible):
            return True
    return False


def check_gpus(driver: DriverInfo, timeout_seconds: float) -> list[CheckResult]:
    """Check each GPU that may be visible to the job."""
    if gpus.is_device_order_known(driver):
        visible_gpus = gpus.get_visible_gpus(driver)
    else:
        visible_gpus = [gpu for gpu in driver.gpus if not gpu.forbidden]
    results = [_check_gpu(gpu) for gpu in dict.fromkeys(visible_gpus)]
    if driver.hung and len(driver.gpus) < driver.count:
        results.append(make_failure(f"gpu-{len(driver.gpus)}", "gpu_hung", seconds=f"{timeout_seconds:g}"))
    return results


def check_gpu_count(driver: DriverInfo, nproc_per_node: int | str | None) -> Iterator[CheckResult]:
    """Warn if CUDA_VISIBLE_DEVICES has invalid entries, or if fewer than `nproc_per_node` GPUs are visible."""
    visible_count, setting = len(gpus.get_visible_gpus(driver)), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if driver.hung:
        return
    if driver.count and setting.strip() not in ("", "-1") and visible_count < len(setting.strip(", ").split(",")):
        yield make_warning("gpu-count", "gpus_misnamed", setting=setting, gpus=visible_count, count=driver.count)
    elif isinstance(nproc_per_node, int) and 0 < visible_count < nproc_per_node:
        yield make_warning("gpu-count", "gpus_too_few", gpus=visible_count, count=nproc_per_node)


def _format_cuda_version(driver: DriverInfo) -> str:
    return f"{driver.cuda // 1000}.{driver.cuda % 1000 // 10}" if driver.cuda else "?"


def _check_gpu(gpu: Gpu) -> CheckResult:
    name = f"gpu-{gpu.index}"
    arguments: dict[str, MessageArgument] = {
        "index": gpu.index,
        "model": gpu.name,
        "free": format_size(gpu.free),
        "total": format_size(gpu.total),
    }
    if gpu.error:
        return make_failure(name, "gpu_error", error=gpu.error)
    if gpu.repair_failed:
        return make_failure(name, "gpu_worn_out", **arguments)
    if gpu.prohibited:
        return make_failure(name, "gpu_prohibited", **arguments)
    if gpu.mig_devices == ():
        return make_failure(name, "gpu_mig_empty", **arguments)
    if gpu.uncorrected:
        return make_warning(name, "gpu_ecc", **arguments, count=gpu.uncorrected)
    if gpu.repair_pending:
        return make_warning(name, "gpu_repair_pending", **arguments)
    if gpu.mig_devices:
        return make_pass(name, "gpu_mig", **arguments, count=len(gpu.mig_devices))
    if not gpu.total:
        return make_pass(name, "gpu_memory_unknown", **arguments)
    if gpu.free >= gpu.total * (1 - _MAX_IDLE_MEMORY_RATIO):
        return make_pass(name, "gpu" if gpu.uncorrected is None else "gpu_with_ecc", **arguments)
    if processes := sorted(gpu.processes, key=lambda process: -(process.memory or 0))[:_MAX_LISTED_PROCESS_COUNT]:
        return make_warning(name, "gpu_occupied", **arguments, occupants=", ".join(map(_describe_process, processes)))
    return make_warning(name, "gpu_occupied_unseen", **arguments)


def _describe_process(gpu_process: GpuProcessInfo) -> str:
    details = [format_size(gpu_process.memory)] if gpu_process.memory else []
    # NVML reports host PIDs. In a container the same PID may be an unrelated process, which has no GPU mapped.
    with log_and_suppress(logger, f"inspect GPU process {gpu_process.pid}", psutil.Error, OSError):
        process = psutil.Process(gpu_process.pid)
        if any(mapping.path.startswith("/dev/nvidia") for mapping in process.memory_maps()):
            details.insert(0, f"{process.username()}: {process.name()}")
    return f"pid {gpu_process.pid} ({', '.join(details)})" if details else f"pid {gpu_process.pid}"
