import textwrap
import traceback

import pytest

from rankrun.causes.catalog import find_case
from rankrun.diagnosis.exceptions import diagnose_exception
from rankrun.diagnosis.frames import find_user_frame
from rankrun.logs.tracebacks import find_exceptions
from rankrun.model.exceptions import ExceptionInfo, Frame

BARRIER = """
def barrier():
    raise RuntimeError("[pair.cc:534] Connection closed by peer [127.0.0.1]:4000")
"""


@pytest.fixture
def diagnose_script(tmp_path):
    """Return a function that executes source code and diagnoses its formatted traceback."""

    def run(source):
        script = tmp_path / "job.py"
        script.write_text(BARRIER + textwrap.dedent(source))
        with pytest.raises(BaseException) as raised:  # noqa: PT011
            exec(compile(script.read_text(), str(script), "exec"), {})
        [error] = find_exceptions("".join(traceback.format_exception(raised.value)))
        return diagnose_exception(error, 3)

    return run


def test_unclassified_exception_is_script_error(diagnose_script):
    diagnosis = diagnose_script("raise ValueError('bad label\\nin row 4')")
    assert (diagnosis.id, diagnosis.ranks, diagnosis.arguments["error"]) == (
        "script-error",
        (3,),
        "ValueError: bad label",
    )
    assert diagnosis.evidence[0].text == "ValueError: bad label"


def test_cleanup_error_after_lost_peer_is_symptom(diagnose_script):
    diagnosis = diagnose_script("""
        try:
            barrier()
        finally:
            open("/no/such/directory/state", "w")
    """)
    assert find_case(diagnosis.id, diagnosis.case).role == "symptom"


@pytest.mark.parametrize("statement", ["int('x')", "{}['x']"])
def test_barrier_error_in_finally_reports_original_error(diagnose_script, statement):
    diagnosis = diagnose_script(f"""
        try:
            {statement}
        finally:
            barrier()
    """)
    assert (diagnosis.id, diagnosis.location.source) == ("script-error", statement)


def test_error_in_fallback_is_root_cause(diagnose_script):
    diagnosis = diagnose_script("""
        try:
            {}["cached"]
        except KeyError:
            open("/no/such/file")
    """)
    assert (diagnosis.id, diagnosis.location.source) == ("missing-file", 'open("/no/such/file")')


@pytest.mark.parametrize("from_clause", [" from error", ""])
def test_wrapped_exception_reports_original_error(diagnose_script, from_clause):
    diagnosis = diagnose_script(f"""
        try:
            open("/no/such/file")
        except OSError as error:
            raise RuntimeError("cannot start"){from_clause}
    """)
    assert (diagnosis.id, diagnosis.location.source) == ("missing-file", 'open("/no/such/file")')
    assert diagnosis.evidence[-1].text == "RuntimeError: cannot start"


def test_user_frame_is_found_in_dataloader_worker_traceback():
    message = textwrap.dedent("""\
        Caught ZeroDivisionError in DataLoader worker process 1.
        Original Traceback (most recent call last):
          File "/env/lib/python3.11/site-packages/torch/utils/data/_utils/worker.py", line 3, in _worker_loop
            data = fetcher.fetch(index)
          File "/job/data.py", line 12, in __getitem__
            return 1 / index
        ZeroDivisionError: division by zero
    """)
    diagnosis = diagnose_exception(ExceptionInfo("ZeroDivisionError", message, (Frame("/job/train.py", 40),)), None)
    assert (diagnosis.location.file, diagnosis.location.line, diagnosis.ranks) == ("/job/data.py", 12, ())
    assert diagnosis.evidence[0].text == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(
    "library_path",
    [
        "/usr/lib/python3.10/json/decoder.py",
        "/opt/env/lib/python3.12/site-packages/numpy/core.py",
        "/usr/local/lib/python3.8/dist-packages/fire/core.py",
        "<frozen importlib._bootstrap>",
        "/home/me/pytorch/torch/nn/modules/module.py",
        "/home/me/rankrun/src/rankrun/probe/hooks.py",
        "/opt/conda/bin/torchrun",
        "D:\\Anaconda\\envs\\work\\lib\\multiprocessing\\spawn.py",
    ],
)
def test_library_frame_is_not_user_frame(library_path):
    user_frame = Frame("/home/me/rankrun/examples/lib/train.py", 5)
    assert find_user_frame([user_frame, Frame(library_path, 9)]) == user_frame
    assert find_user_frame([Frame(library_path, 9)]) is None
