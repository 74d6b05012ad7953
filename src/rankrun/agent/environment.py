"""The environment variables and the command line that torchrun gives a worker."""

import os
import re
import socket
import sys

from rankrun.model.attempts import RankAssignment
from rankrun.model.spec import JobSpec, UsageError

_WORKER_VARIABLES = (
    *"RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE".split(),
    *"MASTER_ADDR MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_ERROR_FILE TORCHELASTIC_USE_AGENT_STORE".split(),
)
_LOCAL_RANK_MACRO = re.compile(r"(?<!\$)\$(?:\{local_rank\}|local_rank(?![A-Za-z0-9_]))")
_RUN_PATH_SCRIPT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "services", "run_path.py")


def build_shared_environment(spec: JobSpec, local_world_size: int | None) -> dict[str, str]:
    """Return a worker's environment without the variables that differ between workers or attempts.

    `local_world_size` is None until the devices have been counted, and is then assumed to be more than 1.
    """
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **({} if local_world_size == 1 else {"OMP_NUM_THREADS": "1"})}
    return {**defaults, **os.environ, **build_job_variables(spec)}


def build_job_variables(spec: JobSpec) -> dict[str, str]:
    return {
        "ROLE_NAME": spec.role,
        "TORCHELASTIC_RUN_ID": spec.rendezvous.run_id,
        "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(spec.signals),
    }


def build_worker_variables(spec: JobSpec, assignment: RankAssignment, local_rank: int) -> dict[str, str]:
    gpu_index = _get_gpu_index(spec, local_rank)
    variables = {
        "RANK": assignment.ranks[local_rank],
        "LOCAL_RANK": 0 if spec.virtual_local_rank else gpu_index,
        "GROUP_RANK": assignment.node_rank,
        "ROLE_RANK": assignment.first_role_rank + local_rank,
        "WORLD_SIZE": assignment.world_size,
        "LOCAL_WORLD_SIZE": assignment.local_world_size,
        "GROUP_WORLD_SIZE": assignment.node_count,
        "ROLE_WORLD_SIZE": assignment.role_world_size,
        "MASTER_ADDR": assignment.store_host,
        "MASTER_PORT": assignment.store_port,
        "TORCHELASTIC_RESTART_COUNT": assignment.state.restart_count,
        "TORCHELASTIC_USE_AGENT_STORE": assignment.uses_agent_store,
        **{name: _get_visible_device(gpu_index) for name in _list_visibility_variables(spec)},
        **({"NCCL_HOSTID": _build_host_id(spec, assignment, local_rank)} if spec.nccl_host_scope else {}),
    }
    return {name: str(value) for name, value in variables.items()}


def list_worker_variable_names(spec: JobSpec) -> list[str]:
    """Return the variables that are set per worker, whose values the fork server cannot know."""
    return [*_WORKER_VARIABLES, *_list_visibility_variables(spec), *["NCCL_HOSTID"] * spec.share_gpus]


def build_command(spec: JobSpec, local_rank: int) -> list[str]:
    interpreter = [os.environ.get("PYTHON_EXEC", sys.executable), "-u"]
    if spec.run_path:
        interpreter = [sys.executable, "-u", _RUN_PATH_SCRIPT]
    elif spec.no_python:
        interpreter = []
    elif spec.as_module:
        interpreter.append("-m")
    script = [] if spec.run_path else _expand_macros([spec.script], local_rank)
    return [*interpreter, *script, *build_arguments(spec, local_rank)]


def build_arguments(spec: JobSpec, local_rank: int) -> list[str]:
    """Return `sys.argv[1:]` of the worker's interpreter."""
    arguments = [*([spec.start_method, spec.script] if spec.run_path else []), *spec.arguments]
    return _expand_macros(arguments, _get_gpu_index(spec, local_rank))


def _get_gpu_index(spec: JobSpec, local_rank: int) -> int:
    """Scripts select a GPU by local rank, and CUDA_VISIBLE_DEVICES cannot repeat one, so sharing repeats the rank."""
    return local_rank % spec.shared_gpu_count if spec.shared_gpu_count else local_rank


def _expand_macros(arguments: list[str], local_rank: int) -> list[str]:
    return [_LOCAL_RANK_MACRO.sub(str(local_rank), argument) for argument in arguments]


def _build_host_id(spec: JobSpec, assignment: RankAssignment, local_rank: int) -> str:
    """Return a NCCL_HOSTID that is unique in the job, even if several nodes have the same host name."""
    index = assignment.ranks[local_rank] if spec.nccl_host_scope == "rank" else assignment.node_rank
    return f"{os.environ.get('NCCL_HOSTID') or socket.gethostname()}-{spec.nccl_host_scope}{index}"


def _list_visibility_variables(spec: JobSpec) -> list[str]:
    """Return the variables that `--virtual-local-rank` sets."""
    return sorted({"CUDA_VISIBLE_DEVICES", _get_visibility_variable()}) if spec.virtual_local_rank else []


def _get_visibility_variable() -> str:
    """On ROCm, HIP_VISIBLE_DEVICES takes precedence."""
    return "HIP_VISIBLE_DEVICES" if os.environ.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"


def _get_visible_device(gpu_index: int) -> str:
    visible = os.environ.get(name := _get_visibility_variable())
    if visible is None:
        return str(gpu_index)
    if gpu_index >= len(devices := visible.split(",")):
        raise UsageError(f"--virtual-local-rank: {name}={visible} has no GPU for local rank {gpu_index}")
    return devices[gpu_index].strip()
