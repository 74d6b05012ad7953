"""Records the job's memory usage over time, in space that does not grow with the run's duration."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path

import msgspec

from rankrun.host import memory
from rankrun.model.report import MemoryRecord, MemorySample
from rankrun.model.run_files import MEMORY_FILE
from rankrun.runs.file_writer import FileWriter

MAX_SAMPLE_COUNT = 240
MIN_INTERVAL_SECONDS = 0.5

_MAX_INTERVAL_SECONDS = 2.0
_MAX_SAVE_INTERVAL_SECONDS = 30.0
_SAVE_ON_INCREASE_FRACTION = 0.05
"""Of the memory limit. An OOM kill can hit the agent too, and the increase before it is the useful evidence."""


class MemorySeries:
    """At most MAX_SAMPLE_COUNT evenly spaced samples. Adjacent ones merge into their maximum, so no peak is lost."""

    def __init__(self) -> None:
        self.samples: list[MemorySample] = []
        self.bucket_seconds = MIN_INTERVAL_SECONDS / 2
        self._bucket_start_time = 0.0

    def add(self, sample: MemorySample) -> None:
        if self.samples and 0 <= sample.time - self._bucket_start_time < self.bucket_seconds:
            self.samples[-1] = _merge_samples(self.samples[-1], sample)
            return
        if len(self.samples) == MAX_SAMPLE_COUNT:
            self.bucket_seconds = 2 * max(self.bucket_seconds, MIN_INTERVAL_SECONDS)
            pairs = (self.samples[index : index + 2] for index in range(0, MAX_SAMPLE_COUNT, 2))
            self.samples = [reduce(_merge_samples, pair) for pair in pairs]
        self._bucket_start_time = sample.time
        self.samples.append(sample)


class MemorySampler:
    def __init__(
        self, run_directory: Path | None, files: FileWriter, get_pids: Callable[[], Mapping[int, int]]
    ) -> None:
        """`get_pids` returns the PID of each running worker, by rank."""
        self._run_directory = run_directory
        self._files = files
        self._get_pids = get_pids
        self._series = MemorySeries()
        self._limit: memory.MemoryLimit | None = None
        self._last_write: asyncio.Future[None] | None = None
        self._task = asyncio.create_task(self._sample_periodically())

    def close(self) -> None:
        self._task.cancel()
        self._save_samples()

    async def _sample_periodically(self) -> None:
        next_save_time, save_interval, saved_peak_bytes = 0.0, MIN_INTERVAL_SECONDS, 0
        while True:
            await asyncio.sleep(min(max(self._series.bucket_seconds / 2, MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS))
            if not (pids := self._get_pids()):
                continue
            limit = self._limit = self._limit or memory.MemoryInfo().find_tightest_limit()
            resident_bytes = {rank: size for rank, pid in pids.items() if (size := memory.read_resident_bytes(pid))}
            self._series.add(MemorySample(round(time.time(), 3), used_bytes := limit.read_usage(), resident_bytes))
            has_increased = used_bytes - saved_peak_bytes > _SAVE_ON_INCREASE_FRACTION * limit.size_bytes
            # On an unresponsive mount, writes would otherwise queue up for the rest of the run.
            is_writing = self._last_write and not self._last_write.done()
            if (time.monotonic() >= next_save_time or has_increased) and not is_writing:
                save_interval = min(2 * save_interval, _MAX_SAVE_INTERVAL_SECONDS)
                next_save_time, saved_peak_bytes = time.monotonic() + save_interval, max(used_bytes, saved_peak_bytes)
                self._save_samples()

    def _save_samples(self) -> None:
        if self._limit and self._run_directory:
            data = msgspec.json.encode(MemoryRecord(self._limit.size_bytes, tuple(self._series.samples)))
            self._last_write = self._files.write_bytes(self._run_directory / MEMORY_FILE, data)


def _merge_samples(earlier: MemorySample, later: MemorySample) -> MemorySample:
    peaks = {rank: max(size, earlier.ranks.get(rank, 0)) for rank, size in later.ranks.items()}
    return MemorySample(later.time, max(earlier.used, later.used), {**earlier.ranks, **peaks})
