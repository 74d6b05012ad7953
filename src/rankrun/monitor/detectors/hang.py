"""Stops a proved deadlock, and reports a stall. diagnosis/hang has the rules that tell them apart."""

import asyncio
import logging

from rankrun.diagnosis.hang.analysis import Hang, diagnose_hang
from rankrun.diagnosis.hang.correlation import correlate_stall
from rankrun.model.attempts import HANG_EXIT_CODE, AttemptResult
from rankrun.model.diagnoses import Diagnosis, Message
from rankrun.model.events import DiagnosisUpdated, NoticeIssued
from rankrun.model.observations import WorkerObservation
from rankrun.monitor.detectors.base import Detector, DetectorContext
from rankrun.utils.tasks import get_loop_time

_CONFIRMATION_DELAY_SECONDS = 0.6
_PROOF_WAIT_SECONDS = 4.0
"""A possible deadlock has this long to become provable before it is reported as a stall."""
_STALL_NOTICES_BEFORE_REMEDY = 4
"""A job that cannot connect has no training progress to lose, but a large job is slow to connect."""

logger = logging.getLogger(__name__)


class HangDetector(Detector):
    feature_key = "feature_hang_detection"

    def __init__(self, context: DetectorContext) -> None:
        self._context = context
        self._job = context.job
        self._next_check_time = 0.0
        self._stall_start_time = 0.0
        self._has_reported_stall = False

    async def poll(self) -> AttemptResult | None:
        """Collect worker states only while the nodes report that their workers are blocked or stalled."""
        status, result = self._job.status, None
        if not (status.blocked or status.stalled):
            self._clear_stall()
            self._next_check_time = 0.0
        elif get_loop_time() > self._next_check_time:
            result = await self._check_for_hang()
            self._next_check_time = get_loop_time() + max(1, len(self._job.nodes) / 100)
        return result

    async def _check_for_hang(self) -> AttemptResult | None:
        config, observations = self._context.config, await self._job.collect_worker_states()
        if len(observations) < self._job.world_size:
            return None
        hang = diagnose_hang(observations)
        if hang and hang.is_proved:
            return await self._confirm_deadlock(observations)
        if hang is None or hang.stall_seconds < config.min_stall_seconds:
            self._clear_stall()
        elif hang.deadlock_seconds < _PROOF_WAIT_SECONDS:
            pass
        elif config.hang_timeout_seconds and hang.stall_seconds >= config.hang_timeout_seconds:
            logger.info("Stopping the attempt: --hang-timeout has expired")
            return _build_result(hang, Message("stall_stopped", {"seconds": round(hang.stall_seconds)}))
        elif hang.stall_seconds >= _STALL_NOTICES_BEFORE_REMEDY * config.stall_notice_seconds and self._has_remedy(
            hang
        ):
            logger.info("Stopping the attempt: --auto-fix has a remedy for the stall")
            return _build_result(hang, None)
        elif hang.stall_seconds >= config.stall_notice_seconds:
            await self._report_stall(hang, observations)
        return None

    def _has_remedy(self, hang: Hang) -> bool:
        return self._context.has_remedy(hang.diagnosis)

    async def _confirm_deadlock(self, first_observations: list[WorkerObservation]) -> AttemptResult | None:
        """Workers are never observed at the same instant, so the proof holds only if none has progressed since."""
        await asyncio.sleep(_CONFIRMATION_DELAY_SECONDS)
        observations = await self._job.collect_worker_states()
        is_unchanged = _get_progress_hashes(observations) == _get_progress_hashes(first_observations)
        if not (is_unchanged and (hang := diagnose_hang(observations)) and hang.is_proved):
            logger.info("A second observation did not confirm the deadlock")
            return None
        logger.info("Stopping the attempt: the deadlock is confirmed")
        seconds, minutes = round(hang.deadlock_seconds), round(hang.timeout_seconds / 60)
        return _build_result(hang, Message("deadlock_stopped", {"seconds": seconds, "minutes": minutes}))

    async def _report_stall(self, hang: Hang, observations: list[WorkerObservation]) -> None:
        job = self._job
        previous, job.stall = job.stall, hang.diagnosis
        if previous and _get_stall_key(previous) == _get_stall_key(hang.diagnosis):
            return
        diagnosis = job.add_hosts(correlate_stall(hang.diagnosis, await job.collect_failures(extended_wait=False)))
        logger.info("Stall of %.0f s: %s", hang.stall_seconds, _get_stall_key(diagnosis))
        if not previous:
            self._stall_start_time, self._has_reported_stall = get_loop_time() - hang.stall_seconds, False
        # A worker that is making progress is on another line at each observation, so use the waiting workers' line.
        is_progressing = any(item.rank in diagnosis.ranks and not item.idle_seconds for item in observations)
        locations = diagnosis.rank_locations
        frame = locations[-1].frame if is_progressing and locations else diagnosis.location
        has_same_root_cause = previous and (previous.id, previous.ranks) == (diagnosis.id, diagnosis.ranks)
        if not has_same_root_cause and self._context.is_first_report((diagnosis.id, frame)):
            self._has_reported_stall = True
            job.publish(NoticeIssued(Message("stalled", {"seconds": round(hang.stall_seconds)}), diagnosis))
        job.publish(DiagnosisUpdated(diagnosis))

    def _clear_stall(self) -> None:
        if self._job.stall:
            self._job.stall, seconds = None, round(get_loop_time() - self._stall_start_time)
            logger.info("The stall has ended after %d s", seconds)
            self._job.publish(DiagnosisUpdated(None))
            if self._has_reported_stall:
                self._job.publish(NoticeIssued(Message("stall_over", {"seconds": seconds})))


def _build_result(hang: Hang, footer: Message | None) -> AttemptResult:
    return AttemptResult("hung", hang.diagnosis, HANG_EXIT_CODE, footer=footer, is_deadlock=hang.is_proved)


def _get_stall_key(diagnosis: Diagnosis) -> object:
    return diagnosis.id, diagnosis.case, diagnosis.ranks


def _get_progress_hashes(observations: list[WorkerObservation]) -> dict[int, int]:
    return {observation.rank: observation.progress_hash for observation in observations}
