"""Decides whether the fork server may import `torch._dynamo` before the script runs.

DDP and every optimizer import it on first use, which takes about as long as importing torch. It reads hundreds of
environment variables at import, and by then any line of the project may have set one.
"""

import ast
import re

from rankrun.script_analysis.libraries import KNOWN
from rankrun.script_analysis.project import AnalysisError, Project

_DYNAMO_USER = re.compile(r"\b(optim|DistributedDataParallel|fsdp|_dynamo|\w*Trainer|Accelerator)\b")
_OPAQUE_FUNCTIONS = frozenset(
    "__import__ exec eval exec_module import_module instantiate load_module putenv run_module run_path unsetenv".split()
)
"""These run code that the analysis cannot see, or set a variable without `os.environ`."""
_READ_ONLY_METHODS = frozenset("get copy items keys values".split())


def find_forbidden_variables(project: Project, replayed_nodes: set[ast.AST]) -> list[str]:
    """Return the variables that the import must not read: those that the project sets outside `replayed_nodes`.

    Raises AnalysisError if the list could be incomplete, or if the project does not need `torch._dynamo`.
    """
    uses_dynamo, variables = False, set()
    for module, nodes, libraries in project.walk_modules():
        if unknown_libraries := libraries - KNOWN:
            raise AnalysisError(f"{module.name} imports the unknown library {min(unknown_libraries)}")
        uses_dynamo = uses_dynamo or any(_DYNAMO_USER.search(name) for name in map(_get_identifier, nodes) if name)
        variables |= _find_modified_variables([node for node in nodes if node not in replayed_nodes])
    if not uses_dynamo:
        raise AnalysisError("the project uses nothing that imports it")
    return sorted(variables)


def _get_identifier(node: ast.AST) -> str:
    match node:
        case ast.Attribute(attr=name) | ast.Name(name) | ast.alias(name) | ast.ImportFrom(str(name)):
            return name
    return ""


def _find_modified_variables(nodes: list[ast.AST]) -> set[str]:
    """Return the variables that `nodes` set or delete. Raises AnalysisError unless all have constant names."""
    variables = set()
    unresolved_uses = {node for node in nodes if _get_identifier(node) in ("environ", "environb")}
    for node in nodes:
        match node:
            case ast.Call(ast.Name(name)) if name in _OPAQUE_FUNCTIONS:
                raise AnalysisError(f"the project calls {name}")
            case ast.Call(ast.Attribute(attr=name)) if name in _OPAQUE_FUNCTIONS - {"eval"}:
                raise AnalysisError(f"the project calls {name}")
            case ast.Subscript(owner, ast.Constant(str(name)), ast.Store() | ast.Del()) | ast.Call(
                ast.Attribute(owner, "setdefault" | "pop"), [ast.Constant(str(name)), *_]
            ) if owner in unresolved_uses:
                variables.add(name)
                unresolved_uses.discard(owner)
            case ast.Subscript(owner, _, ast.Load()) | ast.Compare(_, [ast.In() | ast.NotIn()], [owner]):
                unresolved_uses.discard(owner)
            case ast.Attribute(owner, method) if method in _READ_ONLY_METHODS:
                unresolved_uses.discard(owner)
            case ast.alias(asname=None):
                unresolved_uses.discard(node)
    if unresolved_uses:
        raise AnalysisError("the project may set an environment variable whose name is not a constant")
    return variables
