"""Recreates, in each forked worker, the per-process state that libraries create at import."""

import ast
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from rankrun.worker import torch_internals

_RANK_DECORATOR = "rank_zero_only"


class AfterForkHooks:
    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._unseeded_generators: list[weakref.ref[random.Random]] = []
        self._rank_assignments: list[tuple[CodeType, dict[str, Any]]] = []
        """Each compiled `rank_zero_only.rank = ...` statement, with the globals of its module."""

    @property
    def has_rank_assignments(self) -> bool:
        return bool(self._rank_assignments)

    @contextmanager
    def track_imports(self) -> Iterator[None]:
        """Record each `random.Random` that is seeded from system entropy: `datasets` names cache files with one.

        On exit, delete the temporary directory that older torch versions create at import; `run` recreates it.
        """
        original_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._unseeded_generators = [other for other in self._unseeded_generators if other() is not generator]
            if a is None:
                self._unseeded_generators.append(weakref.ref(generator))
            original_seed(generator, a, version)

        random.Random.seed = seed  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            random.Random.seed = original_seed  # type: ignore[method-assign]
            if scratch_directory := torch_internals.get_temporary_directory():
                scratch_directory.cleanup()

    def register_rank_assignment(self, frame: FrameType | None) -> bool:
        """Return whether `frame` is evaluating a module-level `rank_zero_only.rank = ...`, which `run` then repeats.

        Lightning and torchmetrics read the rank at import in this way.
        """
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame is None or _RANK_DECORATOR not in frame.f_globals:
            return False
        path = frame.f_code.co_filename
        try:
            with open(path, "rb") as source:
                statements = ast.parse(source.read()).body
        except (OSError, SyntaxError) as error:
            self._log(f"Failed to parse {path}: {error!r}")
            return False
        for statement in statements:
            if statement.lineno <= frame.f_lineno <= (statement.end_lineno or 0) and _is_rank_assignment(statement):
                self._rank_assignments.append((compile(ast.Module([statement], []), path, "exec"), frame.f_globals))
                self._log(f"Each worker will repeat the rank assignment at {path}:{statement.lineno}")
                return True
        return False

    def run(self) -> None:
        """Call this in a forked worker, after its environment variables are set."""
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        for reference in self._unseeded_generators:
            if generator := reference():
                generator.seed()
        if process_module := sys.modules.get("multiprocessing.process"):
            process_module.current_process().authkey = os.urandom(32)
        for _, module_globals in self._rank_assignments:
            vars(module_globals[_RANK_DECORATOR]).pop("rank", None)  # the statements would keep an existing value
        for code, module_globals in self._rank_assignments:
            exec(code, module_globals)
        torch_internals.recreate_temporary_directory()


def _is_rank_assignment(statement: ast.stmt) -> bool:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return list(map(ast.unparse, targets)) == [f"{_RANK_DECORATOR}.rank"]
