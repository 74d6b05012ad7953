"""Name resolution, listening sockets, and connection probes that classify their failures."""

import asyncio
import errno
import ipaddress
import logging
import socket
from typing import Literal

from rankrun.utils.errors import log_and_suppress
from rankrun.utils.threads import run_with_timeout

logger = logging.getLogger(__name__)

ConnectFailure = Literal["refused", "no_route", "no_answer", "no_name"]

_RESOLVE_TIMEOUT_SECONDS = 5.0
_MAX_PROBED_ADDRESS_COUNT = 4
_NO_ROUTE_ERRNOS = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EPERM, errno.EADDRNOTAVAIL)


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost", without resolving it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def resolve_host(host: str) -> list[str]:
    """Return the addresses of `host`, IPv4 first. The list is empty if resolution fails or times out."""
    entries = await run_with_timeout(
        _RESOLVE_TIMEOUT_SECONDS, lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    )
    return [str(entry[4][0]) for entry in sorted(entries or [], key=lambda entry: entry[0])]


async def resolves_to_loopback(host: str) -> bool:
    """Return whether a regular name resolves only to loopback, as the hostname does with Debian's /etc/hosts."""
    addresses = await resolve_host(host)
    return not is_loopback(host) and bool(addresses) and all(map(is_loopback, addresses))


async def find_local_address(host: str) -> str | None:
    """Return the source address of the route to `host`. No packet is sent."""
    for address in await resolve_host(host):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with (
            log_and_suppress(logger, f"find a route to {address}", OSError),
            socket.socket(family, socket.SOCK_DGRAM) as udp_socket,
        ):
            udp_socket.connect((address, 9))
            return str(udp_socket.getsockname()[0])
    return None


async def is_local_host(host: str) -> bool:
    for address in await resolve_host(host):
        if is_loopback(address) or address == await find_local_address(address):
            return True
    return host == socket.gethostname()


async def probe_port(host: str, port: int, timeout_seconds: float = 2.0) -> ConnectFailure | None:
    """Try a TCP connection to the addresses of `host` in turn. Return None if one is accepted, or else the failure."""
    failure: ConnectFailure = "no_name"
    for address in (await resolve_host(host))[:_MAX_PROBED_ADDRESS_COUNT]:
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(address, port), timeout_seconds)
            writer.close()
            return None
        except (OSError, asyncio.TimeoutError) as error:
            error_number = getattr(error, "errno", None)
            if failure == "refused" or error_number == errno.ECONNREFUSED:
                failure = "refused"
            else:
                failure = "no_route" if error_number in _NO_ROUTE_ERRNOS else "no_answer"
    return failure


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. An empty `host` binds all addresses, dual-stack where that is supported."""
    dual_stack = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if ":" in host or dual_stack else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=dual_stack, backlog=socket.SOMAXCONN)
