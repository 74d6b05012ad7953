"""Runs NCCL jobs on the simulated GPU or on hardware."""

import os
from importlib.metadata import version

import pytest
from launching import BIN, ROOT, Jobs

NCCL = """\
import os, sys, time
import torch
import torch.distributed as dist
from torch import nn
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if torch.cuda.device_count() < world:
    os.environ["NCCL_HOSTID"] = f"host{rank}"  # NCCL accepts ranks on one device only if their hosts differ.
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl")
def create_ddp_model():
    # The buffers are large because NCCL completes small mismatched collectives.
    network = nn.Sequential(nn.Linear(8, 1 << 15), nn.BatchNorm1d(1 << 15), nn.Linear(1 << 15, 4))
    return nn.parallel.DistributedDataParallel(network.to(device))
def run_step(model):
    loss = model(torch.randn(4, 8, device=device)).sum()
    loss.backward()
    return loss.item()
"""
"""The preamble of NCCL test scripts. It issues no collective."""


class NcclJobs(Jobs):
    """Launches the rankrun of `environment_name`, which is "hardware" or "simulated-MAJOR.MINOR".

    `torch_version` is a (major, minor) tuple. `bin_directory` contains the environment's python and torchrun.
    """

    def __init__(self, directory, environment_name):
        super().__init__(directory)
        self.is_simulated = environment_name != "hardware"
        self._variables = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        if self.is_simulated:
            release = environment_name.removeprefix("simulated-")
            venv = ROOT / ".venv" / f"gpu-{release}"
            if not (venv / "compiled").exists():
                reason = f"needs the simulated GPU for torch {release}: run `make simulated-gpus`"
                (pytest.fail if os.environ.get("TESTS_REQUIRE_ALL_TOOLS") else pytest.skip)(reason)
            self.bin_directory = venv / "bin"
            self._variables["LD_LIBRARY_PATH"] = str(venv / "simulated")
            self._variables["SIM_SCRATCH_DIRECTORY"] = str(directory / "simulated-nccl")
        else:
            release = version("torch")
            self.bin_directory = BIN
        self._variables["PATH"] = f"{self.bin_directory}:{os.environ['PATH']}"
        self.torch_version = tuple(map(int, release.split(".")[:2]))

    def start(self, *argv, command=None, env=(), **options):
        command = command or (self.bin_directory / "rankrun",)
        return super().start(*argv, command=command, env={**self._variables, **dict(env)}, **options)
