"""The subscribers that print notices, and that turn rankrun's own failures into notices."""

import sys

from rankrun.diagnosis.stragglers import STRAGGLER_CASE
from rankrun.model.diagnoses import Language, Message
from rankrun.model.events import ConsoleMessage, Event, MonitoringDisabled, NoticeIssued, WriteFailed
from rankrun.output.console import Console
from rankrun.report.builder import ReportBuilder
from rankrun.report.terminal import render_notice
from rankrun.utils.publisher import Publisher


def print_notice(console: Console, lang: Language, event: Event) -> None:
    match event:
        case NoticeIssued(_, diagnosis) if diagnosis and diagnosis.case == STRAGGLER_CASE:
            pass  # a job with a straggler is healthy, so this appears only in the report and in `rankrun ps`
        case NoticeIssued(message, diagnosis) | ConsoleMessage(message, diagnosis):
            notice = ReportBuilder(lang).build_notice(NoticeIssued(message, diagnosis))
            console.write_text(render_notice(notice.text, notice.cause, lang, sys.stderr))


class FailureNotifier:
    """Issues one notice per run for each kind of failure."""

    def __init__(self, events: Publisher[Event]) -> None:
        self._events = events
        self._reported_keys: set[str] = set()

    def report_failure(self, event: Event) -> None:
        match event:
            case WriteFailed(path, reason):
                message = Message("cannot_write", {"path": path, "reason": reason})
            case MonitoringDisabled(rank, reason):
                message = Message("monitoring_disabled", {"ranks": (rank,), "reason": reason})
            case _:
                return
        if message.key not in self._reported_keys:
            self._reported_keys.add(message.key)
            self._events.publish(NoticeIssued(message))
