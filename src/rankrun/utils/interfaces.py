"""Classifies network interfaces by name."""

import re

# Docker names the bridge of a user-defined network br-<hex id>. Other bridges, such as br-ex, can be a host's uplink.
_VIRTUAL_INTERFACE = re.compile(r"lo|docker|virbr|veth|br-[0-9a-f]+$")


def is_virtual_interface(name: str) -> bool:
    """Return whether `name` is a loopback, container or VM interface, which other hosts usually cannot reach."""
    return _VIRTUAL_INTERFACE.match(name) is not None
