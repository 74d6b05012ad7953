"""Selects the frame that a diagnosis points to."""

from collections.abc import Sequence

from rankrun.model.exceptions import Frame
from rankrun.utils.source_paths import is_user_file


def find_user_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame in the user's own code. `frames` is ordered outermost first."""
    return next((frame for frame in reversed(frames) if is_user_file(frame.file)), None)
