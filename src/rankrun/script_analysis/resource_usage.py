"""Infers a script's GPU and DataLoader usage from its source. Usage that depends on configuration is ignored."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

_CPU_ARGUMENT = re.compile(r"gloo|\bmpi\b|cpu|no[-_]cuda|no[-_]gpu", re.IGNORECASE)
_WORKERS_ARGUMENT = re.compile(r"(?:^| )(?:--|[\w.]*\.)?(?:dataloader[-_])?(?:num[-_])?workers[ =]([0-9]{1,4})\b")
_GPU_PER_RANK_CLASSES = {("transformers", "Trainer"), ("transformers", "Seq2SeqTrainer"), ("accelerate", "Accelerator")}


class ResourceUsage(NamedTuple):
    uses_gpu_per_rank: bool = False
    """Whether each worker uses a separate GPU, of those visible to the agent, if there are any."""
    loader_worker_count: int = 0
    """The number of DataLoader processes per worker."""


def analyze_resource_usage(tree: ast.Module, arguments: Sequence[str]) -> ResourceUsage:
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    backends = [_get_backend_argument(call) for call in calls if _get_function_name(call.func) == "init_process_group"]
    imports = {(node.module, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    keyword_names = {keyword.arg for call in calls for keyword in call.keywords}
    if backends:
        uses_gpu_per_rank = all(_is_nccl(backend, nodes) for backend in backends)
    else:
        device_keywords = keyword_names & {"cpu", "use_cpu", "no_cuda", "ddp_backend", "backend"}
        uses_gpu_per_rank = bool(imports & _GPU_PER_RANK_CLASSES) and not device_keywords
    command_line = " ".join(arguments)
    worker_counts = [
        keyword.value.value
        for call in calls
        for keyword in call.keywords
        if keyword.arg == "num_workers" and _get_function_name(call.func) == "DataLoader"
        if isinstance(keyword.value, ast.Constant) and isinstance(keyword.value.value, int)
    ]
    return ResourceUsage(
        uses_gpu_per_rank and "CUDA_VISIBLE_DEVICES" not in strings and not _CPU_ARGUMENT.search(command_line),
        max([0, *worker_counts, *map(int, _WORKERS_ARGUMENT.findall(command_line))]),
    )


def _get_backend_argument(call: ast.Call) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == "backend"), next(iter(call.args), None))


def _is_nccl(value: ast.expr | None, nodes: Sequence[ast.AST]) -> bool:
    if isinstance(value, ast.IfExp):
        return ast.unparse(value.test).endswith("cuda.is_available()") and (
            isinstance(value.test, ast.Call) and _is_nccl(value.body, nodes)
        )
    if isinstance(value, ast.Name):
        # Resolve only a name that is assigned once in the whole file, and is never a parameter.
        stores = [
            node
            for node in nodes
            if isinstance(node, ast.Name) and node.id == value.id and isinstance(node.ctx, ast.Store)
        ]
        if len(stores) != 1 or any(isinstance(node, ast.arg) and node.arg == value.id for node in nodes):
            return False
        return any(
            isinstance(node, ast.Assign) and stores[0] in node.targets and _is_nccl(node.value, ()) for node in nodes
        )
    return isinstance(value, ast.Constant) and value.value == "nccl"


def _get_function_name(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
