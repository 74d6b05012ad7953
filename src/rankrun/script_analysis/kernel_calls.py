"""Infers the call that launched a CUDA kernel from its failed assertion. The error is raised by a later call."""

import ast
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankrun.model.exceptions import Frame
from rankrun.script_analysis.project import AnalysisError, Module, Project
from rankrun.utils.errors import log_and_suppress
from rankrun.utils.source_paths import is_user_file

logger = logging.getLogger(__name__)


class _Kernel(NamedTuple):
    pattern: str
    """Matches the text of its assertions."""
    function_names: tuple[str, ...]
    module_names: tuple[str, ...] = ()
    """The `nn.Module` classes whose instances launch it."""


_KERNELS = (
    _Kernel("nll_loss|NLLLoss2d", ("cross_entropy", "nll_loss"), ("CrossEntropyLoss", "NLLLoss")),
    _Kernel(r"\bLoss\.cu.*(?:input|target)_val >= zero", ("binary_cross_entropy",), ("BCELoss",)),
    _Kernel("EmbeddingBag", ("embedding_bag",), ("EmbeddingBag",)),
    _Kernel("indexSelect|srcIndex < srcSelectDimSize", ("embedding", "index_select"), ("Embedding",)),
    _Kernel("vectorized_gather", ("embedding", "index_select", "gather", "take_along_dim"), ("Embedding",)),
    _Kernel(
        "ScatterGatherKernel",
        (
            *("gather", "take_along_dim", "one_hot", "embedding", "index_select"),
            *("scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
        ),
        ("Embedding",),
    ),
    _Kernel("MultinomialKernel|probability tensor contains", ("multinomial",)),
)
_DISTRIBUTED_MODULE_NAMES = ("dist", "distributed")
"""Their `gather` and `scatter` are collectives."""
_FUNCTION_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef)
_Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef


def find_kernel_call(assertion: str, frames: Sequence[Frame]) -> Frame | None:
    """Return the only call that can have launched the kernel of `assertion` before `frames` raised the error.

    The search covers the user's frames up to their current lines, their enclosing loops, and the functions of the
    same files that this code calls. Return None if it finds no such call, or several.
    """
    if not (kernel := next((kernel for kernel in _KERNELS if re.search(kernel.pattern, assertion)), None)):
        return None
    with log_and_suppress(logger, "search for the call that launched the kernel", AnalysisError):
        project, calls = Project("", as_module=False), set[Frame]()
        for frame in frames:
            if is_user_file(frame.file):
                calls.update(_find_calls(kernel, project.parse_module(Module("", frame.file)), frame))
        return calls.pop() if len(calls) == 1 else None
    return None


def _find_calls(kernel: _Kernel, tree: ast.Module, frame: Frame) -> Iterator[Frame]:
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTION_TYPES)]
    enclosing = [function for function in functions if _contains_line(function, frame.line)]
    scope: _Scope = max(enclosing, key=lambda function: function.lineno) if enclosing else tree
    statements = (node for node in _walk_scope(scope) if isinstance(node, ast.stmt))
    # A loop's later lines ran in its previous iteration, and a statement's arguments may be on its later lines.
    last_lines = (
        node.end_lineno or 0
        for node in statements
        if _contains_line(node, frame.line) and (isinstance(node, ast.For | ast.While) or not hasattr(node, "body"))
    )
    launching_names = {*kernel.function_names, *kernel.module_names, *_find_instance_names(kernel, tree)}
    pending, visited = [(scope, max(last_lines, default=frame.line))], {scope}
    while pending:
        scope, last_line = pending.pop()
        for node in _walk_scope(scope):
            if not isinstance(node, ast.Call) or node.lineno > last_line:
                continue
            name = _get_name(node.func)
            # `forward` is reached through a model's instance, whose name is unknown.
            callees = [function for function in functions if function.name in (name, "forward")]
            pending += [(callee, callee.end_lineno or 0) for callee in callees if callee not in visited]
            visited.update(callees)
            if name in launching_names and not _is_constructor(kernel, node) and not _is_collective(node):
                yield Frame(frame.file, node.lineno, getattr(scope, "name", "<module>"))


def _find_instance_names(kernel: _Kernel, tree: ast.Module) -> Iterator[str]:
    """Yield the variables and attributes that hold one of `kernel.module_names`, as in `criterion = NLLLoss()`."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value) | ast.keyword(target, value):
                while isinstance(value, ast.Call) and not _is_constructor(kernel, value):  # as in `.to(device)`
                    value = value.func.value if isinstance(value.func, ast.Attribute) else None
                name = _get_name(target) if isinstance(target, ast.expr) else target
                if name and isinstance(value, ast.Call):
                    yield name


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but skip nested functions, which run only when called."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _FUNCTION_TYPES):
            yield child
            yield from _walk_scope(child)


def _get_name(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Call(function):  # as in `NLLLoss()(output, target)`
            return _get_name(function)
    return ""


def _is_constructor(kernel: _Kernel, call: ast.Call) -> bool:
    return not isinstance(call.func, ast.Call) and _get_name(call.func) in kernel.module_names


def _is_collective(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and _get_name(call.func.value) in _DISTRIBUTED_MODULE_NAMES


def _contains_line(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
