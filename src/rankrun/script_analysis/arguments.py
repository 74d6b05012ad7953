"""Detects which spelling of the legacy launcher's local rank flag a script accepts."""

import ast
import logging

from rankrun.script_analysis.project import AnalysisError, Project
from rankrun.utils.errors import log_and_suppress

_HYPHEN_FLAG = "--local-rank"
_UNDERSCORE_FLAG = "--local_rank"

logger = logging.getLogger(__name__)


def detect_local_rank_flag(script: str, as_module: bool) -> str:
    """Return the spelling that the script uses, or else its project modules. The default is torch's own."""
    with log_and_suppress(logger, f"search {script} for its local rank flag", AnalysisError):
        for _, nodes, _ in Project(script, as_module).walk_modules():
            constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
            names = {node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "") for node in nodes}
            if _HYPHEN_FLAG in constants:
                return _HYPHEN_FLAG
            # HfArgumentParser and absl derive the flag from an identifier, and keep its underscore.
            is_derived = "HfArgumentParser" in names or ("DEFINE_integer" in names and "local_rank" in constants)
            if is_derived or _UNDERSCORE_FLAG in constants:
                return _UNDERSCORE_FLAG
    return _HYPHEN_FLAG
