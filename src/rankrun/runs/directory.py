"""Run directories: one private directory per run, under the user's state directory. docs/report.md lists the files."""

import fcntl
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import msgspec

from rankrun.model.diagnoses import Language
from rankrun.model.report import SCHEMA, MemoryRecord, Report
from rankrun.model.run_files import MANIFEST_FILE, MEMORY_FILE
from rankrun.utils.errors import log_and_suppress

FORMAT = 1
MAX_TOTAL_BYTES = 200 << 20
MAX_RUN_COUNT = 200

_MAX_UNLOCKED_RUN_SECONDS = 30 * 24 * 3600
"""On a file system without locks, a run that is younger than this may still be running."""

logger = logging.getLogger(__name__)


class UnreadableRunError(Exception):
    """The text is one line for the user."""


class _Manifest(msgspec.Struct):
    format: int
    lang: str = "en"
    """The language of report.json."""


def generate_run_id() -> str:
    """Return an id that sorts by start time. It uses UTC, so daylight saving time does not affect the order."""
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1000):03}{os.urandom(3).hex()}"


def create_run_directory(run_id: str, lang: Language, log_directory: Path | None) -> Path | None:
    """Create the run directory, or use torchrun's `log_directory` as one. Returns None if no location is writable."""
    if log_directory:
        _write_manifest(log_directory, lang)
        with log_and_suppress(logger, "link to the log directory", OSError):
            _create_root(_get_roots()[0]).joinpath(run_id).symlink_to(log_directory)
        return log_directory
    for root in _get_roots():
        with log_and_suppress(logger, f"create a run directory in {root}", OSError):
            directory = _create_root(root) / run_id
            directory.mkdir(0o700)
            if _write_manifest(directory, lang):
                return directory
            directory.rmdir()
    return None


def get_report_path(directory: Path, lang: Language, run_lang: str) -> Path:
    """Each language has its own report, so that a stored run does not depend on a later release's catalog."""
    return directory / ("report.json" if lang == run_lang else f"report.{lang}.json")


def get_tail_path(directory: Path, rank: int) -> Path:
    return directory / "tails" / f"rank{rank}.log"


def is_run_directory(path: Path) -> bool:
    return os.path.isfile(path / MANIFEST_FILE)


def find_last_run() -> Path | None:
    return max(filter(is_run_directory, _list_runs()), key=lambda run: run.name, default=None)


def read_report(directory: Path, lang: Language) -> Report:
    try:
        manifest = msgspec.json.decode((directory / MANIFEST_FILE).read_bytes(), type=_Manifest)
        if manifest.format > FORMAT:
            raise UnreadableRunError(
                f"{directory} was written by a later rankrun (format {manifest.format}); upgrade to read it"
            )
        path = get_report_path(directory, lang, manifest.lang)
        # The disk may have filled up, or the agent may have been killed, before the first report was written.
        report = msgspec.json.decode(path.read_bytes(), type=Report) if path.exists() else Report(outcome="running")
    except (OSError, msgspec.DecodeError) as error:
        raise UnreadableRunError(f"{directory} holds no readable report of schema {SCHEMA}: {error}") from None
    if report.outcome == "running" and not _is_running(directory):
        return msgspec.structs.replace(report, outcome="unknown")
    return report


def read_memory(directory: Path) -> MemoryRecord | None:
    """Return None if there is no record, as for a run that ended immediately."""
    with log_and_suppress(logger, f"read {MEMORY_FILE}", OSError, msgspec.DecodeError):
        return msgspec.json.decode((directory / MEMORY_FILE).read_bytes(), type=MemoryRecord)
    return None


def prune_runs() -> None:
    """Delete the oldest finished runs. For a run under `--log-dir`, only the link to it is deleted."""
    remaining_bytes = MAX_TOTAL_BYTES
    for index, run in enumerate(sorted(_list_runs(), key=lambda run: run.name, reverse=True)):
        with log_and_suppress(logger, f"prune {run}", OSError):
            if run.is_symlink():
                if index >= MAX_RUN_COUNT:
                    run.unlink()
                continue
            remaining_bytes -= _measure_bytes(run)
            is_over_limit = remaining_bytes < 0 or index >= MAX_RUN_COUNT
            if index and is_over_limit and is_run_directory(run) and not _is_running(run):
                logger.info("Deleting the old run %s", run)
                shutil.rmtree(run)


def _get_roots() -> list[Path]:
    """Return the directories that can contain runs, in order of preference."""
    state_home = os.environ.get("XDG_STATE_HOME", "")
    state_home = state_home if os.path.isabs(state_home) else os.path.expanduser("~/.local/state")
    roots = [Path(state_home, "rankrun", "runs")] if os.path.isabs(state_home) else []
    with log_and_suppress(logger, "find a temporary directory", OSError):
        roots.append(Path(tempfile.gettempdir(), f"rankrun-{os.getuid()}"))
    return roots or [Path(os.devnull)]


def _create_root(root: Path) -> Path:
    root.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_trusted(root):
        raise PermissionError(root)
    return root


def _is_trusted(root: Path) -> bool:
    """Any user can create a directory or a link with this name in /tmp."""
    return root.lstat().st_uid == os.getuid() or not root.parent.stat().st_mode & 0o002


def _list_runs() -> list[Path]:
    runs: list[Path] = []
    for root in filter(os.path.lexists, _get_roots()):
        with log_and_suppress(logger, f"list {root}", OSError):
            runs += root.iterdir() if _is_trusted(root) else []
    return runs


def _write_manifest(directory: Path, lang: Language) -> bool:
    """Write and lock the manifest. The lock is held until this process exits, and marks the run as running."""
    with log_and_suppress(logger, "write the manifest", OSError):
        descriptor = os.open(directory / MANIFEST_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        with log_and_suppress(logger, "lock the manifest", OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.write(descriptor, msgspec.json.encode(_Manifest(FORMAT, lang)) + b"\n")
        return True
    with log_and_suppress(logger, "delete the empty manifest", OSError):  # a full disk can still create an empty file
        (directory / MANIFEST_FILE).unlink()
    return False


def _is_running(directory: Path) -> bool:
    try:
        with open(directory / MANIFEST_FILE, "rb") as manifest:
            fcntl.flock(manifest, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        logger.debug("Failed to test the lock of %s: %r", directory, error)
        return time.time() - directory.stat().st_mtime < _MAX_UNLOCKED_RUN_SECONDS
    return False


def _measure_bytes(directory: Path) -> int:
    return sum(os.lstat(os.path.join(root, name)).st_size for root, _, names in os.walk(directory) for name in names)
