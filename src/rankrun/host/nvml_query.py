"""A script that queries NVML and prints one JSON line for the driver, then one for each GPU.

A faulty driver can block any NVML call forever, so the calls run in a subprocess that the caller can abandon.
"""

import json
import signal
import sys
from collections.abc import Callable
from typing import Any

import pynvml as nvml

_FATAL_ERRORS = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED, nvml.NVML_ERROR_INSUFFICIENT_POWER)
"""A healthy GPU can return any other error: a consumer card, a virtual GPU, or the parent of MIG devices."""


def main() -> None:
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
        version, cuda = nvml.nvmlSystemGetDriverVersion(), _query_optional(nvml.nvmlSystemGetCudaDriverVersion)
    except nvml.NVMLError as error:
        _print_record(error=str(error), error_code=error.value)
        return
    _print_record(version=version, cuda=cuda, count=count)
    for index in range(count):
        try:
            _print_record(index=index, **_query_gpu(nvml.nvmlDeviceGetHandleByIndex(index)))
        except nvml.NVMLError as error:
            _print_record(index=index, error=str(error), forbidden=error.value == nvml.NVML_ERROR_NO_PERMISSION)


def _query_gpu(gpu: Any) -> dict[str, Any]:
    """Return the fields of `gpus.Gpu` for the NVML handle `gpu`."""
    memory = _query_optional(nvml.nvmlDeviceGetMemoryInfo, gpu)
    _, _, remap_pending, remap_failed = _query_optional(nvml.nvmlDeviceGetRemappedRows, gpu) or (0, 0, 0, 0)
    processes = _query_optional(nvml.nvmlDeviceGetComputeRunningProcesses, gpu) or ()
    ecc_counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    return {
        "uuid": nvml.nvmlDeviceGetUUID(gpu),
        "name": _query_optional(nvml.nvmlDeviceGetName, gpu),
        "capability": _query_optional(nvml.nvmlDeviceGetCudaComputeCapability, gpu),
        "total": memory and memory.total,
        "free": memory and memory.free,
        "processes": [{"pid": process.pid, "memory": process.usedGpuMemory} for process in processes],
        "uncorrected": _query_optional(nvml.nvmlDeviceGetTotalEccErrors, gpu, *ecc_counter),
        "repair_pending": bool(remap_pending or _query_optional(nvml.nvmlDeviceGetRetiredPagesPendingStatus, gpu)),
        "repair_failed": bool(remap_failed),
        "prohibited": _query_optional(nvml.nvmlDeviceGetComputeMode, gpu) == nvml.NVML_COMPUTEMODE_PROHIBITED,
        "mig_devices": _list_mig_uuids(gpu),
    }


def _list_mig_uuids(gpu: Any) -> list[str] | None:
    if (_query_optional(nvml.nvmlDeviceGetMigMode, gpu) or [None])[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return None
    max_count = _query_optional(nvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0
    handles = [_query_optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index) for index in range(max_count)]
    return [nvml.nvmlDeviceGetUUID(handle) for handle in handles if handle is not None]


def _query_optional(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or None if the GPU does not support that query."""
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value in _FATAL_ERRORS:
            raise
        return None


def _print_record(**fields: Any) -> None:
    # The old `pynvml` distribution has the same module name, and returns strings as bytes.
    record = {name: value for name, value in fields.items() if value is not None}
    print(json.dumps(record, default=bytes.decode), flush=True)


if __name__ == "__main__":
    signal.alarm(int(sys.argv[1]))  # The parent may exit without killing this process.
    main()
