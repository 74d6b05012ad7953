"""The choice between warm and fresh start, from the script's source only."""

import os
import sys

import pytest

from rankrun.cli.parser import LaunchParser
from rankrun.cli.run import build_job_spec
from rankrun.script_analysis.preload_plan import PreloadPlan

IMPORT_TORCH = ("import", "torch")


@pytest.fixture
def build_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LD_PRELOAD", raising=False)

    def write_project_and_build_plan(source, *argv, **modules):
        for name, text in {"train": source, **modules}.items():
            path = tmp_path / f"{name.replace('_dot_', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        return PreloadPlan(build_job_spec(LaunchParser().parse_command_line(argv or ["train.py"])))

    return write_project_and_build_plan


@pytest.mark.parametrize(
    "header",
    [
        '"""Trains."""\nfrom __future__ import annotations\nimport argparse, os\nimport numpy as np',
        "import logging, os\nlog = logging.getLogger(__name__)\nRANK = int(os.environ['RANK'])",
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    lr: float = 0.1",
        "import os\ndef setup():\n    os.environ['OMP_NUM_THREADS'] = '4'",
        "try:\n    import not_installed\nexcept ImportError:\n    not_installed = None",
        "from importlib.metadata import version\nVERSION = version('rankrun')",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import not_installed",
    ],
)
def test_common_script_headers_allow_warm_start(build_plan, header):
    assert build_plan(f"{header}\nimport torch").required_steps[-1] == IMPORT_TORCH


@pytest.mark.parametrize(
    "header",
    [
        "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = os.environ['LOCAL_RANK']",
        "import os\nos.environ.update(OMP_NUM_THREADS='4')",
        "import os\nenv = os.environ\nenv['PYTORCH_JIT'] = '0'",
        "from os import putenv\nputenv('A', 'b')",
        "import os\nif os.environ['RANK'] == '0':\n    os.environ['TORCH_LOGS'] = 'all'",
        "import os\nclass Settings:\n    os.environ['A'] = str(1)",
        "import os\ndef setup(): os.environ['A'] = 'b'\nsetup()",
        "import os\ndef print(): os.environ['A'] = 'b'\nprint()",
        "import os\ntry:\n    JOB = os.environ['JOB']\n    os.environ['PYTORCH_JIT'] = '0'\nexcept KeyError:\n    pass",
        "import os\nclass Options:\n    def parse_args(): os.environ['A'] = 'b'\nOptions.parse_args()",
        "import argparse\ndef gpu(n): ...\np = argparse.ArgumentParser()\np.add_argument('--gpu', type=gpu)",
        "import os\nos.sched_setaffinity(0, [0])",
        "import sys\nsys.modules['numpy'] = None",
        "import ctypes\nctypes.CDLL('libgomp.so.1')",
        "import pytest",
        "import not_installed",
        "def broken(:",
    ],
)
def test_statement_that_could_affect_torch_import_forces_fresh_start(build_plan, header):
    for plan in (build_plan(f"{header}\nimport torch"), build_plan("import helper\nimport torch", helper=header)):
        assert (plan.required_steps, bool(plan.fresh_start_reason)) == ([], True)


def test_constant_environment_settings_are_replayed_in_order(build_plan):
    helper = "from os import environ\nenviron.setdefault('B', '2')\nimport torch\nenviron['C'] = '3'\nimport numpy"
    plan = build_plan("import os\nos.environ['A'] = '1'\nimport helper", helper=helper)
    assert plan.required_steps == [("set", "A", "1"), ("default", "B", "2"), IMPORT_TORCH]
    assert plan.optional_batches == [[("set", "C", "3"), ("import", "numpy")]]


def test_analysis_follows_packages_and_sys_path_changes(build_plan):
    files = {"pkg_dot___init__": "from . import net", "pkg_dot_net": "import torch", "pkg_dot_run": ""}
    assert build_plan("", "-m", "pkg.run", **files).required_steps == [IMPORT_TORCH]
    source = "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent / 'pkg'))\nimport net"
    assert build_plan(source).required_steps == [IMPORT_TORCH]


def test_torch_is_required_and_lightning_is_optional(build_plan):
    pytest.importorskip("lightning_utilities")
    plan = build_plan("import lightning")
    assert (plan.required_steps, plan.optional_batches) == ([IMPORT_TORCH], [[("import", "lightning")]])


def test_trainer_import_counts_as_torch_import(build_plan):
    pytest.importorskip("transformers")
    assert build_plan("from transformers import Trainer").required_steps == [("import", "transformers", "Trainer")]
    assert build_plan("from transformers import AutoTokenizer").fresh_start_reason


def test_thread_count_set_after_possible_numpy_import_is_not_replayed(build_plan, tmp_path, monkeypatch):
    (tmp_path / "site" / "matplotlib").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    source = "import os, matplotlib\nos.environ['{}'] = '4'\nimport torch"
    assert build_plan(source.format("OMP_NUM_THREADS")).fresh_start_reason
    assert not build_plan(source.format("NCCL_NSOCKS_PERTHREAD")).fresh_start_reason


@pytest.mark.parametrize(
    "setting",
    ["PYTHON_EXEC=/bin/python", "OMP_PROC_BIND=true", "LD_PRELOAD=libtrace.so", "MALLOC_CONF=background_thread:true"],
)
def test_fork_unsafe_environment_forces_fresh_start(build_plan, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    assert build_plan("import torch").fresh_start_reason


def test_dynamo_is_preloaded_only_if_all_modified_variables_are_known(build_plan):
    source = "import os, torch\ndef main():\n    {}\n    torch.optim.AdamW([])"
    assert build_plan(source.format("os.environ['A'] = name()")).dynamo_preload == (
        [("import", "torch._dynamo")],
        ["A"],
    )
    assert build_plan(source.format("os.environ[name()] = '1'")).dynamo_preload is None
    assert build_plan(source.format("exec(config)")).dynamo_preload is None
    assert build_plan("import torch").dynamo_preload is None


def test_modified_module_makes_plan_outdated(build_plan):
    plan = build_plan("import helper", helper="import torch")
    assert not plan.is_outdated()
    os.utime("helper.py", (0, 0))
    assert plan.is_outdated()
