"""Renders a diagnosis to fit one terminal screen, and provides the text helpers that the other renderers share."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from rankrun.causes.formatting import format_message, format_ranks
from rankrun.model.diagnoses import Evidence, Language, RankLocation
from rankrun.model.exceptions import Frame
from rankrun.model.report import Cause, Report
from rankrun.utils.formatting import format_duration

_MAX_LOCATION_COUNT = 5
_MAX_EVIDENCE_COUNT = 3
_MAX_FIX_COUNT = 4
_MAX_HISTORY_COUNT = 3
_MAX_EVIDENCE_LENGTH = 300
_MAX_SOURCE_LENGTH = 120
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOR_SEQUENCE = re.compile(r"\x1b\[[0-9;]*m")

Line = tuple[Text, Text]
"""A prefix and its text. Wrapped text is indented by the width of the prefix."""


def render_report(report: Report, lang: Language, stream: TextIO) -> str:
    if report.cause:
        lines = list(_build_cause_lines(report.cause, lang))
    else:
        lines = [_build_line("", format_message(f"outcome_{report.outcome}", lang), "bold")]
    earlier_attempts = [
        format_message("earlier_attempt", lang, number=attempt.index + 1, summary=attempt.cause.summary)
        for attempt in report.attempts[:-1]
        if attempt.cause
    ]
    footers = earlier_attempts[-_MAX_HISTORY_COUNT:] + [notice.text for notice in report.notices[-_MAX_HISTORY_COUNT:]]
    if report.run and report.run.run_directory:
        footers.append(format_message("run_directory", lang, directory=report.run.run_directory))
    return render_lines([*lines, *_build_section([_build_line("  ", footer, "dim") for footer in footers])], stream)


def render_diagnosis(cause: Cause, lang: Language, stream: TextIO, footer: str = "") -> str:
    footer_lines = [_build_line("  ", footer, "dim")] if footer else []
    return render_lines([_build_line("", ""), *_build_cause_lines(cause, lang), *_build_section(footer_lines)], stream)


def render_notice(text: str, cause: Cause | None, lang: Language, stream: TextIO) -> str:
    """Render one line of `text`, followed by the source locations and the first detail of `cause`."""
    lines = [(Text("rankrun: ", "bold yellow"), Text(escape_control_characters(text)))]
    if cause:
        lines += [*_build_location_lines(cause, lang), *(_build_line("  ", detail) for detail in cause.details[:1])]
    return render_lines(lines, stream)


def escape_control_characters(text: str) -> str:
    """Remove ANSI colors and escape other control characters, so that user text cannot control the terminal."""
    return _CONTROL_CHARACTER.sub(
        lambda match: " " if match[0] in "\t\n" else ascii(match[0])[1:-1], _COLOR_SEQUENCE.sub("", text)
    )


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def shorten_path(path: str, directory: str | None) -> str:
    """Make `path` relative to its site-packages directory, or else to `directory`."""
    path = re.sub(r"^.*/(?:site|dist)-packages/", "", path)
    return path.removeprefix(f"{directory}/") if directory else path


def format_localized_duration(seconds: float, lang: Language) -> str:
    return format_duration(seconds, format_message("duration_units", lang).split())


def _build_cause_lines(cause: Cause, lang: Language) -> Iterator[Line]:
    tag = f"  [{cause.id}, {format_message(cause.certainty, lang)}]"
    yield Text("rankrun: ", "bold red"), Text.assemble((escape_control_characters(cause.summary), "bold"), (tag, "dim"))
    evidence_lines = map(_build_evidence_line, cause.evidence[:_MAX_EVIDENCE_COUNT])
    yield from _build_section([*_build_location_lines(cause, lang), *evidence_lines])
    explanation_lines = [_build_line("  ", sentence) for sentence in (cause.explanation, *cause.details) if sentence]
    fix_lines = [
        (Text(f"  {format_message('fix', lang)}", "bold green"), Text(escape_control_characters(fix)))
        for fix in cause.fixes[:_MAX_FIX_COUNT]
    ]
    yield from _build_section([*explanation_lines, *fix_lines])


def _build_location_lines(cause: Cause, lang: Language) -> list[Line]:
    locations = cause.rank_locations or ([RankLocation(cause.ranks, cause.location)] if cause.location else [])
    displayed = locations[:_MAX_LOCATION_COUNT]
    labels = [Text(format_ranks(location.ranks, lang) if location.ranks else "", "bold") for location in displayed]
    width = max((label.cell_len for label in labels), default=0)
    lines = [
        (Text.assemble("  ", label, " " * (width - label.cell_len + 2 * bool(width))), _render_frame(location.frame))
        for label, location in zip(labels, displayed, strict=True)
    ]
    if omitted_count := len(locations) - len(displayed):
        lines.append(_build_line("  ", format_message("more_locations", lang, count=omitted_count), "dim"))
    return lines


def _render_frame(frame: Frame) -> Text:
    directory_prefix = os.path.join(os.environ.get("PWD", ""), "")
    path = frame.file.removeprefix(directory_prefix) if len(directory_prefix) > 1 else frame.file
    function = f"  in {escape_control_characters(frame.function)}" if frame.function not in ("", "<module>") else ""
    source = f"    {escape_control_characters(_limit_length(frame.source, _MAX_SOURCE_LENGTH))}" if frame.source else ""
    return Text.assemble((f"{escape_control_characters(path)}:{frame.line}", "cyan"), (function, "dim"), source)


def _build_evidence_line(evidence: Evidence) -> Line:
    origin = f"  ({os.path.basename(evidence.file)}:{evidence.line})" if evidence.file and evidence.line else ""
    text = escape_control_characters(_limit_length(evidence.text, _MAX_EVIDENCE_LENGTH))
    return Text("  > ", "dim"), Text.assemble((text, "red"), (escape_control_characters(origin), "dim"))


def _limit_length(text: str, max_length: int) -> str:
    """Like `truncate_text`, but with an ASCII ellipsis that counts toward `max_length`."""
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def _build_line(prefix: str, text: str, style: str = "") -> Line:
    return Text(prefix), Text(escape_control_characters(text), style)


def _build_section(lines: Sequence[Line]) -> list[Line]:
    return [_build_line("", ""), *lines] if lines else []


def render_lines(lines: Sequence[Line], stream: TextIO) -> str:
    """Render `lines` for `stream`. Only a terminal gets line wrapping, so that a log file can be searched with grep."""
    console = Console(file=stream, force_terminal=stream.isatty(), highlight=False)
    with console.capture() as capture:
        for prefix, text in lines:
            rows = text.wrap(console, max(20, console.width - prefix.cell_len)) if stream.isatty() else [text]
            for index, row in enumerate(rows):
                row.rstrip()
                console.print(Text.assemble(" " * prefix.cell_len if index else prefix, row), soft_wrap=True)
    return capture.get()
