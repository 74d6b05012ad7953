"""Detects that torch's NCCL watchdog is going to abort a worker.

After a timeout, torch sleeps before it aborts the process, so that every rank can dump its Flight Recorder: 60 s in the
legacy backend, and 15 s in that of torch 2.15 and later. The dumps usually take about one second.
"""

import asyncio
import logging
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from rankrun.host.environment import read_current_variables
from rankrun.logs.watchdog import announces_dump, has_recent_abort_record
from rankrun.model.observations import WorkerObservation
from rankrun.model.snapshots import Operation
from rankrun.monitor.job_monitor import MIN_HISTORY_LENGTH
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.monitor.worker import Worker
from rankrun.monitor.worker_monitor import WorkerMonitor
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.threads import run_with_timeout

_POLL_INTERVAL_SECONDS = 0.25
_CONFIRMATION_INTERVAL_SECONDS = 1.0
_MIN_IDLE_SECONDS = 1.0
_READ_TIMEOUT_SECONDS = 2.0
_DUMP_SIGNAL_MARGIN_SECONDS = 1.0
"""Added to the interval at which ranks poll for the dump signal. It is also the time left to other nodes' dumps."""
_MAX_ABORT_RECORD_AGE_SECONDS = 15
_MAX_DUMP_AGE_SECONDS = 10.0
"""A dump that precedes the detection of the timeout by more than this is from an earlier job."""
_VARIABLE_PREFIXES = ("TORCH_NCCL_", "TORCH_FR_", "NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_", "XDG_CACHE_HOME", "HOME")
_FALSE_VALUES = ("0", "n", "no", "f", "false")
_TEARDOWN_MODES = ("1", "3")
_PICKLE_STOP_OPCODE = b"."

logger = logging.getLogger(__name__)


async def fail_on_watchdog_timeout(node: NodeMonitor) -> None:
    """Mark `node` as failed once torch is certain to abort one of its workers, and the dumps have been written."""
    with log_and_suppress(logger, "monitor the NCCL watchdog", Exception):
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            if not (reporting_monitors := _find_reporting_monitors(node)):
                continue
            detection_time = time.time()
            if variables := await _confirm_aborts(reporting_monitors):
                await _wait_for_dumps(node.workers, variables, detection_time)
                await _confirm_aborts(_find_reporting_monitors(node))  # the ranks time out at different moments
                logger.info("Failing the attempt: the NCCL watchdog has reported a timeout, and will abort a worker")
                node.mark_failed()
                return
            await asyncio.sleep(_CONFIRMATION_INTERVAL_SECONDS)


def is_teardown_enabled(variables: Mapping[str, str]) -> bool:
    """Return whether the legacy backend aborts after a timeout. Otherwise the script can handle the error."""
    blocking_wait = variables.get("TORCH_NCCL_BLOCKING_WAIT", variables.get("NCCL_BLOCKING_WAIT", "0"))
    mode = variables.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", variables.get("NCCL_ASYNC_ERROR_HANDLING", "3"))
    rethrows_errors = variables.get("TORCH_NCCL_RETHROW_CUDA_ERRORS", "1").lower() not in _FALSE_VALUES
    return blocking_wait.lower() in _FALSE_VALUES and mode in _TEARDOWN_MODES and rethrows_errors


def _find_reporting_monitors(node: NodeMonitor) -> list[WorkerMonitor]:
    """Only the output of idle workers is searched, so a job that is training costs nothing."""
    return [
        monitor
        for monitor in node.worker_monitors
        if monitor.idle_seconds >= _MIN_IDLE_SECONDS and monitor.worker.read_watchdog_output()
    ]


async def _confirm_aborts(monitors: Sequence[WorkerMonitor]) -> dict[str, str] | None:
    """Set `is_awaiting_abort` on each worker that torch will abort. Return the variables of one of them, if any."""
    return next(filter(None, await asyncio.gather(*map(_confirm_abort, monitors))), None)


async def _confirm_abort(monitor: WorkerMonitor) -> dict[str, str] | None:
    """Output alone proves nothing, because a script may print another job's log."""
    worker = monitor.worker
    observation = await monitor.observe_worker(MIN_HISTORY_LENGTH, dump_stacks=False)
    is_announced = has_recent_abort_record(worker.read_recent_errors(), _MAX_ABORT_RECORD_AGE_SECONDS)
    # The backend that announces its abort has already marked the operation that timed out as done.
    if not any(is_announced or not operation.done for operation in _list_expired_operations(observation)):
        return None
    variables = await _read_variables(worker)
    if not variables or not (is_announced or is_teardown_enabled(variables)):
        logger.debug("Rank %d has timed out, but its script may handle the error", worker.global_rank)
        return None
    worker.is_awaiting_abort = True
    return variables


def _list_expired_operations(observation: WorkerObservation) -> list[Operation]:
    """Return the recent NCCL operations that were issued more than their timeout ago."""
    now = time.time()
    return [
        operation
        for operation in observation.operations
        if (call := observation.calls[operation.call_index]).backend == "nccl"
        and operation.time
        and 0 < call.timeout_seconds <= now - operation.time
    ]


async def _read_variables(worker: Worker) -> dict[str, str] | None:
    read_variables = partial(read_current_variables, worker.pid, _VARIABLE_PREFIXES)
    return await run_with_timeout(_READ_TIMEOUT_SECONDS, read_variables)


async def _wait_for_dumps(workers: Sequence[Worker], variables: Mapping[str, str], detection_time: float) -> None:
    """Wait until each dump that a worker has announced is complete, at most for as long as torch allows a dump."""
    signal_seconds = _get_seconds(variables, ["TORCH_NCCL_COORD_CHECK_MILSEC"], 1)
    await asyncio.sleep(signal_seconds + _DUMP_SIGNAL_MARGIN_SECONDS - (time.time() - detection_time))
    timeout_names = ["TORCH_FR_WAIT_TIMEOUT_DUMP_MILSEC", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]
    # If the first attempt times out, torch makes a second one without stack traces.
    deadline = time.monotonic() + 2 * _get_seconds(variables, timeout_names, 15)
    for worker in workers:
        if announces_dump(worker.read_recent_errors()):
            paths = _list_dump_paths(worker, await _read_variables(worker) or variables)
            has_dump = partial(_has_complete_dump, paths, detection_time - _MAX_DUMP_AGE_SECONDS)
            while time.monotonic() < deadline and not await run_with_timeout(_READ_TIMEOUT_SECONDS, has_dump):
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)


def _get_seconds(variables: Mapping[str, str], names: Sequence[str], default_seconds: float) -> float:
    """Return the value of the first of `names` that is set to a number of milliseconds."""
    values = (variables.get(name, "") for name in names)
    return next((int(value) / 1000 for value in values if value.isdecimal()), default_seconds)


def _list_dump_paths(worker: Worker, variables: Mapping[str, str]) -> list[Path]:
    """Return the configured path of the worker's dump, or else the default paths of all torch versions."""
    cache_directory = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME', '')}/.cache"
    prefixes = [f"{cache_directory}/torch/{name}_trace_rank_" for name in ("comm_lib", "nccl")]
    prefixes.append("/tmp/nccl_trace_rank_")
    if configured := variables.get("TORCH_FR_DUMP_TEMP_FILE") or variables.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        prefixes = [configured]
    return [Path(f"/proc/{worker.pid}/cwd", f"{prefix}{worker.global_rank}") for prefix in prefixes]


def _has_complete_dump(paths: Sequence[Path], min_modification_time: float) -> bool:
    for path in paths:
        with log_and_suppress(logger, f"read {path}", OSError), path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            is_settled = min_modification_time < path.stat().st_mtime < time.time() - _POLL_INTERVAL_SECONDS
            if is_settled and file.read() == _PICKLE_STOP_OPCODE:
                return True
    return False
