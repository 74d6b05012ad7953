"""Imports libraries in the fork server, and detects side effects that a forked worker could observe."""

import ctypes
import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import FrameType
from typing import Any

from rankrun.forkserver.after_fork import AfterForkHooks
from rankrun.forkserver.fast_exit import list_finalizers

_JEMALLOC_THREAD_NAME = "jemalloc_bg_thd"
"""Started by pyarrow, and so by pandas and datasets. In a forked process, jemalloc does its work synchronously."""
_RICH_STYLE_MODULE = "rich.style"
"""Draws one random number at import, for the ids of terminal hyperlinks."""


class UnsafePreloadError(Exception):
    """Workers must not be forked from this process. The message gives the reason."""


class Preloader:
    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._unchecked_startup_modules = list(sys.modules.values())
        self._captured_output = {1: b"", 2: b""}
        self._original_environment: dict[str, str | None] = {}
        """The previous value of each variable that a step has set; None if it was unset."""
        self._after_fork_hooks = AfterForkHooks(log)

    def is_imported(self, steps: Sequence[Sequence[str]]) -> bool:
        """Return whether all `steps` are imports that would have no effect."""
        return all(
            kind == "import" and module in sys.modules and vars(sys.modules[module]).keys() >= set(members)
            for kind, module, *members in steps
        )

    def run_steps(
        self,
        steps: Sequence[Sequence[str]],
        forbidden_variables: list[str],
        project_path: list[str],
        fork: Callable[[], int],
    ) -> None:
        """Run the steps of `ForkServerApi.preload`. Raises UnsafePreloadError if a worker could detect that."""
        self._check_startup_code()
        previous_files, previous_output = _list_open_files(), dict(self._captured_output)
        expected_states = _get_random_states()
        # torch._dynamo is normally imported after the script may have seeded; the other libraries, before it can.
        may_import_rich = _RICH_STYLE_MODULE not in sys.modules and steps[-1][1] != "torch._dynamo"
        with self._after_fork_hooks.track_imports(), _record_module_lookups() as module_names, self._capture_output():
            for kind, *operands in steps:
                if kind == "import":
                    self._import_module(set(forbidden_variables), *operands)
                else:
                    self._apply_setting(kind, *operands)
        if self._after_fork_hooks.has_rank_assignments and self._captured_output != previous_output:
            raise UnsafePreloadError("an import printed output that may be meant for rank 0 only")
        if opened_files := _list_open_files() - previous_files:
            raise UnsafePreloadError(f"an import opened {min(opened_files)}")  # initializing CUDA opens /dev/nvidiactl
        self._check_random_states(expected_states, may_import_rich and _RICH_STYLE_MODULE in sys.modules)
        self._check_threads(fork)
        _check_shadowed_modules(module_names, project_path)

    def initialize_worker(self, worker_environment: dict[str, str]) -> None:
        """In a forked worker, restore the variables that the script will set itself, and reset per-process state."""
        for name, value in self._original_environment.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        os.environ.update(worker_environment)
        self._after_fork_hooks.run()
        for descriptor, data in self._captured_output.items():
            if data:
                os.write(descriptor, data)

    def _import_module(self, forbidden_variables: set[str], module: str, *members: str) -> None:
        previous_environment, read_variables = dict(os.environ), set()

        def check_read(name: str, frame: FrameType) -> None:
            # A worker repeats a rank assignment before its script runs, so without the variables that the script sets.
            if name in forbidden_variables and (
                name in self._original_environment or not self._after_fork_hooks.register_rank_assignment(frame)
            ):
                read_variables.add(name)

        try:
            with _observe_environment_reads(check_read):
                __import__(module, fromlist=members)
        except BaseException as error:
            self._log(f"Failed to import {module}: {error!r}")
            raise UnsafePreloadError(f"importing {module} raised {type(error).__name__}") from None
        if read_variables:
            raise UnsafePreloadError(f"{min(read_variables)} is read at import")
        # In a forked worker, the script would set its value after the import, and so override the library's.
        protected = (*forbidden_variables, *self._original_environment)
        if changed := [name for name in protected if os.environ.get(name) != previous_environment.get(name)]:
            raise UnsafePreloadError(f"{min(changed)} is set at import")

    def _apply_setting(self, kind: str, *operands: str) -> None:
        if kind == "ignore":
            message, category, module = operands
            warnings.filterwarnings("ignore", message, getattr(sys.modules["builtins"], category), module)
            return
        name, value = operands
        if kind == "set" or name not in os.environ:
            self._original_environment.setdefault(name, os.environ.get(name))
            os.environ[name] = value

    def _check_startup_code(self) -> None:
        """Check the code that `.pth` files loaded, since it ran without any worker's environment variables."""
        if sys.gettrace() or sys.getprofile():
            raise UnsafePreloadError("a tracer or profiler is installed at interpreter startup")
        while self._unchecked_startup_modules:
            module = self._unchecked_startup_modules.pop()
            name, path = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
            if path.endswith(".py") and name.partition(".")[0] not in (*sys.stdlib_module_names, "rankrun"):
                try:
                    with open(path, "rb") as source:
                        if re.search(rb"\b(LOCAL_)?RANK\b", source.read()):
                            raise UnsafePreloadError(f"{name} is imported at interpreter startup, and may read RANK")
                except OSError as error:
                    self._log(f"Failed to read the startup module {path}: {error!r}")

    def _check_random_states(self, expected_states: dict[str, object], has_imported_rich: bool) -> None:
        """Reject a draw at import: it would be missing from the sequence of a script that seeds before the import."""
        states = _get_random_states()
        if has_imported_rich and states["random"] == _advance_random_state(expected_states["random"]):
            self._log(f"Allowed the random number that {_RICH_STYLE_MODULE} draws at import")
            expected_states = {**expected_states, "random": states["random"]}
        if not expected_states.items() <= states.items() or _has_explicit_seed():
            raise UnsafePreloadError("an import drew or seeded random numbers")

    def _check_threads(self, fork: Callable[[], int]) -> None:
        """Reject a thread that a worker would lack. BLAS stops its threads at a fork, and restarts them on demand."""
        if _get_other_thread_names() - {_JEMALLOC_THREAD_NAME}:
            os.waitpid(fork() or os._exit(0), 0)
        if thread_names := _get_other_thread_names():
            self._log(f"Threads that run after the imports: {', '.join(sorted(thread_names))}")
        if thread_names - {_JEMALLOC_THREAD_NAME}:
            raise UnsafePreloadError("an import started a thread")

    @contextmanager
    def _capture_output(self) -> Iterator[None]:
        """Capture stdout and stderr, so that each worker can print what its own imports would have printed."""
        memfd_create = ctypes.CDLL(None).memfd_create  # conda's Python builds lack os.memfd_create
        redirections = {
            descriptor: (os.dup(descriptor), memfd_create(b"output", 0)) for descriptor in self._captured_output
        }
        for descriptor, (_, capture) in redirections.items():
            os.dup2(capture, descriptor)
        try:
            yield
        finally:
            for descriptor, (original, capture) in redirections.items():
                self._captured_output[descriptor] += os.pread(capture, os.fstat(capture).st_size, 0)
                os.dup2(original, descriptor)
                os.close(original)
                os.close(capture)


@contextmanager
def _observe_environment_reads(on_read: Callable[[str, FrameType], None]) -> Iterator[None]:
    """Call `on_read` whenever Python code looks up an environment variable by name, even an unset one."""
    original_class = type(os.environ)

    def __getitem__(environ: Any, name: str) -> str:
        # Iteration does not count: tqdm and others scan the whole environment for their own prefix.
        if (frame := sys._getframe(1)).f_code.co_name != "__iter__":
            on_read(name, frame)
        return original_class.__getitem__(environ, name)

    os.environ.__class__ = type(original_class.__name__, (original_class,), {"__getitem__": __getitem__})
    try:
        yield
    finally:
        os.environ.__class__ = original_class


@contextmanager
def _record_module_lookups() -> Iterator[set[str]]:
    """Yield the top-level names of the loaded standard modules, and add each one that is looked up, found or not."""
    module_names = {name for name in sys.modules if "." not in name and name in sys.stdlib_module_names}

    class RecordingFinder:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            if path is None and name not in sys.builtin_module_names:
                module_names.add(name)

    finder = RecordingFinder()
    sys.meta_path.insert(0, finder)
    try:
        yield module_names
    finally:
        sys.meta_path.remove(finder)


def _check_shadowed_modules(module_names: set[str], project_path: list[str]) -> None:
    """Reject a lookup that would have found a project module in a worker, where `project_path` is on `sys.path`."""
    for name in module_names:
        project_spec = PathFinder.find_spec(name, project_path)
        loaded_spec = getattr(sys.modules.get(name), "__spec__", None)
        if project_spec and (not loaded_spec or (project_spec.loader and project_spec.origin != loaded_spec.origin)):
            raise UnsafePreloadError(f"the project shadows the module {name}, which a library imports")


def _get_random_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().tolist()
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, *position = numpy_random.get_state()
        states["numpy"] = key.tolist(), position
    return states


def _advance_random_state(state: Any) -> object:
    """Return the state of a `random.Random` one draw after `state`."""
    generator = random.Random()
    generator.setstate(state)
    generator.getrandbits(32)
    return generator.getstate()


def _has_explicit_seed() -> bool:
    """Return whether an import set the seed of torch or NumPy, which reseeding in each worker would discard."""
    if (torch := sys.modules.get("torch")) and torch.initial_seed() < 2**32:  # torch's automatic seed has 53 bits
        return True
    try:
        return sys.modules["numpy.random"].get_bit_generator().seed_seq is None
    except (KeyError, AttributeError):  # NumPy is not loaded, or is too old to tell
        return False


def _list_open_files() -> set[str]:
    """Return the paths of open files, and of temporary directories, which the first worker to exit would delete."""
    paths = {owner.name for _, owner in list_finalizers() if type(owner).__name__ == "TemporaryDirectory"}
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            paths.add(os.readlink(f"/proc/self/fd/{descriptor}"))
        except OSError:  # the descriptor that `listdir` used is closed by now
            continue
    return paths


def _get_other_thread_names() -> set[str]:
    thread_names = set()
    for thread_id in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        try:
            with open(f"/proc/self/task/{thread_id}/comm", errors="replace") as file:
                thread_names.add(file.read().strip())
        except OSError:  # the thread has exited
            continue
    return thread_names
