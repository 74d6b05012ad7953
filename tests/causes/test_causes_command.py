import os
import subprocess
import sys

import pytest

from rankrun.report.catalog import list_cause_ids


def run_causes_command(*argv, stdout=subprocess.PIPE):
    command = [sys.executable, "-m", "rankrun", "causes", "--lang", "en", *argv]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, encoding="utf-8")


def test_list_has_a_line_for_each_id():
    result = run_causes_command()
    assert result.returncode == 0
    assert [line.split()[0] for line in result.stdout.splitlines()[:-2]] == list_cause_ids()


def test_id_prints_its_cases_in_requested_language():
    output = run_causes_command("cuda-oom", "--lang", "zh").stdout
    assert "cuda-oom / fragmentation: 显存碎片" in output
    assert "host-oom" not in output


@pytest.mark.parametrize(
    ("cause_id", "expected_suggestion"), [("OOM", "host-oom"), ("port_inuse", "port-in-use"), ("ecc", "gpu-hardware")]
)
def test_unknown_id_prints_suggestions(cause_id, expected_suggestion):
    result = run_causes_command(cause_id)
    assert (result.returncode, result.stdout) == (2, "")
    assert expected_suggestion in result.stderr


def test_closed_pipe_prints_no_traceback():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd) as pipe:
        assert run_causes_command(stdout=pipe).stderr == ""
