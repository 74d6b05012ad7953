"""Reads files under /proc and /sys."""

import logging
from pathlib import Path

logger = logging.getLogger(__name__)


def read_kernel_file(path: Path) -> str:
    """Return the content of `path`, or an empty string if it cannot be read.

    A missing file is not logged: callers poll processes that may have exited, and probe both cgroup versions.
    """
    try:
        return path.read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""
    except OSError as error:
        logger.debug("Failed to read %s: %r", path, error)
        return ""
