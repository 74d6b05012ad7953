"""Exception suppression inside a worker, which has no log of its own.

The records are sent with the next heartbeat or snapshot, and the agent writes them to its debug log.
"""

_MAX_ACTION_COUNT = 64
_MAX_ERROR_LENGTH = 300

_failed_actions: set[str] = set()
_unsent_errors: list[tuple[str, str]] = []


class record_and_suppress:
    """Like `contextlib.suppress`, but record the first failure of each `action`.

    An instance is stateless, so a hot path can create one and reuse it from any thread.
    """

    __slots__ = ("_action", "_exception_types")

    def __init__(self, action: str, *exception_types: type[BaseException]) -> None:
        self._action = action
        self._exception_types = exception_types

    def __enter__(self) -> None:
        pass

    def __exit__(self, exception_type: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or not isinstance(error, self._exception_types):
            return False
        if self._action not in _failed_actions and len(_failed_actions) < _MAX_ACTION_COUNT:
            _failed_actions.add(self._action)
            try:
                text = format_error(error)
            except RecursionError:  # the script is at its recursion limit
                text = type(error).__name__
            _unsent_errors.append((self._action, text))
        return True


def format_error(error: BaseException) -> str:
    """Return `repr(error)`, truncated and in ASCII. The text keeps no reference to the script's frames."""
    try:
        return ascii(error)[:_MAX_ERROR_LENGTH]
    except Exception:
        return type(error).__name__


def pop_suppressed_errors() -> dict[str, str]:
    """Return the errors recorded since the previous call, by action. Other threads may record meanwhile."""
    return dict(_unsent_errors.pop(0) for _ in range(len(_unsent_errors))) if _unsent_errors else {}
