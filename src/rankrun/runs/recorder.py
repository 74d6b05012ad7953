"""The subscriber that appends events to events.jsonl and keeps the reports up to date."""

import asyncio
from pathlib import Path
from typing import get_args

import msgspec

from rankrun.model.diagnoses import Language
from rankrun.model.events import Event, TransientEvent, WorkerExited
from rankrun.model.report import Report
from rankrun.model.run_files import EVENTS_FILE
from rankrun.model.spec import MonitorConfig
from rankrun.report.builder import ReportBuilder
from rankrun.report.json import redact_record, render_report
from rankrun.runs.directory import get_report_path
from rankrun.runs.file_writer import FileWriter


class Recorder:
    def __init__(self, config: MonitorConfig, run_directory: Path | None, files: FileWriter) -> None:
        self._run_directory = run_directory
        self._files = files
        self._builders = {lang: ReportBuilder(lang) for lang in get_args(Language)}
        self._report_paths = [(Path(config.report_path).absolute(), config.lang)] if config.report_path else []
        if run_directory:
            self._report_paths += [(get_report_path(run_directory, lang, config.lang), lang) for lang in self._builders]
        self._has_unwritten_changes = False

    def record_event(self, event: Event) -> None:
        if isinstance(event, TransientEvent):
            return
        for builder in self._builders.values():
            builder.apply_event(event)
        if self._run_directory:
            line = msgspec.json.encode(redact_record(event)) + b"\n"
            self._files.append_bytes(self._run_directory / EVENTS_FILE, line)
        if not isinstance(event, WorkerExited) and not self._has_unwritten_changes:
            self._has_unwritten_changes = True
            asyncio.get_running_loop().call_soon(self.write_reports)

    def build_report(self, lang: Language) -> Report:
        return self._builders[lang].build_report()

    def write_reports(self) -> None:
        if self._has_unwritten_changes:
            self._has_unwritten_changes = False
            rendered_reports = {lang: render_report(self.build_report(lang)) for lang in self._builders}
            for path, lang in self._report_paths:
                self._files.write_bytes(path, rendered_reports[lang])
