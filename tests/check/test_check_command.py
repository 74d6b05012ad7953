"""`rankrun check` on one node, with real torch."""

import json
import os
import signal

import pytest


def parse_checks(job):
    assert "Traceback" not in job.stderr
    return {check["name"]: check for check in json.loads(job.stdout)["checks"]}


def get_failures(checks):
    return {name: check["case"] for name, check in checks.items() if check["status"] == "failed"}


def test_healthy_node_passes(jobs):
    jobs.write_script("print('never run')")
    job = jobs.run("check", "--nproc_per_node", 3, "--json", "--log-dir", "not/yet", "train.py", "--lr", 1)
    checks = parse_checks(job)
    assert (job.exit_code, get_failures(checks), job.stderr) == (0, {}, "")
    assert {"torch", "driver", "script", "memory", "shared-memory", "disk", "log-dir", "infiniband"} <= checks.keys()
    assert checks["all-reduce"]["status"] == "passed"
    assert not (jobs.directory / "not").exists()


def test_table_in_chinese_has_fixes_and_escapes_control_characters(jobs):
    jobs.write_script("x = (")
    environment = {"GLOO_SOCKET_IFNAME": "nosuch\x1b[2J", "CUDA_VISIBLE_DEVICES": "", "NCCL_P2P_DISABLED": "1"}
    job = jobs.run("check", "--lang", "zh", "--nproc-per-node", "gpu", "train.py", env=environment)
    rows = [line.split()[:2] for line in job.stdout.splitlines()]
    assert job.exit_code == 1
    assert [row[1] for row in rows if row[:1] == ["失败"]] == ["gpu-count", "script", "gloo-interface", "all-reduce"]
    assert "建议：正确的名称是 NCCL_P2P_DISABLE。" in job.stdout
    assert "lo (127.0.0.1)" in job.stdout
    assert "\x1b" not in job.stdout


def test_other_checks_run_when_torch_import_fails(jobs):
    jobs.write_script("raise ImportError('libcudnn.so.9: cannot open shared object file')", name="broken/torch.py")
    checks = parse_checks(jobs.run("check", "--json", env={"PYTHONPATH": str(jobs.directory / "broken")}))
    assert get_failures(checks) == {"torch": "torch_broken"}
    assert "libcudnn.so.9" in checks["torch"]["summary"]
    assert (checks["all-reduce"]["status"], checks["disk"]["status"]) == ("skipped", "passed")


def test_blocked_read_is_reported_as_timeout(jobs):
    jobs.write_script("raise ImportError", name="broken/torch.py")
    os.mkfifo(jobs.directory / ".nccl.conf")
    job = jobs.run("check", "--json", "--deadline", 1, env={"PYTHONPATH": str(jobs.directory / "broken")})
    assert get_failures(parse_checks(job))["nccl-settings"] == "late"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signalled_check_leaves_no_orphan_processes(jobs, signal_number):
    """The `jobs` fixture asserts that every process exits."""
    jobs.write_script("import time; open('importing', 'w'); time.sleep(600)", name="slow/torch.py")
    job = jobs.start("check", env={"PYTHONPATH": str(jobs.directory / "slow")})
    job.wait_until((jobs.directory / "importing").exists)
    job.process.send_signal(signal_number)
    assert (job.wait().exit_code, job.stderr) == (130 if signal_number == signal.SIGINT else -signal_number, "")


@pytest.mark.parametrize("argv", [["--deadline", "nan"], ["--wait=-1"], ["--jsno"], ["--nproc-per-node", "0"]])
def test_invalid_arguments_exit_with_usage_error(jobs, argv):
    job = jobs.run("check", *argv)
    assert job.exit_code == 2
    assert "error: " in job.stderr
    assert "Traceback" not in job.stderr


def test_nccl_hang_is_retried_until_an_override_succeeds(jobs, fake_gpus):
    fake_gpus({}, {}, nccl="hangs", workaround="NCCL_IB_DISABLE")
    checks = parse_checks(jobs.run("check", "--json", "--deadline", 5))
    assert get_failures(checks) == {"all-reduce": "reduce_hung_mended"}
    assert checks["all-reduce"]["fix"].startswith("export NCCL_IB_DISABLE=1 (")
    assert [checks[name]["status"] for name in ("driver", "cuda", "gpu-0", "gpu-1", "nccl-interface")] == ["passed"] * 5


def test_incorrect_sum_is_detected(jobs, fake_gpus):
    fake_gpus({}, {}, nccl="corrupts")
    checks = parse_checks(jobs.run("check", "--json"))
    assert get_failures(checks) == {"all-reduce": "reduce_wrong"}
    assert "rank 1: 1 of 1024 sums are wrong" in checks["all-reduce"]["summary"]


def test_nccl_is_skipped_when_gpu_memory_is_full(jobs, fake_gpus):
    fake_gpus({}, {"free": 1}, nccl="hangs")
    checks = parse_checks(jobs.run("check", "--json"))
    assert (checks["gpu-1"]["status"], checks["nccl"]["status"]) == ("warned", "skipped")
    assert checks["all-reduce"]["facts"]["backend"] == "gloo"
    assert checks["all-reduce"]["facts"]["bytes_per_second"] > 0


@pytest.mark.gpu
def test_real_gpus_pass(jobs):
    checks = parse_checks(jobs.run("check", "--json"))
    assert not get_failures(checks)
    assert checks["cuda"]["status"] == "passed"
    assert checks["all-reduce"]["facts"].get("backend", "nccl") == "nccl"
