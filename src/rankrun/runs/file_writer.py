"""Writes files from a thread. A file that cannot be written never stops the job."""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rankrun.model.events import Event, WriteFailed
from rankrun.utils.files import open_private_file
from rankrun.utils.publisher import Publisher
from rankrun.utils.redaction import redact_text

logger = logging.getLogger(__name__)


class FileWriter:
    """Performs writes in the order of submission. The files are private to the user."""

    def __init__(self, run_directory: Path | None, events: Publisher[Event]) -> None:
        self.executor = ThreadPoolExecutor(1)
        self._run_directory = run_directory
        self._events = events

    def append_bytes(self, path: Path, data: bytes) -> None:
        self._submit_write(path, lambda: _append_to_file(path, data))

    def write_bytes(self, path: Path, data: bytes) -> asyncio.Future[None]:
        """Replace the file atomically."""
        return self._submit_write(path, lambda: _replace_file(path, data))

    def write_redacted_text(self, path: Path, text: str) -> None:
        """Redact in the thread: a long text takes time, and the diagnosis must not wait for it."""
        self._submit_write(path, lambda: _replace_file(path, redact_text(text).encode()))

    async def drain(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self.executor, lambda: None)

    def _submit_write(self, path: Path, write: Callable[[], None]) -> asyncio.Future[None]:
        def report_error(future: asyncio.Future[None]) -> None:
            if error := future.exception():
                logger.debug("Failed to write %s: %r", path, error)
                # A healthy job prints nothing about the run directory, only about files that the user requested.
                if isinstance(error, OSError) and self._run_directory not in path.parents:
                    self._events.publish(WriteFailed(str(path), error.strerror or str(error)))

        future = asyncio.get_running_loop().run_in_executor(self.executor, write)
        future.add_done_callback(report_error)
        return future


def _append_to_file(path: Path, data: bytes) -> None:
    with open(path, "ab", opener=open_private_file) as file:
        file.write(data)


def _replace_file(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        _append_to_file(path, data)
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(temporary_path, "wb", opener=open_private_file) as file:
            file.write(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
