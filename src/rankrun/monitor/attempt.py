"""Monitors an attempt until its result is known: success, a failure with its root cause, or a detector's stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from rankrun.causes.formatting import format_message
from rankrun.diagnosis.crash.root_cause import select_root_cause
from rankrun.diagnosis.hang.correlation import correlate_failure, correlate_hang, needs_observations
from rankrun.model.attempts import AttemptResult, build_termination_result
from rankrun.model.diagnoses import Diagnosis, Message
from rankrun.model.events import NoticeIssued
from rankrun.model.failures import FailurePriority
from rankrun.model.spec import MonitorConfig
from rankrun.monitor.detectors import DETECTOR_TYPES
from rankrun.monitor.detectors.base import Detector, DetectorContext
from rankrun.monitor.job_monitor import FULL_HISTORY_LENGTH, JobMonitor
from rankrun.monitor.node_monitor import UNINTERRUPTIBLE_CASE
from rankrun.utils.exit_codes import convert_exit_code_to_signal
from rankrun.utils.tasks import run_until_first

_POLL_INTERVAL_SECONDS = 0.1

logger = logging.getLogger(__name__)


class AttemptMonitor:
    """One instance serves all attempts of a run, so that no notice is repeated after a restart."""

    def __init__(
        self,
        config: MonitorConfig,
        has_remedy: Callable[[Diagnosis], bool] = lambda diagnosis: False,
        detector_types: Sequence[type[Detector]] = DETECTOR_TYPES,
    ) -> None:
        self._config = config
        self._has_remedy = has_remedy
        self._detector_types = detector_types
        self._reported_keys: set[object] = set()

    async def wait_for_result(self, job: JobMonitor) -> AttemptResult:
        context = DetectorContext(self._config, job, self._has_remedy, self._reported_keys)
        detectors = _DetectorSet(context, self._detector_types)
        result = None
        while not result:  # a failure can be retracted before it is read here, as when a worker leaves state D
            result = await run_until_first(job.wait_until_ended(), detectors.poll_until_stop())
            if job.status.failed:
                result = await _diagnose_failure(job)
            elif job.status.finished:
                await detectors.check_after_success()
                result = AttemptResult("succeeded")
            elif result and result.outcome == "hung" and result.diagnosis:
                candidates = await job.collect_failures(extended_wait=False)
                result = replace(result, diagnosis=correlate_hang(result.diagnosis, candidates))
        return replace(result, diagnosis=result.diagnosis and job.add_hosts(result.diagnosis))


class _DetectorSet:
    """The detectors of one attempt. A defect in one must not stop a job that may be healthy, nor the others."""

    def __init__(self, context: DetectorContext, detector_types: Sequence[type[Detector]]) -> None:
        self._context = context
        self._detectors: list[Detector] = []
        for detector_type in detector_types:
            try:
                self._detectors.append(detector_type(context))
            except Exception as error:
                self._report_failure(detector_type, error)

    async def poll_until_stop(self) -> AttemptResult:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            for detector in list(self._detectors):
                if result := await self._run_check(detector, detector.poll()):
                    return result

    async def check_after_success(self) -> None:
        for detector in list(self._detectors):
            await self._run_check(detector, detector.check_after_success())

    async def _run_check(self, detector: Detector, check: Awaitable[AttemptResult | None]) -> AttemptResult | None:
        try:
            return await check
        except Exception as error:
            self._detectors.remove(detector)
            self._report_failure(type(detector), error)
            return None

    def _report_failure(self, detector_type: type[Detector], error: Exception) -> None:
        logger.error("%s failed, and is disabled for this attempt", detector_type.__name__, exc_info=error)
        if self._context.is_first_report(detector_type):
            feature = format_message(detector_type.feature_key, self._context.config.lang)
            message = Message("detector_disabled", {"feature": feature, "reason": repr(error)})
            self._context.job.publish(NoticeIssued(message))


async def _diagnose_failure(job: JobMonitor) -> AttemptResult:
    candidates = await job.collect_failures(extended_wait=False)
    if not candidates or select_root_cause(candidates).priority > FailurePriority.EXITED:
        # The root-cause worker may be slow to respond, or to exit.
        candidates = await job.collect_failures(extended_wait=True) or candidates
    if not candidates:  # the node that failed is gone, or does not respond
        return AttemptResult("failed", Diagnosis("unknown", None, "possible"), 1)
    root_cause = select_root_cause(candidates)
    diagnosis = root_cause.diagnosis
    logger.info("Failures: %s", [(item.priority.name, item.diagnosis.id, item.diagnosis.ranks) for item in candidates])
    stop_signal = convert_exit_code_to_signal(root_cause.exit_code)
    if (diagnosis.id, diagnosis.case) == ("terminated", None) and stop_signal:
        return build_termination_result(stop_signal)
    if needs_observations(root_cause):
        observations = await job.collect_worker_states(FULL_HISTORY_LENGTH)
        diagnosis = correlate_failure(root_cause, candidates, job.stall, observations)
    return AttemptResult("failed", diagnosis, root_cause.exit_code, is_fatal=diagnosis.case == UNINTERRUPTIBLE_CASE)
