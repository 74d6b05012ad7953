import json
import os
from pathlib import Path

import pytest

from rankrun.host import gpus, interfaces


@pytest.fixture(autouse=True)
def _clear_gpu_settings(request, monkeypatch, tmp_path):
    if request.node.get_closest_marker("gpu"):
        return
    for name in [name for name in os.environ if name.startswith(("NCCL_", "CUDA_", "PYTHON_EXEC"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(interfaces, "NCCL_CONF", tmp_path / "etc-nccl.conf")


@pytest.fixture
def fake_gpus(monkeypatch):
    """Return a function that installs fake GPUs (see hardware/sitecustomize.py) for the test and its subprocesses."""

    def install_fake_gpus(*devices, **driver):
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("hardware")))
        monkeypatch.setenv("FAKE_GPUS", json.dumps({"gpus": devices, **driver} if devices or driver else {}))
        monkeypatch.setattr(gpus, "DRIVER_PATHS", (__file__,))

    return install_fake_gpus
