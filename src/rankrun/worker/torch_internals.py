"""Every private torch API that rankrun uses in a worker. One that this torch lacks yields an empty result or None.

This module never imports torch; it inspects only modules that the process has already imported.
"""

import os
import sys
from collections.abc import Callable, Iterable
from functools import reduce, wraps
from types import FrameType, ModuleType
from typing import Any

from rankrun.rpc.protocol import JsonObject
from rankrun.worker.errors import record_and_suppress
from rankrun.worker.recorders import find_recorders

C10D = "torch.distributed.distributed_c10d"
_INSTANTIATOR = "torch.distributed.nn.jit.instantiator"
_ROOTED_COLLECTIVES = ("broadcast", "reduce", "gather", "scatter")
BACKENDS = ("gloo", "nccl")
_P2P_FUNCTIONS = {"isend": "dst", "irecv": "src", "send": "dst", "recv": "src"}
"""The parameter that names the peer, by function."""
_BUFFER_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DEFAULT_BUFFER_SIZE = "2000"
_MIN_VERSION_RECORDING_BY_DEFAULT = (2, 13)
"""The oldest version known to. Querying an older one would permanently fix its Flight Recorder's buffer size."""


def _find_attribute(module: str, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), sys.modules.get(module))


def add_call_hook(name: str, hook: Callable[[dict[str, Any]], None]) -> None:
    """Call `hook` before each call of the c10d function `name`, with the arguments by name. It may modify them."""
    original = _find_attribute(C10D, name)
    signature = sys.modules["inspect"].signature(original)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with record_and_suppress(f"run the hook of {name}", Exception):
            bound = signature.bind(*args, **kwargs)
            hook(bound.arguments)
            args, kwargs = bound.args, bound.kwargs
        return original(*args, **kwargs)

    for module in list(sys.modules.values()):  # includes those that ran `from ... import name`
        if type(module) is ModuleType and vars(module).get(name) is original:
            vars(module)[name] = wrapper


def get_group_members() -> dict[str, list[int]]:
    """Return the global ranks of each process group, in group order, by group name."""
    names = dict(_find_attribute(C10D, "_world.pg_names") or {})
    members = dict(_find_attribute(C10D, "_world.pg_group_ranks") or {})
    return {name: sorted(members[group], key=members[group].get) for group, name in names.items() if group in members}


def list_groups() -> list[Any]:
    return list(_find_attribute(C10D, "_world.pg_names") or ())


def get_group_name(group: Any) -> str | None:
    name: str | None = (_find_attribute(C10D, "_world.pg_names") or {}).get(group)
    return name


def get_backends() -> set[str]:
    """Return which of gloo and NCCL the process groups use."""
    configured = " ".join(dict(_find_attribute(C10D, "_world.pg_backend_config") or {}).values())
    return {backend for backend in BACKENDS if backend in configured}


def get_sequence_number(group: Any) -> int:
    with record_and_suppress("get a group's sequence number", Exception):
        return int(group._get_sequence_number_for_group())
    return 0


def get_gloo_timeout(group: Any) -> float:
    with record_and_suppress("get a gloo group's timeout", Exception):
        return float(group._get_backend(sys.modules["torch"].device("cpu")).options._timeout.total_seconds())
    return 0.0


def name_nccl_threads() -> None:
    """Make NCCL name its threads, so that its busy-waiting proxy thread is not mistaken for useful work.

    NCCL reads the variable with each communicator, so it stays set in the C environment. `os.environ` is unchanged.
    """

    def set_variable(_: dict[str, Any]) -> None:
        if "NCCL_SET_THREAD_NAME" not in os.environ:
            os.putenv("NCCL_SET_THREAD_NAME", "1")

    if find_recorders(["nccl"]):
        add_call_hook("_process_group_name", set_variable)


def enable_flight_recorder() -> None:
    """Make an older torch record by default, unless a buffer size is set by the time the first group is created."""
    version = tuple(map(int, _find_attribute("torch.version", "__version__").split(".")[:2]))
    if version < _MIN_VERSION_RECORDING_BY_DEFAULT:
        # Group creation calls this function first, and it returns before anything can fail or block.
        add_call_hook("_process_group_name", lambda _: _initialize_flight_recorders())


def _initialize_flight_recorders() -> None:
    """A recorder reads its buffer size on first use, so neither the script nor its children see the variable."""
    if list_groups() or any(name in os.environ for name in _BUFFER_SIZE_VARIABLES):
        return
    # The version that added gloo's recorder also added the new variable, and a warning about the old one.
    name = _BUFFER_SIZE_VARIABLES[0 if find_recorders(["gloo"]) else 1]
    os.putenv(name, _DEFAULT_BUFFER_SIZE)
    try:
        for recorder in find_recorders(BACKENDS):
            recorder.dump_counters()
    finally:
        os.unsetenv(name)


def find_initializing_group(frames: Iterable[FrameType]) -> JsonObject | None:
    """Return the `GroupInitialization` in which `frames` (innermost first) are blocked, with a plain member list."""
    for frame in frames:
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        with record_and_suppress("inspect a group's initialization", LookupError, AttributeError, TypeError):
            if function == (C10D, "_new_process_group_helper"):
                variables = frame.f_locals
                members = list(variables["global_ranks_in_group"]) or list(range(variables["group_size"]))
                return {
                    "group": variables["group_name"],
                    "members": members,
                    "timeout_seconds": variables["timeout"].total_seconds(),
                    "rank": members[variables["group_rank"]],
                    "backend": str(variables["backend"]),
                    "store_address": "",
                }
            if function == ("torch.distributed.rendezvous", "_create_c10d_store"):
                variables = frame.f_locals
                return {
                    "group": "0",
                    "members": list(range(variables["world_size"])),
                    "timeout_seconds": variables["timeout"].total_seconds(),
                    "rank": variables["rank"],
                    "backend": "",
                    "store_address": f"{variables['hostname']}:{variables['port']}",
                }
    return None


def find_collective_root(frames: list[FrameType]) -> int | None:
    """Return the root rank of the collective in the innermost frame. The Flight Recorder does not record it."""
    if _is_in_c10d_function(frames, _ROOTED_COLLECTIVES):
        with record_and_suppress("inspect a collective's root", LookupError, AttributeError):
            return int(frames[0].f_locals["opts"].rootRank)
    return None


def find_current_nccl_call(frames: list[FrameType]) -> JsonObject | None:
    """Return the `CurrentCall` of the innermost frame outside our wrappers, if it communicates on an NCCL group."""
    frame = next((frame for frame in frames if frame.f_globals.get("__package__") != __package__), None)
    if not frame or frame.f_globals.get("__name__") != C10D:
        return None
    with record_and_suppress("inspect the current collective", Exception):
        name, variables = frame.f_code.co_name, frame.f_locals
        if "group" not in variables or not variables.keys() & {"async_op", "tag"}:
            return None
        group = variables["group"] or _find_attribute(C10D, "GroupMember.WORLD")
        if str(_find_attribute(C10D, "_world.pg_backend_config")[group]) != "cuda:nccl":
            return None  # in a group with several backends, the call may be one on CPU tensors
        parameter = _P2P_FUNCTIONS.get(name)
        timeout = group._get_backend(sys.modules["torch"].device("cuda")).options._timeout
        return {
            "group": get_group_name(group),
            "name": name,
            "peer": variables[f"group_{parameter}"] if parameter else None,
            "timeout_seconds": timeout.total_seconds(),
        }
    return None


def is_in_p2p_call(frames: list[FrameType]) -> bool:
    return _is_in_c10d_function(frames, ("send", "recv"))


def _is_in_c10d_function(frames: list[FrameType], names: tuple[str, ...]) -> bool:
    return bool(frames) and frames[0].f_globals.get("__name__") == C10D and frames[0].f_code.co_name in names


def find_awaited_loader_pid(frames: Iterable[FrameType]) -> int | None:
    """Return the PID of the DataLoader worker whose batch `frames` are waiting for."""
    for frame in frames:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.utils.data.dataloader", "_get_data"):
            with record_and_suppress("inspect a DataLoader", LookupError, AttributeError):
                loader = frame.f_locals["self"]
                return int(loader._workers[loader._task_info[loader._rcvd_idx][0]].pid)
    return None


def get_temporary_directory() -> Any:
    """Return the TemporaryDirectory that an older torch creates at import time, or None."""
    return _find_attribute(_INSTANTIATOR, "_TEMP_DIR")


def recreate_temporary_directory() -> None:
    """Give this forked worker its own directory. Otherwise the first worker to exit would delete the shared one."""
    if directory := get_temporary_directory():
        shared_path = directory.name
        directory.__init__()  # the same object, because an exit handler is bound to it
        vars(sys.modules[_INSTANTIATOR])["INSTANTIATED_TEMPLATE_DIR_PATH"] = directory.name
        sys.path[:] = [directory.name if entry == shared_path else entry for entry in sys.path]
