"""The timeout and the progress notices of a wait for other nodes."""

import logging

from rankrun.cluster.endpoint import get_bind_host
from rankrun.model.attempts import StartupError
from rankrun.model.diagnoses import Diagnosis, Message
from rankrun.model.events import Event, NoticeIssued
from rankrun.model.spec import RendezvousSpec, get_timeout_key
from rankrun.utils.publisher import Publisher
from rankrun.utils.tasks import get_loop_time

_REPORT_INTERVAL_SECONDS = 5.0
_BACKOFF_FACTOR = 4

logger = logging.getLogger(__name__)


class RendezvousDeadline:
    """Enforces the backend's timeout. Publishes each new reason for waiting, and repeats one with backoff."""

    def __init__(self, spec: RendezvousSpec, events: Publisher[Event]) -> None:
        timeout_key = get_timeout_key(spec.backend)
        self._timeout_seconds = float(spec.settings.get(timeout_key, 900 if timeout_key == "timeout" else 600))
        self._spec = spec
        self._events = events
        self.reset()

    @property
    def is_report_due(self) -> bool:
        """Whether to call `report_wait` again. Finding the reason for a wait can be expensive."""
        return get_loop_time() - self._report_time >= min(_REPORT_INTERVAL_SECONDS, self._timeout_seconds)

    def reset(self) -> None:
        """Begin a new wait."""
        self._start_time = self._notice_time = self._report_time = get_loop_time()
        self._repeat_interval_seconds = _REPORT_INTERVAL_SECONDS
        self._last_reason: Message | None = None
        self._needs_loopback_hint = bool(get_bind_host(self._spec))

    def postpone_report(self) -> None:
        """Restart the report interval, because a step has completed and the next has only begun."""
        self._report_time = get_loop_time()

    def extend_timeout(self) -> None:
        self._start_time = get_loop_time()

    def report_wait(self, reason: Message, case: str | None = None) -> bool:
        """Publish `reason` if a notice is due, and return whether it was published.

        Raises StartupError with `case` of "rendezvous-unreachable" once the timeout has expired.
        """
        now = self._report_time = get_loop_time()
        if now - self._start_time > self._timeout_seconds:
            logger.info("The rendezvous timed out after %g s: %s", self._timeout_seconds, reason.key)
            details = (reason, Message("rendezvous_timed_out", {"seconds": round(self._timeout_seconds)}))
            arguments = {
                name: value for name, value in reason.arguments.items() if name in ("address", "joined", "expected")
            }
            raise StartupError(
                Diagnosis("rendezvous-unreachable", case, "certain", arguments=arguments, details=details)
            )
        interval_seconds = self._repeat_interval_seconds if reason == self._last_reason else _REPORT_INTERVAL_SECONDS
        if now - self._notice_time < interval_seconds:
            return False
        self._events.publish(NoticeIssued(reason))
        if self._needs_loopback_hint and reason.key in ("waiting_for_nodes", "waiting_for_node_ranks"):
            self._events.publish(NoticeIssued(Message("loopback_only", {"host": self._spec.host})))
            self._needs_loopback_hint = False
        self._notice_time, self._last_reason = now, reason
        self._repeat_interval_seconds *= _BACKOFF_FACTOR
        return True
