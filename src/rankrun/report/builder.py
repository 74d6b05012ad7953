"""Builds a run's report from its events."""

from collections import deque

from msgspec.structs import replace

from rankrun.causes.formatting import describe_diagnosis, ensure_period, format_message
from rankrun.model import events
from rankrun.model.diagnoses import Diagnosis, Language
from rankrun.model.report import Attempt, Cause, Notice, Report, WorkerResult

MAX_HISTORY_COUNT = 100
"""The report keeps only the latest attempts and notices; events.jsonl has all of them."""


class ReportBuilder:
    def __init__(self, lang: Language) -> None:
        self._lang = lang
        self._report = Report(outcome="running")
        self._attempts: deque[Attempt] = deque(maxlen=MAX_HISTORY_COUNT)
        self._notices: deque[Notice] = deque(maxlen=MAX_HISTORY_COUNT)
        self._results_by_rank: dict[int, WorkerResult] = {}

    def apply_event(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(run):
                self._report = replace(self._report, run=run)
            case events.SetupRecorded(setup):
                self._report = replace(self._report, setup=setup)
            case events.AttemptStarted(index, start, results, remedies):
                self._attempts.append(Attempt(index, event.time, start, ranks=results, remedies=remedies))
                self._results_by_rank = {result.rank: result for result in results}
                self._report = replace(self._report, cause=None)
            case events.WorkerExited(result):
                self._results_by_rank[result.rank] = replace(result, end_time=result.end_time or event.time)
            case events.NoticeIssued():
                self._notices.append(self.build_notice(event))
            case events.DiagnosisUpdated(diagnosis):
                self._report = replace(self._report, cause=self._build_cause(diagnosis))
                if self._attempts and (attempt := self._attempts[-1]).end_time is None:
                    diagnosis_time = event.time if diagnosis else None
                    self._attempts[-1] = replace(
                        attempt, diagnosis_time=diagnosis_time, ranks=tuple(self._results_by_rank.values())
                    )
            case events.AttemptEnded(outcome, diagnosis):
                results, cause = tuple(self._results_by_rank.values()), self._build_cause(diagnosis)
                self._attempts[-1] = replace(
                    self._attempts[-1], end_time=event.time, outcome=outcome, cause=cause, ranks=results
                )
            case events.RunEnded(outcome, diagnosis):
                self._report = replace(self._report, outcome=outcome, cause=self._build_cause(diagnosis))

    def build_report(self) -> Report:
        return replace(self._report, attempts=tuple(self._attempts), notices=tuple(self._notices))

    def build_notice(self, event: events.NoticeIssued) -> Notice:
        """Format a notice. Its message can include the summary of its diagnosis as `{summary}`."""
        cause = self._build_cause(event.diagnosis)
        summary = ensure_period(cause.summary, self._lang) if cause else ""
        text = (
            format_message(event.message.key, self._lang, summary=summary, **event.message.arguments)
            if event.message
            else summary
        )
        return Notice(event.time, text, cause)

    def _build_cause(self, diagnosis: Diagnosis | None) -> Cause | None:
        return describe_diagnosis(diagnosis, self._lang) if diagnosis else None
