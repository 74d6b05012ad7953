"""The one mechanism by which events reach their subscribers."""

import logging
from collections.abc import Callable
from typing import Generic, TypeVar

_Event = TypeVar("_Event")

logger = logging.getLogger(__name__)


class Publisher(Generic[_Event]):
    """Calls each subscriber synchronously, in the order of subscription."""

    def __init__(self) -> None:
        self._subscribers: dict[object, Callable[[_Event], object]] = {}

    def subscribe(self, subscriber: Callable[[_Event], object]) -> Callable[[], object]:
        """Add `subscriber`, and return a function that removes it."""
        key = object()
        self._subscribers[key] = subscriber
        return lambda: self._subscribers.pop(key, None)

    def publish(self, event: _Event) -> None:
        """A subscriber that raises is logged, and affects neither the publisher nor the other subscribers."""
        for subscriber in list(self._subscribers.values()):
            try:
                subscriber(event)
            except Exception:
                logger.exception("Subscriber %r failed on %s", subscriber, type(event).__name__)
