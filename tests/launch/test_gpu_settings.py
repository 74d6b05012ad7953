"""The launch settings that depend on the GPUs and on NCCL's errors. No job is started."""

import asyncio
import sys

import pytest

from rankrun.agent import launch_config
from rankrun.agent.environment import build_worker_variables
from rankrun.causes.matching import match_case
from rankrun.cli.parser import LaunchParser
from rankrun.cli.run import build_job_spec
from rankrun.host import gpus, interfaces
from rankrun.model.attempts import AttemptResult, AttemptState, RankAssignment
from rankrun.model.diagnoses import Diagnosis
from rankrun.recovery.policy import RestartPolicy
from rankrun.recovery.remedies import select_remedy

NVIDIA, ROCM = gpus.VisibleGpus(2, True), gpus.VisibleGpus(2, False)
TWO_NODES = ("--nnodes=2", "--master-addr=127.0.0.1")
INVALID_USAGE = "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
SYSTEM_ERROR = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed.\nLast error:\n"


@pytest.fixture(autouse=True)
def _clear_nccl_settings(monkeypatch, tmp_path):
    monkeypatch.setattr(interfaces, "NCCL_CONF", tmp_path / "system.conf")
    for name in interfaces.read_nccl_settings():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "user.conf"))


def parse_spec(*flags):
    return build_job_spec(LaunchParser().parse_command_line([*flags, "train.py"]))


def create_shared_config(monkeypatch, visible_gpus, worker_count, *flags):
    monkeypatch.setattr(launch_config, "detect_visible_gpus", lambda timeout: visible_gpus)
    return asyncio.run(launch_config.create_launch_config(parse_spec("--share-gpus", *flags), worker_count))


def list_host_ids(config, node_rank):
    count = config.local_world_size
    assignment = RankAssignment(
        state=AttemptState(),
        node_count=2,
        node_rank=node_rank,
        first_rank=node_rank * count,
        local_world_size=count,
        world_size=2 * count,
        first_role_rank=node_rank * count,
        role_world_size=2 * count,
        store_host="localhost",
        store_port=1,
        uses_agent_store=True,
    )
    return [build_worker_variables(config.spec, assignment, index).get("NCCL_HOSTID") for index in range(count)]


def diagnose_error(text):
    case = match_case(text).case
    return Diagnosis(case.id, case.name, case.certainty, (0,))


def get_remedy_variables(diagnosis, *flags):
    spec = parse_spec("--auto-fix", *flags)
    remedy = select_remedy(spec, (), diagnosis)
    return remedy and asyncio.run(launch_config.apply_remedy(launch_config.LaunchConfig(spec, 1), remedy)).variables


@pytest.mark.parametrize(
    ("visible_gpus", "worker_count", "flags", "expected"),
    [
        (NVIDIA, 2, (), (None, None, 0)),
        (NVIDIA, 3, (), (None, "rank", 2)),
        (NVIDIA, 3, ("--backend=nccl",), ("nccl", "rank", 2)),
        (NVIDIA, 3, ("--backend=gloo",), ("gloo", None, 2)),
        (NVIDIA, 2, TWO_NODES, (None, "node", 0)),
        (ROCM, 2, (), (None, None, 0)),
        (ROCM, 3, (), ("gloo", None, 2)),
        (ROCM, 2, TWO_NODES, ("gloo", None, 0)),
        (gpus.VisibleGpus(), 2, (), ("gloo", None, 0)),
    ],
)
def test_share_gpus_selects_the_backend(monkeypatch, visible_gpus, worker_count, flags, expected):
    spec = create_shared_config(monkeypatch, visible_gpus, worker_count, *flags).spec
    assert (spec.backend, spec.nccl_host_scope, spec.shared_gpu_count) == expected


def test_share_gpus_keeps_the_nccl_settings_of_the_user(monkeypatch, tmp_path):
    assert create_shared_config(monkeypatch, NVIDIA, 3).variables == {
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    monkeypatch.setenv("NCCL_IB_DISABLE", "0")
    (tmp_path / "user.conf").write_text("NCCL_SOCKET_IFNAME=eth7\n")
    assert create_shared_config(monkeypatch, NVIDIA, 3).variables == {}


@pytest.mark.parametrize(("worker_count", "id_count"), [(3, 6), (2, 2)])
def test_host_ids_differ_across_nodes_that_inherit_the_same_id(monkeypatch, worker_count, id_count):
    monkeypatch.setenv("NCCL_HOSTID", "inherited")
    config = create_shared_config(monkeypatch, NVIDIA, worker_count, *TWO_NODES)
    host_ids = {*list_host_ids(config, 0), *list_host_ids(config, 1)}
    assert (len(host_ids), config.variables) == (id_count, {})
    assert all(host_id.startswith("inherited-") for host_id in host_ids)


@pytest.mark.parametrize(
    ("environment", "expected_count"),
    [
        ({}, 3),
        ({"ROCR_VISIBLE_DEVICES": "2,0"}, 2),
        ({"ROCR_VISIBLE_DEVICES": f"GPU-{0xA2:016x},7,0"}, 1),
        ({"ROCR_VISIBLE_DEVICES": "2,0", "HIP_VISIBLE_DEVICES": "1,2"}, 1),
        ({"HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "0"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "0"}, 1),
        ({"HIP_VISIBLE_DEVICES": "-1"}, 0),
    ],
)
def test_rocm_gpu_count_follows_the_visibility_variables(monkeypatch, tmp_path, environment, expected_count):
    monkeypatch.setattr(gpus, "KFD_NODES", tmp_path)
    monkeypatch.setattr(gpus, "RENDER_DEVICES", tmp_path)
    for index in range(5):  # Node 0 is the CPU, and node 4 has no render device.
        (tmp_path / str(index)).mkdir()
        properties = f"simd_count {64 * bool(index)}\ndrm_render_minor {127 + index}\nunique_id {0xA0 + index}\n"
        (tmp_path / str(index) / "properties").write_text(properties)
        if index < 4:
            (tmp_path / f"renderD{127 + index}").touch()
    assert gpus.count_rocm_gpus(environment) == expected_count


@pytest.mark.parametrize(
    ("error", "expected_variables"),
    [
        (
            "NotImplementedError: Using RTX 4000 series doesn't support faster communication broadband via P2P or IB.",
            {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"},
        ),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152", {"NCCL_NVLS_ENABLE": "0"}),
        (
            SYSTEM_ERROR + "MNNVL (cliqueSize 8) is available but not working on this system.",
            {"NCCL_MNNVL_ENABLE": "0"},
        ),
    ],
)
def test_auto_fix_disables_the_failed_transport_unless_it_is_disabled(monkeypatch, error, expected_variables):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert get_remedy_variables(diagnose_error(error)) == expected_variables
    for name, value in expected_variables.items():
        monkeypatch.setenv(name, value)
    assert get_remedy_variables(diagnose_error(error)) is None


@pytest.mark.parametrize(
    ("name", "flags", "disables_ib"),
    [("GeForce RTX 4090", (), True), ("GeForce RTX 4090", TWO_NODES, False), ("A100", (), False)],
)
def test_p2p_remedy_disables_infiniband_on_a_single_geforce_node(monkeypatch, name, flags, disables_ib):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "has_driver", lambda: True)
    monkeypatch.setattr(gpus, "read_driver", lambda timeout: gpus.DriverInfo(gpus=(gpus.Gpu(0, name=name),)))
    variables = get_remedy_variables(Diagnosis("nccl-p2p", None, "likely"), *flags)
    assert (variables["NCCL_P2P_DISABLE"], "NCCL_IB_DISABLE" in variables) == ("1", disables_ib)


@pytest.mark.parametrize(("user_filter", "expected"), [("lo", None), ("absent0,lo", None), ("absent0", "=lo")])
def test_auto_fix_keeps_a_nccl_interface_that_exists(monkeypatch, user_filter, expected):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", user_filter)
    variables = get_remedy_variables(Diagnosis("network-interface", None, "likely"))
    assert (variables["GLOO_SOCKET_IFNAME"], variables.get("NCCL_SOCKET_IFNAME")) == ("lo", expected)


@pytest.mark.parametrize(
    "error",
    [
        "no algorithm/protocol available for function Broadcast with datatype ncclInt8. NCCL_ALGO was set to NVLS.",
        'Unrecognized element token "rnig" when parsing "rnig"',
    ],
)
def test_invalid_nccl_algorithm_is_not_a_duplicate_gpu(error):
    assert diagnose_error(INVALID_USAGE + error).case == "nccl-algorithm"


def test_invalid_peer_memory_access_never_evicts_a_node():
    diagnosis = diagnose_error(
        "torch.AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error\n"
        "CUDA kernel errors might be asynchronously reported at some other API call\n"
    )
    assert (diagnosis.case, diagnosis.certainty) == ("peer-memory", "possible")
    policy = RestartPolicy(parse_spec("--nnodes=1:2", "--rdzv-backend=c10d", "--max-restarts=9"))
    for _ in range(5):
        decision = policy.decide(AttemptState(), AttemptResult("failed", diagnosis, 1), 2, 0, (1, "node1"))
        assert decision.evicted_node_rank is None


@pytest.mark.parametrize("variable", ["PET_EXIT_BARRIER_TIMEOUT", "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT"])
def test_exit_barrier_timeout_variable_gets_a_notice(monkeypatch, variable):
    assert not parse_spec().unused_flag_notices
    monkeypatch.setenv(variable, "1e10")
    assert [notice.key for notice in parse_spec().unused_flag_notices] == ["unused_exit_barrier_timeout"]


def test_print_completion_without_shtab_names_the_package(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "shtab", None)
    with pytest.raises(SystemExit, match="1"):
        parse_spec("--print_completion", "bash")
    assert "pip install shtab" in capsys.readouterr().err
