"""The evidence for NCCL and CUDA failures, without a GPU."""

import signal
import subprocess
import sys
import textwrap

import pytest
from explain.helpers import assert_diagnosis

from rankrun.diagnosis.crash.candidates import build_candidate
from rankrun.host.environment import read_current_variables
from rankrun.logs.watchdog import extract_watchdog_output
from rankrun.model.diagnoses import Diagnosis
from rankrun.model.exceptions import Frame
from rankrun.model.failures import FailurePriority, WorkerExitInfo
from rankrun.monitor.host_evidence import locate_kernel_fault
from rankrun.monitor.watchdog import is_teardown_enabled
from rankrun.script_analysis.kernel_calls import find_kernel_call

LABEL_ASSERTION = "Loss.cu:245: nll_loss_forward: block: [0,0,0], thread: [0,0,0] Assertion `t >= 0` failed."
INDEX_ASSERTION = "Indexing.cu:1478: indexSelectSmallIndex: block: [0,0,0], thread: [0,0,0] Assertion `i < n` failed."


def make_nccl2_record(rank, message):
    return f"[rank{rank}]:[E108 13:08:15.305682066 ProcessGroupNCCL.cpp:720] [TC][rank={rank}][name=0] {message}\n"


def build_aborted_candidate(**fields):
    return build_candidate(WorkerExitInfo(rank=0, time=0, exit_code=-signal.SIGABRT, **fields))


def test_log_of_nccl2_timeout_names_the_rank_that_reported_none():
    messages = ("Operation timed out after 4960 ms", "Aborting process on rank 0 due to timeout - timeout watchdog")
    text = "".join(make_nccl2_record(rank, message) for message in messages for rank in (0, 2))
    text += "E0108 13:08:31 api.py:869] failed (exitcode: -6) local_rank: 0 (pid: 88) of binary: python\n"
    assert_diagnosis(text, "collective-timeout", (1,))


@pytest.mark.parametrize(
    ("reason", "expected_id"),
    [
        ("timeout - collective operation timed out", "collective-timeout"),
        ("error - nccl hit async error: remote process exited or there was a network error", "peer-lost"),
        ("error - timeout watchdog detected operation error", "peer-lost"),
    ],
)
def test_abort_by_nccl2_is_a_secondary_failure(reason, expected_id):
    output = make_nccl2_record(0, f"Aborting process on rank 0 due to {reason}")
    candidate = build_aborted_candidate(watchdog_output=extract_watchdog_output(output, 0))
    assert (candidate.diagnosis.id, candidate.priority) == (expected_id, FailurePriority.SECONDARY)
    assert not extract_watchdog_output(output, 1)


@pytest.mark.parametrize("output", ["", "An unknown message\n", "Fatal Python error: Aborted\n"])
def test_unexplained_abort_is_not_certain(output):
    assert build_aborted_candidate(output_tail=output).diagnosis.certainty == "likely"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, True),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_BLOCKING_WAIT": "0"}, True),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, False),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}, False),
        ({"TORCH_NCCL_BLOCKING_WAIT": "true"}, False),
        ({"NCCL_BLOCKING_WAIT": "1"}, False),
    ],
)
def test_teardown_depends_on_the_error_handling_variables(variables, expected):
    assert is_teardown_enabled(variables) == expected


def test_variables_that_a_process_has_set_are_read():
    code = "import os; os.environ['TEST_NEW'] = 'a=b'; del os.environ['TEST_OLD']; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env={"TEST_OLD": "1"}, **pipes) as process:
        process.stdout.readline()
        variables = read_current_variables(process.pid, ("TEST_",))
        process.communicate(b"\n")
    assert variables == {"TEST_NEW": "a=b"}
    assert read_current_variables(process.pid, ("TEST_",)) is None


SOURCES = {
    "earlier_line": "F.cross_entropy(x, y)  # launches\nx.item()  # raises\nF.nll_loss(x, y)",
    "previous_iteration": "for x in data:\n    x.cuda()  # raises\n    F.nll_loss(x, y)  # launches",
    "module_instance": "criterion = nn.CrossEntropyLoss().cuda()\ncriterion(x, y)  # launches\nx.item()  # raises",
    "called_function": "def get_loss():\n    F.nll_loss(x, y)  # launches\nget_loss()\nx.item()  # raises",
    "two_calls": "F.cross_entropy(x, y)\nF.cross_entropy(x, z)\nx.item()  # raises",
    "later_line": "x.item()  # raises\nF.cross_entropy(x, y)",
    "uncalled_function": "def get_loss():\n    F.nll_loss(x, y)\nx.item()  # raises",
    "syntax_error": "F.nll_loss(x, y\nx.item()  # raises",
    "embedding_in_forward": """
        class Model:
            def __init__(self):
                self.tokens = nn.Embedding(8, 8)
            def forward(self, x):
                return self.tokens(x)  # launches
        model(x).item()  # raises
        """,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_kernel_call_is_found_only_if_unambiguous(tmp_path, source):
    path = tmp_path / "train.py"
    path.write_text(textwrap.dedent(source))
    line_numbers = {line.partition("# ")[2]: number for number, line in enumerate(source.split("\n"), 1)}
    assertion = INDEX_ASSERTION if "Embedding" in source else LABEL_ASSERTION
    frame = find_kernel_call(assertion, [Frame(str(path), line_numbers["raises"])])
    assert (frame and frame.line) == line_numbers.get("launches")


def test_kernel_fault_without_an_inferred_line_says_that_its_line_is_later():
    diagnosis = Diagnosis("cuda-kernel-fault", None, "certain", (0,), Frame("train.py", 3))
    located = locate_kernel_fault(diagnosis, WorkerExitInfo(rank=0, time=0))
    assert (located.location, located.details[0].key) == (diagnosis.location, "kernel_line_later")
