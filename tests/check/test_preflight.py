import asyncio
import py_compile
import shutil
import subprocess
import sys
import zipfile
from collections import namedtuple
from pathlib import Path

import pytest

from rankrun.agent import preflight
from rankrun.causes.formatting import describe_diagnosis, format_message
from rankrun.cli.parser import LaunchParser
from rankrun.cli.run import build_job_spec
from rankrun.host import gpus
from rankrun.script_analysis.syntax import find_syntax_error

INVALID_SOURCE = b"import os\nprint(os.name\n"
NCCL = 'dist.init_process_group("nccl")'


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)


def build_spec(*argv):
    return build_job_spec(LaunchParser().parse_command_line(argv))


def write_file(name, source):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(source)


def collect_warning_keys(source, worker_count, *arguments, **options):
    write_file("train.py", source.encode())
    messages = asyncio.run(preflight.collect_warnings(build_spec("train.py", *arguments), worker_count, **options))
    assert all(format_message(message.key, lang, **message.arguments) for message in messages for lang in ("en", "zh"))
    return [message.key.removeprefix("preflight_") for message in messages]


@pytest.mark.parametrize(
    "source",
    [
        INVALID_SOURCE,
        b"return 1\n",
        b"if 1:\n\tx = 1\n        y = 2\n",
        "x = '中文'\n".encode("gbk"),
        "# coding: gbk\nx = '中文'\n".encode("gbk"),
        b"# coding: nosuch\n",
        b"\xef\xbb\xbfx = 1\r\ny = 2\r\n",
        b"x = 1\ry = 2",
        b"x = '\\d'\nx is 1\n",
        b"",
    ],
)
def test_syntax_error_is_found_exactly_when_python_rejects_the_script(source):
    write_file("train.py", source)
    is_rejected = subprocess.run([sys.executable, "-S", "train.py"], capture_output=True).returncode != 0
    assert bool(find_syntax_error(build_spec("train.py"))) == is_rejected


@pytest.mark.parametrize(
    ("file", "argv"),
    [
        ("train.py", ["train.py"]),
        ("train.py", ["--run-path", "--no-python", "train.py"]),
        ("train.py", ["-m", "train"]),
        ("app/train.py", ["-m", "app.train"]),
        ("app/__main__.py", ["-m", "app"]),
        ("app/__main__.py", ["app"]),
    ],
)
def test_syntax_error_location_is_reported_for_every_entry_point_type(file, argv):
    write_file("app/__init__.py", b"")
    write_file(file, INVALID_SOURCE)
    cause = describe_diagnosis(find_syntax_error(build_spec(*argv)), "en")
    assert (cause.location.file, cause.location.line, cause.location.source) == (
        str(Path.cwd() / file),
        2,
        "print(os.name",
    )
    assert "SyntaxError: '(' was never closed" in cause.summary


def test_possibly_valid_entry_points_are_accepted(monkeypatch):
    for name in ("train.py", "json.py", "moved/train.py", "loose/train.py", "train$local_rank.py"):
        write_file(name, INVALID_SOURCE)
    write_file("moved/__init__.py", b"__path__ = ['elsewhere']")
    write_file("good.py", b"pass")
    py_compile.compile("good.py", "good.pyc")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", "pass")
    command_lines = [
        "--no-python train.py",
        "-m json",
        "-m moved.train",
        "-m loose.train",
        "-m nosuch",
        "train$local_rank.py",
    ]
    for command_line in (*command_lines, "good.pyc", "app.zip", "loose", "/dev/zero", "nosuch.py"):
        assert find_syntax_error(build_spec(*command_line.split())) is None, command_line
    monkeypatch.setenv("PYTHON_EXEC", "python3.99")
    assert find_syntax_error(build_spec("train.py")) is None
    assert find_syntax_error(build_spec("--run-path", "train.py"))


@pytest.mark.parametrize(
    "source",
    [
        NCCL,
        'backend = "nccl" if torch.cuda.is_available() else "gloo"\ninit_process_group(backend=backend)',
        "from transformers import Trainer",
    ],
)
def test_warns_about_more_workers_than_gpus(fake_gpus, source):
    fake_gpus({}, {})
    assert collect_warning_keys(source, 3) == ["too_few_gpus"]


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ('dist.init_process_group("gloo"); torch.cuda.set_device(0)', []),
        ("dist.init_process_group(args.backend)", []),
        ("dist.init_process_group()", []),
        ('dist.init_process_group("nccl" if args.gpu else "gloo")', []),
        ('dist.init_process_group("nccl" if not torch.cuda.is_available() else "gloo")', []),
        ('backend = "nccl"\nif shared: backend = "gloo"\ndist.init_process_group(backend)', []),
        (f'if enough: {NCCL}\nelse: dist.init_process_group("gloo")', []),
        (f'os.environ["CUDA_VISIBLE_DEVICES"] = chosen\n{NCCL}', []),
        ("from transformers import Trainer", ["--use_cpu"]),
        ("from accelerate import Accelerator\nAccelerator(cpu=True)", []),
    ],
)
def test_no_gpu_warning_when_script_may_not_need_one_gpu_per_worker(fake_gpus, source, arguments):
    fake_gpus({"free": 0})
    assert collect_warning_keys(source, 4, *arguments) == []


def test_warns_only_about_full_gpus_that_the_job_uses(fake_gpus, monkeypatch):
    fake_gpus({"free": 20}, {"free": 1})
    assert collect_warning_keys(NCCL, 1) == []
    assert collect_warning_keys(NCCL, 2) == ["gpu_filled"]
    assert collect_warning_keys(NCCL, 4, gpus_are_shared=True) == ["gpu_filled"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert collect_warning_keys(NCCL, 2) == []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    fake_gpus({"free": 1, "name": "Quadro P400"}, {})
    assert collect_warning_keys(NCCL, 1) == [], "CUDA orders the faster GPU first"


def test_no_warning_for_broken_or_missing_driver(fake_gpus, monkeypatch):
    fake_gpus({}, replies={"InitWithFlags": gpus.VERSION_MISMATCH})
    assert collect_warning_keys(NCCL, 4) == []
    fake_gpus({})
    monkeypatch.setattr(gpus, "DRIVER_PATHS", ())
    assert collect_warning_keys(NCCL, 4) == []


def test_small_shared_memory_warns_only_with_many_prefetched_batches(monkeypatch):
    loader_source = "DataLoader(data, num_workers=4)"
    usage = namedtuple("usage", "total free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(64 << 20, 64 << 20))
    assert (
        collect_warning_keys(loader_source, 2) == collect_warning_keys("", 2, "--num-workers", "8") == ["shared_memory"]
    )
    assert (
        collect_warning_keys("", 8)
        == collect_warning_keys("DataLoader(data, num_workers=0)", 8)
        == collect_warning_keys(loader_source, 1)
        == []
    )
    for size in (0, 8 << 30):
        monkeypatch.setattr(shutil, "disk_usage", lambda path, size=size: usage(size, size))
        assert collect_warning_keys(loader_source, 8) == []
