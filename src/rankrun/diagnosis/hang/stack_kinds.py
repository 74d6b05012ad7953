"""Classifies what a worker is doing from the stacks of its threads."""

import re
from typing import Literal

from rankrun.model.exceptions import Frame
from rankrun.model.snapshots import Snapshot, Stack, ThreadStack

StackKind = Literal["collective", "wait", "loading", "exiting", "debugging", "other"]
"""`collective` certainly depends on other ranks. `wait`, such as a backward pass, may."""

_DEBUGGER = re.compile(
    r"/(pdb|bdb|debugger|__main__|code|embed)\.py:(interaction|_cmdloop|interact|mainloop)$"
    r"|pydevd.*:_?do_wait_suspend$|debugpy/.*wait_for_(client|ready_to_run)|remote_pdb\.py:|/pudb/"
)
_DATA_LOADER = re.compile(r"torch/utils/data/dataloader\.py:_get_data$")
_AT_EXIT = re.compile(r"/threading\.py:_shutdown$|/multiprocessing/util\.py:_exit_function$")
_COLLECTIVE = re.compile(r"torch/(distributed/(distributed_c10d|utils)|nn/parallel/distributed)\.py$")
_MAY_WAIT = re.compile(r"torch/(distributed/(?!checkpoint)|autograd/|futures/|_ops\.py)")
_DISK_IO = re.compile(r"torch/(serialization\.py|package/|hub\.py|utils/data/|distributed/checkpoint/)")
_IDLE_THREAD = re.compile(r"/(threading|queue|selectors|connection)\.py:|/futures/thread\.py:_worker$")
_NEVER_COMMUNICATES = re.compile(
    r"/(tqdm|logging|wandb|tensorboard\w*|mlflow|sentry_sdk|loguru|rich|multiprocessing|psutil|fsspec)/"
    r"|torch/(utils/data/_utils/pin_memory|_inductor/compile_worker)|/futures/process\.py"
)
_THREADING_MODULE = re.compile(r"/(threading|queue|futures/thread)\.py$")


def classify_stack(snapshot: Snapshot) -> StackKind:
    locations = [f"{frame.file}:{frame.function}" for frame in snapshot.stack]
    if any(map(_DEBUGGER.search, locations)) or re.match(r"(\w+ = )?input\(", snapshot.current_expression):
        return "debugging"
    if snapshot.is_final or any(map(_AT_EXIT.search, locations)):
        return "exiting"
    if snapshot.initializing_group:
        return "collective"
    if any(map(_DATA_LOADER.search, locations)):
        return "loading"
    file = snapshot.stack[-1].file if snapshot.stack else ""
    if _COLLECTIVE.search(file):
        return "collective"
    if _MAY_WAIT.search(file) or ".wait()" in snapshot.current_expression:
        return "wait"
    return "other"


def can_wait_at(frame: Frame, uses_nccl: bool) -> bool:
    """Return whether a thread whose innermost frame is `frame` could be waiting for a collective."""
    is_cpu_wait = _COLLECTIVE.search(frame.file) or _MAY_WAIT.search(frame.file) or ".wait()" in frame.source
    return bool(is_cpu_wait) or (uses_nccl and not _DISK_IO.search(frame.file))


def has_own_deadline(stack: Stack) -> bool:
    return bool(stack) and stack[-1].function in ("monitored_barrier", "_store_based_barrier")


def has_unfinished_work(thread: ThreadStack) -> bool:
    """Return whether `thread` is a non-daemon thread that is not idle. It may be saving a checkpoint."""
    innermost = thread.stack[-1:]
    return not thread.daemon and not any(_IDLE_THREAD.search(f"{frame.file}:{frame.function}") for frame in innermost)


def could_communicate(thread: ThreadStack) -> bool:
    """Return whether `thread` could issue a collective. A timer can run any code, and a logging thread never does."""
    files = [frame.file for frame in thread.stack if not _THREADING_MODULE.search(frame.file)]
    is_timer = any(frame.function == "run" and "self.finished.wait" in frame.source for frame in thread.stack)
    return is_timer or (bool(files) and not _NEVER_COMMUNICATES.search(files[0]))
