"""Finds a job's log files in a directory, and derives each file's writer from its path."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rankrun.logs.lines import UNKNOWN_WRITER, Writer
from rankrun.model.run_files import DEBUG_LOG_FILE, MANIFEST_FILE

logger = logging.getLogger(__name__)

_LOG_FILE_NAME = re.compile(
    r"(?:^error\.json|^(?:std(?:out|err)|log|output)|\.(?:log|out|err|txt|std(?:out|err)|[oe]\d+)|log\.\d+)(?:\.gz)?$",
    re.IGNORECASE,
)
_ATTEMPT_DIRECTORY_NAME = re.compile(r"attempt_(\d+)$")
# Slurm's default name, the common `%x-%j.err`, and PBS's `.o123`. A number that may be a PID is not a job ID.
_JOB_ID = re.compile(
    r"^slurm[-_](\d+)|\.[oe](\d+)$|^(?!.*(?:worker|pid))(?:.*?[-_.])??(\d{5,})(?:[-_.].*)?\.(?:out|err)$"
)
_RANK = re.compile(r"(?<![a-z])(?<!node[-_])(?P<local>local[-_]?)?rank[-_.]?(?P<number>\d{1,6})(?!\d)", re.IGNORECASE)


def find_log_files(directory: Path) -> list[Path]:
    """Return the log files under `directory`, except those of an earlier attempt or job."""
    paths = sorted(_walk_log_files(directory))
    selected_paths = _select_last_batch_job(_select_last_torchrun_attempt(paths))
    logger.info("Selected %d of %d log files in %s", len(selected_paths), len(paths), directory)
    return selected_paths


def infer_writer(path: Path) -> Writer:
    if _get_attempt_directory(path):
        return Writer(local_rank=int(path.parent.name))
    if match := _RANK.search(path.name) or _RANK.fullmatch(path.parent.name):
        return Writer(local_rank=int(match["number"])) if match["local"] else Writer(rank=int(match["number"]))
    return UNKNOWN_WRITER


def _walk_log_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".") and name != "site-packages"]
        if MANIFEST_FILE in file_names:  # the debug log of a run is not output of the job
            file_names = [name for name in file_names if not name.startswith(DEBUG_LOG_FILE)]
        paths = (Path(directory, name) for name in file_names if _LOG_FILE_NAME.search(name))
        yield from filter(Path.is_file, paths)


def _get_attempt_directory(path: Path) -> Path | None:
    """Return `<run>/attempt_<n>` if `path` has torchrun's layout, `<run>/attempt_<n>/<local rank>/stderr.log`."""
    directory = path.parent.parent
    return directory if path.parent.name.isdecimal() and _ATTEMPT_DIRECTORY_NAME.match(directory.name) else None


def _select_last_torchrun_attempt(paths: list[Path]) -> list[Path]:
    """Drop the files of torchrun's earlier attempts and launches.

    Each launch creates one `<run>` directory per node. Those modified since the newest one started are the same launch.
    """
    paths_by_attempt: dict[Path, list[Path]] = {}
    for path in paths:
        if attempt := _get_attempt_directory(path):
            paths_by_attempt.setdefault(attempt, []).append(path)
    attempts = sorted(paths_by_attempt, key=lambda attempt: int(attempt.name.removeprefix("attempt_")))
    last_attempts = {attempt.parent: attempt for attempt in attempts}.values()
    newest_start_time = max((attempt.stat().st_mtime for attempt in last_attempts), default=0)
    current_attempts = {
        attempt
        for attempt in last_attempts
        if max(path.stat().st_mtime for path in [attempt, *paths_by_attempt[attempt]]) >= newest_start_time
    }
    return [path for path in paths if (attempt := _get_attempt_directory(path)) is None or attempt in current_attempts]


def _select_last_batch_job(paths: list[Path]) -> list[Path]:
    job_ids = {path: int("".join(match.groups(""))) for path in paths if (match := _JOB_ID.search(path.name))}
    last_job_id = max(job_ids.values(), default=0)
    return [path for path in paths if job_ids.get(path, last_job_id) == last_job_id]
