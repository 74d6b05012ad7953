"""The job as it is launched: the user's spec with `--share-gpus` and the remedies applied."""

import os
import socket

from msgspec import Struct
from msgspec.structs import replace

from rankrun.agent.environment import build_shared_environment
from rankrun.host.gpus import VisibleGpus, detect_visible_gpus, has_geforce_gpu
from rankrun.host.interfaces import find_route_interface, matches_nccl_filter, read_nccl_settings
from rankrun.model.attempts import Remedy
from rankrun.model.spec import JobSpec
from rankrun.process.limits import raise_open_file_limit
from rankrun.recovery.remedies import find_flag_values, get_allocator_variable
from rankrun.utils.threads import run_with_timeout

_ROUTE_TIMEOUT_SECONDS = 5.0
_DRIVER_TIMEOUT_SECONDS = 10.0
_LOOPBACK_VARIABLES = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class LaunchConfig(Struct, frozen=True):
    spec: JobSpec
    local_world_size: int
    remedies: tuple[Remedy, ...] = ()
    variables: dict[str, str] = {}
    """These override the agent's environment."""
    changes: dict[str, str] = {}
    """Each change as the user would type it, by the setting that it changes."""

    def build_environment(self) -> dict[str, str]:
        return {**build_shared_environment(self.spec, self.local_world_size), **self.variables}


async def create_launch_config(spec: JobSpec, local_world_size: int) -> LaunchConfig:
    if spec.share_gpus:
        spec = await _configure_gpu_sharing(spec, local_world_size)
    changes = {"backend": f"backend={spec.backend}"} if spec.backend else {}
    if spec.shared_gpu_count:
        changes["LOCAL_RANK"] = f"LOCAL_RANK %= {spec.shared_gpu_count}"
    if spec.nccl_host_scope:
        changes["NCCL_HOSTID"] = f"NCCL_HOSTID=<host>-{spec.nccl_host_scope}<N>"
    config = LaunchConfig(spec, local_world_size, changes=changes)
    if spec.nccl_host_scope and spec.rendezvous.max_nodes == 1:
        settings = read_nccl_settings()
        return _set_variables(
            config, {name: value for name, value in _LOOPBACK_VARIABLES.items() if name not in settings}
        )
    return config


async def apply_remedy(config: LaunchConfig, remedy: Remedy) -> LaunchConfig:
    config = replace(config, remedies=(*config.remedies, remedy))
    match remedy:
        case "halve-flag":
            return _halve_flag(config)
        case "disable-p2p":
            return await _disable_p2p(config)
        case "disable-p2p-and-ib":
            return _set_variables(config, {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"})
        case "disable-nvls":
            return _set_variables(config, {"NCCL_NVLS_ENABLE": "0"})
        case "disable-mnnvl":
            return _set_variables(config, {"NCCL_MNNVL_ENABLE": "0"})
        case "expandable-segments":
            name = get_allocator_variable()
            value = ",".join(filter(None, (os.environ.get(name), "expandable_segments:True")))
            return _set_variables(config, {name: value})
        case "raise-file-limit":
            return replace(config, changes={**config.changes, remedy: f"ulimit -n {raise_open_file_limit()}"})
        case "enable-launch-blocking":
            return _set_variables(config, {"CUDA_LAUNCH_BLOCKING": "1"})
        case "disable-launch-blocking":
            return _unset_variable(config, "CUDA_LAUNCH_BLOCKING")
        case "select-interface":
            return await _select_interface(config)


async def _configure_gpu_sharing(spec: JobSpec, local_world_size: int) -> JobSpec:
    timeout = _DRIVER_TIMEOUT_SECONDS
    gpus = await run_with_timeout(3 * timeout, lambda: detect_visible_gpus(timeout)) or VisibleGpus()
    has_too_few = local_world_size > gpus.gpu_count
    # All nodes must use the same backend, so in a multi-node job it cannot depend on this node's GPU count.
    if not has_too_few and spec.rendezvous.max_nodes == 1:
        return spec
    spec = replace(spec, shared_gpu_count=gpus.gpu_count if has_too_few else 0)
    if gpus.can_share_with_nccl and "nccl" in (spec.backend or "nccl"):
        # Even with enough GPUs, a node can share them with another node that runs on the same machine.
        return replace(spec, nccl_host_scope="rank" if has_too_few else "node")
    return replace(spec, backend=spec.backend or "gloo")


async def _disable_p2p(config: LaunchConfig) -> LaunchConfig:
    variables, timeout = {"NCCL_P2P_DISABLE": "1"}, _DRIVER_TIMEOUT_SECONDS
    # All nodes must use the same network transport, and another node may have other GPUs.
    if config.spec.rendezvous.max_nodes == 1 and await run_with_timeout(2 * timeout, lambda: has_geforce_gpu(timeout)):
        variables["NCCL_IB_DISABLE"] = "1"
    return _set_variables(config, variables)


def _halve_flag(config: LaunchConfig) -> LaunchConfig:
    arguments, changes = list(config.spec.arguments), dict(config.changes)
    for index, value in find_flag_values(arguments, config.spec.shrink_on_oom).items():
        name, equals_sign, _ = arguments[index].rpartition("=")
        arguments[index] = f"{name}{equals_sign}{max(1, value // 2)}"
        changes["halve-flag"] = " ".join(arguments[index - (not equals_sign) : index + 1])
    return replace(config, spec=replace(config.spec, arguments=tuple(arguments)), changes=changes)


async def _select_interface(config: LaunchConfig) -> LaunchConfig:
    rendezvous = config.spec.rendezvous
    host = "localhost" if rendezvous.max_nodes == 1 else rendezvous.local_address or rendezvous.host
    if not (interface := await run_with_timeout(_ROUTE_TIMEOUT_SECONDS, lambda: find_route_interface(host))):
        return config
    variables = {"GLOO_SOCKET_IFNAME": interface.name}
    # The route to the endpoint may be a management network, much slower than the interface that the user selected.
    user_filter = read_nccl_settings().get("NCCL_SOCKET_IFNAME")
    if not (user_filter and any(matches_nccl_filter(user_filter, name) for _, name in socket.if_nameindex())):
        variables["NCCL_SOCKET_IFNAME"] = f"={interface.name}"  # without the "=", NCCL treats the name as a prefix
    return _set_variables(config, variables)


def _set_variables(config: LaunchConfig, variables: dict[str, str]) -> LaunchConfig:
    changes = {name: f"{name}={value}" for name, value in variables.items()}
    return replace(config, variables={**config.variables, **variables}, changes={**config.changes, **changes})


def _unset_variable(config: LaunchConfig, name: str) -> LaunchConfig:
    variables, changes = dict(config.variables), dict(config.changes)
    del variables[name], changes[name]
    return replace(config, variables=variables, changes=changes)
