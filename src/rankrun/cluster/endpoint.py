"""Interprets the rendezvous endpoint for this node. A launch and `rankrun check` share this, so that they agree."""

import socket

from rankrun.host import network
from rankrun.host.interfaces import find_route_interface
from rankrun.model.spec import RendezvousSpec
from rankrun.utils.threads import run_with_timeout

_INTERFACE_LOOKUP_TIMEOUT_SECONDS = 2


def is_network_endpoint(rendezvous: RendezvousSpec) -> bool:
    """Return whether the endpoint is a host and port. A plugin or a file store defines its own format."""
    is_built_in = rendezvous.backend in ("static", "c10d", "etcd", "etcd-v2")
    return is_built_in and rendezvous.settings.get("store_type") != "file"


def get_bind_host(rendezvous: RendezvousSpec) -> str:
    """Return the host to listen on, or "" for every address. A loopback endpoint means all nodes share a machine."""
    is_loopback = is_network_endpoint(rendezvous) and network.is_loopback(rendezvous.host)
    return rendezvous.host if is_loopback and not rendezvous.local_address else ""


async def may_serve_c10d(rendezvous: RendezvousSpec) -> bool:
    """Return the `is_host` setting, which defaults to whether the endpoint is on this machine."""
    if is_host := rendezvous.settings.get("is_host"):
        return is_host.lower() in ("1", "true", "t", "yes", "y")
    return await network.is_local_host(rendezvous.host)


async def find_advertised_address(rendezvous: RendezvousSpec) -> str:
    """Return `--local-addr`, or the source address of the route to the endpoint.

    The host name is not used, because it may resolve to loopback or not at all.
    """
    if rendezvous.local_address:
        return rendezvous.local_address
    if is_network_endpoint(rendezvous):
        source_address = await network.find_local_address(rendezvous.host)
        if source_address and (not network.is_loopback(source_address) or get_bind_host(rendezvous)):
            return source_address
    interface = await run_with_timeout(
        _INTERFACE_LOOKUP_TIMEOUT_SECONDS, lambda: find_route_interface(socket.gethostname())
    )
    return interface.address if interface else "localhost"
