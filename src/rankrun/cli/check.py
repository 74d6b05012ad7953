"""`rankrun check [launch flags] [--json]`."""

import argparse
import asyncio
import math
import signal
import socket
import sys

from rankrun.causes.formatting import format_message
from rankrun.check.follower import run_cluster_checks
from rankrun.check.local_checks import run_local_checks
from rankrun.check.service_client import CheckServiceClient
from rankrun.cli.parser import LaunchParser
from rankrun.cli.run import build_job_spec
from rankrun.model.checks import CheckConfig, CheckResult
from rankrun.model.spec import UsageError
from rankrun.process.manager import ProcessManager
from rankrun.report.checks import render_json, render_table, show_spinner

_MAX_TIMEOUT_SECONDS = 86400
_EXAMPLES = """examples:
  rankrun check
  rankrun check --nproc-per-node 8 train.py
  rankrun check --nnodes 4 --rdzv-backend c10d --rdzv-endpoint node0:29400      on every node

Accepts the launch flags (see rankrun --help). The exit code is 1 if a check fails."""


def main(argv: list[str]) -> int:
    check_options, launch_argv = _build_parser().parse_known_args(argv)
    launch_parser = LaunchParser()
    launch_options = launch_parser.parse_command_line(launch_argv)
    launch_options.script = launch_options.script or ""
    try:
        spec = build_job_spec(launch_options)
    except UsageError as error:
        launch_parser.error(str(error))
    config = CheckConfig(
        spec,
        nproc_per_node=spec.nproc_per_node if "nproc-per-node" in launch_options.specified_flags else None,
        force_gloo=spec.backend == "gloo",
        timeout_seconds=check_options.deadline,
        join_timeout_seconds=check_options.wait,
    )
    is_multi_node = spec.rendezvous.max_nodes > 1
    key = "check_working_with_nodes" if is_multi_node else "check_working"
    timeouts = {"deadline": f"{config.timeout_seconds:g}", "wait": f"{config.join_timeout_seconds:g}"}
    with show_spinner(format_message(key, spec.lang, **timeouts)):
        results = asyncio.run(_run_checks(config))
    if stdout := sys.stdout:
        if check_options.json:
            output = render_json(results, spec.lang).encode("utf-8", "replace")
        else:
            hostname = socket.gethostname() if is_multi_node else None
            output = render_table(results, spec.lang, stdout, hostname).encode(stdout.encoding, "replace")
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        stdout.buffer.write(output)
    return int(any(result.status == "failed" for result in results))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankrun check",
        usage="rankrun check [--json] [launch flags] [SCRIPT]",
        description="Test this node, or all the nodes of a multi-node job, before a launch.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help='print {"checks": [{"name", "status", ...}]}')
    for flag, default, subject in (("--deadline", 30, "each check"), ("--wait", 60, "the other nodes to join")):
        help_text = f"timeout for {subject} (default: {default})"
        parser.add_argument(flag, type=_parse_timeout, default=default, metavar="SECONDS", help=help_text)
    return parser


async def _run_checks(config: CheckConfig) -> list[CheckResult]:
    process_manager = ProcessManager()
    try:
        service = CheckServiceClient(process_manager, config.timeout_seconds)
        pending_report = asyncio.create_task(run_local_checks(config, service))
        cluster_results = await run_cluster_checks(config, service, pending_report)
        return [*(await pending_report).results, *cluster_results]
    finally:
        await process_manager.close()


def _parse_timeout(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MAX_TIMEOUT_SECONDS:
        raise argparse.ArgumentTypeError(f"expected seconds above 0 and at most {_MAX_TIMEOUT_SECONDS}, not {text!r}")
    return seconds
