"""Reads the current environment of a worker. /proc/PID/environ lacks the changes that its script has made."""

import ctypes
import logging
import os
import struct
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from rankrun.utils.errors import log_and_suppress

_POINTER = struct.Struct("P")
_MAX_ENTRY_BYTES = 4096

logger = logging.getLogger(__name__)


class _MappedFile(NamedTuple):
    base_address: int
    path: str


def read_current_variables(pid: int, name_prefixes: tuple[str, ...]) -> dict[str, str] | None:
    """Return the variables of `pid` whose names start with one of `name_prefixes`.

    Return None if the process's memory cannot be read, or if its executable or C library is not the caller's.
    """
    with log_and_suppress(logger, f"read the environment of PID {pid}", OSError, ValueError, struct.error):
        symbol_address = _find_environ_symbol(pid)
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            entries = (entry.partition("=") for entry in _read_entries(memory.fileno(), symbol_address))
            return {name: value for name, _, value in entries if name.startswith(name_prefixes)}
    return None


def _find_environ_symbol(pid: int) -> int:
    """The symbol is in the C library or the executable, at the same offset in every process that maps both."""
    if not os.path.samefile(f"/proc/{pid}/exe", "/proc/self/exe"):
        raise ValueError("it runs another executable")
    own_address = ctypes.addressof(ctypes.c_void_p.in_dll(ctypes.CDLL(None), "environ"))
    own_file = max(file for file in _list_mapped_files(os.getpid()) if file.base_address <= own_address)
    base_addresses = [file.base_address for file in _list_mapped_files(pid) if file.path == own_file.path]
    if len(base_addresses) != 1:
        raise ValueError(f"it maps {own_file.path} {len(base_addresses)} times")
    return base_addresses[0] + own_address - own_file.base_address


def _list_mapped_files(pid: int) -> Iterator[_MappedFile]:
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        for line in maps:
            addresses, _, offset, _, _, *path = line.rstrip("\n").split(maxsplit=5)
            if path and path[0].startswith("/") and int(offset, 16) == 0:
                yield _MappedFile(int(addresses.partition("-")[0], 16), path[0])


def _read_entries(descriptor: int, symbol_address: int) -> Iterator[str]:
    for address in count(_read_pointer(descriptor, symbol_address), _POINTER.size):
        if not (entry_address := _read_pointer(descriptor, address)):
            return
        yield os.fsdecode(os.pread(descriptor, _MAX_ENTRY_BYTES, entry_address).partition(b"\0")[0])


def _read_pointer(descriptor: int, address: int) -> int:
    return int(_POINTER.unpack(os.pread(descriptor, _POINTER.size, address))[0])
