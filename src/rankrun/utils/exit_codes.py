"""Conversions between signals and exit codes.

`subprocess` reports death by signal N as the return code -N; a shell, and rankrun's own exit code, use 128 + N.
"""

import signal

_SIGNAL_OFFSET = 128


def convert_signal_to_exit_code(signal_number: int) -> int:
    return _SIGNAL_OFFSET + signal_number


def convert_to_shell_exit_code(return_code: int) -> int:
    """Map -N to 128 + N. Other values are returned unchanged."""
    return convert_signal_to_exit_code(-return_code) if return_code < 0 else return_code


def convert_exit_code_to_signal(exit_code: int) -> signal.Signals | None:
    """Return the signal that -N or 128 + N stands for, or None if there is no such signal."""
    signal_number = -exit_code if exit_code < 0 else exit_code - _SIGNAL_OFFSET
    return signal.Signals(signal_number) if signal_number in set(signal.Signals) else None
