"""A run of `rankrun watch`, from the start of the command to its diagnosis."""

import asyncio
import logging
import os
import signal

from msgspec.structs import replace

from rankrun.diagnosis.logs.analysis import diagnose_logs
from rankrun.logs.lines import Writer
from rankrun.logs.reader import read_log
from rankrun.model.attempts import HANG_EXIT_CODE, AttemptResult, build_termination_result
from rankrun.model.diagnoses import Diagnosis, Language, Message
from rankrun.model.events import AttemptEnded, AttemptStarted, ConsoleMessage, DiagnosisUpdated, NoticeIssued
from rankrun.model.overview import JobOverview
from rankrun.model.report import Outcome, StartInfo
from rankrun.model.snapshots import WorkerIdentity
from rankrun.model.spec import MonitorConfig
from rankrun.monitor.attempt import AttemptMonitor
from rankrun.monitor.connection import WorkerConnection
from rankrun.monitor.job_monitor import JobMonitor
from rankrun.monitor.overview import build_overview
from rankrun.monitor.server import MonitorServer
from rankrun.process.manager import ProcessManager, wait_for_exits
from rankrun.process.signals import SignalHandler
from rankrun.runs.session import RunSession
from rankrun.utils.exit_codes import convert_signal_to_exit_code, convert_to_shell_exit_code
from rankrun.watch.command import WatchedCommand
from rankrun.watch.worker_group import ExternalWorkerGroup
from rankrun.worker.bootstrap import WatchConfig, add_bootstrap_config
from rankrun.worker.external import read_rank_variables

_GRACE_SECONDS = 30.0
_SLOW_LAUNCHER_SECONDS = 10.0
_WORKER_EXIT_TIMEOUT_SECONDS = 0.05
_NOT_FOUND_EXIT_CODE, _NOT_EXECUTABLE_EXIT_CODE = 127, 126

logger = logging.getLogger(__name__)


async def watch_command(config: MonitorConfig) -> int:
    """Run the command, and return the exit code."""
    return await _Watcher(config).run()


class _Watcher:
    def __init__(self, config: MonitorConfig) -> None:
        self._config = config
        self._signals = SignalHandler(())
        self._process_manager = ProcessManager()
        self._session = RunSession(config, None, lambda: self._group.pids if self._group else {})
        self._events = self._session.events
        self._command = WatchedCommand(self._session.console, self._signals)
        self._attempt_monitor = AttemptMonitor(config)
        self._group: ExternalWorkerGroup | None = None
        self._attempt_task: asyncio.Task[AttemptResult] | None = None
        self._attempt_count = 0
        self._registration_lock = asyncio.Lock()
        self._has_command_exited = False

    async def run(self) -> int:
        server = MonitorServer(
            self._session.run_id, self._events, self._build_overview, admit_external_worker=self._admit_worker
        )
        await server.start()
        argv = [self._config.script, *self._config.arguments]
        bootstrap_config = WatchConfig(
            agent_address=server.address,
            agent_pid=os.getpid(),
            inherited_rank_variables=read_rank_variables(),
            had_python_path=bool(os.environ.get("PYTHONPATH")),
        )
        environment = add_bootstrap_config(dict(os.environ), bootstrap_config)
        try:
            process_exit = await self._command.start(self._process_manager, argv, environment).exit
        except OSError as error:
            self._events.publish(
                NoticeIssued(Message("cannot_run", {"command": argv[0], "reason": error.strerror or ""}))
            )
            exit_code = _NOT_FOUND_EXIT_CODE if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE_EXIT_CODE
            result = AttemptResult("failed", None, exit_code)
        else:
            result = await self._build_run_result(convert_to_shell_exit_code(process_exit.exit_code))
        await self._process_manager.close()
        await self._command.close()
        self._session.finish_run(result)
        await self._session.close(self._signals, _GRACE_SECONDS)
        self._command.reraise_sigint()
        return result.exit_code

    async def _build_overview(self, lang: Language) -> JobOverview | None:
        if self._has_command_exited:
            return None
        return await build_overview(self._group, self._session.recorder.build_report(lang), lang)

    async def _admit_worker(self, identity: WorkerIdentity, pid: int) -> WorkerConnection | None:
        group = None if self._has_command_exited else await self._select_group(identity, pid)
        return group.register_worker(identity, pid, self._command.streams).connection if group else None

    async def _select_group(self, identity: WorkerIdentity, pid: int) -> ExternalWorkerGroup | None:
        """Monitor one job at a time: the workers of two jobs, treated as one, could look deadlocked."""
        async with self._registration_lock:
            if self._group and self._group.prepare_registration(identity, pid):
                return self._group
            if self._group and not self._group.is_superseded_by(identity):
                logger.info("Not monitoring PID %d: its rank %d belongs to another job", pid, identity.rank)
                return None
            if (result := await self._end_attempt()) and result.diagnosis:
                self._events.publish(ConsoleMessage(None, result.diagnosis))
            logger.info("Monitoring attempt %d, with world size %d", self._attempt_count, identity.world_size)
            self._group = ExternalWorkerGroup(self._config, identity, self._events)
            self._events.publish(AttemptStarted(self._attempt_count, StartInfo("fresh", "by the watched command"), ()))
            self._attempt_count += 1
            self._attempt_task = asyncio.create_task(self._monitor_attempt(self._group))
            return self._group

    async def _monitor_attempt(self, group: ExternalWorkerGroup) -> AttemptResult:
        result = await self._attempt_monitor.wait_for_result(JobMonitor([group], group.world_size))
        if result.diagnosis and group.has_guessed_exit_code:
            result = replace(result, diagnosis=replace(result.diagnosis, certainty="possible"))
        if result.diagnosis and not self._signals.stop_request.done():
            self._events.publish(DiagnosisUpdated(result.diagnosis))
            self._failure_task = asyncio.create_task(self._handle_failure(group, result))
        return result

    async def _handle_failure(self, group: ExternalWorkerGroup, result: AttemptResult) -> None:
        if result.outcome == "hung":
            self._events.publish(ConsoleMessage(Message("stopping_external_workers"), result.diagnosis))
            if result.is_deadlock:
                group.start_killing_deadlocked_workers()
            await group.terminate_workers(_GRACE_SECONDS)
        else:
            await asyncio.sleep(_SLOW_LAUNCHER_SECONDS)
            if group is self._group:
                self._events.publish(ConsoleMessage(Message("command_still_running"), result.diagnosis))

    async def _end_attempt(self) -> AttemptResult | None:
        if not (self._group and self._attempt_task):
            return None
        self._group.mark_complete()
        result = await self._attempt_task
        self._group.stop()
        self._events.publish(AttemptEnded(result.outcome, result.diagnosis))
        return result

    async def _build_run_result(self, exit_code: int) -> AttemptResult:
        if self._group:
            await wait_for_exits([worker.process for worker in self._group.workers], _WORKER_EXIT_TIMEOUT_SECONDS)
        async with self._registration_lock:
            self._has_command_exited = True
            last_result = await self._end_attempt()
        if last_result and last_result.outcome == "hung":
            return replace(last_result, exit_code=HANG_EXIT_CODE)
        if exit_code == 0:
            return AttemptResult("succeeded")
        if self._signals.stop_request.done():
            return replace(self._signals.stop_request.result(), exit_code=exit_code)
        diagnosis = last_result and last_result.diagnosis
        if exit_code == convert_signal_to_exit_code(signal.SIGPIPE) and not diagnosis:  # as under `| head`
            return build_termination_result(signal.SIGPIPE)
        is_guess = self._group and self._group.has_guessed_exit_code
        if not diagnosis or is_guess or diagnosis.id in ("terminated", "unknown"):  # the launcher's output may say more
            fallback = replace(diagnosis, certainty="possible") if diagnosis else Diagnosis("unknown", None, "possible")
            diagnosis = self._diagnose_output() or fallback
        outcome: Outcome = "terminated" if diagnosis.id == "terminated" else "failed"
        return AttemptResult(outcome, diagnosis, exit_code, footer=None if last_result else Message("no_rank_seen"))

    def _diagnose_output(self) -> Diagnosis | None:
        diagnosis = diagnose_logs([read_log("", [b"\n".join(self._command.read_output_tails())], Writer())]).diagnosis
        return diagnosis if diagnosis and diagnosis.id != "unknown" else None
