"""Lists network interfaces and InfiniBand ports, and predicts which of them gloo and NCCL select."""

import ipaddress
import logging
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from rankrun.host.kernel_files import read_kernel_file
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.interfaces import is_virtual_interface

logger = logging.getLogger(__name__)

INFINIBAND = Path("/sys/class/infiniband")
NCCL_CONF = Path("/etc/nccl.conf")

_NCCL_DEFAULT_FILTERS = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
"""The filters that NCCL tries in turn when NCCL_SOCKET_IFNAME is unset. This must match NCCL's source."""
_IP_VERSION_BY_FAMILY = {"AF_INET": 4, "AF_INET6": 6}


class Interface(NamedTuple):
    """One address of a network interface."""

    name: str
    address: str
    is_up: bool = True

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address).is_loopback


class InfinibandPort(NamedTuple):
    """An InfiniBand port."""

    device: str
    number: int
    state: str
    """For example ACTIVE, INIT or DOWN."""
    rate: str

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


def list_interfaces() -> list[Interface]:
    """Return the interfaces in getifaddrs(3) order, IPv4 first, which is the order that gloo and NCCL use."""
    stats = psutil.net_if_stats()
    return [
        Interface(name, entry.address.partition("%")[0], name not in stats or stats[name].isup)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family
    ]


def find_route_interface(host: str) -> Interface | None:
    """Return the interface through which other nodes most likely reach this one, given the rendezvous `host`.

    Sends no packet, but may block on name resolution. Returns loopback only if `host` is literally a loopback address.
    """
    interfaces = list_interfaces()
    with log_and_suppress(logger, f"resolve {host}", OSError, UnicodeError):
        for family, _, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with (
                log_and_suppress(logger, f"find a route to {address[0]}", OSError),
                socket.socket(family, socket.SOCK_DGRAM) as udp_socket,
            ):
                udp_socket.connect(address)
                interface = _find_by_address(udp_socket.getsockname()[0], interfaces)
                if interface and (not interface.is_loopback or host in ("localhost", address[0])):
                    return interface
    # `host` may be this host's own name, which /etc/hosts maps to loopback.
    physical = {
        interface.name: interface
        for interface in reversed(interfaces)
        if interface.is_up and not is_virtual_interface(interface.name)
    }
    return next(iter(physical.values())) if len(physical) == 1 and host == socket.gethostname() else None


def find_interface(host: str, interfaces: Sequence[Interface]) -> Interface | None:
    """Return the interface that has the first local address of `host`. By default gloo selects so, by hostname."""
    with log_and_suppress(logger, f"resolve {host}", OSError, UnicodeError):
        addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
        return next(filter(None, (_find_by_address(address, interfaces) for address in addresses)), None)
    return None


def read_nccl_settings() -> dict[str, str]:
    """Return the NCCL_* settings with NCCL's precedence: the environment, the user's file, then the system file."""
    settings: dict[str, str] = {}
    for path in (NCCL_CONF, Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))):
        with log_and_suppress(logger, f"read {path}", OSError):
            settings.update(reversed(re.findall(r"^(\w+)=(.*)$", path.read_text(errors="replace"), re.MULTILINE)))
    return {name: value for name, value in {**settings, **os.environ}.items() if name.startswith("NCCL_")}


def select_nccl_interfaces(settings: Mapping[str, str], interfaces: Sequence[Interface]) -> list[Interface]:
    """Return the interfaces that NCCL may use. It bootstraps over the first."""
    ip_version = _IP_VERSION_BY_FAMILY.get(settings.get("NCCL_SOCKET_FAMILY", ""))
    usable = [
        interface
        for interface in interfaces
        if interface.is_up
        and interface.address != "::1"
        and ip_version in (None, ipaddress.ip_address(interface.address).version)
    ]
    configured_filter = settings.get("NCCL_SOCKET_IFNAME", "")
    for name_filter in [configured_filter] if len(configured_filter) > 1 else _NCCL_DEFAULT_FILTERS:
        if selected := [interface for interface in usable if matches_nccl_filter(name_filter, interface.name)]:
            return selected
    return []


def matches_nccl_filter(name_filter: str, name: str, port: int | None = None) -> bool:
    """Return whether `name` and `port` match a value of NCCL_SOCKET_IFNAME or NCCL_IB_HCA.

    `name_filter` lists prefixes, each with an optional `:port`. A leading `^` negates the list, and a `=` after that
    requires exact names.
    """
    body = name_filter.removeprefix("^")
    entries = [entry.split(":") for entry in body.removeprefix("=").split(",") if entry.partition(":")[0]]
    matched = not entries or any(
        (name == prefix if body.startswith("=") else name.startswith(prefix))
        and (port is None or not rest or rest[0].strip() == str(port))
        for prefix, *rest in entries
    )
    return matched != name_filter.startswith("^")


def list_infiniband_ports() -> list[InfinibandPort]:
    ports = []
    for directory in sorted(INFINIBAND.glob("*/ports/*")):
        state = read_kernel_file(directory / "state").strip().rpartition(" ")[2]
        rate = read_kernel_file(directory / "rate").strip().partition(" (")[0]
        ports.append(InfinibandPort(directory.parent.parent.name, int(directory.name), state, rate))
    return ports


def has_gid(port: InfinibandPort, index: int) -> bool:
    """Return whether entry `index` of the port's GID table is in use. An unused entry is all zeros or unreadable."""
    gid = read_kernel_file(INFINIBAND / port.device / "ports" / str(port.number) / "gids" / str(index))
    return bool(gid.strip().strip("0:"))


def _find_by_address(scoped_address: str, interfaces: Sequence[Interface]) -> Interface | None:
    address = scoped_address.partition("%")[0]
    if ipaddress.ip_address(address).is_loopback:
        return next((interface._replace(address=address) for interface in interfaces if interface.is_loopback), None)
    return next((interface for interface in interfaces if interface.address == address), None)
