"""Finds a syntax error in the entry script before any worker starts."""

import logging
import os
import sys
import warnings
from pathlib import Path

from rankrun.model.diagnoses import Diagnosis, Evidence, Message
from rankrun.model.exceptions import Frame
from rankrun.model.spec import JobSpec
from rankrun.utils.errors import log_and_suppress

_MAX_SOURCE_BYTES = 1 << 20

logger = logging.getLogger(__name__)


def find_syntax_error(spec: JobSpec) -> Diagnosis | None:
    """Compile the script as each worker would. Also returns None if the result cannot be known in advance."""
    if not (script := read_entry_source(spec)):
        return None
    path, source = script
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        text = f"{type(error).__name__}: {error.msg}"
        lines = source.decode(errors="replace").replace("\r\n", "\n").split("\n")
        line_number = min(max(error.lineno or 1, 1), len(lines))
        return Diagnosis(
            "script-error",
            None,
            "certain",
            location=Frame(os.path.abspath(path), line_number, source=lines[line_number - 1].strip()),
            evidence=(Evidence(text),),
            arguments={"error": text},
            details=(Message("preflight_syntax"),),
            fixes=(Message("preflight_syntax_fix", {"python": sys.version.split()[0]}),),
        )
    except (ValueError, RecursionError, MemoryError) as error:
        logger.debug("Failed to compile %s: %r", path, error)
    return None


def read_entry_source(spec: JobSpec) -> tuple[str, bytes] | None:
    """Return the path and source of the file that every worker is certain to compile with this interpreter."""
    uses_other_python = not spec.run_path and os.environ.get("PYTHON_EXEC", sys.executable) != sys.executable
    if spec.no_python or uses_other_python or "$" in spec.script:
        return None
    with log_and_suppress(logger, "read the script", OSError, ValueError):
        path = _find_module_path(spec.script) if spec.as_module else Path(spec.script)
        if path and path.is_dir():
            path = path / "__main__.py" if len(list(path.glob("__main__*"))) == 1 else None
        # Reading a pipe would consume the script before the workers do.
        if path and path.is_file() and path.stat().st_size <= _MAX_SOURCE_BYTES:
            source = path.read_bytes()
            return None if b"\0" in source else (str(path), source)  # zip files and bytecode contain a zero byte
    return None


def _find_module_path(name: str) -> Path | None:
    """Find a module in the working directory, which `-m` searches first, without importing its packages."""
    *packages, module = parts = name.split(".")
    if os.environ.get("PYTHONSAFEPATH") or parts[0] in sys.stdlib_module_names or not all(map(str.isidentifier, parts)):
        return None
    directory = Path()
    for package in packages:
        directory /= package
        if _may_redirect_imports(directory):
            return None
    if (directory / module).is_dir():
        return None if _may_redirect_imports(directory / module) else directory / module
    # A compiled extension of the same name takes precedence.
    return None if any(directory.glob(f"{module}*.so")) else directory / f"{module}.py"


def _may_redirect_imports(package: Path) -> bool:
    """An `__init__.py` can change the search path. Without one, an installed package of that name takes precedence."""
    init_file = package / "__init__.py"
    return not init_file.is_file() or any(token in init_file.read_bytes() for token in (b"__path__", b"import"))
