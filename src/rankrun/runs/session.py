"""What every run has, whoever starts its workers: a run directory, a console, and an event publisher."""

import asyncio
import io
import logging
import os
import socket
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from rankrun import __version__
from rankrun.causes.formatting import describe_diagnosis, format_message
from rankrun.model.attempts import AttemptResult
from rankrun.model.diagnoses import Message
from rankrun.model.events import Event, RunEnded, RunStarted, SetupRecorded
from rankrun.model.report import Cause, RunInfo
from rankrun.model.run_files import DEBUG_LOG_FILE
from rankrun.model.spec import MonitorConfig
from rankrun.output.console import Console
from rankrun.process.signals import SignalHandler
from rankrun.report.terminal import render_diagnosis
from rankrun.runs.directory import create_run_directory, generate_run_id, prune_runs
from rankrun.runs.file_writer import FileWriter
from rankrun.runs.memory_sampler import MIN_INTERVAL_SECONDS, MemorySampler
from rankrun.runs.notices import FailureNotifier, print_notice
from rankrun.runs.recorder import Recorder
from rankrun.runs.setup import read_setup
from rankrun.utils.debug_log import start_debug_log
from rankrun.utils.publisher import Publisher
from rankrun.utils.redaction import redact_text
from rankrun.utils.tasks import wait_for_any
from rankrun.utils.threads import run_with_timeout

_DISK_TIMEOUT_SECONDS = 10.0
_MAX_TERMINATION_LOG_BYTES = 4096

logger = logging.getLogger(__name__)


class RunSession:
    def __init__(
        self, config: MonitorConfig, log_directory: Path | None, get_pids: Callable[[], Mapping[int, int]]
    ) -> None:
        """`get_pids` returns the PID of each running worker, by rank."""
        self.run_id = generate_run_id()
        self.directory = create_run_directory(self.run_id, config.lang, log_directory)
        self.console = Console()
        self.events: Publisher[Event] = Publisher()
        self.files = FileWriter(self.directory, self.events)
        self.recorder = Recorder(config, self.directory, self.files)
        self.events.subscribe(self.recorder.record_event)
        self.events.subscribe(partial(print_notice, self.console, config.lang))
        self.events.subscribe(FailureNotifier(self.events).report_failure)
        self._lang = config.lang
        self._has_succeeded = False
        self._stop_debug_log = start_debug_log(self.directory / DEBUG_LOG_FILE) if self.directory else lambda: None
        self._memory_sampler = MemorySampler(self.directory, self.files, get_pids)
        self._has_workers = False
        self._setup_task = asyncio.create_task(self._record_setup_when_running(get_pids))
        self._pruning_task = asyncio.create_task(run_with_timeout(_DISK_TIMEOUT_SECONDS, prune_runs))
        directory = str(self.directory) if self.directory else None
        self.events.publish(
            RunStarted(RunInfo(self.run_id, config.command, os.getcwd(), socket.gethostname(), __version__, directory))
        )

    def finish_run(self, result: AttemptResult) -> None:
        """Record the run's result, and print its diagnosis."""
        logger.info("The run has ended: %s, exit code %d", result.outcome, result.exit_code)
        self._has_succeeded = result.outcome == "succeeded"
        self.events.publish(RunEnded(result.outcome, result.diagnosis))
        if result.diagnosis:
            cause = describe_diagnosis(result.diagnosis, self._lang)
            self._write_termination_log(cause)
            if result.outcome != "terminated":
                messages = filter(None, (result.footer, Message("explain_hint") if self.directory else None))
                footer = " ".join(format_message(message.key, self._lang, **message.arguments) for message in messages)
                self.console.write_text(render_diagnosis(cause, self._lang, sys.stderr, footer))

    async def close(self, signals: SignalHandler, timeout_seconds: float) -> None:
        """Flush all output. A slow reader of the console has unlimited time, unless a stop was requested."""
        self._memory_sampler.close()
        if self._has_workers:
            await self._setup_task
        else:
            self._setup_task.cancel()
            if not self._has_succeeded:  # a job that succeeded immediately is not delayed for its package versions
                self.events.publish(SetupRecorded(await read_setup()))
        self.recorder.write_reports()
        flushes = (self.files.drain(), run_with_timeout(_DISK_TIMEOUT_SECONDS, self._stop_debug_log))
        await asyncio.wait([self._pruning_task, *map(asyncio.ensure_future, flushes)], timeout=_DISK_TIMEOUT_SECONDS)
        draining = asyncio.create_task(self.console.drain())
        await wait_for_any(draining, signals.stop_request)
        kill_request = asyncio.create_task(signals.kill_requested.wait())
        await wait_for_any(draining, kill_request, timeout=max(1.0, timeout_seconds))
        self.console.restore_terminal()

    async def _record_setup_when_running(self, get_pids: Callable[[], Mapping[int, int]]) -> None:
        """Reading package metadata would compete with the workers' start, so wait until they run."""
        while not self._has_workers:
            await asyncio.sleep(MIN_INTERVAL_SECONDS)
            self._has_workers = bool(get_pids())
        self.events.publish(SetupRecorded(await read_setup()))

    def _write_termination_log(self, cause: Cause) -> None:
        """Kubernetes shows this file as the reason for a container's exit. It is a mount, and cannot be replaced."""
        default_path = "/dev/termination-log" if "KUBERNETES_SERVICE_HOST" in os.environ else ""
        if os.path.isfile(path := os.environ.get("RANKRUN_TERMINATION_LOG", default_path)):
            data = redact_text(render_diagnosis(cause, self._lang, io.StringIO())).lstrip().encode()
            self.files.append_bytes(Path(path), data[:_MAX_TERMINATION_LOG_BYTES].decode(errors="ignore").encode())
