import contextlib
import gzip
import json
import os
import pickle
import random
import signal
import subprocess
import sys

import pytest
from explain.log_samples import MISSING_FILE, OOM, PEER_LOST, make_steps, make_summary, make_traceback

EXPLAIN_COMMAND = [sys.executable, "-m", "rankrun", "explain", "--lang", "en"]
LOG = make_steps() + make_traceback(PEER_LOST, 0) + make_traceback(MISSING_FILE, 2) + make_summary(1, 0)


@pytest.fixture
def run_explain(tmp_path):
    def run(*arguments, input=b"", **extra_environment):
        environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path / "state"), "TMPDIR": str(tmp_path)}
        command = [*EXPLAIN_COMMAND, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, input=input, capture_output=True, env=environment | extra_environment
        )

    return run


def parse_cause(result):
    assert (result.returncode, result.stderr) == (0, b"")
    return json.loads(result.stdout)["cause"]


def write_file(path, text, mtime=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    for target in (path, path.parent.parent) if mtime else ():
        os.utime(target, (mtime, mtime))


ENCODED_LOGS = {
    "plain": LOG.encode(),
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "doubled line breaks": LOG.replace("\n", "\n\n").encode(),
    "byte order mark": LOG.encode("utf-8-sig"),
    "powershell": LOG.replace("\n", "\r\n").encode("utf-16"),
    "long powershell": (make_steps(9000) + LOG).encode("utf-16"),
    "gbk": LOG.encode("gbk"),
    "gzip": gzip.compress(LOG.encode()),
    "nul bytes": bytes(300_000) + LOG.encode() + bytes(300_000),
    "truncated character": "█".encode()[:2] + LOG.encode(),
    "colors": LOG.replace("Error", "Error\x1b[0m").replace('File "', 'File \x1b[35m"').encode(),
    "progress bar": "\r 4%|█| 4/100 [00:01<00:24]".encode() * 200_000 + LOG.removeprefix(make_steps()).encode(),
}


@pytest.mark.parametrize("encoding", ENCODED_LOGS)
def test_diagnosis_is_independent_of_file_encoding(run_explain, tmp_path, encoding):
    (tmp_path / "job.out").write_bytes(ENCODED_LOGS[encoding])
    cause = parse_cause(run_explain("job.out", "--json"))
    assert (cause["id"], cause["certainty"], cause["ranks"]) == ("missing-file", "certain", [2])
    assert (cause["evidence"][0]["text"], cause["location"]["line"]) == (MISSING_FILE, 41)


@pytest.mark.parametrize("arguments", [["-"], []])
def test_reads_standard_input(run_explain, arguments):
    assert parse_cause(run_explain("--json", *arguments, input=gzip.compress(LOG.encode())))["id"] == "missing-file"


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (random.Random(0).randbytes(5000), "is a binary file"),
        (pickle.dumps({"entries": list(range(500))}), "is a binary file"),
        (gzip.compress(LOG.encode())[:-30], "cannot read"),
    ],
    ids=["missing", "empty", "blank", "random", "pickle", "truncated gzip"],
)
def test_invalid_file_prints_one_line_error(run_explain, tmp_path, content, expected_error):
    if content is not None:
        (tmp_path / "job.out").write_bytes(content)
    result = run_explain("job.out")
    [line] = result.stderr.decode().splitlines()
    assert (result.returncode, result.stdout) == (2, b"")
    assert expected_error in line
    assert "job.out" in line


def test_no_input_prints_one_line_error(run_explain):
    result = run_explain()
    assert (result.returncode, result.stderr.count(b"\n")) == (2, 1)
    assert b"no run" in result.stderr


def test_directory_with_one_file_per_rank(run_explain, tmp_path):
    write_file(tmp_path / "logs/rank_0.log", make_traceback(PEER_LOST))
    write_file(tmp_path / "logs/rank_1.log", "")
    write_file(tmp_path / "logs/rank_2.log", make_traceback(MISSING_FILE))
    write_file(tmp_path / "logs/train.py", make_traceback(OOM))
    cause = parse_cause(run_explain("--json", "logs"))
    assert (cause["id"], cause["ranks"], cause["evidence"][0]["file"]) == ("missing-file", [2], "logs/rank_2.log")


@pytest.mark.parametrize("name", ["slurm-{}.out", "sft_7b-{}.err", "{}_0_log.err", "train.e{}"])
def test_directory_of_batch_jobs_uses_last_job(run_explain, tmp_path, name):
    write_file(tmp_path / "logs" / name.format(99999), make_traceback(OOM))
    write_file(tmp_path / "logs" / name.format(100000), make_traceback(MISSING_FILE))
    assert parse_cause(run_explain("--json", "logs"))["id"] == "missing-file"


@pytest.mark.parametrize("name", ["nid{}.out", "worker-{}.err"])
def test_node_and_process_numbers_are_not_job_ids(run_explain, tmp_path, name):
    write_file(tmp_path / "logs" / name.format(10001), make_traceback(MISSING_FILE))
    write_file(tmp_path / "logs" / name.format(10002), make_traceback(PEER_LOST))
    assert parse_cause(run_explain("--json", "logs"))["id"] == "missing-file"


def test_does_not_import_torch(run_explain, tmp_path):
    write_file(tmp_path / "torch.py", "raise SystemExit('torch was imported')")
    assert parse_cause(run_explain("--json", input=LOG.encode(), PYTHONPATH=str(tmp_path)))["id"] == "missing-file"


def test_closed_stdout_pipe_prints_no_traceback():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd, "wb") as pipe:
        result = subprocess.run(EXPLAIN_COMMAND, input=LOG.encode(), stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


def test_large_log_shows_progress_bar_on_terminal(tmp_path):
    with (tmp_path / "job.out").open("wb") as log:
        log.seek(101 << 20)
        log.write(LOG.encode())
    master_fd, slave_fd = os.openpty()
    with subprocess.Popen(
        [*EXPLAIN_COMMAND, log.name], stdout=subprocess.PIPE, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(slave_fd)
        output = b""
        with open(master_fd, "rb", buffering=0) as file, contextlib.suppress(OSError):  # EIO signals EOF on a pty
            while fragment := file.read(4096):
                output += fragment
        assert b"[missing-file" in process.stdout.read()
    assert b"100%" in output


def test_torchrun_log_directory_uses_last_attempt_of_last_launch(run_explain, tmp_path):
    record = {
        "message": {
            "message": MISSING_FILE,
            "extraInfo": {"py_callstack": make_traceback(MISSING_FILE), "timestamp": "1"},
        }
    }
    write_file(tmp_path / "logs/none_old/attempt_0/0/stderr.log", make_traceback(OOM), mtime=1000)
    write_file(tmp_path / "logs/none_new/attempt_9/0/stderr.log", make_traceback(OOM), mtime=2000)
    write_file(tmp_path / "logs/none_new/attempt_10/1/error.json", json.dumps(record), mtime=3000)
    cause = parse_cause(run_explain("--json", "logs"))
    assert (cause["id"], cause["ranks"], cause["evidence"][0]["text"]) == ("missing-file", [1], MISSING_FILE)


def test_output_in_chinese_and_in_ascii_encoding(run_explain):
    assert "次生故障" in run_explain("--lang", "zh", input=LOG.encode()).stdout.decode()
    assert b"[missing-file, certain]" in run_explain(input=LOG.encode(), PYTHONIOENCODING="ascii").stdout


def test_escape_sequences_in_log_are_not_printed(run_explain):
    output = run_explain(input=make_traceback("ValueError: \x1b]0;title\x07\x1bc\x9b2J").encode()).stdout.decode()
    assert "ValueError" in output
    assert not {"\x1b", "\x07", "\x9b"} & set(output)


def test_diagnoses_real_torchrun_job(run_explain, tmp_path):
    script = """
import torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    open("absent.json")
dist.barrier()
"""
    write_file(tmp_path / "job.py", script)
    flags = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    console_output = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *flags, "--tee=3", "--log-dir=logs", "job.py"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ).stdout
    for cause in (parse_cause(run_explain("--json", input=console_output)), parse_cause(run_explain("--json", "logs"))):
        assert (cause["id"], cause["ranks"], cause["location"]["line"]) == ("missing-file", [1], 6)


def test_no_path_defaults_to_last_recorded_run(run_explain, tmp_path):
    write_file(tmp_path / "job.py", "open('absent.json')\n")
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
    subprocess.run([sys.executable, "-m", "rankrun", "job.py"], cwd=tmp_path, env=environment, capture_output=True)
    report = json.loads(run_explain("--json").stdout)
    assert (report["cause"]["id"], report["run"]["directory"]) == ("missing-file", str(tmp_path))
    assert json.loads(run_explain("--json", report["run"]["folder"]).stdout) == report
