"""Monitors this node's workers during one attempt, whoever started them."""

import asyncio
import logging
import os
import signal
import time
from collections import Counter
from functools import partial
from itertools import chain, repeat

import psutil
from msgspec.structs import replace

from rankrun.diagnosis.crash.candidates import build_candidate
from rankrun.diagnosis.crash.root_cause import merge_candidates
from rankrun.host import activity
from rankrun.model.diagnoses import Diagnosis
from rankrun.model.events import Event, JobEvent, MonitoringDisabled, WorkerExited
from rankrun.model.exceptions import ExceptionInfo
from rankrun.model.failures import FailureCandidate, FailurePriority, WorkerExitInfo
from rankrun.model.observations import NodeStatus, WorkerObservation
from rankrun.model.spec import MonitorConfig
from rankrun.monitor.host_evidence import HostEvidenceCollector
from rankrun.monitor.worker import Worker
from rankrun.monitor.worker_monitor import WorkerMonitor
from rankrun.process.manager import wait_for_exits
from rankrun.process.termination import signal_processes
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.exit_codes import convert_to_shell_exit_code
from rankrun.utils.publisher import Publisher
from rankrun.utils.threads import run_with_timeout

UNINTERRUPTIBLE_CASE = "in-the-kernel"

_MIN_HEARTBEAT_INTERVAL_SECONDS = 0.5
_HEARTBEAT_RESPONSE_SECONDS = 0.05
_ACTIVITY_INTERVAL_SECONDS = 0.9
_SUSPENSION_SECONDS = 5.0
"""A sleep that overruns by this much means that Ctrl-Z or a scheduler suspended the agent along with its workers."""
_OBSTRUCTED_IDLE_SECONDS = 1.5
_MAX_UNRESPONSIVE_DUMP_COUNT = 4
_MAX_RESPONSIVE_DUMP_COUNT = 16
_SNAPSHOT_TIMEOUT_SECONDS = 0.1
_EXTENDED_SNAPSHOT_TIMEOUT_SECONDS = 0.7
_CRASH_EXIT_TIMEOUT_SECONDS = 1.0
_HOST_EVIDENCE_TIMEOUT_SECONDS = 0.5
_DEADLOCK_KILL_DELAY_SECONDS = 1.2

logger = logging.getLogger(__name__)


class NodeMonitor:
    def __init__(self, config: MonitorConfig, node_rank: int, world_size: int, events: Publisher[Event]) -> None:
        self.world_size = world_size
        self.worker_monitors: list[WorkerMonitor] = []
        self.status_changes: Publisher[None] = Publisher()
        self.forwarded_signals: set[int] = set()
        """Signals that were passed to the workers without stopping the job."""
        self.unprinted_exceptions: dict[int, ExceptionInfo] = {}
        """By rank: exceptions whose traceback the worker had not printed when its failure was collected."""
        self._config = config
        self._node_rank = node_rank
        self._events = events
        self._host_evidence = HostEvidenceCollector(config)
        self._is_marked_failed = self._is_blocked = self._is_stalled = False
        self._last_activity_time = 0.0
        self._uninterruptible_ranks: tuple[int, ...] = ()
        self._last_interruptible_times: dict[int, float] = {}
        self._uninterruptible_timeout = 0.0
        with log_and_suppress(logger, "parse TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT", ValueError):
            self._uninterruptible_timeout = float(os.environ.get("TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT", 0))
        self._tasks = [
            asyncio.create_task(self._host_evidence.sample_oom_kills()),
            asyncio.create_task(self._poll_heartbeats()),
        ]

    @property
    def workers(self) -> list[Worker]:
        return [monitor.worker for monitor in self.worker_monitors]

    @property
    def pids(self) -> dict[int, int]:
        """The PID of each running worker, by rank."""
        return {worker.global_rank: worker.pid for worker in self.workers if worker.exit_code is None}

    @property
    def status(self) -> NodeStatus:
        exit_codes = [worker.exit_code for worker in self.workers]
        failed = any(exit_codes) or bool(self._uninterruptible_ranks) or self._is_marked_failed
        finished = all(exit_code == 0 for exit_code in exit_codes)
        return NodeStatus(failed, finished, self._is_blocked or finished, self._is_stalled and not finished)

    @property
    def is_obstructed(self) -> bool:
        """Whether the workers are not training: they have ended, or one of them makes no progress."""
        status = self.status
        is_idle = any(monitor.idle_seconds >= _OBSTRUCTED_IDLE_SECONDS for monitor in self.worker_monitors)
        return status.failed or status.finished or is_idle

    def add_worker(self, worker: Worker) -> None:
        self.worker_monitors.append(WorkerMonitor(worker, self._node_rank))
        worker.process.exit.add_done_callback(lambda _: self._handle_exit(worker))

    def mark_failed(self) -> None:
        """Record the failure of a worker that is still running, as one does that waits for `--pdb`."""
        self._is_marked_failed = True
        self.status_changes.publish(None)

    def publish(self, event: JobEvent) -> None:
        self._events.publish(event)

    async def collect_worker_states(self, history_length: int, dump_stacks: bool) -> list[WorkerObservation]:
        """Each stack dump costs a process, so only the workers that have been idle longest get one."""
        dump_counts: Counter[bool] = Counter()

        def should_dump_stack(monitor: WorkerMonitor) -> bool:
            if monitor.may_be_blocked:
                return True
            is_unresponsive = monitor.worker.connection.request_time is not None
            dump_counts[is_unresponsive] += 1
            max_count = _MAX_UNRESPONSIVE_DUMP_COUNT if is_unresponsive else _MAX_RESPONSIVE_DUMP_COUNT
            return dump_counts[is_unresponsive] <= max_count

        monitors = sorted(self.worker_monitors, key=lambda monitor: -monitor.idle_seconds)
        return await asyncio.gather(
            *(
                monitor.observe_worker(history_length, dump_stacks and should_dump_stack(monitor))
                for monitor in monitors
            )
        )

    async def collect_failures(self, extended_wait: bool) -> list[FailureCandidate]:
        """Return the failure candidates, most likely root cause first. Call this before signalling any worker."""
        if ranks := self._uninterruptible_ranks:
            diagnosis = Diagnosis("rank-stalled", UNINTERRUPTIBLE_CASE, "certain", ranks)
            return [FailureCandidate(FailurePriority.FAILED, diagnosis, time.time())]
        workers = self.workers
        timeout_seconds = _EXTENDED_SNAPSHOT_TIMEOUT_SECONDS if extended_wait else _SNAPSHOT_TIMEOUT_SECONDS
        snapshots = await asyncio.gather(*(worker.connection.request_snapshot(timeout_seconds) for worker in workers))
        await wait_for_exits([worker.process for worker in workers if worker.is_crashing], _CRASH_EXIT_TIMEOUT_SECONDS)
        for exit_code in (worker.exit_code for worker in workers):
            if exit_code and -exit_code in self.forwarded_signals:
                diagnosis = Diagnosis("terminated", None, "certain")
                return [FailureCandidate(FailurePriority.FAILED, diagnosis, 0, convert_to_shell_exit_code(exit_code))]
        exit_infos = {
            worker.global_rank: worker.build_exit_info(worker.connection.final_snapshot or snapshot)
            for worker, snapshot in zip(workers, snapshots, strict=True)
        }
        candidates = merge_candidates(filter(None, map(build_candidate, exit_infos.values())))
        self.unprinted_exceptions = {
            item.diagnosis.ranks[0]: item.unprinted_exception for item in candidates if item.unprinted_exception
        }
        if candidates and candidates[0].priority < FailurePriority.SECONDARY:
            candidates[0] = await self._add_host_evidence(candidates[0], exit_infos[candidates[0].diagnosis.ranks[0]])
        return [replace(candidate, unprinted_exception=None) for candidate in candidates]

    def start_killing_deadlocked_workers(self) -> None:
        """Call after the stop signal: a Python handler cannot run while its worker is blocked in a collective."""
        self._tasks.append(asyncio.create_task(self._kill_deadlocked_workers()))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _handle_exit(self, worker: Worker) -> None:
        logger.debug("Rank %d (PID %d) exited with code %s", worker.global_rank, worker.process.pid, worker.exit_code)
        self._events.publish(WorkerExited(worker.build_result()))
        self.status_changes.publish(None)

    async def _poll_heartbeats(self) -> None:
        interval_seconds = max(_MIN_HEARTBEAT_INTERVAL_SECONDS, self._config.monitor_interval)
        try:
            while True:
                monitors = [monitor for monitor in self.worker_monitors if monitor.worker.exit_code is None]
                for monitor in monitors:
                    monitor.worker.connection.request_heartbeat()
                await _sleep_between_polls(monitors, _HEARTBEAT_RESPONSE_SECONDS)
                previous_state = self._is_blocked, self._is_stalled, self._uninterruptible_ranks
                await self._update_status(monitors)
                if previous_state != (self._is_blocked, self._is_stalled, self._uninterruptible_ranks):
                    self.status_changes.publish(None)
                await _sleep_between_polls(monitors, interval_seconds - _HEARTBEAT_RESPONSE_SECONDS)
        except Exception as error:
            logger.exception("Heartbeat polling failed, and is disabled for this attempt")
            self._events.publish(MonitoringDisabled(self.workers[0].global_rank, repr(error)))

    async def _update_status(self, monitors: list[WorkerMonitor]) -> None:
        idle_seconds = [monitor.idle_seconds for monitor in monitors]
        are_all_waiting = bool(monitors) and all(idle_seconds)
        are_all_waiting = are_all_waiting and all(await asyncio.gather(*(item.is_in_wait() for item in monitors)))
        max_idle_seconds, now = max(idle_seconds, default=0), time.monotonic()
        is_near_stall = max_idle_seconds and max_idle_seconds > self._config.min_stall_seconds - 2
        if is_near_stall and not are_all_waiting:
            await asyncio.gather(*(monitor.is_in_wait() for monitor in monitors if monitor.idle_seconds))
        if are_all_waiting or is_near_stall:
            await asyncio.gather(*(monitor.probe_gpu_waits() for monitor in monitors))
        if (are_all_waiting or is_near_stall) and now - self._last_activity_time > _ACTIVITY_INTERVAL_SECONDS:
            self._last_activity_time = now
            process_trees = activity.find_process_trees([monitor.worker.process.pid for monitor in monitors])
            for monitor in monitors:
                monitor.sample_activity(process_trees.get(monitor.worker.process.pid, []))
        self._is_blocked = are_all_waiting and all(monitor.may_be_blocked for monitor in monitors)
        self._is_stalled = bool(max_idle_seconds) and max_idle_seconds >= self._config.min_stall_seconds
        if self._uninterruptible_timeout > 0:
            workers = (monitor.worker for monitor in monitors)
            self._uninterruptible_ranks = tuple(item.global_rank for item in workers if self._is_stuck(item, now))

    def _is_stuck(self, worker: Worker, now: float) -> bool:
        """Return whether `worker` has been in state D for TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT."""
        if activity.read_process_state(worker.process.pid) != psutil.STATUS_DISK_SLEEP:
            self._last_interruptible_times[worker.global_rank] = now
        return now - self._last_interruptible_times.setdefault(worker.global_rank, now) >= self._uninterruptible_timeout

    async def _kill_deadlocked_workers(self) -> None:
        """On gloo, the death of one worker unblocks the others so that they can save, so only one is killed first."""
        await asyncio.sleep(_DEADLOCK_KILL_DELAY_SECONDS)
        for kill_count in chain([1], repeat(len(self.worker_monitors))):
            while not self._is_blocked:
                await asyncio.sleep(0.1)
            logger.info("Killing %d deadlocked workers", kill_count)
            signal_processes(list(self.pids.values())[-kill_count:], signal.SIGKILL)
            await asyncio.sleep(_DEADLOCK_KILL_DELAY_SECONDS)

    async def _add_host_evidence(self, candidate: FailureCandidate, exit_info: WorkerExitInfo) -> FailureCandidate:
        peak_bytes = {worker.global_rank: worker.build_result().peak_memory or 0 for worker in self.workers}
        add_evidence = partial(
            self._host_evidence.add_evidence, candidate.diagnosis, exit_info, self.world_size, peak_bytes
        )
        diagnosis = await run_with_timeout(_HOST_EVIDENCE_TIMEOUT_SECONDS, add_evidence)
        return replace(candidate, diagnosis=diagnosis or candidate.diagnosis)


async def _sleep_between_polls(monitors: list[WorkerMonitor], seconds: float) -> None:
    """Sleep. Time during which the job was suspended does not count as idle time."""
    start_time = time.monotonic()
    await asyncio.sleep(seconds)
    if time.monotonic() - start_time > seconds + _SUSPENSION_SECONDS:
        for monitor in monitors:
            monitor.record_progress()
