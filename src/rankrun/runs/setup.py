"""Reads the package versions and environment variables that a job runs with."""

import os
import platform
import re

from rankrun.model.report import Setup
from rankrun.utils.redaction import redact_variable
from rankrun.utils.threads import run_with_timeout

_READ_TIMEOUT_SECONDS = 2.0
_MAX_VARIABLE_COUNT = 60
_MAX_VALUE_LENGTH = 300
_PACKAGES = """torch torchvision triton numpy nvidia-nccl-cu12 nvidia-nccl-cu13 transformers accelerate deepspeed
    lightning pytorch-lightning megatron-core flash-attn horovod""".split()
_RECORDED_VARIABLE = re.compile(
    r"(?:NCCL|GLOO|TORCH|PYTORCH|CUDA|CUDNN|CUBLAS|OMP|MKL|RANKRUN)_\w+|(?:NVIDIA|HIP|ROCR)_VISIBLE_DEVICES"
    r"|FI_PROVIDER|UCX_(?:TLS|NET_DEVICES)|SLURM_(?:JOB_ID|NNODES|NTASKS|CPUS_PER_TASK|MEM_PER_NODE)|PYTHON_EXEC"
)


async def read_setup() -> Setup:
    names = sorted(filter(_RECORDED_VARIABLE.fullmatch, os.environ))[:_MAX_VARIABLE_COUNT]
    environment = {name: redact_variable(name, os.environ[name])[:_MAX_VALUE_LENGTH] for name in names}
    return Setup(await run_with_timeout(_READ_TIMEOUT_SECONDS, _read_versions) or {}, environment)


def _read_versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"linux": f"{platform.release()} {platform.machine()}"}
    if "PYTHON_EXEC" not in os.environ:  # otherwise the workers use another environment's packages
        versions["python"] = platform.python_version()
        for name in _PACKAGES:
            if distribution := next(iter(metadata.distributions(name=name)), None):
                versions[name] = distribution.version or "?"
    return versions
