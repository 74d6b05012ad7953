"""`rankrun watch -- COMMAND`: monitors a job that another launcher starts."""

import argparse
import sys

from rankrun.cli.flags import RANKRUN_FLAGS, get_environment_default
from rankrun.cli.language import add_language_flag
from rankrun.cli.run import check_working_directory
from rankrun.model.spec import MonitorConfig, UsageError

_FLAG_NAMES = ("report", "stall-notice", "hang-timeout")


def main(argv: list[str]) -> int:
    parser = _build_parser()
    options = parser.parse_args(argv)
    command = options.command[options.command[:1] == ["--"] :]
    try:
        check_working_directory()
        if not command:
            raise UsageError("missing COMMAND; for example: rankrun watch -- accelerate launch train.py")
    except UsageError as error:
        parser.error(str(error))
    config = MonitorConfig(
        command=("rankrun", *sys.argv[1:]),
        script=command[0],
        arguments=tuple(command[1:]),
        no_python=True,
        report_path=options.report,
        stall_notice_seconds=options.stall_notice,
        hang_timeout_seconds=options.hang_timeout or None,
        lang=options.lang,
    )
    from rankrun.process.entry_point import run_and_exit
    from rankrun.watch.watcher import watch_command

    run_and_exit(watch_command(config))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankrun watch",
        usage="rankrun watch [flags] -- COMMAND...",
        description="Diagnose crashes and hangs in a job whose workers another launcher starts.",
    )
    for flag in (flag for flag in RANKRUN_FLAGS if flag.name in _FLAG_NAMES):
        _, default = get_environment_default(flag) or ("", flag.default)
        parser.add_argument(*flag.spellings, type=flag.parse, metavar=flag.metavar, default=default, help=flag.help)
    add_language_flag(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
