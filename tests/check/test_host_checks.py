"""Checks of network interfaces, InfiniBand, NCCL settings and resource limits."""

import ast
import os
import resource
import shutil
from collections import namedtuple
from pathlib import Path

import pytest

import rankrun.check
from rankrun.causes.catalog import read_tables
from rankrun.check import network, resources
from rankrun.host import interfaces
from rankrun.host.interfaces import Interface
from rankrun.host.memory import MemoryInfo
from rankrun.report.checks import render_json

INTERFACES = [
    Interface("lo", "127.0.0.1"),
    Interface("docker0", "172.17.0.1"),
    Interface("eno0", "10.0.9.1", is_up=False),
    Interface("eth10", "10.0.0.1"),
    Interface("eth1", "10.0.1.1"),
    Interface("lo", "::1"),
    Interface("six", "fd00::1"),
]


def get_status_and_case(check):
    assert render_json([check], "en") != render_json([check], "zh")
    return f"{check.status} {check.case}"


@pytest.fixture
def add_infiniband_ports(tmp_path, monkeypatch):
    """Return a function that adds ports, with the given state by device, to a fake /sys/class/infiniband."""
    monkeypatch.setattr(interfaces, "INFINIBAND", tmp_path / "infiniband")

    def add_ports(**states):
        for device, state in states.items():
            port = tmp_path / "infiniband" / device / "ports/1"
            (port / "gids").mkdir(parents=True)
            (port / "state").write_text(f"{state}\n")
            (port / "rate").write_text("200 Gb/sec (4X HDR)\n")
            (port / "gids/0").write_text("fe80:0000:0000:0000:0c42:a103:0016:054c\n")
            (port / "gids/3").write_text(":".join(["0000"] * 8) + "\n")

    return add_ports


@pytest.mark.parametrize(
    ("name_filter", "expected"),
    [
        ("", "eth10 eth1 six"),
        ("e", "eth10 eth1 six"),
        ("eth1", "eth10 eth1"),
        ("=eth1", "eth1"),
        ("=eth1,docker0", "docker0 eth1"),
        ("^lo,docker", "eth10 eth1 six"),
        ("^=eth1,lo", "docker0 eth10 six"),
        ("eno", ""),
        ("eth2, eth1", ""),
    ],
)
def test_nccl_socket_ifname_selects_interfaces(name_filter, expected):
    assert [
        interface.name
        for interface in interfaces.select_nccl_interfaces({"NCCL_SOCKET_IFNAME": name_filter}, INTERFACES)
    ] == expected.split()


def test_nccl_interface_preference_order():
    assert interfaces.select_nccl_interfaces({}, [*INTERFACES, Interface("ibp1", "10.1.0.1")])[0].name == "ibp1"
    assert [interfaces.select_nccl_interfaces({}, INTERFACES[:count])[0].name for count in (1, 3)] == ["lo", "docker0"]
    assert interfaces.select_nccl_interfaces({"NCCL_SOCKET_FAMILY": "AF_INET6"}, INTERFACES)[0].name == "six"


def test_missing_interface_fails_only_for_required_backend(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "nosuch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,nosuch")
    for check in (network.check_nccl_interface, network.check_gloo_interface):
        assert [get_status_and_case(check(None, is_required)) for is_required in (True, False)] == [
            "failed interface_missing",
            "warned interface_missing",
        ]


def test_loopback_endpoint_routes_through_loopback():
    assert interfaces.find_route_interface("127.0.0.1").name == "lo"
    assert get_status_and_case(network.check_gloo_interface("127.0.0.1", True)) == "passed interface_alone"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "passed ib"),
        ({"NCCL_IB_HCA": "mlx5"}, "passed ib"),
        ({"NCCL_IB_HCA": "^mlx5_0"}, "passed ib"),
        ({"NCCL_IB_HCA": "mlx5_1"}, "passed ib"),
        ({"NCCL_IB_HCA": "=mlx5_1"}, "warned ib_misnamed"),
        ({"NCCL_IB_HCA": "mlx5_0:2"}, "warned ib_misnamed"),
        ({"NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1"}, "warned ib_partly_misnamed"),
        ({"NCCL_IB_GID_INDEX": "0"}, "passed ib"),
        ({"NCCL_IB_GID_INDEX": "3"}, "warned ib_no_gid"),
        ({"NCCL_IB_DISABLE": "1", "NCCL_IB_HCA": "nosuch"}, "skipped ib_disabled"),
    ],
)
def test_infiniband_ports_are_checked_against_nccl_settings(add_infiniband_ports, monkeypatch, environment, expected):
    add_infiniband_ports(mlx5_0="4: ACTIVE", mlx5_1="1: DOWN", mlx5_10="4: ACTIVE")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert get_status_and_case(network.check_infiniband(True)) == expected


def test_inactive_infiniband_warns_only_if_required(add_infiniband_ports):
    assert get_status_and_case(network.check_infiniband(True)) == "skipped no_ib"
    add_infiniband_ports(mlx5_0="2: INIT")
    assert [get_status_and_case(network.check_infiniband(is_required)) for is_required in (True, False)] == [
        "warned ib_down",
        "skipped ib_down",
    ]


def test_nccl_settings_include_config_files(tmp_path, monkeypatch):
    interfaces.NCCL_CONF.write_text("NCCL_TOPO_FILE=/no/such.xml\nNCCL_ALGO=Tree\n#NCCL_IFNAME=eth0\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_ALGO=Ring\nNCCL_P2P_DISABLE=0\n")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "true")
    assert interfaces.read_nccl_settings()["NCCL_ALGO"] == "Ring"
    assert [*map(get_status_and_case, network.check_nccl_settings())] == [
        "warned setting_no_file",
        "warned setting_not_a_number",
    ]


def test_default_container_limits_warn_without_failing(monkeypatch):
    limits = {resource.RLIMIT_NOFILE: (1024, 524288), resource.RLIMIT_MEMLOCK: (65536, 65536)}
    monkeypatch.setattr(resource, "getrlimit", limits.get)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("usage", "total free")(64 << 20, 64 << 20))
    monkeypatch.setattr(MemoryInfo, "read_limit_bytes", lambda self: 600 << 20)
    checks = (
        resources.check_shared_memory(),
        resources.check_open_file_limit(),
        resources.check_memory(4),
        resources.check_locked_memory_limit(True),
    )
    assert [*map(get_status_and_case, checks)] == [
        f"warned {case}" for case in "shm_small files_low memory_limit_low locked_low".split()
    ]
    assert get_status_and_case(resources.check_locked_memory_limit(False)) == "passed locked_unneeded"


@pytest.mark.parametrize(
    ("block_count", "free_blocks", "inode_count", "free_inodes", "expected"),
    [
        (10**7, 10**6, 0, 0, "passed disk"),
        (10**7, 10**4, 9, 9, "warned disk_low"),
        (10**7, 0, 9, 9, "failed disk_low"),
        (10**7, 10**6, 9, 0, "failed disk_no_inodes"),
        (0, 0, 0, 0, "skipped disk_size_unknown"),
    ],
)
def test_disk_usage_selects_result(tmp_path, monkeypatch, block_count, free_blocks, inode_count, free_inodes, expected):
    usage = os.statvfs_result(
        (4096, 4096, block_count, free_blocks, free_blocks, inode_count, free_inodes, free_inodes, 0, 255)
    )
    monkeypatch.setattr(os, "statvfs", lambda path: usage)
    assert get_status_and_case(resources.check_disk("disk", str(tmp_path))) == expected


def test_every_case_has_a_message_and_every_problem_a_fix():
    keys = {key for table in read_tables("messages").values() for key in table}
    expected_keys = set()
    for file in Path(rankrun.check.__file__).parent.glob("*.py"):
        for call in (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Call)):
            function_names = {node.id for node in ast.walk(call.func) if isinstance(node, ast.Name)}
            if function_names & {"make_pass", "make_warning", "make_failure", "make_skip"}:
                case = call.args[1]
                for literal in (case.body, case.orelse) if isinstance(case, ast.IfExp) else (case,):
                    if isinstance(literal, ast.Constant):
                        expected_keys |= {
                            f"check_{literal.value}{suffix}"
                            for suffix in ("", "_fix" * bool(function_names & {"make_warning", "make_failure"}))
                        }
    assert len(expected_keys) > 100
    assert expected_keys <= keys
