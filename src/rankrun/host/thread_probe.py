"""Prints, as JSON, the file of the native code that each given thread is executing: `thread_probe.py PID TID...`.

It runs as its own process, because the agent's reaper would consume the ptrace stops. Each sample stops one running
thread for a fraction of a millisecond; a sleeping thread is not touched, and has no entry.
"""

import ctypes
import json
import os
import re
import struct
import sys
import time
from collections import Counter

_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_WAIT_ALL = 0x40000000
_SAMPLE_COUNT = 10
_SAMPLE_INTERVAL_SECONDS = 0.002
_STACK_WORDS = struct.Struct("64Q")
_SYSTEM_LIBRARY = re.compile(r"\[vdso\]|lib(c|pthread|rt)[.-]")
"""A busy-wait spends much of its time in sched_yield or clock_gettime, so their caller is reported instead."""

_Mappings = list[tuple[range, str]]


def main(pid: int, thread_ids: list[int]) -> None:
    mappings = _read_code_mappings(pid)
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    samples = {thread_id: Counter[str]() for thread_id in thread_ids}
    for _ in range(_SAMPLE_COUNT):
        for thread_id, counts in samples.items():
            addresses = _sample_addresses(f"/proc/{pid}/task/{thread_id}/syscall", thread_id, memory)
            names = (name for address in addresses for span, name in mappings if address in span)
            counts[next((name for name in names if not _SYSTEM_LIBRARY.match(name)), "")] += 1
        time.sleep(_SAMPLE_INTERVAL_SECONDS)
    print(json.dumps({thread_id: counts for thread_id, counts in samples.items() if counts.keys() != {""}}))


def _read_code_mappings(pid: int) -> _Mappings:
    with open(f"/proc/{pid}/maps", errors="replace") as file:
        rows = [line.split(maxsplit=5) for line in file]
    return [
        (range(*(int(bound, 16) for bound in row[0].split("-"))), os.path.basename(row[-1].strip()))
        for row in rows
        if "x" in row[1]
    ]


def _sample_addresses(syscall_path: str, thread_id: int, memory: int) -> list[int]:
    """Return a running thread's program counter, then the top of its stack, which has the return addresses."""
    if _read_fields(syscall_path) != ["running"]:
        return []
    _call_ptrace(_PTRACE_SEIZE, thread_id)
    _call_ptrace(_PTRACE_INTERRUPT, thread_id)
    _, status = os.waitpid(thread_id, _WAIT_ALL)
    try:
        stack_pointer, program_counter = (int(field, 16) for field in _read_fields(syscall_path)[-2:])
        return [program_counter, *_STACK_WORDS.unpack(os.pread(memory, _STACK_WORDS.size, stack_pointer))]
    finally:
        # If the thread stopped for a signal instead of the interrupt, that signal must still be delivered.
        _call_ptrace(_PTRACE_DETACH, thread_id, 0 if status >> 16 else os.WSTOPSIG(status))


def _read_fields(path: str) -> list[str]:
    with open(path) as file:
        return file.read().split()


def _call_ptrace(request: int, thread_id: int, data: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).ptrace(request, thread_id, None, ctypes.c_void_p(data)):
        raise OSError(ctypes.get_errno(), f"ptrace request {request:#x} failed")


if __name__ == "__main__":
    main(int(sys.argv[1]), list(map(int, sys.argv[2:])))
