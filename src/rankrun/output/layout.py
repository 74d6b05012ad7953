"""The destination of each worker's output and error file, in torchrun's log directory layout."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from msgspec import Struct

from rankrun.model.spec import STDERR, STDOUT, LogSpec, UsageError
from rankrun.utils.errors import log_and_suppress

_STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}

logger = logging.getLogger(__name__)


class Route(Struct, frozen=True):
    """The destinations of one worker's stdout or stderr."""

    file: str | None = None
    console: bool = True
    prefixed: bool = False


class Layout(Struct, frozen=True):
    routes: list[dict[int, Route]]
    """Indexed by local rank, then by descriptor."""
    error_files: list[str]
    filtered_log_paths: dict[int, str]
    """For each descriptor, the file that receives the lines that match `LogSpec.duplicate_filters`."""


def create_log_directory(logs: LogSpec, run_id: str) -> Path | None:
    """Create the run's directory under `--log-dir`, if any. A `--logs-specs` plugin creates its own."""
    if not logs.directory or logs.directory == os.devnull or logs.plugin:
        return None
    with log_and_suppress(logger, f"create a directory in {logs.directory}", OSError):
        try:
            os.makedirs(logs.directory, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=f"{run_id.replace(os.sep, '_')}_", dir=logs.directory)).absolute()
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise UsageError(f"--log-dir {logs.directory}: cannot make a folder there ({error.strerror})") from None
    return None


def build_layout(logs: LogSpec, attempt_directory: Path | None, local_world_size: int) -> Layout:
    """Build torchrun's default layout, and create each worker's directory in `attempt_directory`."""
    if logs.directory == os.devnull:
        return Layout([{STDOUT: Route(), STDERR: Route()}] * local_world_size, [""] * local_world_size, {})
    directories = [_create_worker_directory(attempt_directory, local_rank) for local_rank in range(local_world_size)]
    return Layout(
        routes=[
            {descriptor: _build_route(logs, directory, local_rank, descriptor) for descriptor in _STREAM_NAMES}
            for local_rank, directory in enumerate(directories)
        ],
        error_files=[str(directory / "error.json") if directory else "" for directory in directories],
        filtered_log_paths={
            descriptor: str(attempt_directory / f"filtered_{name}.log")
            for descriptor, name in _STREAM_NAMES.items()
            if attempt_directory
        },
    )


def convert_plugin_layout(logs_dest: dict[str, Any]) -> Layout:
    """Convert the result of `AgentServiceApi.plan_logs`: torch's `LogsDest` as JSON, so with string keys."""

    def convert_route(local_rank: str, stream_name: str) -> Route:
        path = logs_dest[f"{stream_name}s"].get(local_rank)
        is_teed = logs_dest[f"tee_{stream_name}s"].get(local_rank, os.devnull) != os.devnull
        return Route(path if path and path != os.devnull else None, console=is_teed or not path, prefixed=is_teed)

    environments = logs_dest["variables"]
    return Layout(
        routes=[
            {descriptor: convert_route(str(local_rank), name) for descriptor, name in _STREAM_NAMES.items()}
            for local_rank in range(len(environments))
        ],
        error_files=[environment.get("TORCHELASTIC_ERROR_FILE", "") for environment in environments],
        filtered_log_paths={
            descriptor: path
            for descriptor, name in _STREAM_NAMES.items()
            if (path := logs_dest.get(f"filtered_{name}"))
        },
    )


def _build_route(logs: LogSpec, directory: Path | None, local_rank: int, descriptor: int) -> Route:
    is_teed = bool(logs.tee.get_streams(local_rank) & descriptor)
    is_redirected = bool(logs.redirects.get_streams(local_rank) & descriptor)
    path = str(directory / f"{_STREAM_NAMES[descriptor]}.log") if directory and (is_teed or is_redirected) else None
    is_selected = not logs.console_ranks or local_rank in logs.console_ranks
    # Redirected output goes to the console if its directory could not be created, so that it is not lost.
    return Route(path, console=is_selected and (is_teed or not path), prefixed=is_teed)


def _create_worker_directory(attempt_directory: Path | None, local_rank: int) -> Path | None:
    if attempt_directory:
        directory = attempt_directory / str(local_rank)
        with log_and_suppress(logger, f"create {directory}", OSError):
            directory.mkdir(parents=True, exist_ok=True)
            return directory
    return None
