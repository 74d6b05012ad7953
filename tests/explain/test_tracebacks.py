import subprocess
import sys
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun.logs.tracebacks import find_exceptions, find_fatal_stack

CHAIN = """
def load():
    return {}["weights"]
try:
    load()
except KeyError as error:
    raise ValueError("no weights\\nin this file") from error
"""


@pytest.fixture
def capture_stderr(tmp_path):
    def run(source):
        script = tmp_path / "job.py"
        script.write_text(textwrap.dedent(source))
        return subprocess.run([sys.executable, script], capture_output=True, text=True).stderr

    return run


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "[rank1]: ",
        "[default0]:[rank12]: ",
        "[1,2]<stderr>:",
        " 3: ",
        "(Trainer pid=77, ip=10.0.0.2) ",
        "2025-01-02T03:04:05.678Z ",
        "node-7: ",
        "ERROR 02-14 07:59:30 [core.py:387] ",
        "\x1b[31m> ",
    ],
)
def test_exception_chain_is_parsed_with_any_prefix(capture_stderr, prefix):
    [error] = find_exceptions(textwrap.indent(capture_stderr(CHAIN), prefix, lambda line: True))
    assert (error.type, error.message, error.has_explicit_cause) == ("ValueError", "no weights\nin this file", True)
    assert error.previous.text == "KeyError: 'weights'"
    assert [(frame.line, frame.function, frame.source) for frame in error.previous.frames] == [
        (5, "<module>", "load()"),
        (3, "load", 'return {}["weights"]'),
    ]


def test_logged_tracebacks_are_returned_in_order(capture_stderr):
    source = """
        import logging, queue
        try:
            queue.Queue().get_nowait()
        except queue.Empty:
            logging.exception("nothing yet")
        logging.warning("going on")
        1 / 0
    """
    errors = find_exceptions(capture_stderr(source))
    assert [error.text for error in errors] == ["_queue.Empty", "ZeroDivisionError: division by zero"]


def test_syntax_error_is_parsed_without_header(capture_stderr):
    [error] = find_exceptions(capture_stderr("x = 1\ny = = 2\n"))
    assert (error.type, error.frames[0].line, error.frames[0].source) == ("SyntaxError", 2, "y = = 2")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups require Python 3.11")
def test_exception_group_message_contains_members(capture_stderr):
    source = """
        def make_error(error_type):
            try:
                raise error_type("broken")
            except Exception as error:
                return error
        raise ExceptionGroup("tasks", [make_error(OSError), make_error(TypeError)])
    """
    [error] = find_exceptions(capture_stderr(source))
    assert error.type == "ExceptionGroup"
    assert [member.type for member in find_exceptions(error.message)] == ["OSError", "TypeError"]


@pytest.mark.parametrize("width", [50, 120])
def test_rich_traceback_equals_plain_traceback(capture_stderr, width):
    plain_errors = find_exceptions(capture_stderr("\n" + CHAIN))
    rich_errors = find_exceptions(
        capture_stderr(f"import rich.traceback; rich.traceback.install(width={width})\n" + CHAIN)
    )
    assert rich_errors[0].previous == plain_errors[0].previous
    assert rich_errors[0].message == plain_errors[0].message


def test_traceback_without_newlines_is_parsed(capture_stderr):
    text = capture_stderr("def step():\n    raise OSError('full')\nstep()\n")
    assert find_exceptions(text.replace("\n", " ")) == find_exceptions(text)


def test_exception_line_without_frames_is_not_returned():
    assert find_exceptions("RuntimeError: this is only a message\n") == []


def test_fatal_stack_belongs_to_crashed_thread(capture_stderr):
    source = """
        import ctypes, faulthandler, threading
        faulthandler.enable()
        def crash():
            ctypes.string_at(0)
        thread = threading.Thread(target=crash)
        thread.start()
        thread.join()
    """
    assert [frame.function for frame in find_fatal_stack(capture_stderr(source))][-2:] == ["crash", "string_at"]


def test_crash_in_native_thread_returns_main_thread_stack():
    dump = """Fatal Python error: Aborted

Thread 0x02 (most recent call first):
  File "threading.py", line 3 in wait

Thread 0x01 (most recent call first):
  File "job.py", line 7 in step
  File "job.py", line 9 in <module>
"""
    assert [frame.line for frame in find_fatal_stack(dump)] == [9, 7]
    assert find_fatal_stack("all is well") == ()


FRAGMENTS = [
    "Traceback (most recent call last):",
    "Original Traceback (most recent call last):",
    '  File "a.py", line 1, in f',
    "ValueError: x",
    "During handling of the above exception, another exception occurred:",
    "[rank1]: ",
    "│ a.py:3 in f │",
    "\n",
    "\r",
]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=30))
def test_corrupt_text_does_not_hide_following_traceback(fragments):
    complete_traceback = 'Traceback (most recent call last):\n  File "b.py", line 2, in g\n    g()\nOSError: last\n'
    errors = find_exceptions("".join(fragments) + "\n" + "INFO step\n" * 20 + complete_traceback)
    assert errors[-1].text == "OSError: last"
