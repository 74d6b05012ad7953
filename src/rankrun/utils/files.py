"""File helpers."""

import os


def open_private_file(path: str, flags: int) -> int:
    """An `opener` for `open` that creates the file readable by its owner only."""
    return os.open(path, flags, 0o600)
