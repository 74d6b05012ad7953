"""Splits raw text into normalized lines, and identifies each line's writer from its prefixes."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

# A segment ends at a carriage return. Long segments are split at a space, because some patterns are superlinear.
_SEGMENT = re.compile(r"[^\r]{1,4000}(?:(?![^\r])| )|[^\r]{4000}")

_TERMINAL_ESCAPE = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|#033|␛)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\0\ufeff]"
)
_PREFIX = re.compile(
    r"""
      \[rank(?P<rank>\d{1,9})\]:\ ?                                # torch
    | (?:[0-9a-f]{8}\ )?\[rank=(?P<tag>\d{1,9})\](?:\ \|\|)?\ ?    # Determined
    | \[(?:\d+,)?(?P<mpi>\d{1,9})\]<std(?:out|err)>:               # mpirun, Horovod
    | \[(?:[A-Za-z_][\w.-]{0,60}?:?)??(?P<local>\d{1,3})\]:(?!\d)  # torchrun --tee
    | \ {0,5}(?P<task>\d{1,6}):(?:\ |$)                            # srun --label
    | \(\S+\ (?:rank=\d+\ )?pid=\d+[^()]*\)\ ?                     # Ray, vLLM
    | \[pod/[^\]\s]+\]\ ?                                          # kubectl logs --prefix
    | (?P<ignored>
          >+(?:\ |$) | (?:`+|\*\*)(?=[A-Z])                        # Markdown
        | \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?:?(?:\ std(?:out|err)\ [FP])?(?:\ |$)
      )
    """,
    re.VERBOSE,
)
# The start of a line that was appended to a progress bar or another rank's output, or whose newline is missing.
_INLINE_LINE_START = re.compile(
    r"(?=\[rank\d+\]:|\[(?:\d+,)?\d+\]<std(?:out|err)>:|\[default\d+\]:)|(?<=[)^])(?=[\w.]{1,80}Error: )"
)
_TORCH_PREFIX = re.compile(r"\[rank\d")
_UNTERMINATED_PROGRESS_BAR = re.compile(r"(\| *\d+/[\d?]+ \[[^\[\]\r\n]{0,300}\])(?=\S)")
_REPEATED_EXCEPTION_TYPE = re.compile(r"^([\w.]{1,80}(?:Error|Exception))\1+(?:: ?)+")
_ESCAPED_TRACEBACK = "(most recent call last):\\n"
_JSON_ESCAPES = re.compile(r'(?:\\(?:u[0-9a-f]{4}|["\\n]))+')


class Writer(NamedTuple):
    """The process that printed a line, as identified by the line's prefixes."""

    prefix: str = ""
    """All prefixes concatenated, without timestamps and Markdown."""
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None
    """The Slurm task ID. It denotes a rank, or a node if each task is a launcher."""
    is_relayed: bool = False
    """Whether a launcher's failure summary quotes the line on behalf of `rank`."""

    @property
    def is_excepthook(self) -> bool:
        """Whether the prefix is torch's, which its excepthook adds only to the traceback of an uncaught exception."""
        return bool(_TORCH_PREFIX.search(self.prefix))


UNKNOWN_WRITER = Writer()


class LogLine(NamedTuple):
    number: int
    text: str
    """Without prefixes, terminal escape sequences or trailing whitespace."""
    writer: Writer = UNKNOWN_WRITER


def split_lines(text: str, first_number: int = 1, file_writer: Writer = UNKNOWN_WRITER) -> Iterator[LogLine]:
    """Yield the logical lines of `text`. Those on the same physical line have the same number."""
    text = _UNTERMINATED_PROGRESS_BAR.sub("\\1\r", _TERMINAL_ESCAPE.sub("", text))
    for number, raw_line in enumerate(text.split("\n"), first_number):
        raw_line = raw_line.rstrip()
        if _ESCAPED_TRACEBACK in raw_line:
            raw_line = _JSON_ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"'), raw_line).replace("\n", "\r")
        writer = file_writer
        for segment in _SEGMENT.findall(raw_line) or [""]:
            segment_writer, body = _parse_prefixes(segment, file_writer)
            writer = segment_writer if segment_writer.prefix else writer
            head, *appended_lines = _INLINE_LINE_START.split(body)
            yield LogLine(number, _normalize_text(head), writer)
            for appended_line in appended_lines:
                writer, body = _parse_prefixes(appended_line, file_writer)
                yield LogLine(number, _normalize_text(body), writer)


def _parse_prefixes(text: str, file_writer: Writer) -> tuple[Writer, str]:
    """Return the writer that the prefixes of `text` identify, and the text after them."""
    prefix, rank, local_rank, task, _ = file_writer
    offset = 0
    while match := _PREFIX.match(text, offset):
        offset = match.end()
        if match["ignored"] is None:
            prefix += match[0].strip()
        if digits := match["rank"] or match["tag"] or match["mpi"]:
            rank = int(digits)
        elif match["local"]:
            local_rank = int(match["local"])
        elif match["task"]:
            task = int(match["task"])
    return Writer(prefix, rank, local_rank, task), text[offset:]


def _normalize_text(text: str) -> str:
    return _REPEATED_EXCEPTION_TYPE.sub(r"\1: ", text).rstrip()
