"""Finds the process that listens on a TCP port."""

import logging
from typing import NamedTuple

import psutil

from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)


class PortOwner(NamedTuple):
    pid: int
    argv: list[str]


def find_port_owner(port: int) -> PortOwner | None:
    """Return the listener on `port`, or None if there is none. Linux hides the PID of another user's listener."""
    with log_and_suppress(logger, f"find the owner of port {port}", psutil.Error):
        for entry in psutil.net_connections("tcp"):
            if entry.laddr and entry.laddr.port == port and entry.status == psutil.CONN_LISTEN and entry.pid:
                return PortOwner(entry.pid, psutil.Process(entry.pid).cmdline())
    return None
