"""Decides what the fork server imports for a job, or why its workers must start in fresh interpreters."""

import logging
import os
import re
import sys
from functools import cached_property
from typing import NamedTuple

from rankrun.model.spec import JobSpec
from rankrun.script_analysis.dynamo import find_forbidden_variables
from rankrun.script_analysis.import_prefix import ImportPrefix, PreloadStep
from rankrun.script_analysis.project import AnalysisError, Project

_TORCH_PACKAGES = ("torch", "torchvision", "torchaudio", "timm", "accelerate", "peft")
_LAZY_TORCH_MEMBER = re.compile(r"\w*Trainer|AutoModel\w*|PreTrainedModel")
"""Members of lazily loaded packages, such as transformers, that import torch on first access."""
_FORK_SAFE_LD_PRELOAD = re.compile(r"malloc|libgomp|libiomp|libstdc\+\+|libnccl")

logger = logging.getLogger(__name__)


class DynamoPreload(NamedTuple):
    steps: list[PreloadStep]
    forbidden_variables: list[str]


class PreloadPlan:
    def __init__(self, spec: JobSpec) -> None:
        self.required_steps: list[PreloadStep] = []
        """The steps up to and including the import of torch. Empty if workers must start fresh."""
        self.optional_batches: list[list[PreloadStep]] = []
        """Each batch ends with one further import. Preloading stops at the first unsafe batch."""
        self.fresh_start_reason = _find_fresh_start_reason(spec)
        """Empty if a warm start can be attempted."""
        self._project = Project(spec.script, spec.as_module)
        self._prefix: ImportPrefix | None = None
        if self.fresh_start_reason:
            return
        if spec.run_path:
            self.required_steps = [("import", "torch")]
            return
        self._prefix = ImportPrefix(self._project)
        batch: list[PreloadStep] = []
        for step in self._prefix.steps:
            batch.append(step)
            if step[0] == "import" and self.required_steps:
                self.optional_batches.append(batch)
                batch = []
            elif step[0] == "import" and _imports_torch(*step[1:]):
                self.required_steps, batch = batch, []
        if not self.required_steps:
            self.fresh_start_reason = self._prefix.end_reason

    @property
    def project_path(self) -> list[str]:
        """The directories that are on a worker's `sys.path`, but not on the fork server's."""
        return self._project.prepended_path + self._project.appended_path

    @cached_property
    def dynamo_preload(self) -> DynamoPreload | None:
        """How to preload `torch._dynamo`, or None if that is unnecessary or unsafe.

        The first access parses the whole project, so make it while the fork server is importing torch.
        """
        if self.fresh_start_reason or not self._prefix:
            return None
        try:
            forbidden_variables = find_forbidden_variables(self._project, self._prefix.replayed_nodes)
        except AnalysisError as error:
            logger.info("Not preloading torch._dynamo: %s", error)
            return None
        settings = [step for step in self._prefix.steps if step[0] != "import"]
        return DynamoPreload([*settings, ("import", "torch._dynamo")], forbidden_variables)

    def is_outdated(self) -> bool:
        return self._project.is_modified()

    def is_equivalent(self, other: "PreloadPlan") -> bool:
        """Return whether a fork server that was prepared for `other` also satisfies this plan."""
        attributes = ("fresh_start_reason", "required_steps", "optional_batches", "project_path", "dynamo_preload")
        return self is other or all(getattr(self, name) == getattr(other, name) for name in attributes)


def _imports_torch(module: str, *members: str) -> bool:
    return module.partition(".")[0] in _TORCH_PACKAGES or any(map(_LAZY_TORCH_MEMBER.fullmatch, members))


def _find_fresh_start_reason(spec: JobSpec) -> str:
    """Return the first flag or environment setting that rules out a warm start, or an empty string."""
    ld_preload = [name for name in re.split(r"[:\s]", os.environ.get("LD_PRELOAD", "")) if name]
    variables = set(os.environ)
    conditions = {
        "--warm-start is off": not spec.warm_start,
        "the command is not a Python script": spec.no_python,
        "PYTHON_EXEC names another interpreter": os.environ.get("PYTHON_EXEC", sys.executable) != sys.executable,
        "libraries size their thread pools to the CPUs that --numa-binding selects": spec.numa_binding,
        "OpenMP binds threads to CPUs at import": {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"} & variables,
        "the script path depends on the local rank": "local_rank" in spec.script and "$" in spec.script,
        "a profiler is attached": {"CUDA_INJECTION64_PATH", "KINETO_USE_DAEMON"} & variables,
        "a fork would stop jemalloc's threads": "background_thread:true" in os.environ.get("MALLOC_CONF", ""),
        "LD_PRELOAD loads a library that may not be fork-safe": not all(map(_FORK_SAFE_LD_PRELOAD.search, ld_preload)),
    }
    return next((reason for reason, applies in conditions.items() if applies), "")
