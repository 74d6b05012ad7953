"""The events of a run. `RunSession.events` publishes them; tags and keys are pinned to the events.jsonl format."""

import time

from msgspec import Struct, field

from rankrun.model.diagnoses import Diagnosis, Message
from rankrun.model.report import Outcome, RunInfo, Setup, StartInfo, WorkerResult


class Event(Struct, frozen=True, kw_only=True, tag=True, tag_field="event", omit_defaults=True):
    time: float = field(default_factory=time.time)


class RunStarted(Event, frozen=True):
    run: RunInfo


class SetupRecorded(Event, frozen=True, tag="Surveyed"):
    setup: Setup


class AttemptStarted(Event, frozen=True):
    attempt_index: int = field(name="number")
    start: StartInfo
    ranks: tuple[WorkerResult, ...]
    remedies: tuple[str, ...] = ()


class WorkerExited(Event, frozen=True, tag="RankExited"):
    result: WorkerResult


class NoticeIssued(Event, frozen=True, tag="Noticed"):
    """A message, a diagnosis that does not stop the job, or both. It appears on the console and in the report."""

    message: Message | None = field(default=None, name="phrase")
    diagnosis: Diagnosis | None = field(default=None, name="finding")


class DiagnosisUpdated(Event, frozen=True, tag="Suspected"):
    """The current diagnosis of the running attempt. None retracts the previous one."""

    diagnosis: Diagnosis | None = field(name="finding")


class AttemptEnded(Event, frozen=True):
    outcome: Outcome
    diagnosis: Diagnosis | None = field(name="finding")


class RunEnded(Event, frozen=True):
    outcome: Outcome
    diagnosis: Diagnosis | None = field(name="finding")


class ConsoleMessage(Event, frozen=True):
    """Like a notice, but only printed."""

    message: Message | None
    diagnosis: Diagnosis | None = None


class WriteFailed(Event, frozen=True):
    """A file that the user requested could not be written. The first in a run becomes a notice."""

    path: str
    reason: str


class MonitoringDisabled(Event, frozen=True):
    """The monitor thread of a live worker has failed. The first in a run becomes a notice."""

    rank: int
    reason: str


TransientEvent = ConsoleMessage | WriteFailed | MonitoringDisabled
"""Not stored in the run directory."""
JobEvent = NoticeIssued | DiagnosisUpdated
"""Concerns the whole job, so the leader forwards it to every node."""
