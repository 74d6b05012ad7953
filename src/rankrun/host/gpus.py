"""Queries this host's GPUs, without importing torch or initializing CUDA in this process."""

import logging
import math
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rankrun.host.kernel_files import read_kernel_file
from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)

DRIVER_PATHS = ("/dev/nvidiactl", "/proc/driver/nvidia/version", "/dev/dxg")
"""/dev/dxg is the GPU device under WSL."""
PCI_DEVICES = Path("/sys/bus/pci/devices")
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
"""ROCm's CPUs and GPUs."""
RENDER_DEVICES = Path("/dev/dri")
DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, VERSION_MISMATCH = 9, 12, 18
"""Values of `nvmlReturn_t`."""

_QUERY_SCRIPT = os.path.join(os.path.dirname(__file__), "nvml_query.py")
_COUNT_CUDA_DEVICES = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
_FULL_MEMORY_FRACTION = 0.9
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CONTROLLER_CLASS = "0x03"


class GpuProcessInfo(Struct, frozen=True):
    pid: int
    """In the host's PID namespace, which differs from a container's."""
    memory: int | None


class Gpu(Struct, frozen=True):
    index: int
    """The index that nvidia-smi shows."""
    uuid: str = ""
    name: str = "GPU"
    capability: tuple[int, int] | None = None
    total: int = 0
    """Memory in bytes; 0 if the GPU does not report it."""
    free: int = 0
    processes: tuple[GpuProcessInfo, ...] = ()
    uncorrected: int | None = None
    """The number of uncorrected ECC errors since the driver was loaded; None without ECC."""
    repair_pending: bool = False
    repair_failed: bool = False
    prohibited: bool = False
    mig_devices: tuple[str, ...] | None = None
    """The UUIDs of its MIG devices; None unless MIG is enabled."""
    error: str = ""
    forbidden: bool = False
    """The GPU belongs to another job's cgroup, so CUDA does not enumerate it."""

    @property
    def is_memory_full(self) -> bool:
        return self.free < self.total * (1 - _FULL_MEMORY_FRACTION)


class DriverInfo(Struct, frozen=True):
    version: str = ""
    cuda: int = 0
    """The newest supported CUDA version: 12040 is 12.4."""
    count: int = 0
    gpus: tuple[Gpu, ...] = ()
    """Has fewer than `count` entries if the query for the next GPU hung."""
    error: str = ""
    error_code: int | None = None
    hung: bool = False

    @property
    def is_available(self) -> bool:
        return not self.hung and not self.error


class ProcessGpuUsage(NamedTuple):
    gpu: int
    memory: int | None


class VisibleGpus(NamedTuple):
    gpu_count: int = 0
    can_share_with_nccl: bool = False
    """False for ROCm and for MIG devices."""


def has_driver() -> bool:
    return any(map(os.path.exists, DRIVER_PATHS))


def has_nvidia_device() -> bool:
    """Return whether an NVIDIA display controller is on the PCI bus, with or without a driver."""
    return any(
        read_kernel_file(device / "vendor").strip() == _NVIDIA_VENDOR_ID
        and read_kernel_file(device / "class").startswith(_DISPLAY_CONTROLLER_CLASS)
        for device in PCI_DEVICES.glob("*")
    )


def read_driver(timeout_seconds: float) -> DriverInfo:
    """Query NVML in a subprocess, blocking for at most `timeout_seconds`."""
    argv = [sys.executable, _QUERY_SCRIPT, str(math.ceil(timeout_seconds) + 1)]
    process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        (stdout, stderr), hung = process.communicate(timeout=timeout_seconds), False
    except subprocess.TimeoutExpired as timeout:
        logger.info("Killing the NVML query (PID %d) after %g s", process.pid, timeout_seconds)
        process.kill()  # No wait(): a process that is blocked in a hung driver does not exit on SIGKILL.
        stdout, stderr, hung = timeout.output or b"", b"", True
    lines = [line for line in stdout.split(b"\n")[:-1] if line.startswith(b"{")]
    driver = msgspec.json.decode(lines[0], type=DriverInfo) if lines else DriverInfo()
    gpus = tuple(msgspec.json.decode(line, type=Gpu) for line in lines[1:])
    if not hung and (not lines or len(gpus) < driver.count):
        last_error_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        driver = replace(driver, error=last_error_line or "the NVML query process exited unexpectedly")
    if driver.error:
        logger.debug("Failed to query NVML: %s", driver.error)
    return replace(driver, gpus=gpus, hung=hung)


def get_visible_gpus(driver: DriverInfo, environment: Mapping[str, str] = os.environ) -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES selects, in its order. A GPU appears once per selected MIG device.

    As in CUDA, an invalid entry ends the list, and a duplicate entry makes it empty.
    """
    gpus = [gpu for gpu in driver.gpus if not gpu.forbidden]
    if (visible_devices := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    selected: dict[tuple[int, str], Gpu] = {}
    for entry in map(str.strip, visible_devices.split(",")):
        if len(matches := _match_device_entry(entry, gpus)) != 1:
            break
        key = matches[0].index, entry if entry.startswith("MIG-") else ""
        if key in selected:
            return []
        selected[key] = matches[0]
    return list(selected.values())


def is_device_order_known(driver: DriverInfo, environment: Mapping[str, str] = os.environ) -> bool:
    """Return whether CUDA's device order follows from NVML's, which is by PCI bus ID. CUDA's default is by speed."""
    return (
        len({gpu.name for gpu in driver.gpus if not gpu.error}) <= 1
        or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or environment.get("CUDA_VISIBLE_DEVICES", "").startswith(("GPU-", "MIG-"))
    )


def detect_visible_gpus(timeout_seconds: float) -> VisibleGpus:
    """Count the GPUs that a worker can use. Blocks for at most twice `timeout_seconds`."""
    driver = read_driver(timeout_seconds) if has_driver() else None
    if driver and driver.hung:
        return VisibleGpus()
    if driver and driver.is_available:
        gpus = get_visible_gpus(driver)
        return VisibleGpus(len(gpus), bool(gpus) and all(gpu.mig_devices is None for gpu in gpus))
    if cuda_device_count := _count_cuda_devices(timeout_seconds):
        return VisibleGpus(cuda_device_count, can_share_with_nccl=True)
    return VisibleGpus(count_rocm_gpus())


def count_rocm_gpus(environment: Mapping[str, str] = os.environ) -> int:
    """ROCR_VISIBLE_DEVICES selects among the accessible GPUs, and HIP_VISIBLE_DEVICES among the result."""
    uuids = []
    for node in sorted(KFD_NODES.glob("[0-9]*"), key=lambda node: int(node.name)):
        properties = dict(re.findall(r"^(\w+) (\d+)$", read_kernel_file(node / "properties"), re.MULTILINE))
        # A container lists all of the host's GPUs, but has render devices only for its own.
        render_device = RENDER_DEVICES / f"renderD{properties.get('drm_render_minor')}"
        if int(properties.get("simd_count", 0)) and os.access(render_device, os.R_OK | os.W_OK):
            uuids.append(f"GPU-{int(properties.get('unique_id', 0)):016x}")
    uuids = _select_rocm_gpus(uuids, environment.get("ROCR_VISIBLE_DEVICES"))
    hip_devices = environment.get("HIP_VISIBLE_DEVICES", environment.get("CUDA_VISIBLE_DEVICES"))
    return len(_select_rocm_gpus(uuids, hip_devices))


def has_geforce_gpu(timeout_seconds: float) -> bool:
    return has_driver() and any("GeForce" in gpu.name for gpu in get_visible_gpus(read_driver(timeout_seconds)))


def read_usage_by_pid(timeout_seconds: float = 3) -> dict[int, list[ProcessGpuUsage]]:
    """Return each process's memory usage per GPU. Blocks, but spawns no process on a host without a driver."""
    usage_by_pid: dict[int, list[ProcessGpuUsage]] = {}
    for gpu in read_driver(timeout_seconds).gpus if has_driver() else ():
        for process in gpu.processes:
            usage_by_pid.setdefault(process.pid, []).append(ProcessGpuUsage(gpu.index, process.memory))
    return usage_by_pid


def _count_cuda_devices(timeout_seconds: float) -> int:
    """Query the CUDA driver in a subprocess, for hosts where CUDA works and NVML does not."""
    with log_and_suppress(logger, "count the CUDA devices", OSError, ValueError, subprocess.TimeoutExpired):
        argv = [sys.executable, "-I", "-S", "-c", _COUNT_CUDA_DEVICES]
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_seconds)
        if result.returncode == 0:
            return int(result.stdout)
        logger.debug("Failed to query the CUDA driver: %r", result.stderr.strip().rpartition(b"\n")[2])
    return 0


def _select_rocm_gpus(uuids: list[str], visible_devices: str | None) -> list[str]:
    """`visible_devices` lists indexes and UUID prefixes. An invalid or duplicate entry ends the list."""
    if visible_devices is None:
        return uuids
    indexes: list[int] = []
    for entry in map(str.strip, visible_devices.split(",")):
        matches = [
            index
            for index, uuid in enumerate(uuids)
            if entry == str(index) or (entry.startswith("GPU-") and uuid.lower().startswith(entry.lower()))
        ]
        if len(matches) != 1 or matches[0] in indexes:
            break
        indexes += matches
    return [uuids[index] for index in indexes]


def _match_device_entry(entry: str, gpus: list[Gpu]) -> list[Gpu]:
    if entry.startswith("MIG-GPU-"):  # the format of drivers before R470: MIG-GPU-uuid/instance/instance
        return [gpu for gpu in gpus if gpu.mig_devices and gpu.uuid.startswith(entry[4:].partition("/")[0])]
    if entry.startswith("MIG-"):
        return [gpu for gpu in gpus for uuid in gpu.mig_devices or () if uuid.startswith(entry)]
    if entry.startswith("GPU-"):
        return [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
    index = re.match(r"\+?[0-9]{1,9}", entry)  # CUDA parses it like strtoul: "1gpu" is 1
    return gpus[int(index[0]) :][:1] if index else []
