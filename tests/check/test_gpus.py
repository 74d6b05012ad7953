"""GPU checks, with the real nvidia-ml-py in its subprocess and a fake NVML that returns the documented errors."""

import psutil
import pytest
from launching import wait_until

from rankrun.check import gpus as gpu_checks
from rankrun.host import gpus
from rankrun.host.gpus import DriverInfo, Gpu, ProcessGpuUsage
from rankrun.report.checks import render_json
from rankrun.services.check_interface import CudaDevices, TorchBuild

NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, UNKNOWN = 3, 4, 15, 999
CUDA_BUILD = TorchBuild("2.9.0+cu130", cuda="13.0", backends=("gloo", "nccl"))
TIMEOUT_SECONDS = 100


def get_cases(*checks):
    for lang in ("en", "zh"):
        assert render_json(checks, lang), "each result has the arguments that its messages need"
    return [(check.status, check.case) for check in checks]


def test_gpu_state_selects_result(fake_gpus):
    consumer_gpu_replies = dict.fromkeys(("DeviceGetTotalEccErrors", "DeviceGetRemappedRows"), NOT_SUPPORTED)
    states = [
        ({}, "passed", "gpu_with_ecc"),
        ({"replies": consumer_gpu_replies}, "passed", "gpu"),
        (
            {"replies": {"DeviceGetMemoryInfo": NOT_SUPPORTED, "DeviceGetComputeMode": UNKNOWN}},
            "passed",
            "gpu_memory_unknown",
        ),
        ({"remapped": (2, 1, 0, 0)}, "passed", "gpu_with_ecc"),
        ({"mig_count": 2, "replies": {"DeviceGetMemoryInfo": NO_PERMISSION}}, "passed", "gpu_mig"),
        ({"free": 2, "processes": [(4194305, None), (4194306, 30)]}, "warned", "gpu_occupied"),
        ({"free": 2}, "warned", "gpu_occupied_unseen"),
        ({"uncorrected": 3}, "warned", "gpu_ecc"),
        ({"remapped": (0, 1, 1, 0)}, "warned", "gpu_repair_pending"),
        ({"remapped": (0, 9, 0, 1)}, "failed", "gpu_worn_out"),
        ({"mode": 2}, "failed", "gpu_prohibited"),
        ({"mig_count": 0}, "failed", "gpu_mig_empty"),
        ({"replies": {"DeviceGetMemoryInfo": GPU_IS_LOST}}, "failed", "gpu_error"),
        ({"replies": {"DeviceGetHandleByIndex": UNKNOWN}}, "failed", "gpu_error"),
    ]
    fake_gpus(*(device for device, _, _ in states), {"replies": {"DeviceGetHandleByIndex": NO_PERMISSION}})
    checks = gpu_checks.check_gpus(gpus.read_driver(TIMEOUT_SECONDS), TIMEOUT_SECONDS)
    assert get_cases(*checks) == [state[1:] for state in states]
    assert checks[5].arguments["occupants"] == "pid 4194306 (30.0 GiB), pid 4194305"
    assert (checks[12].name, checks[12].arguments["error"]) == ("gpu-12", "GPU is lost")


@pytest.mark.parametrize(
    ("reply", "has_device", "expected"),
    [
        (0, True, ("passed", "driver")),
        (None, False, ("skipped", "no_driver")),
        (None, True, ("warned", "driver_missing")),
        (gpus.DRIVER_NOT_LOADED, False, ("skipped", "no_driver")),
        (gpus.VERSION_MISMATCH, True, ("failed", "driver_mismatch")),
        (UNKNOWN, True, ("failed", "driver_error")),
        ("crash", True, ("failed", "driver_error")),
    ],
)
def test_driver_state_selects_result(fake_gpus, reply, has_device, expected):
    fake_gpus() if reply is None else fake_gpus({}, replies={"InitWithFlags": reply})
    assert get_cases(gpu_checks.check_driver(gpus.read_driver(TIMEOUT_SECONDS), CUDA_BUILD, has_device, 1)) == [
        expected
    ]


def test_hung_driver_fails_and_its_subprocess_is_killed(fake_gpus):
    fake_gpus({}, replies={"InitWithFlags": "hang"})
    assert get_cases(gpu_checks.check_driver(gpus.read_driver(0.5), CUDA_BUILD, True, 0.5)) == [
        ("failed", "driver_hung")
    ]
    assert gpus.detect_visible_gpus(0.5) == gpus.VisibleGpus()
    wait_until(
        lambda: not any("nvml_query" in str(child.as_dict(["cmdline"])) for child in psutil.Process().children())
    )


def test_hung_gpu_is_identified(fake_gpus):
    fake_gpus({}, {"replies": {"DeviceGetMemoryInfo": "hang"}}, {})
    driver = next(driver for seconds in (1, 4, 30) if (driver := gpus.read_driver(seconds)).gpus)
    assert [(check.name, check.case) for check in gpu_checks.check_gpus(driver, 1)] == [
        ("gpu-0", "gpu_with_ecc"),
        ("gpu-1", "gpu_hung"),
    ]


def test_cuda_visible_devices_is_parsed_like_cuda(fake_gpus):
    fake_gpus({}, {"replies": {"DeviceGetHandleByIndex": NO_PERMISSION}}, {}, {"mig_count": 2})
    driver = gpus.read_driver(TIMEOUT_SECONDS)
    expected = {
        "": [],
        "-1": [],
        "1,0": [2, 0],
        " 0, 1": [0, 2],
        "0,7,1": [0],
        "0,0": [],
        "1gpu": [2],
        "all": [],
        "GPU-a2,GPU-a0ff": [2, 0],
        "GPU-a": [],
        "MIG-31ee,MIG-32ee": [3, 3],
        "MIG-GPU-a3ff/1/0": [3],
        "MIG-99": [],
    }
    actual = {
        text: [gpu.index for gpu in gpus.get_visible_gpus(driver, {"CUDA_VISIBLE_DEVICES": text})] for text in expected
    }
    assert actual == expected
    assert gpus.detect_visible_gpus(TIMEOUT_SECONDS) == (3, False)


def test_gpu_usage_is_grouped_by_pid(fake_gpus):
    fake_gpus({"processes": [(7, 1)]}, {"processes": [(7, 2), (8, None)]})
    assert gpus.read_usage_by_pid(TIMEOUT_SECONDS) == {
        7: [ProcessGpuUsage(0, 1 << 30), ProcessGpuUsage(1, 2 << 30)],
        8: [ProcessGpuUsage(1, None)],
    }


def test_nvml_is_not_queried_without_driver(fake_gpus, monkeypatch):
    fake_gpus({"processes": [(7, 1)]})
    monkeypatch.setattr(gpus, "DRIVER_PATHS", ())
    assert (gpus.has_geforce_gpu(TIMEOUT_SECONDS), gpus.read_usage_by_pid()) == (False, {})


def test_nvidia_gpu_is_detected_on_pci_bus(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path)
    for name, pci_class, is_gpu in (("0000:00:01.0", "0x060400", False), ("0000:3b:00.0", "0x030200", True)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text("0x10de\n")
        (tmp_path / name / "class").write_text(f"{pci_class}\n")
        assert gpus.has_nvidia_device() == is_gpu


@pytest.mark.parametrize(
    ("architectures", "capability", "expected"),
    [
        ("sm_80 sm_86", (8, 9), True),
        ("sm_86", (8, 0), False),
        ("sm_75 sm_90", (7, 0), False),
        ("sm_80 sm_90", (12, 0), False),
        ("sm_90 compute_90", (12, 0), True),
        ("sm_90a", (9, 0), True),
        ("sm_100a compute_100a", (10, 3), False),
        ("sm_100f", (10, 3), True),
    ],
)
def test_architectures_support_compatible_capabilities(architectures, capability, expected):
    assert gpu_checks.supports_capability(architectures.split(), capability) == expected


def test_cuda_runtime_is_checked_against_driver():
    old_driver, new_driver = DriverInfo("550.54", 12040), DriverInfo("580.65", 13000)
    initialized = CudaDevices(((9, 0),), ("sm_90",), completed=True)
    scenarios = [
        (initialized, old_driver),
        (CudaDevices(error="too old"), old_driver),
        (CudaDevices(error="Error 802"), new_driver),
        (CudaDevices(), new_driver),
        (CudaDevices(((12, 0),), ("sm_90",), completed=True), new_driver),
    ]
    checks = [gpu_checks.check_cuda(CUDA_BUILD, devices, driver, 1) for devices, driver in scenarios]
    assert [case for _, case in get_cases(*checks)] == [
        "cuda",
        "cuda_too_new",
        "cuda_error",
        "cuda_hung",
        "cuda_architecture",
    ]


def test_unusable_or_too_few_gpus_warn(monkeypatch):
    driver = DriverInfo("550", 12040, 2, (Gpu(0), Gpu(1)))
    assert get_cases(gpu_checks.check_torch_build(TorchBuild("2.9.0+cpu", backends=("gloo",)), driver, 1)) == [
        ("warned", "torch_cannot_use_gpus")
    ]
    assert not list(gpu_checks.check_gpu_count(driver, 2))
    assert get_cases(*gpu_checks.check_gpu_count(driver, 4)) == [("warned", "gpus_too_few")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert get_cases(*gpu_checks.check_gpu_count(driver, None)) == [("warned", "gpus_misnamed")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not list(gpu_checks.check_gpu_count(driver, 4))


@pytest.mark.gpu
def test_real_gpu_count_matches_torch():
    import torch

    assert gpus.detect_visible_gpus(TIMEOUT_SECONDS).gpu_count == torch.cuda.device_count()
    assert {gpu.capability for gpu in gpus.get_visible_gpus(gpus.read_driver(TIMEOUT_SECONDS))} >= {
        torch.cuda.get_device_capability(0)
    }
