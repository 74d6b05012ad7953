"""Exception suppression that leaves a record in the debug log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def log_and_suppress(logger: logging.Logger, action: str, *exception_types: type[BaseException]) -> Iterator[None]:
    """Like `contextlib.suppress`, but log "Failed to <action>" at DEBUG level.

    A block that suppresses `Exception` can hide a defect, so its record includes the traceback.
    """
    try:
        yield
    except exception_types as error:
        logger.debug("Failed to %s: %r", action, error, exc_info=Exception in exception_types, stacklevel=3)
