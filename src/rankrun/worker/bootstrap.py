"""Sets up a Python process according to the bootstrap config that the agent has put in its environment."""

import json
import os
from importlib import import_module
from typing import TypedDict

CONFIG_VARIABLE = "_RANKRUN_BOOTSTRAP"
BOOT_DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


class WorkerConfig(TypedDict):
    """For a worker that the agent starts."""

    agent_address: str
    agent_pid: int
    token: str
    """Identifies the worker's rank and attempt to the agent."""
    rank: int
    backend: str | None
    """Overrides the backend that the script requests."""
    post_mortem: bool


class ForkServerConfig(TypedDict):
    fork_server_descriptor: int
    padding: str
    """Reserves space in /proc/PID/environ, which each forked worker overwrites with its own variables."""


class WatchConfig(TypedDict):
    """For every Python process under `rankrun watch`."""

    agent_address: str
    agent_pid: int
    inherited_rank_variables: list[list[str]]
    """The result of `read_rank_variables` in the nearest ancestor that is a worker, or else in the agent."""
    had_python_path: bool


def add_bootstrap_config(
    environment: dict[str, str], config: WorkerConfig | ForkServerConfig | WatchConfig
) -> dict[str, str]:
    """Return a copy of `environment` that makes a new Python process call `bootstrap_process`."""
    path = [BOOT_DIRECTORY, environment["PYTHONPATH"]] if environment.get("PYTHONPATH") else [BOOT_DIRECTORY]
    return {**environment, "PYTHONPATH": os.pathsep.join(path), CONFIG_VARIABLE: json.dumps(config)}


def bootstrap_process(boot_directory: str) -> None:
    """Each kind of process imports only the modules that it needs, to keep its startup time low."""
    if CONFIG_VARIABLE not in os.environ:
        return
    config = json.loads(os.environ[CONFIG_VARIABLE])
    if "inherited_rank_variables" in config:
        import_module("rankrun.worker.external").detect_worker(config)
    elif "fork_server_descriptor" in config:
        server_class = import_module("rankrun.forkserver.server").ForkServer
        server = server_class(config["fork_server_descriptor"], CONFIG_VARIABLE)
        _restore_environment(boot_directory)
        _set_up_worker(server.serve())  # `serve` returns only in a forked worker
    else:
        _restore_environment(boot_directory)
        _set_up_worker(config)


def _set_up_worker(config: WorkerConfig) -> None:
    from rankrun.worker.debugger import DebuggerClient
    from rankrun.worker.import_hooks import add_import_hook
    from rankrun.worker.monitor_client import build_call, start_monitor_client

    if backend := config["backend"]:
        from rankrun.worker.backend_override import override_backend

        add_import_hook("torch.distributed", lambda: override_backend(backend))
    registration = build_call("register_worker", token=config["token"])
    if start_monitor_client(config["agent_address"], config["agent_pid"], registration):
        DebuggerClient(config["agent_address"], config["token"], config["rank"]).install_hooks(config["post_mortem"])


def _restore_environment(boot_directory: str) -> None:
    """Make the script and its children see the environment that torchrun would have given them."""
    del os.environ[CONFIG_VARIABLE]
    if entries := [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != boot_directory]:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
