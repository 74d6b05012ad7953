"""The workers that this agent starts for one attempt."""

import asyncio
import os
import signal
import traceback
from collections.abc import Callable
from functools import partial

from rankrun.agent.debugger import DebuggerMultiplexer
from rankrun.agent.launch_config import LaunchConfig
from rankrun.agent.planner import WorkerPlan
from rankrun.agent.spawner import WorkerSpawner
from rankrun.model.attempts import AttemptResult, RankAssignment
from rankrun.model.diagnoses import Message
from rankrun.model.events import AttemptStarted, ConsoleMessage, NoticeIssued
from rankrun.model.exceptions import ExceptionInfo
from rankrun.model.spec import UsageError
from rankrun.monitor.node_monitor import NodeMonitor
from rankrun.monitor.server import MonitorServer
from rankrun.monitor.survivors import kill_blocked_survivors
from rankrun.monitor.watchdog import fail_on_watchdog_timeout
from rankrun.monitor.worker import Worker
from rankrun.output.router import OutputRouter
from rankrun.output.stream import TAIL_BYTES
from rankrun.process.manager import ProcessManager, wait_for_exits
from rankrun.process.termination import signal_processes, start_termination
from rankrun.report.terminal import escape_control_characters
from rankrun.runs.directory import get_tail_path
from rankrun.runs.session import RunSession
from rankrun.utils.exit_codes import convert_signal_to_exit_code
from rankrun.worker.bootstrap import WorkerConfig


class WorkerGroup:
    def __init__(
        self,
        config: LaunchConfig,
        assignment: RankAssignment,
        plan: WorkerPlan,
        session: RunSession,
        process_manager: ProcessManager,
        request_stop: Callable[[AttemptResult], None],
    ) -> None:
        self.assignment = assignment
        self.monitor = NodeMonitor(config.spec, assignment.node_rank, assignment.world_size, session.events)
        self.debuggers = DebuggerMultiplexer(session.console, self.monitor, request_stop)
        self._config = config
        self._plan = plan
        self._session = session
        self._process_manager = process_manager
        self._router = OutputRouter(config.spec, plan.layout, session.console, session.files.executor, session.events)
        self._monitor_task = asyncio.create_task(fail_on_watchdog_timeout(self.monitor))
        """Detects a watchdog timeout while the workers run, and kills blocked survivors while they stop."""

    async def start(self, spawner: WorkerSpawner, monitor_server: MonitorServer) -> None:
        """Start the workers. If this raises, those that have started must still be stopped."""
        monitor_server.close_connections()
        try:
            for local_rank in range(self.assignment.local_world_size):
                self.monitor.add_worker(await self._start_worker(local_rank, spawner, monitor_server))
        except OSError as error:
            raise UsageError(f"cannot start {error.filename or self._config.spec.script}: {error.strerror}") from None
        finally:
            results = tuple(worker.build_result() for worker in self.monitor.workers)
            changes = tuple(self._config.changes.values())
            self._session.events.publish(
                AttemptStarted(self.assignment.attempt_index, spawner.start_info, results, changes)
            )

    def stop(self, result: AttemptResult) -> asyncio.Task[None]:
        """Signal the workers, and return a task that completes when they and their descendants have exited.

        Call this once: a second SIGTERM could interrupt a checkpoint.
        """
        has_succeeded = self.monitor.status.finished
        is_ctrl_c = result.outcome == "terminated" and result.exit_code == convert_signal_to_exit_code(signal.SIGINT)
        self._router.deduplicator.interrupted = is_ctrl_c
        wait_for_exit = partial(wait_for_exits, [worker.process for worker in self.monitor.workers])
        grace_seconds = self._config.spec.shutdown_timeout
        termination = start_termination(self.signal_groups, wait_for_exit, grace_seconds, result.stop_signal)
        self.debuggers.close()
        self._monitor_task.cancel()
        if result.is_deadlock:
            self.monitor.start_killing_deadlocked_workers()
        elif result.outcome in ("failed", "hung"):
            self._monitor_task = asyncio.create_task(kill_blocked_survivors(self.monitor))
        return asyncio.create_task(self._terminate_orphans(termination, has_succeeded))

    async def close(self, root_cause_ranks: tuple[int, ...]) -> None:
        """Save each worker's output tail, and print the traceback of a root cause that was stopped before it could."""
        await self._router.close()
        for worker in self.monitor.workers:
            rank = worker.global_rank
            tail = b"".join(stream.tail.get_bytes() for stream in dict.fromkeys(worker.streams.values()))
            text = tail.decode(errors="replace")
            if text and self._session.directory:
                # A truncated first line could hold part of a secret, which redaction would not recognize.
                whole_lines = text.partition("\n")[2] if len(tail) >= TAIL_BYTES else text
                self._session.files.write_redacted_text(get_tail_path(self._session.directory, rank), whole_lines)
            exception = self.monitor.unprinted_exceptions.get(rank)
            if exception and rank in root_cause_ranks and exception.message[:200] not in text:
                self._session.events.publish(ConsoleMessage(Message("unprinted_traceback", {"ranks": (rank,)})))
                self._session.console.write_text(_format_traceback(exception))

    def signal_groups(self, signal_number: int) -> None:
        for worker in self.monitor.workers:
            worker.process.signal_group(signal_number)

    def forward_signal(self, signal_number: int) -> None:
        """Signal the workers, but not their process groups: DataLoader workers may have no handler."""
        self.monitor.forwarded_signals.add(signal_number)
        signal_processes(self.monitor.pids.values(), signal_number)

    def copy_window_size(self) -> None:
        self._router.copy_window_size()

    def interrupt_debugger(self) -> bool:
        return self.debuggers.interrupt()

    async def _start_worker(self, local_rank: int, spawner: WorkerSpawner, monitor_server: MonitorServer) -> Worker:
        spec, plan, rank = self._config.spec, self._plan, self.assignment.ranks[local_rank]
        token = f"{self.assignment.attempt_index}:{rank}"
        connection = monitor_server.expect_worker(token, rank)
        bootstrap_config = WorkerConfig(
            agent_address=monitor_server.address,
            agent_pid=os.getpid(),
            token=token,
            rank=rank,
            backend=spec.backend,
            post_mortem=spec.pdb,
        )
        streams, write_ends = self._router.open_streams(local_rank, rank)
        try:
            process = await spawner.spawn_worker(
                spec, local_rank, plan.variables[local_rank], write_ends, bootstrap_config, plan.cpus[local_rank]
            )
        finally:
            for descriptor in write_ends.values():
                os.close(descriptor)
        return Worker(rank, process, connection, streams, plan.layout.error_files[local_rank])

    async def _terminate_orphans(self, worker_termination: asyncio.Task[None], has_succeeded: bool) -> None:
        await worker_termination
        self._monitor_task.cancel()
        self.monitor.stop()
        grace_seconds, session_ids = self._config.spec.shutdown_timeout, None
        if has_succeeded:
            # After a success, a process that has left its worker's session is meant to outlive the job.
            session_ids = {worker.process.pid for worker in self.monitor.workers}
            if orphans := await self._process_manager.wait_for_orphans(session_ids, grace_seconds):
                pids = ", ".join(str(process.pid) for process in orphans[:8])
                self._session.events.publish(NoticeIssued(Message("terminating_orphans", {"pids": pids})))
        await self._process_manager.terminate_orphans(session_ids, grace_seconds)


def _format_traceback(exception: ExceptionInfo) -> str:
    frames = traceback.format_list([(item.file, item.line, item.function, item.source) for item in exception.frames])
    lines = "".join(["Traceback (most recent call last):\n", *frames, exception.text]).splitlines()
    return "".join(f"{escape_control_characters(line)}\n" for line in lines)
