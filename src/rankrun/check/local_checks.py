"""Runs the checks of one node concurrently, each with a timeout."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable, Mapping

from rankrun.check import all_reduce, network, resources
from rankrun.check import gpus as gpu_checks
from rankrun.check.protocol import NodeReport
from rankrun.check.service_client import CheckServiceClient
from rankrun.cluster.endpoint import is_network_endpoint
from rankrun.host import gpus, interfaces
from rankrun.host.network import create_listener
from rankrun.model.checks import CheckConfig, CheckResult, make_failure, make_pass, make_skip
from rankrun.model.spec import JobSpec, RendezvousSpec
from rankrun.script_analysis.syntax import find_syntax_error
from rankrun.services.check_interface import AllReduceResult, Backend, CudaDevices, TorchBuild
from rankrun.utils.threads import run_with_timeout

_BlockingCheck = Callable[[], CheckResult | list[CheckResult]]

_MAX_GLOO_RANK_COUNT = 8
_MIN_FREE_GPU_BYTES = 2 << 30
"""With less, the check's CUDA context and buffers might make a running job run out of memory."""

logger = logging.getLogger(__name__)


async def run_local_checks(config: CheckConfig, service: CheckServiceClient) -> NodeReport:
    timeout_seconds, nproc_per_node = config.timeout_seconds, config.nproc_per_node
    local_world_size = nproc_per_node if isinstance(nproc_per_node, int) else 1

    def start_checks(checks: Mapping[str, _BlockingCheck]) -> asyncio.Future[list[list[CheckResult]]]:
        return asyncio.gather(*(_run_blocking_check(name, check, timeout_seconds) for name, check in checks.items()))

    host_results = start_checks(_build_host_checks(config.spec, local_world_size))
    build, driver, has_device = await asyncio.gather(
        service.get_torch_build(),
        _read_driver(timeout_seconds),
        run_with_timeout(timeout_seconds, gpus.has_nvidia_device),
    )
    devices = await _list_cuda_devices(build, driver, service)
    device_count = len(devices.capabilities) if devices else 0
    gpu_count = min(device_count, nproc_per_node) if isinstance(nproc_per_node, int) else device_count
    uses_mig = any(gpu.mig_devices for gpu in gpus.get_visible_gpus(driver))
    uses_nccl = bool(device_count) and "nccl" in build.backends and not config.force_gloo and not uses_mig
    skips_nccl = uses_nccl and _is_any_gpu_full(driver, gpu_count)
    backends: list[Backend] = ["nccl"] if uses_nccl and not skips_nccl else []
    if "gloo" in build.backends:
        backends.append("gloo")
    logger.info("Usable backends: %s; GPU count: %d", backends, gpu_count)
    network_results = start_checks(_build_network_checks(config.spec.rendezvous, uses_nccl))
    gpu_results = start_checks({"gpus": lambda: gpu_checks.check_gpus(driver, timeout_seconds)})
    if backends:
        world_size = gpu_count if backends[0] == "nccl" else min(max(2, local_world_size), _MAX_GLOO_RANK_COUNT)
        all_reduce_result = await _check_local_all_reduce(service, backends[0], world_size, timeout_seconds)
    else:
        all_reduce_result = make_skip("all-reduce", "no_backend")
    results = (
        gpu_checks.check_torch_build(build, driver, timeout_seconds),
        gpu_checks.check_driver(driver, build, bool(has_device), timeout_seconds),
        gpu_checks.check_cuda(build, devices, driver, timeout_seconds),
        *(await gpu_results)[0],
        *gpu_checks.check_gpu_count(driver, None if config.force_gloo or config.spec.share_gpus else nproc_per_node),
        *([make_failure("gpu-count", "gpus_none")] if nproc_per_node == "gpu" and not device_count else []),
        *(result for check_results in (*await host_results, *await network_results) for result in check_results),
        *([make_skip("nccl", "gpus_crowded")] if skips_nccl else []),
        all_reduce_result,
    )
    return NodeReport(results, _collect_versions(build, driver, device_count), tuple(backends), gpu_count)


def _build_host_checks(spec: JobSpec, local_world_size: int) -> dict[str, _BlockingCheck]:
    log_directory = spec.logs.directory
    return {
        "script": lambda: _check_script(spec),
        "memory": lambda: resources.check_memory(local_world_size),
        "shared-memory": resources.check_shared_memory,
        "disk": lambda: resources.check_disk("disk", "."),
        "temp": resources.check_temporary_directory,
        "log-dir": lambda: (
            resources.check_disk("log-dir", log_directory) if log_directory and log_directory != "/dev/null" else []
        ),
        "open-files": resources.check_open_file_limit,
        "hostname": network.check_hostname,
    }


def _build_network_checks(rendezvous: RendezvousSpec, uses_nccl: bool) -> dict[str, _BlockingCheck]:
    is_multi_node = rendezvous.max_nodes > 1
    endpoint_host = rendezvous.host if is_multi_node and is_network_endpoint(rendezvous) else None
    return {
        "gloo-interface": lambda: network.check_gloo_interface(endpoint_host, not uses_nccl),
        "nccl-interface": lambda: network.check_nccl_interface(endpoint_host, uses_nccl),
        "infiniband": lambda: network.check_infiniband(uses_nccl and is_multi_node),
        "locked-memory": lambda: resources.check_locked_memory_limit(
            uses_nccl and bool(network.select_infiniband_ports(interfaces.read_nccl_settings()))
        ),
        "nccl-settings": network.check_nccl_settings,
    }


async def _run_blocking_check(name: str, check: _BlockingCheck, timeout_seconds: float) -> list[CheckResult]:
    """Run `check` in a thread. A timeout is a failure. An exception is a skip: sandboxes hide /proc and /sys files."""

    def run() -> list[CheckResult]:
        try:
            result = check()
        except Exception as error:
            logger.debug("Skipping the %s check", name, exc_info=True)
            return [make_skip(name, "unreadable", error=f"{type(error).__name__}: {error}")]
        return result if isinstance(result, list) else [result]

    results = await run_with_timeout(timeout_seconds, run)
    return [make_failure(name, "late", seconds=f"{timeout_seconds:g}")] if results is None else results


async def _read_driver(timeout_seconds: float) -> gpus.DriverInfo:
    driver = await run_with_timeout(timeout_seconds + 1, lambda: gpus.read_driver(timeout_seconds))
    return driver or gpus.DriverInfo(hung=True)


async def _list_cuda_devices(
    build: TorchBuild, driver: gpus.DriverInfo, service: CheckServiceClient
) -> CudaDevices | None:
    """Return None if there is no GPU to test. Without NVML, only initializing the runtime shows whether one exists."""
    if not (build.cuda or build.hip) or driver.hung:
        return None
    if build.cuda and driver.error_code != gpus.LIBRARY_NOT_FOUND:
        return await service.list_cuda_devices() if gpus.get_visible_gpus(driver) else None
    devices = await service.list_cuda_devices()
    return None if devices.error else devices


def _is_any_gpu_full(driver: gpus.DriverInfo, gpu_count: int) -> bool:
    """Return whether a GPU that an all-reduce on `gpu_count` GPUs may use has too little free memory."""
    candidates = gpus.get_visible_gpus(driver)[:gpu_count] if gpus.is_device_order_known(driver) else driver.gpus
    return any(gpu.free < min(_MIN_FREE_GPU_BYTES, gpu.total // 2) for gpu in candidates)


async def _check_local_all_reduce(
    service: CheckServiceClient, backend: Backend, world_size: int, timeout_seconds: float
) -> CheckResult:
    async def run_all_reduce(override_index: int) -> AllReduceResult:
        with create_listener("127.0.0.1", 0) as listener:
            group = all_reduce.AllReduceGroup(backend, world_size, tuple(range(world_size)), listener.getsockname())
            return await service.run_all_reduce(group, listener, all_reduce.NCCL_OVERRIDES[override_index])

    try:
        result = await run_all_reduce(0)
    except OSError as error:  # the loopback interface is down
        result = AllReduceResult(stage="store", error=f"127.0.0.1: {error.strerror}")
    current_settings = await run_with_timeout(timeout_seconds, interfaces.read_nccl_settings) or {}
    workaround = await all_reduce.find_nccl_workaround(backend, result, run_all_reduce, current_settings)
    return all_reduce.evaluate_all_reduce("all-reduce", backend, world_size, result, workaround, timeout_seconds)


def _check_script(spec: JobSpec) -> list[CheckResult]:
    if not spec.script or spec.no_python or "$" in spec.script:
        return []
    if (diagnosis := find_syntax_error(spec)) and diagnosis.location:
        location = f"{diagnosis.location.file}:{diagnosis.location.line}"
        return [make_failure("script", "script_syntax", place=location, error=diagnosis.arguments["error"])]
    if spec.as_module:
        return []
    if not os.path.exists(spec.script):
        return [make_failure("script", "script_missing", path=spec.script)]
    return [make_pass("script", "script", path=spec.script)]


def _collect_versions(build: TorchBuild, driver: gpus.DriverInfo, device_count: int) -> dict[str, str]:
    models = ", ".join(sorted({gpu.name for gpu in gpus.get_visible_gpus(driver) if not gpu.error}))
    versions = {
        "Python": sys.version.split()[0],
        "torch": build.version,
        "CUDA": build.cuda or build.hip,
        "NCCL": build.nccl,
        "NVIDIA driver": driver.version,
        "GPU": f"{device_count} × {models or 'GPU'}" if device_count else "",
    }
    return {component: version or "-" for component, version in versions.items()}
