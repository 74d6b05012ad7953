"""Reports stragglers: ranks that consistently make the others wait."""

from rankrun.diagnosis.stragglers import diagnose_stragglers
from rankrun.model.events import NoticeIssued
from rankrun.monitor.detectors.base import Detector, DetectorContext
from rankrun.utils.tasks import get_loop_time

_MIN_INTERVAL_SECONDS = 10.0
_MAX_OBSERVATION_AGE_SECONDS = 2.0


class StragglerDetector(Detector):
    feature_key = "feature_straggler_detection"

    def __init__(self, context: DetectorContext) -> None:
        self._context = context
        self._interval_seconds = max(_MIN_INTERVAL_SECONDS, len(context.job.nodes) / 20)
        self._last_check_time = get_loop_time()

    async def poll(self) -> None:
        if get_loop_time() - self._last_check_time > self._interval_seconds and self._context.job.is_progressing:
            await self._compare_wait_times()
            self._last_check_time = get_loop_time()

    async def check_after_success(self) -> None:
        await self._compare_wait_times()

    async def _compare_wait_times(self) -> None:
        job = self._context.job
        diagnosis = diagnose_stragglers(await job.get_recent_worker_states(_MAX_OBSERVATION_AGE_SECONDS))
        if diagnosis and [rank for rank in diagnosis.ranks if self._context.is_first_report(("straggler", rank))]:
            job.publish(NoticeIssued(None, job.add_hosts(diagnosis)))
