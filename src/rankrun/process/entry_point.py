"""Runs the event loop of a process that manages a job."""

import asyncio
import logging
import os
import sys
import warnings
from collections.abc import Coroutine
from typing import Any, NoReturn

from rankrun.model.spec import UsageError
from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)


def run_and_exit(main_coroutine: Coroutine[Any, Any, int]) -> NoReturn:
    """Run `main_coroutine`, and exit with the code that it returns."""
    warnings.simplefilter("ignore")  # PYTHONWARNINGS is meant for the script
    # If the caller closed a standard descriptor, no other file may take its number.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    try:
        exit_code = asyncio.new_event_loop().run_until_complete(main_coroutine)
    except UsageError as error:
        with log_and_suppress(logger, "print a usage error", OSError):
            print(f"rankrun: error: {error}", file=sys.stderr, flush=True)
        exit_code = 2
    # A normal exit would join threads that are blocked on an unresponsive mount or a stopped reader.
    os._exit(exit_code)
