"""Converts each failure event into a root cause candidate, with a kind and a severity."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum, auto
from pathlib import PureWindowsPath

from msgspec import Struct
from msgspec.structs import replace

from rankrun.causes.catalog import Case, find_case
from rankrun.causes.matching import CaseMatch, match_case
from rankrun.diagnosis.exceptions import diagnose_exception
from rankrun.diagnosis.frames import find_user_frame
from rankrun.diagnosis.gpu_memory import refine_cuda_oom
from rankrun.logs.events import LogEvent, LoggedException, PatternMatch, ProcessExit
from rankrun.logs.lines import LogLine
from rankrun.model.diagnoses import Diagnosis, Evidence, MessageArgument
from rankrun.model.exceptions import ExceptionInfo
from rankrun.utils.exit_codes import convert_exit_code_to_signal

_ENTRY_POINT_PATH = re.compile(
    r"runpy|/bin/[\w-]+$|^<string>|multiprocessing[/\\](?:process|spawn|errors[/\\]__init__)\.py"
)
_LAUNCHER_PATH = re.compile(r"distributed[/\\](?:launch|run)\.py|deepspeed[/\\]launcher|accelerate[/\\]commands")
_OFTEN_HARMLESS_CAUSE_IDS = ("script-error", "missing-file", "missing-module")
"""Programs often log these and continue, so outside a traceback they are failures only with an `_ERROR_KEYWORD`."""
_ERROR_KEYWORD = re.compile(
    r"error|errno|exception|fatal|can't open|No module named|command not found|未找到命令", re.IGNORECASE
)
_RENDEZVOUS_FUNCTIONS = {"_rendezvous", "next_rendezvous", "_env_rendezvous_handler", "_tcp_rendezvous_handler"}
_UNREACHABLE_HOST = re.compile(r"[Tt]imeout|[Tt]imed out|gaierror|Name or service not known|name resolution")
_SPAWNED_CHILD_EXIT = re.compile(r"[Pp]rocess \d+ terminated with")
_SIGNAL_HANDLERS = {("runner.py", "sigkill_handler"), ("api.py", "_terminate_process_handler")}
"""Of DeepSpeed and torchrun. DeepSpeed's launch.py is excluded, because it also calls its handler when a rank fails."""
_PROGRAMMING_ERROR = re.compile(
    r"(?:Name|UnboundLocal|Type|Value|Key|Index|Attribute|Assertion|ZeroDivision|Syntax|Indentation|NotImplemented)Error"
)
_MAX_STANDARD_SIGNAL = 31


class Severity(IntEnum):
    """How strongly the log shows that the error terminated a process."""

    WARNING = 0
    """A warning, or an exception that Python ignored."""
    CAUGHT = 1
    """A traceback that starts inside a function, which means that an exception handler printed it."""
    ERROR = 2
    """A single line, or a traceback whose outermost frames are missing."""
    FATAL = 3


class FailureKind(Enum):
    CAUSE = auto()
    SIGNAL = auto()
    """A fatal signal, which shows how a process died but not why."""
    TERMINATION = auto()
    """The job received a termination request."""
    SECONDARY = auto()
    """The error that a rank reports when another rank has exited or is late."""
    NONSPECIFIC = auto()
    """An error that identifies only the failing layer."""
    WRAPPER = auto()
    """A report that another process failed."""


class LogCandidate(Struct, frozen=True):
    diagnosis: Diagnosis
    """Its `ranks` is empty: whether the writer is a root cause rank depends on the other candidates."""
    case: Case
    kind: FailureKind
    severity: Severity
    event: LogEvent
    precedes_progress: bool = False
    """The job made progress after the event."""
    precedes_long_output: bool = False
    """The job printed many lines without an error after the event."""
    rank: int | None = None
    """The global rank of the process that failed."""

    @property
    def line_number(self) -> int:
        return self.event.line.number

    @property
    def is_stale(self) -> bool:
        return self.precedes_progress or self.precedes_long_output

    @property
    def is_primary(self) -> bool:
        """Whether the process failed by itself, not because of another process or a termination request."""
        return self.kind in (FailureKind.CAUSE, FailureKind.SIGNAL)

    @property
    def is_unclassified(self) -> bool:
        """Whether it is a script error that matches no specific catalog case."""
        return (self.case.id, self.case.name) == ("script-error", None)

    @property
    def is_ambiguous(self) -> bool:
        """Whether it is unclassified, and of an exception type that a failure elsewhere can also cause."""
        return self.is_unclassified and not _PROGRAMMING_ERROR.match(str(self.diagnosis.arguments["error"]))

    @property
    def is_bare_exception(self) -> bool:
        """Whether it is an unclassified exception without frames. Libraries log the ones they suppress that way."""
        return (
            self.is_unclassified and isinstance(self.event, LoggedException) and not self.event.traceback.error.frames
        )

    @property
    def is_abort(self) -> bool:
        return self.case.name == "abort"

    @property
    def is_ignored(self) -> bool:
        return isinstance(self.event, LoggedException) and self.event.is_ignored

    @property
    def has_return_code(self) -> bool:
        return isinstance(self.event, ProcessExit) and self.event.return_code is not None


def collect_candidates(events: Sequence[LogEvent], file: str) -> Iterator[LogCandidate]:
    for event in events:
        if isinstance(event, LoggedException):
            diagnosis, severity = _diagnose_logged_exception(event, file), _get_exception_severity(event)
        elif isinstance(event, PatternMatch):
            diagnosis, severity = _diagnose_line(event.line, event.match, file), _get_match_severity(event)
        elif isinstance(event, ProcessExit):
            diagnosis, severity = _diagnose_exit(event, file), Severity.FATAL
        else:
            continue
        case = find_case(diagnosis.id, diagnosis.case)
        yield LogCandidate(diagnosis, case, _classify_case(case), severity, event)


def build_evidence(line: LogLine, file: str) -> Evidence:
    return Evidence(line.text.strip(), line.writer.rank, file, line.number)


def is_raised_in_launcher(error: ExceptionInfo) -> bool:
    return any(_LAUNCHER_PATH.search(frame.file) for frame in error.frames)


def _classify_case(case: Case) -> FailureKind:
    if case.id == "terminated":
        return FailureKind.TERMINATION
    if case.id == "native-crash" or (case.id, case.name) in (("killed", None), ("shm-exhausted", "bus-error")):
        return FailureKind.SIGNAL
    if case.role == "symptom":
        return FailureKind.NONSPECIFIC if case.id in ("unknown", "network-interface") else FailureKind.SECONDARY
    return FailureKind.CAUSE if case.role == "cause" else FailureKind.WRAPPER


def _diagnose_logged_exception(event: LoggedException, file: str) -> Diagnosis:
    error = event.traceback.error
    if not error.type:
        location = find_user_frame(error.frames)
        return Diagnosis("unknown", None, "possible", (), location, (build_evidence(event.line, file),))
    diagnosis = diagnose_exception(error, None)
    if _is_rendezvous_unreachable(error, diagnosis):
        diagnosis = replace(diagnosis, id="rendezvous-unreachable", case=None, certainty="likely")
    if _is_raised_in_signal_handler(error, diagnosis):
        diagnosis = replace(diagnosis, id="terminated", case=None, certainty="likely")
    if _SPAWNED_CHILD_EXIT.search(error.text) and diagnosis.location in error.frames:
        diagnosis = replace(diagnosis, location=None)  # the frame is the parent's call of mp.spawn
    located_evidence = []
    for evidence in diagnosis.evidence:
        line = next((line for line in event.traceback.message_lines if evidence.text in line.text), event.line)
        located_evidence.append(replace(build_evidence(line, file), text=evidence.text))
    return replace(diagnosis, evidence=tuple(located_evidence))


def _is_rendezvous_unreachable(error: ExceptionInfo, diagnosis: Diagnosis) -> bool:
    """These messages are the same for any socket, so only the frames identify the rendezvous."""
    return (
        (diagnosis.id, diagnosis.case) in (("script-error", None), ("collective-timeout", "store"))
        and any(frame.function in _RENDEZVOUS_FUNCTIONS for frame in error.frames)
        and bool(_UNREACHABLE_HOST.search(error.text))
    )


def _is_raised_in_signal_handler(error: ExceptionInfo, diagnosis: Diagnosis) -> bool:
    """An exception in a launcher's signal handler implies that the launcher received the signal."""
    frames = {(PureWindowsPath(frame.file).name, frame.function) for frame in error.frames}
    return diagnosis.id == "script-error" and not frames.isdisjoint(_SIGNAL_HANDLERS)


def _get_exception_severity(event: LoggedException) -> Severity:
    error = event.traceback.error
    if event.line.writer.is_relayed or event.line.writer.is_excepthook:
        return Severity.FATAL
    if event.is_ignored:
        return Severity.WARNING
    if event.is_from_exit_handler or _reached_entry_point(error):
        return Severity.FATAL
    return Severity.CAUGHT if (event.traceback.has_header and error.frames) or not error.type else Severity.ERROR


def _reached_entry_point(error: ExceptionInfo) -> bool:
    if not error.frames:
        return False
    outermost = error.frames[0]
    is_script_module = outermost.function in ("<module>", "") and find_user_frame([outermost]) is not None
    return is_script_module or bool(_ENTRY_POINT_PATH.search(outermost.file) or _LAUNCHER_PATH.search(outermost.file))


def _get_match_severity(event: PatternMatch) -> Severity:
    case = event.match.case
    is_harmless = case.id in _OFTEN_HARMLESS_CAUSE_IDS and not _ERROR_KEYWORD.search(event.line.text)
    return Severity.WARNING if case.also_when_healthy or event.is_warning or is_harmless else Severity.ERROR


def _diagnose_line(line: LogLine, match: CaseMatch, file: str) -> Diagnosis:
    case = match.case
    arguments: dict[str, MessageArgument] = {**match.arguments, "error": match.line}
    evidence = (build_evidence(line, file),)
    return refine_cuda_oom(
        Diagnosis(case.id, case.name, case.certainty, evidence=evidence, arguments=arguments), line.text
    )


def _diagnose_exit(event: ProcessExit, file: str) -> Diagnosis:
    match = match_case(event.line.text)
    if match is None or match.case.role == "wrapper":
        # The catalog's patterns for return codes use torchrun's message format.
        match = match_case(f"failed (exitcode: {_normalize_return_code(event.return_code or 1)})")
    assert match
    return _diagnose_line(event.line, match, file)


def _normalize_return_code(return_code: int) -> int:
    """Return -N if `return_code` encodes signal N: a shell reports 128 + N, and `sys.exit(-N)` results in 256 - N."""
    signal_number = convert_exit_code_to_signal(return_code)
    if signal_number and signal_number <= _MAX_STANDARD_SIGNAL:
        return -signal_number
    return return_code - 256 if 256 - _MAX_STANDARD_SIGNAL <= return_code < 255 else return_code
