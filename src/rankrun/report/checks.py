"""Renders the results of `rankrun check` as a table or as JSON."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from rankrun.causes.formatting import format_message
from rankrun.model.checks import CheckResult
from rankrun.model.diagnoses import Language
from rankrun.report.json import redact_record
from rankrun.report.terminal import Line, escape_control_characters, render_lines

_STATUS_STYLES = {"passed": "green", "warned": "bold yellow", "failed": "bold red", "skipped": "dim"}


def show_spinner(text: str) -> AbstractContextManager[object]:
    """Show `text` with a spinner on stderr, if that is a terminal, and erase it when the context exits."""
    if not (sys.stderr and sys.stderr.isatty()):
        return nullcontext()
    return Console(stderr=True).status(Text(text), spinner="line", refresh_per_second=4)


def render_table(results: Sequence[CheckResult], lang: Language, stream: TextIO, hostname: str | None) -> str:
    """`hostname` prefixes the totals, to distinguish the tables that srun or mpirun writes to one terminal."""
    labels = {status: format_message(f"check_{status}", lang) for status in _STATUS_STYLES}
    status_width = max(map(cell_len, labels.values())) + 2
    name_width = max(cell_len(escape_control_characters(result.name)) for result in results) + 2
    lines: list[Line] = []
    for result in results:
        row = redact_record(_build_row(result, lang))
        margin = Text.assemble(
            (set_cell_size(labels[result.status], status_width), _STATUS_STYLES[result.status]),
            set_cell_size(escape_control_characters(result.name), name_width),
        )
        summary = f"{result.node}: {row['summary']}" if result.node else row["summary"]
        lines.append((margin, Text(escape_control_characters(summary), "dim" if result.status == "skipped" else "")))
        if row["fix"]:
            fix_margin = Text.assemble(" " * margin.cell_len, (format_message("fix", lang), "bold green"))
            lines.append((fix_margin, Text(escape_control_characters(row["fix"]))))
    counts: Counter[str] = Counter(result.status for result in results)
    totals = format_message("check_total", lang, **{status: counts[status] for status in _STATUS_STYLES})
    footer = escape_control_characters(f"{hostname}: {totals}") if hostname else totals
    return render_lines([*lines, (Text(), Text()), (Text(), Text(footer, "bold"))], stream)


def render_json(results: Sequence[CheckResult], lang: Language) -> str:
    rows = redact_record([_build_row(result, lang) for result in results])
    return json.dumps({"checks": rows}, indent=2, ensure_ascii=False) + "\n"


def _build_row(result: CheckResult, lang: Language) -> dict[str, object]:
    key = f"check_{result.case}"
    arguments = dict(result.arguments)
    if connect_failure := arguments.get("trouble"):
        arguments["reason"] = format_message(f"check_trouble_{connect_failure}", lang)
    return {
        "name": result.name,
        "status": result.status,
        "case": result.case,
        "node": result.node,
        "summary": format_message(key, lang, **arguments),
        "fix": format_message(f"{key}_fix", lang, **arguments) if result.status in ("warned", "failed") else None,
        "facts": result.arguments,
    }
