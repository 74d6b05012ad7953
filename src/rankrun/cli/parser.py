"""Parses the command line as torchrun does, but never interprets the script's own arguments."""

import argparse
import difflib
import re
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from rankrun import __version__
from rankrun.cli.flags import (
    LEGACY_FLAGS,
    PRINT_COMPLETION_FLAG,
    RANKRUN_FLAGS,
    TORCHRUN_2_14_FLAGS,
    TORCHRUN_2_16_FLAGS,
    TORCHRUN_FLAGS,
    Flag,
    get_environment_default,
    parse_boolean,
)
from rankrun.cli.language import add_language_flag

_EPILOG = """other commands:
  rankrun explain [PATH...]   diagnose log files, or show the last run's diagnosis
  rankrun check [flags]       run pre-launch checks on this node or on all nodes
  rankrun watch -- COMMAND    diagnose a job that another launcher starts
  rankrun ps [RUN]            show the state of each rank of your running jobs
  rankrun causes [ID]         list the catalog of root causes
  rankrun env                 print environment variables for a single-rank run

Every flag can also be spelled with underscores. Defaults come from the
environment variables PET_<FLAG> (torchrun) and RANKRUN_<FLAG> (rankrun)."""
_BUILT_IN_FLAGS = (Flag("lang", "", "en|zh"), Flag("version", ""))


class LaunchParser(argparse.ArgumentParser):
    def __init__(self, legacy: bool = False) -> None:
        super().__init__(
            prog="rankrun",
            usage="rankrun [flags] SCRIPT [script arguments]",
            description="Launch a distributed PyTorch job like torchrun, and diagnose crashes and hangs.",
            epilog=_EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self._legacy_flags = LEGACY_FLAGS if legacy else ()
        self._flags = (*TORCHRUN_FLAGS, *TORCHRUN_2_14_FLAGS, *TORCHRUN_2_16_FLAGS, *self._legacy_flags, *RANKRUN_FLAGS)
        torchrun_group = self.add_argument_group("torchrun flags")
        rankrun_group = self.add_argument_group("rankrun flags")
        for flag in self._flags:
            group = rankrun_group if flag in RANKRUN_FLAGS else torchrun_group
            names = [*filter(None, [flag.short_name]), f"--{flag.name}"]
            if flag.metavar is None:
                group.add_argument(*names, action="store_true", default=None, help=flag.help)
            else:
                suffix = f" (default: {flag.default})" if flag.default and len(flag.default) < 10 else ""
                group.add_argument(*names, type=flag.parse, metavar=flag.metavar, help=flag.help + suffix)
        flag = PRINT_COMPLETION_FLAG
        torchrun_group.add_argument(f"--{flag.name}", metavar=flag.metavar, help=flag.help)
        add_language_flag(rankrun_group)
        self.add_argument("--version", action="version", version=f"rankrun {__version__}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"rankrun: error: {message}\nSee rankrun --help.\n")

    def parse_command_line(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse `argv` into one attribute per flag, and three more.

        These are `script` (None if missing), its `arguments`, and `given`: the names of the flags that the command line
        or an environment variable set.
        """
        launcher_argv, script_argv = self._split_argv(list(argv))
        options = self.parse_args(launcher_argv)
        if options.print_completion is not None:
            self._print_completion(options.print_completion)
        options.script, options.arguments = script_argv[0] if script_argv else None, script_argv[1:]
        options.specified_flags = set()
        for flag in self._flags:
            if getattr(options, flag.dest) is not None or get_environment_default(flag):
                options.specified_flags.add(flag.name)
            if getattr(options, flag.dest) is None:
                setattr(options, flag.dest, self._parse_default(flag))
        return options

    def _print_completion(self, shell: str) -> NoReturn:
        try:
            shtab = import_module("shtab")
        except ImportError:
            self.exit(1, "rankrun: --print-completion requires the shtab package: pip install shtab\n")
        if shell not in shtab.SUPPORTED_SHELLS:
            self.error(f"--print-completion: expected {' or '.join(shtab.SUPPORTED_SHELLS)}, not {shell!r}")
        vars(self.add_argument("script", nargs="*"))["complete"] = shtab.FILE
        print(shtab.complete(self, shell=shell))
        self.exit()

    def _parse_default(self, flag: Flag) -> object:
        variable, text = get_environment_default(flag) or ("", flag.default)
        try:
            if flag.metavar is None:
                return parse_boolean(text or "")
            return None if text is None else flag.parse(text)
        except argparse.ArgumentTypeError as error:
            self.error(f"{variable}: {error}")

    def _split_argv(self, argv: list[str]) -> tuple[list[str], list[str]]:
        """Return the launcher's flags with abbreviations expanded, and the script with its arguments.

        Given the whole command line, argparse would also match the script's arguments against the launcher's flags.
        """
        launcher_argv: list[str] = []
        while argv and argv[0].startswith("-") and argv[0] != "-":
            argument = argv.pop(0)
            if argument == "--":
                return launcher_argv, argv
            if argument.startswith("--"):
                name, equals, value = argument.partition("=")
                flag = self._resolve_flag(name)
                if flag.metavar and not equals and argv and (flag.metavar == "FLAG" or not argv[0].startswith("--")):
                    equals, value = "=", argv.pop(0)
                launcher_argv.append(f"--{flag.name}{equals}{value}")
            else:
                launcher_argv += [argument, argv.pop(0)] if argv and re.fullmatch(r"-m*[rt]", argument) else [argument]
        if argv[1:2] == ["--"]:
            del argv[1]
        return launcher_argv, argv

    def _resolve_flag(self, name: str) -> Flag:
        """Return the flag that `name` spells or abbreviates.

        torchrun's flags take precedence, oldest first, so that every abbreviation that it accepts keeps its meaning.
        """
        tiers = (
            (*TORCHRUN_FLAGS, *self._legacy_flags, Flag("help", "")),
            TORCHRUN_2_14_FLAGS,
            (PRINT_COMPLETION_FLAG, *TORCHRUN_2_16_FLAGS),
            (*RANKRUN_FLAGS, *_BUILT_IN_FLAGS),
        )
        flags_by_spelling = {spelling: flag for tier in tiers for flag in tier for spelling in flag.spellings}
        if name in flags_by_spelling:
            return flags_by_spelling[name]
        for tier in tiers:
            matches = [flag for flag in tier if any(spelling.startswith(name) for spelling in flag.spellings)]
            if len(matches) > 1:
                self.error(f"{name} is ambiguous: it could be {' or '.join(f'--{flag.name}' for flag in matches)}")
            if matches:
                return matches[0]
        if name in LEGACY_FLAGS[0].spellings:
            self.error(f"{name} applies only to python -m rankrun.launch; rankrun always sets LOCAL_RANK")
        suggestions = difflib.get_close_matches(name, flags_by_spelling, 1, 0.75)
        hint = f"did you mean {suggestions[0]}?" if suggestions else "script arguments must follow the script name"
        return self.error(f"unknown flag {name}; {hint}")
