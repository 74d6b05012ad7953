"""Samples the main thread's stack, and whether a collective is pending, over the last minute."""

import sys
from collections import Counter, deque
from itertools import pairwise

from rankrun.rpc.protocol import JsonObject
from rankrun.utils.source_paths import is_user_file
from rankrun.worker import stacks

_MEAN_INTERVAL_SECONDS = 0.1
_INVERSE_GOLDEN_RATIO = 0.6180339887
_MAX_SAMPLE_COUNT = 600
_MAX_DISTINCT_SAMPLE_COUNT = 48
_WINDOW_COUNT = 4

_Location = tuple[str, int, str]
"""File, line and function."""
_Sample = tuple[_Location, _Location, bool, bool]
"""The innermost user frame, the innermost frame, `in_data_loader` and `has_pending_collective`."""


class StackSampler:
    def __init__(self) -> None:
        self._samples: deque[tuple[_Sample, int]] = deque(maxlen=_MAX_SAMPLE_COUNT)
        self._phase = 0.0

    def compute_next_interval(self) -> float:
        """Return the seconds until the next sample, with jitter, so that sampling cannot alias with training steps.

        The jitter is a low-discrepancy sequence, because `random` would advance the script's generator.
        """
        self._phase = (self._phase + _INVERSE_GOLDEN_RATIO) % 1
        return _MEAN_INTERVAL_SECONDS * (0.5 + self._phase)

    def record_sample(self, thread_id: int, has_pending_collective: bool, communication_hash: int) -> None:
        frames = list(stacks.walk_stack(sys._current_frames().get(thread_id)))
        user_frame = next((frame for frame in frames if is_user_file(frame.f_code.co_filename)), frames[0])
        user_location, innermost_location = (
            (frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in (user_frame, frames[0])
        )
        in_data_loader = any(frame.f_code.co_filename.endswith("utils/data/dataloader.py") for frame in frames)
        sample = user_location, innermost_location, in_data_loader, has_pending_collective
        self._samples.append((sample, communication_hash))

    def describe_profile(self) -> JsonObject | None:
        """Return a `StackProfile`, or None if there are fewer samples than windows."""
        samples, size = list(self._samples), len(self._samples) // _WINDOW_COUNT
        if not size:
            return None
        windows = [samples[start : start + size] for start in range(len(samples) % _WINDOW_COUNT, len(samples), size)]
        counters = [Counter(sample for sample, _ in window) for window in windows]
        return {
            "samples": [
                _describe_sample(sample, [counter[sample] for counter in counters])
                for sample, _ in sum(counters, Counter[_Sample]()).most_common(_MAX_DISTINCT_SAMPLE_COUNT)
            ],
            "samples_per_window": size,
            "min_progress_count": min(
                sum(previous != current for (_, previous), (_, current) in pairwise(window)) for window in windows
            ),
        }


def _describe_sample(sample: _Sample, counts: list[int]) -> JsonObject:
    user_location, innermost_location, in_data_loader, has_pending_collective = sample
    return {
        "stack": [stacks.describe_frame(*user_location), stacks.describe_frame(*innermost_location)],
        "in_data_loader": in_data_loader,
        "has_pending_collective": has_pending_collective,
        "counts": counts,
    }
