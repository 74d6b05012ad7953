"""Logging: a bounded, redacted debug log in the run directory, and stderr if RANKRUN_LOG_LEVEL is set."""

import logging
import os
from collections.abc import Callable
from io import TextIOWrapper
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from pathlib import Path
from queue import Queue

from rankrun.utils.files import open_private_file
from rankrun.utils.redaction import redact_text

LEVEL_VARIABLE = "RANKRUN_LOG_LEVEL"
MAX_FILE_BYTES = 512 << 10
"""The log is rotated at this size, and one older file is kept."""

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
_MAX_QUEUED_RECORD_COUNT = 1000
_MAX_RECORD_LENGTH = 8000

_queue: Queue[logging.LogRecord] = Queue(_MAX_QUEUED_RECORD_COUNT)
"""Holds records until the run directory exists, and keeps a slow disk from blocking the event loop."""


class _RedactingFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        text = redact_text(super().format(record))[:_MAX_RECORD_LENGTH]
        return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


class _PrivateFileHandler(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", encoding="utf-8", opener=open_private_file)


def configure_logging() -> None:
    """Call once per process, before anything logs. Raises ValueError if RANKRUN_LOG_LEVEL is invalid."""
    logging.raiseExceptions = False  # a full disk or a full queue loses records, and must print nothing
    logger = logging.getLogger("rankrun")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(QueueHandler(_queue))
    if level := os.environ.get(LEVEL_VARIABLE, ""):
        if level.upper() not in _LEVELS:
            raise ValueError(f"{LEVEL_VARIABLE}={level!r} is not one of {', '.join(_LEVELS)}")
        handler = logging.StreamHandler()
        handler.setLevel(level.upper())
        handler.setFormatter(_RedactingFormatter())
        logger.addHandler(handler)


def start_debug_log(path: Path) -> Callable[[], None]:
    """Write all records to `path` from a thread. Returns a blocking function that flushes and stops it."""
    handler = _PrivateFileHandler(path, maxBytes=MAX_FILE_BYTES, backupCount=1, delay=True)
    handler.setFormatter(_RedactingFormatter())
    listener = QueueListener(_queue, handler)
    listener.start()
    return listener.stop
