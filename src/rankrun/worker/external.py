"""Runs in every Python process under `rankrun watch`, and starts the monitor thread only in those that are workers."""

import json
import os
import re
import sys
from typing import Any

from rankrun.worker import stacks, torch_internals
from rankrun.worker.bootstrap import BOOT_DIRECTORY, CONFIG_VARIABLE, WatchConfig
from rankrun.worker.errors import record_and_suppress
from rankrun.worker.import_hooks import add_import_hook
from rankrun.worker.monitor_client import build_call, start_monitor_client

_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))


def read_rank_variables() -> list[list[str]]:
    """Return the rank and world size according to each kind of launcher; an unset variable is empty."""
    return [[os.environ.get(name, "") for name in names] for names in _RANK_VARIABLES]


def detect_worker(config: WatchConfig) -> None:
    """Register this process now if a launcher has given it a rank, or else when it calls `init_process_group`.

    A worker's children inherit its variables, so only values that differ from the inherited ones count.
    """
    if not config["had_python_path"]:
        _restore_empty_path_entry()
    pairs = zip(read_rank_variables(), config["inherited_rank_variables"], strict=True)
    values = next((own for own, inherited in pairs if own != inherited and all(map(str.isdecimal, own))), None)
    # `python -c` is how shell one-liners and multiprocessing's helper processes run.
    if values and getattr(sys, "argv", ())[:1] != ["-c"]:
        _register_worker(config, int(values[0]), int(values[1]), None)
        return
    has_initialized = False

    def register_once(arguments: dict[str, Any]) -> None:
        nonlocal has_initialized
        if not has_initialized:
            has_initialized = True
            url = arguments.get("init_method") or "env://"
            rank, world_size = (_resolve_argument(arguments, name, url) for name in ("rank", "world_size"))
            _register_worker(config, rank, world_size, url)

    add_import_hook("torch.distributed", lambda: torch_internals.add_call_hook("init_process_group", register_once))


def _restore_empty_path_entry() -> None:
    """Add the working directory to `sys.path` where BOOT_DIRECTORY has replaced an empty entry.

    With PYTHONPATH unset, `PYTHONPATH=src:$PYTHONPATH` ends in an empty entry, which means the working directory.
    """
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    with record_and_suppress("restore the empty entry of PYTHONPATH", OSError, ValueError):
        preceding = {os.path.abspath(entry) for entry in entries[: entries.index(BOOT_DIRECTORY)]}
        if len(entries) > 1 and os.getcwd() not in preceding:
            sys.path.insert(max((sys.path.index(entry) + 1 for entry in preceding), default=0), os.getcwd())


def _resolve_argument(arguments: dict[str, Any], name: str, url: str) -> int:
    """Resolve `rank` or `world_size` as torch does. If this raises, so does torch, and the process is not monitored."""
    value, url_match = arguments.get(name, -1), re.search(rf"[?&]{name}=(\d+)", url)
    return int(value if value >= 0 else url_match[1] if url_match else os.environ[name.upper()])


def _register_worker(config: WatchConfig, rank: int, world_size: int, url: str | None) -> None:
    os.environ[CONFIG_VARIABLE] = json.dumps({**config, "inherited_rank_variables": read_rank_variables()})
    job_keys = [None if not url or url.startswith("env:") else url.partition("?")[0]]
    job_keys += [os.environ.get(name) for name in ("MASTER_PORT", "PMIX_NAMESPACE")]
    identity = {
        "rank": rank,
        "world_size": world_size,
        "job_key": stacks.escape_surrogates(next(filter(None, job_keys), f"children of {os.getppid()}")),
        "argv": [stacks.escape_surrogates(argument) for argument in getattr(sys, "argv", ())],
    }
    registration = build_call("register_external_worker", identity=identity)
    start_monitor_client(config["agent_address"], config["agent_pid"], registration)
