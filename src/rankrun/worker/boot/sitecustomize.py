"""The entry point in a worker: the agent puts this directory first on PYTHONPATH, so Python imports it at startup.

The interpreter then runs the script itself, so `__main__`, tracebacks and the exit sequence are unchanged.
Any Python that a `--no-python` job starts imports this file, so its syntax is valid in every version.
"""

import os
import sys


def _run_bootstrap():  # type: ignore[no-untyped-def]
    import importlib.util

    # Imported by path, because PYTHON_EXEC may name an interpreter that does not have rankrun installed.
    package = os.path.join(os.path.dirname(os.path.dirname(_directory)), "__init__.py")
    spec = importlib.util.spec_from_file_location("rankrun", package)
    if spec and spec.loader:
        sys.modules["rankrun"] = importlib.util.module_from_spec(spec)
        importlib.import_module("rankrun.worker.bootstrap").bootstrap_process(_directory)


_directory = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _directory]
try:
    if sys.version_info >= (3, 10):  # noqa: UP036
        _run_bootstrap()  # type: ignore[no-untyped-call]
finally:
    # The script must not see these modules. Worker code therefore cannot import from rankrun after this point.
    for _name in [name for name in sys.modules if name.partition(".")[0] == "rankrun"]:
        del sys.modules[_name]

# The user's sitecustomize replaces this module. If there is none, `site` expects the ImportError.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
