"""The JSON report. It is a released format, specified in docs/report.md."""

from typing import Literal

from msgspec import Struct, field

from rankrun.model.diagnoses import Certainty, Evidence, RankLocation
from rankrun.model.exceptions import Frame

SCHEMA = 1

Outcome = Literal["running", "succeeded", "failed", "hung", "terminated", "unknown"]


class Cause(Struct, frozen=True):
    """A `Diagnosis` with its text formatted in one language."""

    id: str
    case: str | None
    certainty: Certainty
    summary: str
    ranks: tuple[int, ...] = ()
    location: Frame | None = None
    evidence: tuple[Evidence, ...] = ()
    fixes: tuple[str, ...] = ()
    explanation: str = ""
    details: tuple[str, ...] = ()
    rank_locations: tuple[RankLocation, ...] = field(default=(), name="places")
    hosts: tuple[str, ...] = ()


class Notice(Struct, frozen=True):
    time: float
    text: str
    cause: Cause | None = None


class StartInfo(Struct, frozen=True):
    """How an attempt's workers were started."""

    mode: Literal["warm", "fresh"]
    reason: str
    preloaded: tuple[str, ...] = ()


class WorkerResult(Struct, frozen=True):
    rank: int
    pid: int
    exit_code: int | None = field(default=None, name="status")
    """-N for signal N. None while the worker runs, or if it is another launcher's child process."""
    peak_memory: int | None = None
    end_time: float | None = field(default=None, name="ended")


class Attempt(Struct, frozen=True):
    index: int = field(name="number")
    start_time: float = field(name="started")
    start: StartInfo
    end_time: float | None = field(default=None, name="ended")
    outcome: Outcome = "running"
    cause: Cause | None = None
    ranks: tuple[WorkerResult, ...] = ()
    remedies: tuple[str, ...] = ()
    """The settings that rankrun changed for this attempt, in command-line syntax."""
    diagnosis_time: float | None = field(default=None, name="suspected")
    """The time of the latest failure diagnosis, after which rankrun terminates the workers."""


class Setup(Struct, frozen=True):
    """The job's package versions and relevant environment variables."""

    versions: dict[str, str] = {}
    environment: dict[str, str] = field(default_factory=dict, name="variables")


class RunInfo(Struct, frozen=True):
    id: str
    command: tuple[str, ...]
    working_directory: str = field(name="directory")
    host: str
    version: str
    run_directory: str | None = field(default=None, name="folder")


class Report(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    outcome: Outcome
    cause: Cause | None = None
    notices: tuple[Notice, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    run: RunInfo | None = None
    """None for logs of a job that rankrun did not launch."""
    setup: Setup | None = None


class MemorySample(Struct, frozen=True):
    """Peak memory usage in bytes since the previous sample."""

    time: float
    used: int
    """The total of all processes that share the memory limit."""
    ranks: dict[int, int]


class MemoryRecord(Struct, frozen=True):
    """A run directory's memory.json. It is separate from the report, which is rewritten on every event."""

    limit: int
    samples: tuple[MemorySample, ...]
