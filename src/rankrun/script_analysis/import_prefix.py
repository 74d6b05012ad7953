"""Finds a script's import prefix: its leading statements, up to the first that could affect how torch loads.

The analysis follows imports into project modules. Its result is the steps that put the fork server in the state in
which the script would import each library. The steps never run project code: each worker runs all of it, once.
"""

import ast
import os
import re

from rankrun.script_analysis import libraries
from rankrun.script_analysis.project import AnalysisError, Module, Project
from rankrun.script_analysis.scope import Scope

PreloadStep = tuple[str, ...]
"""One step of `ForkServerApi.preload`."""

_BUILTIN_WARNINGS = "Warning UserWarning FutureWarning DeprecationWarning RuntimeWarning SyntaxWarning".split()
_NUMPY_VARIABLE = re.compile(r"OMP_|MKL_|BLAS|NPY_|NUMPY_")


class ImportPrefix:
    def __init__(self, project: Project) -> None:
        self.steps: list[PreloadStep] = []
        self.replayed_nodes: set[ast.AST] = set()
        """The nodes of the statements that set an environment variable and that `steps` repeat."""
        self.end_reason = "the script does not import torch at module level"
        self.is_in_try = False
        """Whether the current statement is in a `try`, where a handled exception could skip it."""
        self.may_have_loaded_numpy = False
        """Whether a library that is not preloaded may have imported NumPy before the current statement."""
        self._project = project
        self._visited_modules: set[str] = set()
        try:
            for name in ("sitecustomize", "usercustomize"):
                if project.classify_module(name) in ("project", "library"):
                    raise AnalysisError(f"{name} runs before the script")
            *packages, script = project.find_entry_modules()
            for package in packages:
                self._visit_module(package)
            _ModuleVisitor(self, project, script, is_main=True).run()
        except AnalysisError as error:
            self.end_reason = str(error)
        except RecursionError:
            self.end_reason = "the script's imports are nested too deeply"

    def add_import(self, name: str, members: tuple[str, ...]) -> None:
        package, kind = name.partition(".")[0], self._project.classify_module(name)
        if kind == "project":
            for target in (name, *(f"{name}.{member}" for member in members)):
                for module in self._project.find_modules(target):
                    self._visit_module(module)
        elif kind == "missing":
            raise AnalysisError(f"{package} was not found")
        elif kind == "library" and package in libraries.PRELOADED:
            if package in libraries.IMPORTING_TORCH:
                self.steps.append(("import", "torch"))
            self.steps.append(("import", name, *members))
        elif kind == "library" and package not in libraries.INDEPENDENT:
            raise AnalysisError(f"{package} is imported before torch, and may depend on that order")
        self.may_have_loaded_numpy |= package in libraries.MAY_LOAD_NUMPY

    def _visit_module(self, module: Module) -> None:
        if module.name not in self._visited_modules:
            self._visited_modules.add(module.name)
            _ModuleVisitor(self, self._project, module, is_main=False).run()


class _ModuleVisitor:
    """Adds the top-level statements of one module to the prefix. Raises AnalysisError where the prefix ends.

    A `_visit` method that returns a bool reports whether its statement belongs to the prefix.
    """

    def __init__(self, prefix: ImportPrefix, project: Project, module: Module, is_main: bool) -> None:
        self._prefix = prefix
        self._project = project
        self._module = module
        self._is_main = is_main
        self._scope = Scope(module.path)

    def run(self) -> None:
        self._visit_block(self._project.parse_module(self._module).body)

    def _visit_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if not self._visit_statement(statement):
                location = self._format_location(statement)
                raise AnalysisError(f"{location} runs before torch is imported, and could change how it loads")

    def _format_location(self, statement: ast.stmt) -> str:
        return f"{os.path.basename(self._module.path or '')}:{statement.lineno}"

    def _visit_statement(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Import(aliases):
                for alias in aliases:
                    self._prefix.add_import(alias.name, ())
                    package = alias.name.partition(".")[0]
                    self._scope.bind_import(alias.asname or package, alias.name if alias.asname else package)
            case ast.ImportFrom(names=aliases):
                source = self._module.resolve_import(statement)
                if not source:
                    return False
                self._prefix.add_import(source, tuple(alias.name for alias in aliases))
                for alias in aliases:
                    self._scope.bind_import(alias.asname or alias.name, f"{source}.{alias.name}")
            case ast.Try():
                self._visit_try(statement)
            case ast.If(test, body, orelse) if (is_true := self._evaluate_condition(test)) is not None:
                self._visit_block(body if is_true else orelse)
            case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))) if (
                self._scope.resolve_name(owner) == "os.environ"
            ):
                return self._visit_environment_change(statement, "set", name, value)
            case ast.Expr(ast.Call() as call) if self._visit_call(statement, call):
                pass
            case _:
                return self._is_inert(statement)
        return True

    def _visit_try(self, statement: ast.Try) -> None:
        """Follow the handler if the body starts by importing a module that is not installed, or else the body."""
        match statement.body[0], statement.handlers:
            case ((ast.Import([ast.alias(name)]) | ast.ImportFrom(str(name), level=0)), [handler]) if (
                self._project.classify_module(name) == "missing"
            ):
                self._visit_block(handler.body + statement.finalbody)
            case _:
                was_in_try, self._prefix.is_in_try = self._prefix.is_in_try, True
                self._visit_block(statement.body)
                if not all(self._is_inert(child) for handler in statement.handlers for child in handler.body):
                    location = self._format_location(statement)
                    raise AnalysisError(f"an exception handler of {location} could change how torch loads")
                self._visit_block(statement.orelse)
                self._prefix.is_in_try = was_in_try
                self._visit_block(statement.finalbody)

    def _evaluate_condition(self, test: ast.expr) -> bool | None:
        """Return the value of `test`, or None if it is not known statically."""
        if ast.unparse(test) == "__name__ == '__main__'":
            return self._is_main
        return False if self._scope.resolve_name(test).endswith(".TYPE_CHECKING") else None

    def _visit_call(self, statement: ast.stmt, call: ast.Call) -> bool:
        match self._scope.resolve_name(call.func), call.args:
            case "os.environ.setdefault", [ast.Constant(str(name)), ast.Constant(str(value))]:
                return self._visit_environment_change(statement, "default", name, value)
            case "sys.path.append", [argument] if directory := self._scope.evaluate_path(argument):
                self._project.appended_path.append(directory)
            case "sys.path.insert", [ast.Constant(int(index)), argument] if index < 2 and (
                directory := self._scope.evaluate_path(argument)
            ):
                self._project.prepended_path.insert(index, directory)
            case ((("warnings.filterwarnings" | "warnings.simplefilter") as function), [ast.Constant("ignore"), *rest]):
                parameters = ["category"] if function.endswith("simplefilter") else ["message", "category", "module"]
                keywords = {str(keyword.arg): keyword.value for keyword in call.keywords}
                return self._visit_warning_filter(dict(zip(parameters, rest, strict=False)) | keywords)
            case _:
                return False
        return True

    def _visit_warning_filter(self, arguments: dict[str, ast.expr]) -> bool:
        category = self._scope.resolve_name(arguments.pop("category", ast.Name("Warning")))
        match arguments.pop("message", ast.Constant("")), arguments.pop("module", ast.Constant("")):
            case ast.Constant(str(message)), ast.Constant(str(module)) if (
                category in _BUILTIN_WARNINGS and not arguments
            ):
                self._prefix.steps.append(("ignore", message, category, module))
                return True
        return False

    def _visit_environment_change(self, statement: ast.stmt, kind: str, name: str, value: str) -> bool:
        if self._prefix.is_in_try or (self._prefix.may_have_loaded_numpy and _NUMPY_VARIABLE.search(name)):
            return False
        self._prefix.steps.append((kind, name, value))
        self._prefix.replayed_nodes.update(ast.walk(statement))
        return True

    def _is_inert(self, statement: ast.stmt) -> bool:
        """Return whether no branch of `statement` can affect how torch loads. Records the names that it binds."""
        scope = self._scope
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                decorators = [node.func if isinstance(node, ast.Call) else node for node in statement.decorator_list]
                header = [child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt)]
                is_inert = (
                    all(map(scope.is_safe_expression, header))
                    and all(map(scope.is_safe_function, decorators))
                    and (not isinstance(statement, ast.ClassDef) or all(map(self._is_inert, statement.body)))
                )
                scope.bind_definition(statement.name)
                return is_inert
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                is_inert = scope.is_safe_expression(value)
                scope.bind_value(name, value)
                return is_inert
            case ast.Import(aliases):
                return all(self._project.classify_module(alias.name) == "standard" for alias in aliases)
            case ast.If() | ast.With():
                is_inert = all(
                    self._is_inert(child) if isinstance(child, ast.stmt) else scope.is_safe_expression(child)
                    for child in ast.iter_child_nodes(statement)
                )
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        scope.bind_value(node.id, None)
                return is_inert
            case ast.Expr() | ast.Pass() | ast.Assert() | ast.Raise() | ast.AnnAssign(value=None):
                return scope.is_safe_expression(statement)
        return False
