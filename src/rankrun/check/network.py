"""Checks the hostname, and the interfaces and InfiniBand ports that gloo and NCCL would use. Any check may block."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence

from rankrun.host import interfaces
from rankrun.host.interfaces import InfinibandPort, Interface
from rankrun.model.checks import CheckResult, make_failure, make_pass, make_skip, make_warning
from rankrun.model.diagnoses import MessageArgument
from rankrun.utils.interfaces import is_virtual_interface

_MISSPELLED_VARIABLES = {
    "NCCL_SOCKET_IFNAMES": "NCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_NAME": "NCCL_SOCKET_IFNAME",
    "NCCL_IFNAME": "NCCL_SOCKET_IFNAME",
    "NCCL_P2P_DISABLED": "NCCL_P2P_DISABLE",
    "NCCL_DISABLE_P2P": "NCCL_P2P_DISABLE",
    "NCCL_IB_DISABLED": "NCCL_IB_DISABLE",
    "NCCL_DISABLE_IB": "NCCL_IB_DISABLE",
    "NCCL_SHM_DISABLED": "NCCL_SHM_DISABLE",
}
"""NCCL releases and plugins add variables, so only these names are known to be invalid."""
_FILE_PATH_VARIABLES = ("NCCL_TOPO_FILE", "NCCL_GRAPH_FILE", "NCCL_CONF_FILE")


def check_hostname() -> CheckResult:
    hostname = socket.gethostname()
    if interface := interfaces.find_interface(hostname, interfaces.list_interfaces()):
        return make_pass("hostname", "hostname", host=hostname, address=interface.address)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return make_skip("hostname", "hostname_unneeded")
    return make_warning("hostname", "hostname_unknown")


def check_gloo_interface(endpoint_host: str | None, is_required: bool) -> CheckResult:
    """`endpoint_host` is None for a single node. `is_required` is false for an NCCL job, which may never use gloo."""
    name, variable, available = "gloo-interface", "GLOO_SOCKET_IFNAME", interfaces.list_interfaces()
    setting = os.environ.get(variable, "")
    if len(setting) > 1:
        # Unlike NCCL, gloo matches only complete names.
        matches = [
            next((interface for interface in available if interface.name == entry), None)
            for entry in setting.rstrip(",").split(",")
        ]
        if None in matches:
            return _make_missing_interface_result(name, variable, setting, available, is_required)
        selected = matches[0]
    else:
        selected = interfaces.find_interface(socket.gethostname(), available)
    # One node on loopback can work, if gloo happens to make that node initiate all of its connections.
    return _check_route(name, variable, selected or Interface("lo", "127.0.0.1"), endpoint_host, loopback_fails=False)


def check_nccl_interface(endpoint_host: str | None, is_required: bool) -> CheckResult:
    name, variable, available = "nccl-interface", "NCCL_SOCKET_IFNAME", interfaces.list_interfaces()
    settings = interfaces.read_nccl_settings()
    usable = interfaces.select_nccl_interfaces(settings, available)
    if not usable and (is_required or variable in settings):
        return _make_missing_interface_result(name, variable, settings.get(variable, ""), available, is_required)
    if not is_required:
        return make_skip(name, "no_nccl")
    return _check_route(name, variable, usable[0], endpoint_host, loopback_fails=True)


def select_infiniband_ports(settings: Mapping[str, str]) -> list[InfinibandPort]:
    """Return the active ports that NCCL would use with `settings`."""
    hca_filter = settings.get("NCCL_IB_HCA", "")
    return [
        port
        for port in ([] if _is_infiniband_disabled(settings) else interfaces.list_infiniband_ports())
        if port.state == "ACTIVE" and interfaces.matches_nccl_filter(hca_filter, port.device, port.number)
    ]


def check_infiniband(is_required: bool) -> CheckResult:
    """Check that NCCL has an active port. Spare ports are often unplugged, so they matter only in NCCL_IB_HCA."""
    name, settings, ports = "infiniband", interfaces.read_nccl_settings(), interfaces.list_infiniband_ports()
    hca_filter, selected_ports = settings.get("NCCL_IB_HCA", ""), select_infiniband_ports(settings)
    if _is_infiniband_disabled(settings):
        return make_skip(name, "ib_disabled")
    if not ports and hca_filter and is_required:
        return make_warning(name, "ib_asked_but_absent", setting=hca_filter)
    if not ports:
        return make_skip(name, "no_ib")
    states = ", ".join(f"{port} {port.state}" for port in ports)
    if not selected_ports and any(port.state == "ACTIVE" for port in ports):
        return make_warning(name, "ib_misnamed", setting=hca_filter, ports=states)
    if not selected_ports:
        return (make_warning if is_required else make_skip)(name, "ib_down", ports=states)
    for entry in hca_filter.removeprefix("=").split(",") if hca_filter and not hca_filter.startswith("^") else ():
        entry_filter = "=" * hca_filter.startswith("=") + entry
        if not any(interfaces.matches_nccl_filter(entry_filter, port.device, port.number) for port in selected_ports):
            return make_warning(name, "ib_partly_misnamed", entry=entry, ports=states)
    if (gid_index := settings.get("NCCL_IB_GID_INDEX", "")).isdecimal():
        ports_without_gid = [str(port) for port in selected_ports if not interfaces.has_gid(port, int(gid_index))]
        if ports_without_gid:
            return make_warning(name, "ib_no_gid", index=gid_index, ports=", ".join(ports_without_gid))
    return make_pass(name, "ib", ports=", ".join(f"{port} {port.rate}" for port in selected_ports))


def check_nccl_settings() -> list[CheckResult]:
    settings = interfaces.read_nccl_settings()
    if warnings := list(_find_invalid_settings(settings)):
        return warnings
    # Container images set NCCL_VERSION as metadata.
    if summary := " ".join(f"{name}={value}" for name, value in sorted(settings.items()) if name != "NCCL_VERSION"):
        return [make_pass("nccl-settings", "settings", settings=summary)]
    return [make_skip("nccl-settings", "no_settings")]


def _find_invalid_settings(settings: Mapping[str, str]) -> Iterator[CheckResult]:
    for name, value in settings.items():
        if name in _MISSPELLED_VARIABLES:
            yield make_warning("nccl-settings", "setting_misspelt", variable=name, meant=_MISSPELLED_VARIABLES[name])
        elif name in _FILE_PATH_VARIABLES and value and not os.path.exists(value):
            yield make_warning("nccl-settings", "setting_no_file", variable=name, path=value)
        elif name.endswith("_DISABLE") and value.lower() in ("true", "yes", "on"):
            yield make_warning("nccl-settings", "setting_not_a_number", variable=name, value=value)


def _check_route(
    name: str, variable: str, selected: Interface, endpoint_host: str | None, loopback_fails: bool
) -> CheckResult:
    """Compare the `selected` interface with the one that routes to `endpoint_host`."""
    arguments: dict[str, MessageArgument] = {
        "interface": selected.name,
        "address": selected.address,
        "variable": variable,
    }
    routed = interfaces.find_route_interface(endpoint_host) if endpoint_host else None
    if routed and not routed.is_loopback:
        arguments["better"] = routed.name
        if selected.is_loopback:
            return (make_failure if loopback_fails else make_warning)(name, "interface_loopback", **arguments)
        # Any other mismatch may be a second, faster network. The pairwise all-reduces test that.
        is_local_only = not selected.is_up or is_virtual_interface(selected.name)
        if is_local_only and selected.name != routed.name:
            return make_warning(name, "interface_private", **arguments)
    return make_pass(name, "interface_alone" if selected.is_loopback else "interface", **arguments)


def _make_missing_interface_result(
    name: str, variable: str, setting: str, available: Sequence[Interface], is_required: bool
) -> CheckResult:
    first_addresses = {interface.name: interface.address for interface in reversed(available) if interface.is_up}
    names = ", ".join(f"{interface_name} ({address})" for interface_name, address in sorted(first_addresses.items()))
    arguments = {"variable": variable, "setting": setting, "names": names}
    return (make_failure if is_required else make_warning)(name, "interface_missing", **arguments)


def _is_infiniband_disabled(settings: Mapping[str, str]) -> bool:
    value = settings.get("NCCL_IB_DISABLE", "")
    return value.strip().isdecimal() and int(value) != 0
