"""Tracks the names that one module binds, and recognizes safe expressions, which change nothing that torch reads."""

import ast
import builtins
import os
import pathlib
import re
from typing import Any

_PATH_FUNCTIONS = re.compile(r"os\.path\.\w+|os\.(getcwd|fspath)|pathlib\.\w*Path(\.\w+)?|str")
_SAFE_FUNCTIONS = re.compile(
    rf"{_PATH_FUNCTIONS.pattern}|os\.(getenv|environ\.get|getpid|cpu_count|makedirs)|logging\.getLogger|re\.compile"
    r"|(abc|argparse|collections|contextlib|dataclasses|datetime|enum|functools|itertools|math|operator|string"
    r"|textwrap|typing|typing_extensions)\.[\w.]+|time\.(time|monotonic|perf_counter|strftime)|socket\.gethostname"
    r"|importlib\.metadata\.version"
    r"|bool|classmethod|dict|float|frozenset|int|isinstance|len|list|max|min|object|open|print|property|range|repr"
    r"|set|slice|sorted|staticmethod|sum|tuple|zip"
)
_PATH_METHODS = frozenset("absolute as_posix expanduser joinpath resolve".split())
_SAFE_METHODS = _PATH_METHODS | frozenset(
    "add_argument add_argument_group endswith format get items join keys lower parse_args parse_known_args read "
    "replace setter split startswith strip upper values".split()
)


class Scope:
    def __init__(self, path: str | None) -> None:
        self._imports: dict[str, str] = {}
        self._values: dict[str, ast.expr | None] = {"__file__": ast.Constant(path)}
        self._definitions: set[str] = set()

    def bind_import(self, name: str, qualified_name: str) -> None:
        self._values.pop(name, None)
        self._imports[name] = qualified_name

    def bind_value(self, name: str, value: ast.expr | None) -> None:
        """Record an assignment to `name`. `value` is None if it is not known statically."""
        self._imports.pop(name, None)
        self._values[name] = value

    def bind_definition(self, name: str) -> None:
        """Record that `name` is a function or class of this module."""
        self.bind_value(name, None)
        self._definitions.add(name)

    def resolve_name(self, node: ast.AST) -> str:
        """Return the qualified name of an imported or built-in object, such as `os.path.join`, or an empty string."""
        if isinstance(node, ast.Attribute):
            owner = self.resolve_name(node.value)
            return owner and f"{owner}.{node.attr}"
        if isinstance(node, ast.Name) and node.id not in self._values:
            return self._imports.get(node.id) or (node.id if hasattr(builtins, node.id) else "")
        return ""

    def is_safe_expression(self, expression: ast.AST) -> bool:
        return all(
            self._is_safe_call(node) if isinstance(node, ast.Call) else self.resolve_name(node) != "sys.modules"
            for node in ast.walk(expression)
        )

    def is_safe_function(self, function: ast.expr) -> bool:
        return self._matches_allowlist(function, _SAFE_FUNCTIONS, _SAFE_METHODS)

    def evaluate_path(self, expression: ast.expr) -> str | None:
        """Return the absolute path that `expression` computes, or None if it needs more than path operations."""
        try:
            return str(os.path.abspath(self._evaluate_expression(expression)))
        except Exception:  # the user's expression can raise anything
            return None

    def _is_safe_call(self, call: ast.Call) -> bool:
        """A safe name can still run this module's code, as in `Options.parse_args()` or `type=choose_gpu`."""
        uses_definition = any(isinstance(node, ast.Name) and node.id in self._definitions for node in ast.walk(call))
        return self.is_safe_function(call.func) and (
            not uses_definition or self.resolve_name(call.func).startswith("typing")
        )

    def _matches_allowlist(self, function: ast.expr, functions: re.Pattern[str], methods: frozenset[str]) -> bool:
        if qualified_name := self.resolve_name(function):
            return bool(functions.fullmatch(qualified_name))
        return isinstance(function, ast.Attribute) and function.attr in methods

    def _evaluate_expression(self, expression: ast.expr | None) -> Any:
        nodes = list(ast.walk(expression)) if expression else []
        if expression is None or not all(
            self._matches_allowlist(node.func, _PATH_FUNCTIONS, _PATH_METHODS)
            for node in nodes
            if isinstance(node, ast.Call)
        ):
            raise ValueError("not a path expression")
        namespace = {node.id: self._evaluate_name(node) for node in nodes if isinstance(node, ast.Name)}
        return eval(compile(ast.fix_missing_locations(ast.Expression(expression)), "", "eval"), namespace)

    def _evaluate_name(self, name: ast.Name) -> Any:
        if name.id in self._values:
            return self._evaluate_expression(self._values[name.id])
        root, *attributes = self.resolve_name(name).split(".")
        value = {"os": os, "pathlib": pathlib, "str": str}[root]
        for attribute in attributes:
            value = getattr(value, attribute)
        return value
