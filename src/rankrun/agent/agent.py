"""The attempt loop. The agent alone owns the attempt's state, launch configuration and worker group."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

from rankrun.agent import preflight, torchrun_records
from rankrun.agent.environment import build_shared_environment
from rankrun.agent.launch_config import LaunchConfig, apply_remedy, create_launch_config
from rankrun.agent.planner import WorkerPlanner
from rankrun.agent.single_node import SingleNode
from rankrun.agent.spawner import WorkerSpawner
from rankrun.agent.worker_group import WorkerGroup
from rankrun.cluster.store import StoreServer
from rankrun.model.attempts import (
    AttemptResult,
    AttemptState,
    NodeNotNeeded,
    RankAssignment,
    RestartDecision,
    StartupError,
)
from rankrun.model.diagnoses import Diagnosis, Language, Message
from rankrun.model.events import AttemptEnded, ConsoleMessage, DiagnosisUpdated, NoticeIssued, RunEnded
from rankrun.model.overview import JobOverview
from rankrun.model.spec import JobSpec, UsageError
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.monitor.overview import build_overview
from rankrun.monitor.server import MonitorServer, TerminalRequest
from rankrun.output.layout import create_log_directory
from rankrun.process.manager import ProcessManager
from rankrun.process.signals import SignalHandler
from rankrun.recovery.policy import RestartPolicy
from rankrun.recovery.remedies import select_remedy
from rankrun.runs.session import RunSession
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.tasks import wait_for_any

_T = TypeVar("_T")
_SLOW_STOP_SECONDS = 0.7

logger = logging.getLogger(__name__)


class _StopRequested(Exception):
    pass


class Membership(Protocol):
    """This node's participation in the job."""

    async def join(self, state: AttemptState, local_world_size: int) -> RankAssignment:
        """Wait for the next attempt's rank assignment. Its state is newer than `state` on a node that joins late."""

    async def monitor_attempt(self, assignment: RankAssignment, node: NodeMonitor) -> RestartDecision:
        """Wait until the attempt must end, and return the decision of the leader's `RestartPolicy`."""

    def leave(self, state: AttemptState, result: AttemptResult) -> None:
        """Notify the other nodes that this one was asked to stop."""

    async def close(self, result: AttemptResult) -> None: ...


class Agent:
    def __init__(
        self, spec: JobSpec, signals: SignalHandler, process_manager: ProcessManager, spawner: WorkerSpawner
    ) -> None:
        self._state = AttemptState()
        """Of the running attempt, or of the next one once a decision is made."""
        self._config: LaunchConfig | None = None
        self._worker_group: WorkerGroup | None = None
        self._spec = spec
        self._signals = signals
        self._process_manager = process_manager
        self._spawner = spawner
        self._start_time = time.monotonic()
        self._session = RunSession(spec, create_log_directory(spec.logs, spec.rendezvous.run_id), self._get_pids)
        self._events = self._session.events
        self._monitor_server = MonitorServer(
            self._session.run_id, self._events, self._build_overview, request_terminal=self._request_terminal
        )
        store = StoreServer(spawner.spawn_service, self._events)
        self._planner = WorkerPlanner(self._session, store)
        self._membership = self._create_membership(store)

    async def run(self) -> int:
        """Run the job, and return its exit code."""
        try:
            for message in self._spec.unused_flag_notices:
                self._events.publish(NoticeIssued(message))
            result = preflight.check_script(self._spec) or await self._run_attempts()
            self._report_result(result)
            with log_and_suppress(logger, "close the rendezvous", _StopRequested):
                await self._run_unless_stopped(self._membership.close(result))
            return result.exit_code
        except UsageError as error:
            logger.info("The run has ended with a usage error: %s", error)
            self._events.publish(RunEnded("failed", None))
            raise
        finally:
            await self._process_manager.close()
            self._planner.close()
            await self._session.close(self._signals, self._spec.shutdown_timeout)

    def _create_membership(self, store: StoreServer) -> Membership:
        spec, policy = self._spec, RestartPolicy(self._spec)
        monitor = AttemptMonitor(spec, lambda diagnosis: bool(select_remedy(spec, self._state.remedies, diagnosis)))
        if spec.rendezvous.max_nodes == 1:
            return SingleNode(spec.rendezvous, policy, monitor, store)
        from rankrun.cluster.membership import ClusterMembership

        return ClusterMembership(spec, policy, monitor, store, self._spawner.spawn_service, self._events)

    async def _run_attempts(self) -> AttemptResult:
        while True:
            decision = await self._run_attempt()
            if not decision.restart_message:
                return decision.result
            if self._signals.stop_request.done():
                self._membership.leave(self._state, stop_result := self._signals.stop_request.result())
                return decision.result if decision.result.diagnosis else stop_result
            self._events.publish(ConsoleMessage(decision.restart_message, decision.result.diagnosis))

    async def _run_attempt(self) -> RestartDecision:
        self._worker_group, decision = None, RestartDecision(AttemptResult("failed"))
        try:
            group = await self._start_workers()
            decision = await self._run_unless_stopped(self._membership.monitor_attempt(group.assignment, group.monitor))
            _log_decision(self._state, decision)
            self._state = decision.get_next_state(self._state)
            if self._spec.pdb and decision.result.diagnosis and decision.result.outcome != "terminated":
                with log_and_suppress(logger, "complete the post-mortem", _StopRequested):
                    await self._run_unless_stopped(self._run_post_mortem(group, decision.result.diagnosis))
        except _StopRequested:
            decision = RestartDecision(self._signals.stop_request.result())
            self._membership.leave(self._state, decision.result)
        except StartupError as error:
            decision = RestartDecision(error.result)
        except NodeNotNeeded:
            decision = RestartDecision(AttemptResult("succeeded"))
        finally:
            if self._worker_group:
                await self._stop_workers(self._worker_group, decision.result)
        return decision

    async def _start_workers(self) -> WorkerGroup:
        config = await self._run_unless_stopped(self._prepare_launch())
        assignment = await self._run_unless_stopped(self._membership.join(self._state, config.local_world_size))
        self._state = assignment.state
        if self._state.remedies != config.remedies:  # this node has just joined a running job
            config = await self._run_unless_stopped(self._prepare_launch())
        logger.info("Starting workers: %s", assignment)
        plan = await self._planner.plan_workers(config.spec, assignment)
        group = self._worker_group = WorkerGroup(
            config, assignment, plan, self._session, self._process_manager, self._signals.request_stop
        )
        await group.start(self._spawner, self._monitor_server)
        self._signals.target = group
        if assignment.attempt_index == 0:
            self._preflight_task = asyncio.create_task(self._report_preflight_warnings(config.local_world_size))
        if self._state.restart_count == self._spec.max_restarts and not self._spec.can_retry_without_restart:
            self._spawner.close()  # no attempt can follow, so the fork server's memory is released
        return group

    async def _prepare_launch(self) -> LaunchConfig:
        """Apply new remedies and finish preloading: the slow part of a start, which needs no other node."""
        config = self._config
        reported_changes = set(config.changes.values() if config else ())
        if not config:
            await self._monitor_server.start()
            config = await create_launch_config(self._spec, await self._resolve_local_world_size())
        for remedy in self._state.remedies[len(config.remedies) :]:
            config = await apply_remedy(config, remedy)
            self._spawner.reset()
        self._config = config
        if changes := [change for change in config.changes.values() if change not in reported_changes]:
            self._events.publish(NoticeIssued(Message("settings_changed", {"changes": ", ".join(changes)})))
        await self._spawner.finish_preload(config.spec, config.build_environment())
        return config

    async def _resolve_local_world_size(self) -> int:
        if isinstance(nproc_per_node := self._spec.nproc_per_node, int):
            return nproc_per_node
        if nproc_per_node == "cpu":
            return len(os.sched_getaffinity(0))
        await self._spawner.finish_preload(self._spec, build_shared_environment(self._spec, None))
        return await self._planner.count_devices(nproc_per_node)

    async def _report_preflight_warnings(self, local_world_size: int) -> None:
        for message in await preflight.collect_warnings(self._spec, local_world_size, self._spec.share_gpus):
            self._events.publish(NoticeIssued(message))

    async def _run_post_mortem(self, group: WorkerGroup, diagnosis: Diagnosis) -> None:
        ranks = diagnosis.ranks or group.assignment.ranks
        await group.debuggers.wait_for_post_mortem(ranks)
        if group.debuggers.has_post_mortem(ranks):
            self._events.publish(ConsoleMessage(Message("post_mortem"), diagnosis))
            await group.debuggers.run_post_mortem(ranks)
        elif set(ranks) & set(group.assignment.ranks):
            self._events.publish(ConsoleMessage(Message("no_post_mortem")))

    async def _stop_workers(self, group: WorkerGroup, result: AttemptResult) -> None:
        signal_name, diagnosis = signal.Signals(result.stop_signal).name, result.diagnosis
        logger.info("Stopping the remaining workers with %s: outcome %s", signal_name, result.outcome)
        stopping, seconds = group.stop(result), round(self._spec.shutdown_timeout)
        if diagnosis:
            self._events.publish(DiagnosisUpdated(diagnosis))
            if result.outcome == "terminated":
                key = "stopping_for" if diagnosis.case else "stopping"
                self._events.publish(
                    ConsoleMessage(Message(key, {"signal": signal_name, "seconds": seconds}), diagnosis)
                )
            elif not await wait_for_any(stopping, timeout=_SLOW_STOP_SECONDS):
                self._events.publish(ConsoleMessage(Message("stopping_slowly", {"seconds": seconds}), diagnosis))
        await stopping
        await group.close(diagnosis.ranks if diagnosis else ())
        self._events.publish(AttemptEnded(result.outcome, diagnosis))

    def _report_result(self, result: AttemptResult) -> None:
        if group := self._worker_group:
            workers = group.monitor.workers
            if result.outcome != "succeeded":
                torchrun_records.copy_error_file(workers, result)
            if self._spec.logs.event_handler == "console":
                seconds = time.monotonic() - self._start_time
                text = torchrun_records.format_events(self._spec, group.assignment, workers, result, seconds)
                self._session.console.write_text(text)
        elif result.outcome == "terminated":
            self._events.publish(ConsoleMessage(None, result.diagnosis))
        self._session.finish_run(result)

    async def _build_overview(self, lang: Language) -> JobOverview:
        node = self._worker_group.monitor if self._worker_group else None
        return await build_overview(node, self._session.recorder.build_report(lang), lang)

    def _request_terminal(self, request: TerminalRequest) -> None:
        if self._worker_group:
            self._worker_group.debuggers.add_request(request)
        else:
            request.connection.close()

    def _get_pids(self) -> dict[int, int]:
        return self._worker_group.monitor.pids if self._worker_group else {}

    async def _run_unless_stopped(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """Return the result of `coroutine`, or cancel it and raise _StopRequested if a stop is requested first."""
        task = asyncio.create_task(coroutine)
        await wait_for_any(task, self._signals.stop_request)
        if task.done():
            return task.result()
        task.cancel()
        await asyncio.wait([task])
        raise _StopRequested


def _log_decision(state: AttemptState, decision: RestartDecision) -> None:
    diagnosis = decision.result.diagnosis
    logger.info(
        "Attempt %d %s: cause=%s; next=%s restart_count=%d remedy=%s evicted_node_rank=%s",
        state.attempt_index,
        decision.result.outcome,
        diagnosis and (diagnosis.id, diagnosis.case, diagnosis.certainty, diagnosis.ranks),
        decision.restart_message.key if decision.restart_message else "exit",
        decision.restart_count,
        decision.remedy,
        decision.evicted_node_rank,
    )
