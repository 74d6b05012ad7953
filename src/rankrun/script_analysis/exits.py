"""Finds the `raise SystemExit` statement that ended a worker. Unlike `sys.exit`, it cannot be hooked at run time."""

import ast
import logging

from rankrun.model.exceptions import Frame
from rankrun.script_analysis.project import AnalysisError, Project
from rankrun.utils.errors import log_and_suppress

logger = logging.getLogger(__name__)


def find_raised_exit(script: str, as_module: bool, exit_code: int, output_tail: str) -> Frame | None:
    """Return the only statement in the project that matches `exit_code` and `output_tail`, or None if ambiguous."""
    frames_by_match: dict[bool | None, list[Frame]] = {True: [], None: [], False: []}
    with log_and_suppress(logger, f"search {script} for raise SystemExit", AnalysisError):
        for module, nodes, _ in Project(script, as_module).walk_modules():
            for node in nodes:
                match node:
                    case ast.Raise(ast.Call(ast.Name("SystemExit"), [argument])):
                        frame = Frame(module.path or "", node.lineno)
                        frames_by_match[_matches_exit(argument, exit_code, output_tail)].append(frame)
    frames = frames_by_match[True] or frames_by_match[None]
    return frames[0] if len(frames) == 1 else None


def _matches_exit(argument: ast.expr, exit_code: int, output_tail: str) -> bool | None:
    """Return whether `SystemExit(argument)` produces this result, or None if `argument` is not a literal."""
    match argument:
        case ast.Constant(str(text)):
            return exit_code == 1 and text in output_tail
        case ast.Constant(value):
            return value == exit_code
        case ast.JoinedStr(parts):
            return exit_code == 1 and all(_matches_exit(part, exit_code, output_tail) is not False for part in parts)
    return None
