"""Classifies one worker's exit information as a candidate for the root cause."""

import re
import signal

from msgspec.structs import replace

from rankrun.causes.catalog import find_case
from rankrun.causes.matching import match_case
from rankrun.diagnosis.certainty import cap_at_likely
from rankrun.diagnosis.exceptions import diagnose_exception
from rankrun.diagnosis.frames import find_user_frame
from rankrun.logs.tracebacks import find_exceptions, find_fatal_stack
from rankrun.model.diagnoses import Diagnosis, Evidence, MessageArgument
from rankrun.model.exceptions import ExceptionInfo
from rankrun.model.failures import FailureCandidate, FailurePriority, WorkerExitInfo
from rankrun.model.snapshots import ExitCall, RaisedException, Snapshot
from rankrun.utils.exit_codes import (
    convert_exit_code_to_signal,
    convert_signal_to_exit_code,
    convert_to_shell_exit_code,
)

_SIGNAL_BY_FATAL_ERROR = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_CRASH_SIGNALS = (*_SIGNAL_BY_FATAL_ERROR.values(), signal.SIGTRAP, signal.SIGSYS)
_FATAL_ERROR = re.compile(rf"Fatal Python error: ({'|'.join(_SIGNAL_BY_FATAL_ERROR)}).*")
_STACK_LINE = re.compile(
    r"frame #|\s*$|Fatal Python error|(Current t|T)hread 0x|  File .*, line \d+ in |  <no Python|Extension modules:"
)
"""An abort message is followed by about 50 lines of native frames, or by a faulthandler dump."""
_SIGNAL_TAIL_LINE_COUNT = 3
"""An error must be this close to the end of the output to explain a fatal signal."""
_TAIL_LINE_COUNT = 40
"""A traceback further from the end of the output was caught, and the worker continued."""
_CLEAN_EXIT_TAIL_LINE_COUNT = 8
"""The same limit for a worker that exits normally."""
_EXIT_DETECTION_DELAY_SECONDS = 1.0
"""Peers can fail, and even exit, before the kernel reports the exit of a large process."""
_CONTROL_FLOW_EXCEPTIONS = ("StopIteration", "GeneratorExit", "queue.Empty", "_queue.Empty")

_Classification = tuple[FailurePriority, Diagnosis]


def build_candidate(exit_info: WorkerExitInfo) -> FailureCandidate | None:
    """Return the worker's failure candidate, or None if it is still running and shows no error."""
    snapshot = exit_info.snapshot or Snapshot(exit_info.time)
    if call := snapshot.exit_call:
        if snapshot.uncaught_exception and _is_called_from_excepthook(call):
            exit_info = replace(
                exit_info, exit_code=exit_info.exit_code or 1
            )  # a failure even if the hook exits with 0
        if snapshot.uncaught_exception or not snapshot.is_final or (exit_info.exit_code == 0 and call.code):
            snapshot = replace(snapshot, exit_call=None)  # the script may have caught that SystemExit
        elif exit_info.exit_code is None:  # the interpreter is shutting down
            exit_info = replace(exit_info, exit_code=call.code)
    if exit_info.watchdog_output and exit_info.exit_code is None:  # the watchdog is going to abort the worker
        exit_info = replace(exit_info, exit_code=-signal.SIGABRT)
    classification = _classify_exit(exit_info, snapshot)
    if classification is None:
        return None
    priority, diagnosis = classification
    times = [
        exit_info.time,
        snapshot.time,
        *(call.time for call in (snapshot.destroy_call, snapshot.exit_call) if call),
    ]
    if diagnosis.arguments.get("signal") in ("SIGKILL", "SIGSEGV") and not snapshot.is_final:
        times.append(exit_info.time - _EXIT_DETECTION_DELAY_SECONDS)
    raised = get_active_exception(snapshot) if priority is FailurePriority.FAILING else None
    unprinted = raised.exception if raised and raised.exception.message[:200] not in exit_info.output_tail else None
    return FailureCandidate(
        priority=FailurePriority.SECONDARY if _is_secondary_failure(diagnosis) else priority,
        diagnosis=diagnosis,
        time=min(times),
        exit_code=convert_to_shell_exit_code(exit_info.exit_code or 1),
        collective_count=_count_default_group_collectives(snapshot),
        unprinted_exception=unprinted,
    )


def get_active_exception(snapshot: Snapshot) -> RaisedException | None:
    """Return the exception with which the worker is exiting, or which it is still handling."""
    handled_at_exit = [call.handled_exception for call in (snapshot.exit_call, snapshot.destroy_call) if call]
    exceptions = filter(None, (snapshot.uncaught_exception, *handled_at_exit, snapshot.handled_exception))
    return next((raised for raised in exceptions if raised.exception.type not in _CONTROL_FLOW_EXCEPTIONS), None)


def _is_secondary_failure(diagnosis: Diagnosis) -> bool:
    """Return whether `diagnosis` is only a consequence of another rank's failure.

    The catalog marks signals and dead DataLoader workers as symptoms, because in a log they often follow the root
    cause. In a monitored job that cause would have been detected first, so they count as the worker's own failure.
    """
    is_own_failure = diagnosis.id in ("terminated", "native-crash") or diagnosis.case == "loader-worker"
    return find_case(diagnosis.id, diagnosis.case).role == "symptom" and not is_own_failure


def _classify_exit(exit_info: WorkerExitInfo, snapshot: Snapshot) -> _Classification | None:
    if classification := _classify_exception(exit_info, snapshot):
        return classification
    if diagnosis := _diagnose_signal(exit_info) or _diagnose_exit_code(exit_info, snapshot):
        return FailurePriority.FAILED, diagnosis
    return _classify_without_failure(exit_info, snapshot)


def _classify_exception(exit_info: WorkerExitInfo, snapshot: Snapshot) -> _Classification | None:
    raised = get_active_exception(snapshot)
    if raised is None or _is_argparse_error(snapshot.exit_call):
        return None
    diagnosis = diagnose_exception(raised.exception, exit_info.rank)
    if find_case(diagnosis.id, diagnosis.case).role == "wrapper":  # it reports the failure of the worker's subprocess
        if child_diagnosis := _match_output_tail(exit_info):
            diagnosis = replace(cap_at_likely(child_diagnosis), location=diagnosis.location)
        else:
            diagnosis = replace(diagnosis, id="script-error", case=None, certainty="certain")
    if exit_info.exit_code == 2 and not snapshot.uncaught_exception and diagnosis.id == "script-error":
        diagnosis = _match_output_tail(exit_info) or diagnosis  # click and similar libraries print their usage errors
    if exit_info.exit_code or (exit_info.exit_code is None and snapshot.uncaught_exception):
        return FailurePriority.FAILED, diagnosis
    if exit_info.exit_code == 0 and snapshot.uncaught_exception is raised:
        return None  # pytest and debuggers also set sys.last_value
    return FailurePriority.FAILING, cap_at_likely(diagnosis)


def _diagnose_signal(exit_info: WorkerExitInfo) -> Diagnosis | None:
    exit_code, rank, ranks = exit_info.exit_code, exit_info.rank, (exit_info.rank,)
    dump = exit_info.fatal_dump or exit_info.output_tail
    fatal_error = _FATAL_ERROR.search(dump)
    has_final_snapshot = exit_info.snapshot and exit_info.snapshot.is_final
    if exit_code is not None and exit_code < 0:
        signal_number = -exit_code
    elif fatal_error and exit_code != 0:  # the worker is still dumping core, or a wrapper shell reported the exit
        signal_number = _SIGNAL_BY_FATAL_ERROR[fatal_error[1]]
    elif exit_code == convert_signal_to_exit_code(signal.SIGKILL) and not has_final_snapshot:
        signal_number = signal.SIGKILL
    else:
        return None
    known_signal = convert_exit_code_to_signal(-signal_number)
    name = known_signal.name if known_signal else f"signal {signal_number}"
    arguments: dict[str, MessageArgument] = {"signal": name}
    text = fatal_error[0] if fatal_error else f"exit status {-signal_number} ({name})"
    evidence: tuple[Evidence, ...] = (Evidence(text, rank),)
    if exit_info.watchdog_output and (diagnosis := _diagnose_watchdog_abort(exit_info, dump)):
        return diagnosis
    if last_error := _diagnose_last_traceback(exit_info, _SIGNAL_TAIL_LINE_COUNT):
        if signal_number == signal.SIGABRT:  # some scripts call os.abort() so that a failed worker exits immediately
            return replace(last_error, evidence=last_error.evidence + evidence)
        evidence += last_error.evidence[:1]
    if signal_number == signal.SIGKILL:
        return Diagnosis("killed", None, "certain", ranks, None, evidence, arguments)
    if signal_number not in _CRASH_SIGNALS:
        return Diagnosis("terminated", "rank-signalled", "certain", ranks, None, evidence, arguments)
    location = find_user_frame(find_fatal_stack(dump))
    # Native code prints an error message before it aborts. A segmentation fault has no such message.
    line_count = _TAIL_LINE_COUNT if "terminate called" in exit_info.output_tail else _SIGNAL_TAIL_LINE_COUNT
    printed = _match_output_tail(exit_info, line_count) if signal_number in (signal.SIGABRT, signal.SIGBUS) else None
    if printed and printed.id != "native-crash":
        return replace(printed, location=location, evidence=printed.evidence + evidence)
    if signal_number == signal.SIGBUS:
        return Diagnosis("shm-exhausted", None, "possible", ranks, location, evidence, arguments)
    evidence += printed.evidence if printed and printed.evidence != evidence else ()
    if signal_number == signal.SIGABRT and not (printed and printed.certainty == "certain"):
        # torch's NCCL watchdog aborts ranks that only waited, with messages that change between its versions.
        return Diagnosis("native-crash", "abort", "likely", ranks, location, evidence, arguments)
    return Diagnosis("native-crash", None, "certain", ranks, location, evidence, arguments)


def _diagnose_watchdog_abort(exit_info: WorkerExitInfo, dump: str) -> Diagnosis | None:
    diagnosis = _match_output_tail(replace(exit_info, output_tail=exit_info.watchdog_output))
    stack = find_fatal_stack(dump) or (exit_info.snapshot.stack if exit_info.snapshot else ())
    return diagnosis and replace(diagnosis, location=find_user_frame(stack))


def _diagnose_exit_code(exit_info: WorkerExitInfo, snapshot: Snapshot) -> Diagnosis | None:
    """Diagnose a nonzero exit code that no active exception or signal explains."""
    if not exit_info.exit_code:
        return None
    call, rank = snapshot.exit_call, exit_info.rank
    location = find_user_frame(call.stack) if call else None
    if call and call.message:
        from_message = diagnose_exception(ExceptionInfo("SystemExit", call.message, call.stack), rank)
        return replace(from_message, evidence=(Evidence(call.message.partition("\n")[0], rank),))
    is_argparse_error = _is_argparse_error(call)
    if not is_argparse_error and (diagnosis := _diagnose_last_traceback(exit_info)):
        return diagnosis
    if diagnosis := _match_output_tail(exit_info):
        return replace(diagnosis if is_argparse_error else cap_at_likely(diagnosis), location=location)
    evidence = tuple(Evidence(line, rank) for line in _get_last_lines(exit_info, 1))
    if is_argparse_error:
        return Diagnosis("bad-arguments", None, "certain", (rank,), location, evidence)
    arguments: dict[str, MessageArgument] = {"code": exit_info.exit_code}
    diagnosis = Diagnosis("script-error", "exit-code", "certain", (rank,), location, evidence, arguments)
    exited_from_python = location or snapshot.is_final
    return diagnosis if exited_from_python else replace(diagnosis, id="unknown", certainty="possible")


def _classify_without_failure(exit_info: WorkerExitInfo, snapshot: Snapshot) -> _Classification | None:
    """Classify a worker that has not failed. It becomes the root cause only if the other failures are secondary."""
    if not (exit_info.exit_code == 0 or snapshot.is_final or snapshot.destroy_call):
        diagnosis = _diagnose_last_traceback(exit_info)
        return (FailurePriority.PRINTED_TRACEBACK, replace(diagnosis, certainty="possible")) if diagnosis else None
    if diagnosis := _diagnose_last_traceback(exit_info, _CLEAN_EXIT_TAIL_LINE_COUNT):
        return FailurePriority.FAILING, diagnosis
    call = snapshot.exit_call or snapshot.destroy_call
    location = find_user_frame(call.stack if call else ())
    return FailurePriority.EXITED, Diagnosis("rank-left-early", "finished", "certain", (exit_info.rank,), location)


def _is_called_from_excepthook(call: ExitCall) -> bool:
    """Detect `sys.excepthook` by the outermost frame: the script's frames are unwound before the hook runs."""
    return bool(call.stack) and call.stack[0].function not in ("<module>", "_run_module_as_main")


def _is_argparse_error(call: ExitCall | None) -> bool:
    return bool(call and any(frame.file.endswith("/argparse.py") and frame.function == "error" for frame in call.stack))


def _diagnose_last_traceback(exit_info: WorkerExitInfo, line_count: int = _TAIL_LINE_COUNT) -> Diagnosis | None:
    """Diagnose the last printed traceback, if it ends within the last `line_count` lines of output."""
    errors = find_exceptions(exit_info.output_tail)
    last_line = errors[-1].text.splitlines()[-1].strip() if errors else None
    if last_line and any(last_line in line for line in _get_last_lines(exit_info, line_count)):
        return cap_at_likely(diagnose_exception(errors[-1], exit_info.rank))
    return None


def _match_output_tail(exit_info: WorkerExitInfo, line_count: int = _TAIL_LINE_COUNT) -> Diagnosis | None:
    """Match the catalog against the last `line_count` lines of output, not counting stack dumps."""
    lines = [line for line in exit_info.output_tail.splitlines() if not _STACK_LINE.match(line)][-line_count:]
    match = match_case("\n".join(lines))
    if match is None or match.case.role == "wrapper" or match.case.also_when_healthy:
        return None
    case, evidence = match.case, (Evidence(match.line, exit_info.rank),)
    return Diagnosis(case.id, case.name, case.certainty, (exit_info.rank,), None, evidence, {**match.arguments})


def _get_last_lines(exit_info: WorkerExitInfo, line_count: int) -> list[str]:
    return [line.strip() for line in exit_info.output_tail.splitlines() if line.strip()][-line_count:]


def _count_default_group_collectives(snapshot: Snapshot) -> int:
    if not (trace := snapshot.trace):
        return 0
    operations = (operation for operation in trace.operations if trace.calls[operation.call_index].group.endswith(":0"))
    return max((operation.sequence_number for operation in operations), default=0)
