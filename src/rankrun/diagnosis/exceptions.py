"""Diagnoses an exception: selects the root cause in its chain, matches the catalog, and locates the user's frame."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from rankrun.causes.catalog import Case, find_case
from rankrun.causes.matching import CaseMatch, match_case
from rankrun.diagnosis.frames import find_user_frame
from rankrun.diagnosis.gpu_memory import refine_cuda_oom
from rankrun.logs.traceback_styles import FRAME_PATTERN, TRACEBACK_HEADER
from rankrun.logs.tracebacks import find_exceptions
from rankrun.model.diagnoses import Diagnosis, Evidence
from rankrun.model.exceptions import ExceptionInfo, Frame

_EMBEDDED_TRACEBACK = re.compile(rf"^.*(?:{re.escape(TRACEBACK_HEADER)}|{FRAME_PATTERN.pattern})", re.MULTILINE)
_CONTROL_FLOW_TYPES = {"KeyError", "IndexError", "AttributeError", "StopIteration", "Empty", "Full", "GeneratorExit"}
_FALLBACK_TYPES = _CONTROL_FLOW_TYPES | {"ImportError", "ModuleNotFoundError", "FileNotFoundError", "FileExistsError"}
"""Exception types that are commonly caught in order to try an alternative."""


class _ChainEntry(NamedTuple):
    """One exception of a chain, and its catalog match in isolation."""

    exception: ExceptionInfo
    match: CaseMatch | None
    frames: tuple[Frame, ...]
    """The frames of the exceptions that this one caused, followed by its own."""

    @property
    def case(self) -> Case:
        return self.match.case if self.match else find_case("script-error", None)

    @property
    def type_name(self) -> str:
        return self.exception.type.rpartition(".")[2]

    @property
    def is_known_cause(self) -> bool:
        return self.match is not None and self.case.role == "cause"


def diagnose_exception(exception: ExceptionInfo, rank: int | None) -> Diagnosis:
    """Diagnose one rank's exception. The role of the resulting case distinguishes a secondary failure from a cause."""
    entry = _find_root_entry(exception)
    headline = entry.exception.text.partition("\n")[0].strip()
    outermost_headline = exception.text.partition("\n")[0].strip()
    evidence_lines = [entry.match.line.strip() if entry.match else headline, headline, outermost_headline]
    diagnosis = Diagnosis(
        id=entry.case.id,
        case=entry.case.name,
        certainty=entry.case.certainty,
        ranks=() if rank is None else (rank,),
        location=find_user_frame(entry.frames),
        evidence=tuple(Evidence(line, rank) for line in dict.fromkeys(evidence_lines)),
        arguments={**(entry.match.arguments if entry.match else {}), "error": headline},
    )
    return refine_cuda_oom(diagnosis, entry.exception.message)


def _find_root_entry(exception: ExceptionInfo) -> _ChainEntry:
    later = _unwrap_embedded_traceback(exception)
    if exception.previous is None:
        return later
    earlier = _find_root_entry(exception.previous)
    is_translated = exception.has_explicit_cause or _is_raised_by_handler(exception)
    if _is_earlier_root_cause(later, earlier, is_translated):
        return earlier._replace(frames=later.frames + earlier.frames)
    return later._replace(frames=later.frames + earlier.frames) if is_translated else later


def _unwrap_embedded_traceback(exception: ExceptionInfo) -> _ChainEntry:
    """Follow a traceback embedded in the message, as by DataLoader, mp.spawn, Ray and exception groups."""
    start = _EMBEDDED_TRACEBACK.search(exception.message)
    embedded = find_exceptions(exception.message[start.start() :]) if start else []
    if not (start and embedded):
        return _match_exception(exception)
    outer = _match_exception(
        ExceptionInfo(exception.type, exception.message[: start.start()].strip(), exception.frames)
    )
    inner = _find_root_entry(embedded[0])
    if outer.is_known_cause and inner.match is None:
        return outer
    return inner._replace(frames=exception.frames + inner.frames)


def _match_exception(exception: ExceptionInfo) -> _ChainEntry:
    match = match_case(exception.text)
    source = exception.frames[-1].source if exception.frames else ""
    if match is None and not exception.message and source.startswith("assert"):
        match = match_case(f"{exception.type}: {source}")
        match = replace(match, line=source) if match else None
    return _ChainEntry(exception, match, exception.frames)


def _is_raised_by_handler(exception: ExceptionInfo) -> bool:
    """Return whether a `raise` statement in the `except` block raised `exception`: an implicit `raise ... from`."""
    if not (exception.frames and exception.previous and exception.previous.frames):
        return False
    raiser, handler = exception.frames[-1], exception.previous.frames[0]
    return raiser.source.startswith("raise") and (raiser.file, raiser.function) == (handler.file, handler.function)


def _is_earlier_root_cause(later: _ChainEntry, earlier: _ChainEntry, is_translated: bool) -> bool:
    """`is_translated` means that `later` was deliberately raised in place of `earlier`."""
    if earlier.case.role == "wrapper" or later.case.role == "wrapper":
        return later.case.role == "wrapper"
    if not is_translated and find_user_frame(earlier.exception.frames) is None and earlier.type_name in _FALLBACK_TYPES:
        return False  # a library's internal fallback
    if later.case.role == "symptom":
        return earlier.match is not None or find_user_frame(earlier.frames) is not None
    if not is_translated:
        return earlier.type_name not in _FALLBACK_TYPES
    if later.is_known_cause:
        return earlier.is_known_cause and earlier.case.weight > later.case.weight
    return earlier.match is not None or earlier.type_name not in _CONTROL_FLOW_TYPES
