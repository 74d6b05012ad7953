"""The abstract Unix sockets on which this user's agents listen."""

import os
import re
import socket
import struct
from pathlib import Path


def get_monitor_address(run_id: str) -> str:
    return f"\0rankrun/{os.getuid()}/{run_id}"


def list_running_run_ids() -> list[str]:
    """Return the run ids that have a socket. Any user can bind such a name, so verify with `get_peer_pid`."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    return sorted(set(re.findall(rf" @{re.escape(get_monitor_address('')[1:])}([\w-]+)$", table, re.MULTILINE)))


def get_peer_pid(connection: socket.socket) -> int | None:
    """Return the peer's PID, or None if the peer belongs to another user."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(pid) if uid == os.getuid() else None
