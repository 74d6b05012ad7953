"""Post-import hooks: callbacks that run once the script has imported a module."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rankrun.worker.errors import record_and_suppress

_finders: dict[str, "_PostImportFinder"] = {}


def add_import_hook(module_name: str, hook: Callable[[], None]) -> None:
    """Call `hook` after `module_name` is imported, or now if it already is. This never imports the module."""
    if module_name in sys.modules:
        _run_hook(module_name, hook)
    elif module_name in _finders:
        _finders[module_name].hooks.append(hook)
    else:
        sys.meta_path.insert(0, _finders.setdefault(module_name, _PostImportFinder(module_name, hook)))


def _run_hook(module_name: str, hook: Callable[[], None]) -> None:
    # An unsupported version of the module disables a feature; it must not fail the job.
    with record_and_suppress(f"patch {module_name}", Exception):
        hook()


class _PostImportFinder:
    def __init__(self, module_name: str, hook: Callable[[], None]) -> None:
        self._module_name = module_name
        self.hooks = [hook]

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._module_name else None
        loader: Any = spec and spec.loader
        if loader:

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                # A new list, because another thread may be iterating over the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                for hook in self.hooks:
                    _run_hook(name, hook)

            loader.exec_module = exec_module
        return spec
