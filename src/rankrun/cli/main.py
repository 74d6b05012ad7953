"""The `rankrun` entry point. It imports only the selected subcommand, to keep startup fast."""

import signal
import sys
from collections.abc import Callable
from importlib import import_module

from rankrun.utils.debug_log import configure_logging
from rankrun.utils.exit_codes import convert_signal_to_exit_code

COMMANDS = ("run", "explain", "check", "watch", "ps", "causes", "env")


def main() -> int:
    argv = sys.argv[1:]
    command = argv.pop(0) if argv and argv[0] in COMMANDS else "run"
    return run_command(lambda: import_module(f"rankrun.cli.{command}").main(argv))


def run_command(command: Callable[[], int]) -> int:
    """Set up logging, and return the exit code of `command`."""
    try:
        configure_logging()
    except ValueError as error:
        print(f"rankrun: error: {error}", file=sys.stderr)
        return 2
    try:
        return command()
    except KeyboardInterrupt:
        return convert_signal_to_exit_code(signal.SIGINT)
