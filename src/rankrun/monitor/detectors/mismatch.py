"""Reports mismatched collectives that completed without an error, and so may have produced wrong results."""

from msgspec.structs import replace

from rankrun.diagnosis.hang.mismatch import find_mismatch_in_history
from rankrun.model.diagnoses import Message
from rankrun.model.events import NoticeIssued
from rankrun.monitor.detectors.base import Detector, DetectorContext
from rankrun.monitor.job_monitor import FULL_HISTORY_LENGTH
from rankrun.utils.tasks import get_loop_time

_FIRST_INTERVAL_SECONDS = 10.0
_MAX_INTERVAL_SECONDS = 120.0


class MismatchDetector(Detector):
    feature_key = "feature_mismatch_detection"

    def __init__(self, context: DetectorContext) -> None:
        self._context = context
        self._interval_seconds = _FIRST_INTERVAL_SECONDS
        self._last_check_time = get_loop_time()

    async def poll(self) -> None:
        if get_loop_time() - self._last_check_time > self._interval_seconds and self._context.job.is_progressing:
            await self._compare_histories()
            self._last_check_time = get_loop_time()
            self._interval_seconds = min(2 * self._interval_seconds, _MAX_INTERVAL_SECONDS)

    async def check_after_success(self) -> None:
        await self._compare_histories()

    async def _compare_histories(self) -> None:
        job = self._context.job
        observations = [
            replace(observation, operations=tuple(operation for operation in observation.operations if operation.done))
            for observation in await job.collect_worker_states(FULL_HISTORY_LENGTH, dump_stacks=False)
        ]
        diagnosis = find_mismatch_in_history(observations)
        if diagnosis and self._context.is_first_report(("mismatch", diagnosis.location)):
            job.publish(NoticeIssued(Message("silent_mismatch"), job.add_hosts(diagnosis)))
