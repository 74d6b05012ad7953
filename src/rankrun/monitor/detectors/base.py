"""The interface between a detector and the attempt that it monitors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from rankrun.model.attempts import AttemptResult
from rankrun.model.diagnoses import Diagnosis
from rankrun.model.spec import MonitorConfig
from rankrun.monitor.job_monitor import JobMonitor


@dataclass(frozen=True)
class DetectorContext:
    config: MonitorConfig
    job: JobMonitor
    has_remedy: Callable[[Diagnosis], bool]
    """Whether stopping the attempt with this diagnosis would lead to a retry with a remedy."""
    reported_keys: set[object]
    """Shared by all attempts of the run."""

    def is_first_report(self, key: object) -> bool:
        """Return True the first time in the run that `key` is passed, so that a notice is not repeated."""
        is_first = key not in self.reported_keys
        self.reported_keys.add(key)
        return is_first


class Detector(Protocol):
    """Looks for one kind of problem in the whole job. Subclass this; the leader creates one per attempt.

    A detector issues notices with `context.job.publish`. If it raises, it is disabled for the rest of the attempt,
    and the user gets one notice.
    """

    feature_key: ClassVar[str]
    """Names the feature in that notice: a key in causes/messages/launch.toml."""

    def __init__(self, context: DetectorContext) -> None: ...

    async def poll(self) -> AttemptResult | None:
        """Called about ten times per second, so return at once when no check is due. A result stops the attempt."""

    async def check_after_success(self) -> None:
        """Called once, when every worker has exited with code 0."""
        return
