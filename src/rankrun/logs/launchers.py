"""Parses the startup and process failure messages of launchers and schedulers."""

import re
import signal
from collections.abc import Iterable, Iterator

from rankrun.logs.events import LogEvent, ProcessExit, StartupBanner, WorldSizeReport
from rankrun.logs.lines import LogLine

LAUNCHER_BANNERS = (
    "] Setting OMP_NUM_THREADS environment variable",
    "WARNING:torch.distributed.run:",
    "Starting elastic_operator with launch configs",
    "nohup: ignoring input",
    "nohup: 忽略输入",
    "] cmd = ",
    "The following values were not passed to `accelerate launch`",
)
"""Printed before any rank starts. The other banners are printed by a rank or are buffered, so they can be delayed."""
_BANNERS = (
    *LAUNCHER_BANNERS,
    "Setting OMP_NUM_THREADS environment variable",
    "Initializing distributed: GLOBAL_RANK: 0,",
    "initializing ddp: GLOBAL_RANK: 0,",
    "| distributed init (rank 0)",
    "Started a local Ray instance",
)

STDOUT_LITERALS = ("] cmd = ", "| distributed init (rank 0)", "exits with return code = ")
"""The banners and exit messages that are written to stdout. All others are written to stderr."""
RANK_FAILED_LITERAL = "failed (exitcode: "
SUMMARY_EXIT_CODE_LITERAL = "exitcode  :"

_CODE = r"(?P<code>-?\d{1,10})"
_SIGNAL = r"(?P<signal>SIG[A-Z]+|\d{1,2})"
# DeepSpeed and the legacy launcher quote the `--local_rank=N` of the last rank started, so that value is not parsed.
_EXIT_FORMATS = {
    RANK_FAILED_LITERAL: rf"exitcode: {_CODE}\) local_rank: (?P<local_rank>\d{{1,9}})",
    "exits with return code = ": rf"return code = {_CODE}",
    "returned non-zero exit status": rf"CalledProcessError.*exit status {_CODE}",
    "died with <Signals.": rf"<Signals\.{_SIGNAL}",
    "terminated with signal": rf"[Pp]rocess (?P<local_rank>\d{{1,9}}) terminated with signal {_SIGNAL}",
    "terminated with exit code": rf"[Pp]rocess (?P<local_rank>\d{{1,9}}) terminated with exit code {_CODE}",
    "terminated with the following error": r"Process (?P<local_rank>\d{1,9}) terminated",
    "terminated with code": rf"\[rank: (?P<rank>\d{{1,9}})\] Child process .*code {_CODE}",
    "exited on signal": rf"process rank (?P<rank>\d{{1,9}}) .*exited on signal {_SIGNAL}",
    "Process name: ": r"Process name: (?:\[\[\d+,\d+\],)?(?P<rank>\d{1,9})\]?$",
    "one or more processes exited with non-zero status": "",
    "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES": "",
    "srun: error: ": rf"(?P<host>\S+): (?:task (?P<task>\d{{1,9}})|tasks [\d,-]+): (?:Exited .*code {_CODE}|[A-Z])",
    "exited with exit code": rf"pdsh@\S+ (?P<host>\S+): ssh exited with exit code {_CODE}",
    "ChildFailedError": r"ChildFailedError:?(?: *=*)$|ChildFailedError: ",
}
_PER_PROCESS_FORMATS = ("srun: error: ", "exited with exit code")
"""Printed for every failed process, so they do not identify the first failure."""
SCAN_LITERALS = (*_BANNERS, *_EXIT_FORMATS, SUMMARY_EXIT_CODE_LITERAL, "Root Cause")

_EXIT_PATTERNS = [(literal, re.compile(pattern)) for literal, pattern in _EXIT_FORMATS.items()]
_SUMMARY_FIELD = re.compile(
    rf"(?P<root_cause>Root Cause)|\bhost +: (?P<host>\S+)"
    rf"|\brank *: (?P<rank>\d{{1,9}}) \(local_rank: (?P<local_rank>\d{{1,9}})\)"
    rf"|\bexitcode *: {_CODE} +\((?:pid|SIG)"
)
_WORLD_SIZE = re.compile(
    r"(?:\b(?:(?:dist_)?world[_ ]size|WORLD_SIZE)['\"]?(?: ?[:=] ?| )|\bn[rR]anks |MEMBER: \d+/)(\d{1,6})\b"
)


def attribute_summary_tracebacks(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    """Attribute each `traceback` field of torchrun's failure summary to the rank of its entry."""
    rank, in_traceback = None, False
    for line in lines:
        if (field := _SUMMARY_FIELD.search(line.text)) and field["rank"]:
            rank, in_traceback = int(field["rank"]), False
        elif line.text.startswith(("---", "===")):
            rank, in_traceback = None, False
        elif rank is not None and line.text.lstrip().startswith("traceback :"):
            in_traceback = True
        elif field:
            in_traceback = False
        yield line._replace(writer=line.writer._replace(rank=rank, is_relayed=True)) if in_traceback else line


def parse_launcher_events(lines: Iterable[LogLine]) -> Iterator[LogEvent]:
    """Yield the banners, world sizes and process exits in one writer's lines."""
    entry: dict[str, str] = {}
    for line in lines:
        text = line.text
        yield from (StartupBanner(line, banner) for banner in _BANNERS if banner in text)
        if match := _WORLD_SIZE.search(text):
            yield WorldSizeReport(line, int(match[1]))
        for literal, pattern in _EXIT_PATTERNS:
            if literal in text and (match := pattern.search(text)):
                yield _build_exit(line, literal, match.groupdict(), literal not in _PER_PROCESS_FORMATS)
                break
        # torchrun's failure summary has one multi-line entry per failed rank. The exit code completes the entry.
        for field in _SUMMARY_FIELD.finditer(text):
            entry |= {name: value for name, value in field.groupdict().items() if value}
            if field["code"]:
                yield _build_exit(line, SUMMARY_EXIT_CODE_LITERAL, entry, "root_cause" in entry)
                entry = {}


def _build_exit(line: LogLine, literal: str, fields: dict[str, str], is_first_failure: bool) -> ProcessExit:
    integer_fields = ("code", "rank", "local_rank", "task")
    return_code, rank, local_rank, task = (int(fields[name]) if fields.get(name) else None for name in integer_fields)
    if signal_name := fields.get("signal"):
        return_code = -int(signal_name if signal_name.isdecimal() else getattr(signal, signal_name, 0)) or None
    return ProcessExit(line, literal, return_code, rank, local_rank, task, fields.get("host"), is_first_failure)
