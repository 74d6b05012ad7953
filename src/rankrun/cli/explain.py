"""`rankrun explain`: diagnoses saved logs, or prints the report of a recorded run."""

import argparse
import io
import logging
import os
import signal
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rankrun.causes.formatting import describe_diagnosis, format_message
from rankrun.cli.language import add_language_flag
from rankrun.diagnosis.logs.analysis import diagnose_logs
from rankrun.logs.decoding import BinaryFileError, read_chunks
from rankrun.logs.discovery import find_log_files, infer_writer
from rankrun.logs.events import ParsedLog
from rankrun.logs.reader import read_log
from rankrun.model.diagnoses import Language
from rankrun.model.report import Notice, Report
from rankrun.report import json
from rankrun.report.excerpts import LogSources, extract_log_excerpts, extract_tail_excerpts
from rankrun.runs import directory
from rankrun.utils.exit_codes import convert_signal_to_exit_code

logger = logging.getLogger(__name__)

_STDIN_PATH = Path("-")
_MIN_PROGRESS_BAR_BYTES = 100 << 20


class _CommandError(Exception):
    """An input or output error. Its text is a localized one-line message for the user."""


def main(argv: list[str]) -> int:
    options = _build_parser().parse_intermixed_args(argv)
    language, html_path = options.lang, options.html
    try:
        if html_path:
            _validate_html_path(html_path, language)
        elif sys.stdout is None:
            raise _CommandError(format_message("explain_no_stdout", language))
        paths = _resolve_input_paths(options.paths, language)
        run_directory = paths[0] if len(paths) == 1 and directory.is_run_directory(paths[0]) else None
        sources = LogSources(buffer_pipes=bool(html_path))
        if run_directory:
            report = directory.read_report(run_directory, language)
        else:
            report = _build_report(_read_logs(paths, sources, language), language)
        if html_path:
            _write_html(html_path, report, run_directory, sources, language)
        if sys.stdout:
            _print_report(report, options.json, language)
    except (_CommandError, directory.UnreadableRunError) as error:
        _print_error(str(error))
        return 2
    except KeyboardInterrupt:
        return convert_signal_to_exit_code(signal.SIGINT)
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rankrun explain", description="Find the root cause in a job's logs.")
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="the logs of one job: files, gzip files, directories, or - for standard input (default: the last run)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a self-contained HTML file")
    add_language_flag(parser)
    return parser


def _resolve_input_paths(paths: Sequence[Path], language: Language) -> Sequence[Path]:
    """Return `paths`. If it is empty, default to standard input if that has data, or else to the last run."""
    if paths or _has_stdin_data():
        return paths or [_STDIN_PATH]
    if (run_directory := directory.find_last_run()) is None:
        raise _CommandError(format_message("explain_no_run", language))
    logger.info("No path given; using the last run, %s", run_directory)
    return [run_directory]


def _has_stdin_data() -> bool:
    if sys.stdin is None or sys.stdin.isatty():
        return False
    return isinstance(sys.stdin.buffer, io.BufferedReader) and bool(sys.stdin.buffer.peek(1))


def _read_logs(paths: Sequence[Path], sources: LogSources, language: Language) -> list[ParsedLog]:
    """Parse the files at `paths`. Empty or binary files are an error only if all are: a rank may print nothing."""
    files = list(dict.fromkeys(file for path in paths for file in _expand_path(path, language)))
    total_bytes = sum(os.path.getsize(file) for file in files if os.path.isfile(file))
    logs, skip_reasons = [], []
    with _show_progress_bar(total_bytes, language) as on_read:
        for file in files:
            name = format_message("explain_stdin", language) if file == _STDIN_PATH else str(file)
            try:
                log = _read_log_file(file, name, sources, on_read)
            except BinaryFileError:
                logger.info("Skipping binary file %s", name)
                skip_reasons.append(format_message("explain_binary", language, path=name))
            except FileNotFoundError:
                raise _CommandError(format_message("explain_missing", language, path=name)) from None
            except (OSError, EOFError, zlib.error) as error:
                reason = getattr(error, "strerror", None) or str(error)
                raise _CommandError(format_message("explain_unreadable", language, path=name, reason=reason)) from None
            else:
                logs.append(log)
                if not log.last_lines:
                    skip_reasons.append(format_message("explain_empty", language, path=name))
    if len(skip_reasons) == len(files):
        raise _CommandError(skip_reasons[0])
    return logs


def _expand_path(path: Path, language: Language) -> list[Path]:
    files = find_log_files(path) if path != _STDIN_PATH and os.path.isdir(path) else [path]
    if not files:
        raise _CommandError(format_message("explain_no_logs", language, path=str(path)))
    return files


def _read_log_file(path: Path, name: str, sources: LogSources, on_read: Callable[[int], object]) -> ParsedLog:
    if path == _STDIN_PATH and sys.stdin and isinstance(sys.stdin.buffer, io.BufferedReader):
        return read_log(
            name, sources.register_log(name, None, read_chunks(sys.stdin.buffer, on_read)), infer_writer(path)
        )
    with path.open("rb") as file:
        chunks = sources.register_log(name, path if path.is_file() else None, read_chunks(file, on_read))
        return read_log(name, chunks, infer_writer(path))


@contextmanager
def _show_progress_bar(total_bytes: int, language: Language) -> Iterator[Callable[[int], object]]:
    """Yield a callback that advances the bar by a byte count. The bar is shown only for large input on a terminal."""
    if total_bytes < _MIN_PROGRESS_BAR_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield lambda byte_count: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(format_message("explain_reading", language), total=total_bytes)
        yield partial(progress.advance, task)


def _build_report(logs: list[ParsedLog], language: Language) -> Report:
    outcome, diagnosis, footer = diagnose_logs(logs)
    cause = describe_diagnosis(diagnosis, language) if diagnosis else None
    notices = (Notice(0, format_message(footer.key, language, **footer.arguments)),) if footer else ()
    return Report(outcome=outcome, cause=cause, notices=notices)


def _print_report(report: Report, as_json: bool, language: Language) -> None:
    # Exit silently, like other Unix commands, when a reader such as `head` closes the pipe.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # Bypass the buffer of sys.stdout: after a write error, flushing it at interpreter exit would fail again.
    with (
        _convert_write_errors(format_message("explain_stdout", language), language),
        open(sys.stdout.fileno(), "wb", closefd=False) as output,
    ):
        if as_json:
            output.write(json.render_report(report))
        else:
            from rankrun.report import terminal

            text = terminal.render_report(report, language, sys.stdout)
            output.write(text.encode(sys.stdout.encoding, "backslashreplace"))


def _validate_html_path(path: Path, language: Language) -> None:
    """Reject `-` and non-empty non-HTML files, so that `--html train.log` (FILE omitted) cannot overwrite the log."""
    has_content = os.path.isfile(path) and os.path.getsize(path)
    if path == _STDIN_PATH or (has_content and path.suffix.lower() not in (".html", ".htm")):
        raise _CommandError(format_message("explain_refuses_overwrite", language, path=str(path)))


def _write_html(
    path: Path, report: Report, run_directory: Path | None, sources: LogSources, language: Language
) -> None:
    from rankrun.report.page import render_page

    if run_directory:
        excerpts = extract_tail_excerpts(report.cause, partial(directory.get_tail_path, run_directory))
    else:
        excerpts = extract_log_excerpts(report.cause, sources)
    memory = directory.read_memory(run_directory) if run_directory else None
    html = render_page(report, language, excerpts, memory, sources.names)
    with _convert_write_errors(str(path), language):
        path.write_bytes(html)


@contextmanager
def _convert_write_errors(output_name: str, language: Language) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
        raise _CommandError(format_message("explain_unwritable", language, path=output_name, reason=reason)) from None


def _print_error(text: str) -> None:
    from rankrun.report import terminal

    if sys.stderr:
        print(f"rankrun explain: {terminal.escape_control_characters(text)}", file=sys.stderr)
