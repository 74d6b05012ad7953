"""Fake GPUs, configured by the JSON in FAKE_GPUS, for every process that has this directory on its PYTHONPATH.

The real nvidia-ml-py calls `FakeNvml` instead of the driver's library.
The real torch runs "CUDA" on the CPU, and "NCCL" on gloo.
"""

import ctypes
import json
import os
import sys
import threading

SUCCESS, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE = 0, 3, 6, 7
CONFIG = json.loads(os.environ["FAKE_GPUS"])
MIG_ID_STRIDE = 1000
"""A device id is gpu_index + MIG_ID_STRIDE * (mig_index + 1) for a MIG device, and gpu_index otherwise."""


def write_outputs(pointers, *values):
    for pointer, value in zip(pointers, values, strict=True):
        pointer._obj.value = value


def simulate_reply(config, function_name):
    """Return the code that `config["replies"]` specifies for `function_name`, or simulate its "hang" or "crash"."""
    reply = config.get("replies", {}).get(function_name, SUCCESS)
    if reply == "hang":
        threading.Event().wait()
    if reply == "crash":
        os.abort()
    return reply


class FakeNvml:
    def __getattr__(self, name):
        function_name = name.removeprefix("nvml").partition("_v")[0]
        if function_name not in vars(FakeNvml):
            raise AttributeError(name)

        def call_function(*arguments):
            config = CONFIG
            if function_name.startswith("DeviceGet") and function_name != "DeviceGetCount":
                first, *rest = arguments
                device_id = (
                    first.value
                    if function_name == "DeviceGetHandleByIndex"
                    else ctypes.cast(first, ctypes.c_void_p).value - 1
                )
                config = CONFIG["gpus"][device_id % MIG_ID_STRIDE]
                arguments = ({**config, "device_id": device_id}, *rest)
            return simulate_reply(config, function_name) or getattr(self, function_name)(*arguments) or SUCCESS

        return call_function

    def InitWithFlags(self, flags):
        return SUCCESS

    def SystemGetDriverVersion(self, text, size):
        text.value = b"550.54.15"

    def SystemGetCudaDriverVersion(self, *pointers):
        write_outputs(pointers, 12040)

    def DeviceGetCount(self, *pointers):
        write_outputs(pointers, len(CONFIG["gpus"]))

    def DeviceGetHandleByIndex(self, gpu, handle):
        ctypes.c_void_p.from_buffer(handle._obj).value = gpu["device_id"] + 1

    def DeviceGetUUID(self, gpu, text, size):
        mig_number, index = divmod(gpu["device_id"], MIG_ID_STRIDE)
        text.value = (f"MIG-{index}{mig_number}ee" if mig_number else f"GPU-a{index}ff").encode()

    def DeviceGetName(self, gpu, text, size):
        text.value = gpu.get("name", "NVIDIA A100").encode()

    def DeviceGetCudaComputeCapability(self, gpu, *pointers):
        write_outputs(pointers, *gpu.get("capability", (8, 0)))

    def DeviceGetMemoryInfo(self, gpu, memory):
        memory._obj.total, memory._obj.free = 40 << 30, gpu.get("free", 39) << 30

    def DeviceGetComputeRunningProcesses(self, gpu, count, table):
        processes = gpu.get("processes", [])
        if count._obj.value < len(processes):
            write_outputs([count], len(processes))
            return INSUFFICIENT_SIZE
        write_outputs([count], len(processes))
        for index, (pid, memory) in enumerate(processes):
            table[index].pid, table[index].usedGpuMemory = pid, 2**64 - 1 if memory is None else memory << 30
        return SUCCESS

    def DeviceGetTotalEccErrors(self, gpu, error_type, counter, *pointers):
        write_outputs(pointers, gpu.get("uncorrected", 0) if (error_type.value, counter.value) == (1, 0) else 77)

    def DeviceGetRemappedRows(self, gpu, *pointers):
        write_outputs(pointers, *gpu.get("remapped", (0, 0, 0, 0)))

    def DeviceGetComputeMode(self, gpu, *pointers):
        write_outputs(pointers, gpu.get("mode", 0))

    def DeviceGetMigMode(self, gpu, *pointers):
        return write_outputs(pointers, 1, 1) if "mig_count" in gpu else NOT_SUPPORTED

    def DeviceGetMaxMigDeviceCount(self, gpu, *pointers):
        write_outputs(pointers, 7)

    def DeviceGetMigDeviceHandleByIndex(self, gpu, index, handle):
        if index.value >= gpu["mig_count"]:
            return NOT_FOUND
        return self.DeviceGetHandleByIndex({"device_id": gpu["device_id"] + MIG_ID_STRIDE * (index.value + 1)}, handle)


def patch_torch_cuda():
    import torch
    import torch.distributed as dist

    class CpuOnlyMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "device"})

    def is_workaround_set():
        return os.environ.get(CONFIG.get("workaround", "")) == "1"

    def init_process_group(backend, **options):
        if backend == "nccl" and CONFIG.get("nccl") == "hangs" and not is_workaround_set():
            threading.Event().wait()
        real_init("gloo", **options)

    def all_reduce(tensor, *arguments):
        real_all_reduce(tensor, *arguments)
        if CONFIG.get("nccl") == "corrupts" and tensor.numel() > 1 and dist.get_rank() == 1:
            tensor[5] += 1

    CpuOnlyMode().__enter__()
    real_init, dist.init_process_group = dist.init_process_group, init_process_group
    real_all_reduce, dist.all_reduce = dist.all_reduce, all_reduce
    torch.version.cuda = "12.6"
    dist.is_nccl_available = lambda: True
    torch.cuda.nccl.version = lambda: (2, 27, 3)
    torch.cuda.init = torch.cuda.set_device = lambda *_: None
    torch.cuda.device_count = lambda: len(CONFIG["gpus"])
    torch.cuda.get_device_capability = lambda index: CONFIG["gpus"][index].get("capability", (8, 0))
    torch.cuda.get_arch_list = lambda: ["sm_70", "sm_80", "sm_90"]


def load_library(name, *arguments, real_load=ctypes.CDLL, **options):
    if name != "libnvidia-ml.so.1":
        return real_load(name, *arguments, **options)
    if "gpus" not in CONFIG:
        raise OSError(name)
    return FakeNvml()


if any(argument.endswith("nvml_query.py") for argument in sys.orig_argv):
    ctypes.CDLL = load_library
if any(argument.endswith("check_service.py") for argument in sys.orig_argv):
    patch_torch_cuda()
