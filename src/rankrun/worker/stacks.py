"""Describes stacks and exceptions in the form of `model.snapshots`."""

import linecache
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType, TracebackType
from typing import Any

from rankrun.rpc.protocol import JsonObject

_MAX_FRAME_COUNT = 100
_MAX_CHAIN_DEPTH = 8
_MAX_THREAD_COUNT = 32
_MAX_MESSAGE_LENGTH = 32_000
_MAX_SOURCE_LENGTH = 300
_MAX_EXPRESSION_LINE_COUNT = 20


def compute_stack_hash(thread_id: int) -> int:
    """Return a value that changes whenever any frame of the thread is at a different instruction."""
    return hash(tuple((id(frame.f_code), frame.f_lasti) for frame in walk_stack(sys._current_frames().get(thread_id))))


def describe_threads(main_thread_id: int) -> JsonObject:
    """Return the fields of `Snapshot` that hold stacks. The monitor thread is omitted."""
    frames = sys._current_frames()
    main_frame = frames.pop(main_thread_id, None)
    list_threads = getattr(sys.modules.get("threading"), "enumerate", list)
    threads = {thread.ident: thread for thread in list_threads()}
    other_threads = [
        {"stack": describe_stack(frame), "daemon": thread_id not in threads or threads[thread_id].daemon}
        for thread_id, frame in islice(frames.items(), _MAX_THREAD_COUNT)
        if not any(_is_rankrun_frame(outer) for outer in walk_stack(frame) if outer.f_back is None)
    ]
    return {
        "stack": describe_stack(main_frame),
        "current_expression": _get_current_expression(main_frame) if main_frame else "",
        "threads": other_threads,
    }


def describe_exceptions(main_thread_id: int) -> JsonObject:
    """Return the exception that ended the script, and the one that a `finally` or `except` block is handling."""
    handled: Any = sys._current_exceptions().get(main_thread_id)
    return {
        "uncaught_exception": describe_raised_exception(getattr(sys, "last_value", None)),
        "handled_exception": describe_raised_exception(handled[1] if isinstance(handled, tuple) else handled),
    }


def describe_raised_exception(exception: BaseException | None) -> JsonObject | None:
    """Return a `RaisedException`. For SystemExit, it describes the exception that caused the exit, if any."""
    if isinstance(exception, SystemExit):
        exception = exception.__cause__ or exception.__context__
    if exception is None:
        return None
    return {"exception": _describe_exception(exception, _MAX_CHAIN_DEPTH), "batch_sizes": _find_batch_sizes(exception)}


def describe_stack(frame: FrameType | None) -> list[JsonObject]:
    frames = [outer for outer in islice(walk_stack(frame), _MAX_FRAME_COUNT) if not _is_rankrun_frame(outer)]
    return [describe_frame(outer.f_code.co_filename, outer.f_lineno, outer.f_code.co_name) for outer in frames[::-1]]


def describe_frame(file: str, line: int | None, function: str) -> JsonObject:
    source = linecache.getline(file, line or 0).strip()[:_MAX_SOURCE_LENGTH]
    return {"file": escape_surrogates(file), "line": line or 0, "function": function, "source": source}


def walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


def format_value(value: object) -> str:
    """Return `str(value)`, without its middle if it is longer than _MAX_MESSAGE_LENGTH."""
    try:
        text = str(value)
    except Exception:
        text = "<str() failed>"
    half = _MAX_MESSAGE_LENGTH // 2
    return escape_surrogates(text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:half]}\n...\n{text[-half:]}")


def escape_surrogates(text: str) -> str:
    """Undecodable file names contain lone surrogates, which are invalid in JSON."""
    return text.encode(errors="backslashreplace").decode()


def _is_rankrun_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("rankrun.")


def _describe_exception(exception: BaseException, remaining_depth: int) -> JsonObject:
    exception_type = type(exception)
    frames = [
        describe_frame(entry.tb_frame.f_code.co_filename, entry.tb_lineno, entry.tb_frame.f_code.co_name)
        for entry in _list_traceback_entries(exception)[-_MAX_FRAME_COUNT:]
        if not _is_rankrun_frame(entry.tb_frame)
    ]
    message = format_value(exception)
    if isinstance(exception, SyntaxError) and exception.filename:
        frames.append(describe_frame(exception.filename, exception.lineno, ""))
        message = format_value(exception.msg)
    members = getattr(exception, "exceptions", None) if "ExceptionGroup" in exception_type.__name__ else None
    cause, context = members[0] if members else exception.__cause__, exception.__context__
    # `from None` must not hide the evidence that this is a secondary failure.
    previous = cause or (context if _is_peer_failure(context) or not exception.__suppress_context__ else None)
    module = "" if exception_type.__module__ in ("builtins", "__main__") else f"{exception_type.__module__}."
    return {
        "type": module + exception_type.__qualname__,
        "message": message,
        "frames": frames,
        "previous": _describe_exception(previous, remaining_depth - 1)
        if previous is not None and remaining_depth
        else None,
        "has_explicit_cause": cause is not None,
    }


def _is_peer_failure(exception: BaseException | None) -> bool:
    message = format_value(exception) if isinstance(exception, RuntimeError) else ""
    return "by peer" in message or "Timed out" in message


def _list_traceback_entries(exception: BaseException) -> list[TracebackType]:
    entries, entry = [], exception.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _find_batch_sizes(exception: BaseException) -> dict[str, int]:
    """Return the batch size variables of a failed divisibility check, since its message seldom includes them."""
    entries = _list_traceback_entries(exception)
    if not (entries and isinstance(exception, (AssertionError, ValueError, RuntimeError))):
        return {}
    frame, line = entries[-1].tb_frame, entries[-1].tb_lineno
    source = "".join(linecache.getlines(frame.f_code.co_filename)[max(0, line - 4) : line])
    if "%" not in source:
        return {}
    scopes = [frame.f_globals, frame.f_locals]
    scopes += [
        value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for name, value in _list_variables(scopes)
        if f"{name}." in source or f"{name}[" in source
    ]
    return {
        name: value
        for name, value in _list_variables(scopes)
        if type(value) is int and 0 < value < 2**31 and name in source and ("batch" in name.lower() or "bs" in name)
    }


def _list_variables(scopes: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(name, value) for scope in scopes for name, value in list(scope.items()) if isinstance(name, str)]


def _get_current_expression(frame: FrameType) -> str:
    """Return the source of the expression that `frame` is evaluating; before Python 3.11, the whole line."""
    file = frame.f_code.co_filename
    if sys.version_info >= (3, 11):
        first, last, start, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None), (None,) * 4)
        if first and last and last - first < _MAX_EXPRESSION_LINE_COUNT:
            lines = [linecache.getline(file, number).encode() for number in range(first, last + 1)]
            lines[-1] = lines[-1][:end]
            return b"".join(lines)[start:].decode(errors="replace")[-_MAX_SOURCE_LENGTH:]
    return linecache.getline(file, frame.f_lineno or 0).partition("#")[0].strip()[-_MAX_SOURCE_LENGTH:]
