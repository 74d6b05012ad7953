"""Finds and parses a script's modules without executing them."""

import ast
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Literal, NamedTuple

from rankrun.script_analysis.libraries import KNOWN

_MAX_MODULE_COUNT = 400
_MAX_SOURCE_BYTES = 2 << 20

ModuleKind = Literal["standard", "library", "project", "missing"]


class AnalysisError(Exception):
    """Static analysis cannot establish what the code would do. The message gives the reason."""


class Module(NamedTuple):
    name: str
    path: str | None
    """None for a namespace package."""
    is_package: bool = False

    def resolve_import(self, node: ast.ImportFrom) -> str:
        """Return the absolute name of the module that a `from` statement in this module refers to."""
        if not node.level:
            return node.module or ""
        parts = self.name.split(".")
        return ".".join(parts[: len(parts) - node.level + self.is_package] + ([node.module] if node.module else []))


class _FileVersion(NamedTuple):
    mtime_ns: int
    size: int


class Project:
    """A script, and the modules that it can import and that are neither standard nor installed libraries."""

    def __init__(self, script: str, as_module: bool) -> None:
        self._script = script
        self._as_module = as_module
        script_directory = os.getcwd() if as_module else os.path.dirname(os.path.realpath(script))
        safe_path = getattr(sys.flags, "safe_path", False)
        self.prepended_path = [] if safe_path else [script_directory]
        """The directories that precede the interpreter's default `sys.path` in a worker."""
        self.appended_path: list[str] = []
        self._default_path = sys.path if safe_path else sys.path[1:]
        self._file_versions: dict[str, _FileVersion | None] = {}
        self._trees: dict[str, ast.Module] = {}

    def find_entry_modules(self) -> list[Module]:
        """Return the packages that `python -m` imports first, if any, followed by the script."""
        if not self._as_module:
            return [Module("__main__", os.path.abspath(self._script))]
        modules = self.find_modules(f"{self._script}.__main__")
        if not modules or modules[-1].name not in (self._script, f"{self._script}.__main__"):
            raise AnalysisError(f"there is no module {self._script}")
        return modules

    def classify_module(self, name: str) -> ModuleKind:
        package = name.partition(".")[0]
        spec = None if package in sys.builtin_module_names else PathFinder.find_spec(package, self.prepended_path)
        if spec and spec.loader:
            return "project"
        if package in sys.stdlib_module_names:
            return "standard"
        spec = self._find_top_level_spec(package)
        if spec is None:
            return "missing"
        path = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if path.startswith(("/etc/", sysconfig.get_path("stdlib"))) and "-packages" not in path:
            return "standard"  # Debian's sitecustomize
        return "library" if package in KNOWN or "site-packages" in path or "dist-packages" in path else "project"

    def find_modules(self, name: str) -> list[Module]:
        """Return the modules that importing the dotted `name` executes, up to its first part that is not a module."""
        prefix, *parts = name.split(".")
        modules, spec = [], self._find_top_level_spec(prefix)
        while spec:
            directories = list(spec.submodule_search_locations or ())
            modules.append(Module(prefix, spec.origin if spec.has_location else None, bool(directories)))
            if not parts:
                break
            part = parts.pop(0)
            # Search by the last part only: with a dotted name, a namespace package looks up its parent in sys.modules.
            prefix, spec = f"{prefix}.{part}", PathFinder.find_spec(part, directories)
        return modules

    def parse_module(self, module: Module) -> ast.Module:
        if module.path is None:
            return ast.Module([], [])
        if module.path not in self._trees:
            self._trees[module.path] = self._parse_file(module.path)
        return self._trees[module.path]

    def walk_modules(self) -> Iterator[tuple[Module, list[ast.AST], set[str]]]:
        """Yield each project module that import statements reach, with its AST nodes and the libraries it imports."""
        pending_modules, visited_paths = self.find_entry_modules()[::-1], set()
        while pending_modules:
            module = pending_modules.pop()
            if module.path in visited_paths:
                continue
            visited_paths.add(module.path)
            nodes = list(ast.walk(self.parse_module(module)))
            names = {name for node in nodes for name in _list_imported_names(module, node)}
            packages = {name.partition(".")[0] for name in names}
            kinds = {package: self.classify_module(package) for package in packages if package}
            yield module, nodes, {package for package, kind in kinds.items() if kind in ("library", "missing")}
            for name in sorted(names):
                if kinds.get(name.partition(".")[0]) == "project":
                    pending_modules += self.find_modules(name)

    def is_modified(self) -> bool:
        """Return whether any file has changed since the attempt to parse it."""
        return any(_get_file_version(path) != version for path, version in self._file_versions.items())

    def _find_top_level_spec(self, name: str) -> ModuleSpec | None:
        specs = (
            PathFinder.find_spec(name, self.prepended_path + self._default_path + self.appended_path)
            if finder is PathFinder
            else finder.find_spec(name, None)
            for finder in sys.meta_path
            if name not in ("distutils", "pip")  # setuptools' finder imports these during a lookup
        )
        return next(filter(None, specs), None)

    def _parse_file(self, path: str) -> ast.Module:
        self._file_versions[path] = version = _get_file_version(path)
        name = os.path.basename(path)
        if len(self._trees) >= _MAX_MODULE_COUNT:
            raise AnalysisError(f"the project imports more than {_MAX_MODULE_COUNT} modules")
        if not os.path.isfile(path) or not version or version.size > _MAX_SOURCE_BYTES:
            raise AnalysisError(f"{name} is not a regular file of at most {_MAX_SOURCE_BYTES} bytes")
        try:
            with open(path, "rb") as source, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(source.read(), path)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise AnalysisError(f"{name} cannot be parsed as Python source ({type(error).__name__})") from None


def _list_imported_names(module: Module, node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{module.resolve_import(node)}.{alias.name}" for alias in node.names]
    return []


def _get_file_version(path: str) -> _FileVersion | None:
    """Return None if `path` is missing or inaccessible."""
    try:
        stat_result = os.stat(path)
    except OSError:
        return None
    return _FileVersion(stat_result.st_mtime_ns, stat_result.st_size)
