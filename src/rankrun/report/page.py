"""Renders the report as a self-contained HTML page."""

import base64
import hashlib
import shlex
import time
from collections.abc import Sequence
from functools import partial
from importlib.resources import files

import jinja2
import msgspec
from markupsafe import Markup

from rankrun import __version__
from rankrun.causes.formatting import format_message, format_ranks
from rankrun.model.diagnoses import Language
from rankrun.model.report import MemoryRecord, Report
from rankrun.report.excerpts import Excerpt
from rankrun.report.json import redact_record
from rankrun.report.page_memory import build_memory_chart
from rankrun.report.page_timeline import TimeAxis, build_timelines, get_last_event_time
from rankrun.report.page_waits import build_rank_grid, build_wait_edges
from rankrun.report.terminal import escape_control_characters, format_localized_duration, shorten_path
from rankrun.utils.exit_codes import convert_exit_code_to_signal
from rankrun.utils.formatting import format_size
from rankrun.utils.redaction import redact_text


def render_page(
    report: Report,
    lang: Language,
    excerpts: Sequence[Excerpt] = (),
    memory: MemoryRecord | None = None,
    log_names: Sequence[str] = (),
) -> bytes:
    """Return the page as UTF-8. `log_names` lists the analyzed log files of a job that rankrun did not launch."""
    report = msgspec.convert(redact_record(report), Report)
    end_time = max([get_last_event_time(report), *(sample.time for sample in (memory.samples if memory else ()))])
    style = files("rankrun.report").joinpath("templates/page.css").read_text("utf-8")
    environment = _create_environment(lang, report.run.working_directory if report.run else None)
    page = environment.get_template("page.html").render(
        report=report,
        cause=report.cause,
        timelines=build_timelines(report, end_time),
        run_axis=TimeAxis(report.attempts[0].start_time, end_time) if report.attempts else None,
        wait_edges=build_wait_edges(report.cause) if report.cause else [],
        rank_grid=build_rank_grid(report.cause) if report.cause else [],
        memory_chart=build_memory_chart(memory, report),
        excerpts=excerpts,
        log_names=log_names,
        lang=lang,
        version=__version__,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )
    return page.encode()


def _create_environment(lang: Language, working_directory: str | None) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rankrun.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,  # mypy does not check templates, so a misspelled name must raise
        finalize=_escape_value,
        lstrip_blocks=True,
    )
    environment.globals["message"] = lambda key, **arguments: format_message(key, lang, **arguments)
    environment.filters.update(
        ranks=partial(format_ranks, lang=lang),
        duration=partial(format_localized_duration, lang=lang),
        size=format_size,
        exit_code=partial(_format_exit_code, lang=lang),
        utc=lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds)),
        command=lambda argv: shlex.join(argv).replace("'***'", "***"),
        shorten_path=partial(shorten_path, directory=working_directory),
        redact=redact_text,
    )
    return environment


def _escape_value(value: object) -> object:
    """Escape control characters and bidirectional overrides, which HTML escaping leaves unchanged."""
    return escape_control_characters(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _format_exit_code(exit_code: int, lang: Language) -> str:
    if exit_code >= 0:
        return format_message("page_exit", lang, exit_code=exit_code)
    known_signal = convert_exit_code_to_signal(exit_code)
    return known_signal.name if known_signal else format_message("page_signal", lang, number=-exit_code)
