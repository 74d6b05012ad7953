"""`rankrun ps`: requests an overview from each of this user's agents, and prints the state of their workers."""

import argparse
import logging
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
from msgspec.structs import replace

from rankrun.cli.language import add_language_flag
from rankrun.host import gpus, sockets
from rankrun.model.diagnoses import Language, Message
from rankrun.model.overview import GpuUsage, JobOverview
from rankrun.model.spec import STDOUT
from rankrun.monitor.api import AgentApi
from rankrun.rpc.codec import DECODE_ERRORS, decode_envelope, decode_result
from rankrun.rpc.protocol import RpcError, bind

_RESPONSE_TIMEOUT_SECONDS = 6.0
_GPU_QUERY_TIMEOUT_SECONDS = 0.7
_REFRESH_INTERVAL_SECONDS = 2.0
_MAX_CONCURRENT_REQUEST_COUNT = 32
_NON_TERMINAL_WIDTH = 10_000

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    options = _build_parser().parse_args(argv)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    jobs, errors = _collect_overviews(options.run, options.lang)
    try:
        if options.json:
            with open(STDOUT, "wb", closefd=False) as stdout:  # UTF-8 in any locale
                stdout.write(msgspec.json.format(msgspec.json.encode({"jobs": jobs})) + b"\n")
        elif jobs or not errors:
            _print_overviews(jobs, options)
    except OSError as error:
        errors.append(Message("ps_cannot_write", {"reason": error.strerror or ""}))
    if errors:
        from rankrun.causes.formatting import format_message
        from rankrun.report.terminal import escape_control_characters

        for message in errors:
            text = format_message(message.key, options.lang, **message.arguments)
            print(f"rankrun ps: {escape_control_characters(text)}", file=sys.stderr)
    return int(bool(errors))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rankrun ps", description="Show the current state of each rank of your jobs.")
    parser.add_argument("run", nargs="?", default="", metavar="RUN", help="show only runs whose id contains RUN")
    parser.add_argument("--stacks", action="store_true", help="add every thread's full stack")
    output_mode = parser.add_mutually_exclusive_group()
    output_mode.add_argument("-w", "--watch", action="store_true", help="refresh until Ctrl-C")
    output_mode.add_argument("--json", action="store_true", help="print JSON, with full stacks")
    add_language_flag(parser)
    return parser


def _print_overviews(jobs: list[JobOverview], options: argparse.Namespace) -> None:
    from rich.console import Console

    from rankrun.report.overview import render_overview

    encoding = getattr(sys.stdout, "encoding", None)
    with open(STDOUT, "w", encoding=encoding, errors="backslashreplace", closefd=False) as stdout:
        console = Console(file=stdout, highlight=False, width=None if stdout.isatty() else _NON_TERMINAL_WIDTH)
        while True:
            with console:  # a single write, so that the screen does not flicker
                if options.watch:
                    console.clear()
                console.print(render_overview(jobs, options.lang, options.stacks))
            if not options.watch:
                return
            time.sleep(_REFRESH_INTERVAL_SECONDS)
            jobs, _ = _collect_overviews(options.run, options.lang)


def _collect_overviews(run_filter: str, lang: Language) -> tuple[list[JobOverview], list[Message]]:
    """Return the overviews of the runs whose id contains `run_filter`, with GPU usage added, and the errors."""
    run_ids = [run_id for run_id in sockets.list_running_run_ids() if run_filter in run_id]
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUEST_COUNT) as pool:
        gpu_query = pool.submit(gpus.read_usage_by_pid, _GPU_QUERY_TIMEOUT_SECONDS) if run_ids else None
        results = list(filter(None, pool.map(partial(_request_overview, lang=lang), run_ids)))
    if run_filter and not results:
        return [], [Message("ps_no_such", {"run": run_filter})]
    gpu_processes = gpu_query.result() if gpu_query else {}
    gpu_usage = {pid: tuple(GpuUsage(*process) for process in processes) for pid, processes in gpu_processes.items()}
    jobs = [
        replace(job, ranks=tuple(replace(worker, gpus=gpu_usage.get(worker.pid, ())) for worker in job.ranks))
        for job in results
        if isinstance(job, JobOverview)
    ]
    return jobs, [result for result in results if isinstance(result, Message)]


def _request_overview(run_id: str, lang: Language) -> JobOverview | Message | None:
    """Return the overview or an error message; None if the job has just ended, or belongs to another user.

    This uses a blocking socket instead of `rpc.Connection`, because importing asyncio would slow the command's start.
    """
    call = bind(AgentApi.get_overview, lang)
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as reader:
        connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        try:
            connection.connect(sockets.get_monitor_address(run_id))
            if sockets.get_peer_pid(connection) is None:
                return None
            connection.sendall(msgspec.json.encode(call.to_message(0)) + b"\n", socket.MSG_NOSIGNAL)
            return decode_result(call, decode_envelope(reader.readline()))
        except (TimeoutError, BlockingIOError):
            return Message("ps_no_response", {"run": run_id})
        except (ConnectionResetError, BrokenPipeError, RpcError, *DECODE_ERRORS) as error:
            logger.debug("No valid response from the agent of %s: %r", run_id, error)
            return Message("ps_other_version", {"run": run_id}) if run_id in sockets.list_running_run_ids() else None
        except OSError as error:
            logger.debug("Failed to connect to the agent of %s: %r", run_id, error)
            return None
