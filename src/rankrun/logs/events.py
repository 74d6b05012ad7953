"""The events that the parser extracts from a log."""

from msgspec import Struct

from rankrun.causes.matching import CaseMatch
from rankrun.logs.lines import LogLine, Writer
from rankrun.logs.tracebacks import ParsedTraceback
from rankrun.model.exceptions import Frame


class LogEvent(Struct, frozen=True):
    line: LogLine


class StartupBanner(LogEvent, frozen=True):
    banner: str


class ProgressUpdate(LogEvent, frozen=True):
    series: str
    """Identifies the loop that printed the line. In a list of settings or final metrics, it differs for each line."""
    counters: tuple[int, ...]
    """The epoch and step numbers in the line."""
    losses: tuple[str, ...]


class CompletionMessage(LogEvent, frozen=True):
    """The job reported that it finished."""


class WorldSizeReport(LogEvent, frozen=True):
    world_size: int


class LoggedException(LogEvent, frozen=True):
    """`line` names the first exception of the chain, or is the last line of a truncated traceback."""

    traceback: ParsedTraceback
    first_line_number: int
    is_ignored: bool
    """The process continued: the exception is from a thread, finalizer or exit hook, or a retry was logged."""
    is_from_exit_handler: bool
    """A framework caught the exception only to print it and exit."""


class PatternMatch(LogEvent, frozen=True):
    """A line outside any traceback that matches a catalog pattern."""

    match: CaseMatch
    is_warning: bool
    """The line is a warning or announces a retry."""


class FatalStackDump(LogEvent, frozen=True):
    """faulthandler printed the stack of a crashing process."""

    stack: tuple[Frame, ...]


class ProcessExit(LogEvent, frozen=True):
    """A launcher reported that a process failed. `line.writer` is the launcher."""

    format_literal: str
    """Identifies the message format. One launch prints at most one `is_first_failure` message per format."""
    return_code: int | None
    """The exit code, or -N for signal N."""
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None
    host: str | None = None
    is_first_failure: bool = True
    """Whether the launcher reports this process as the first to fail."""


class CollectiveTimeout(LogEvent, frozen=True):
    """The NCCL watchdog reported a timeout."""

    rank: int
    sequence_number: int | None
    operation: str
    """Empty if the message does not name it."""
    element_count: int | None


class CollectiveCounts(LogEvent, frozen=True):
    """One rank's collective counters for one process group, as printed by the NCCL watchdog."""

    rank: int
    group: str
    enqueued: int
    completed: int


class ParsedLog(Struct, frozen=True):
    name: str
    writer: Writer
    """The default for every line, derived from the file's path."""
    events: list[LogEvent]
    """Sorted by line number."""
    last_lines: list[LogLine]
    """The last few lines that contain a letter."""
