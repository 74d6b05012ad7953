"""Classifies a source file as user code or library code. Workers import this, so it uses only the standard library."""

import re
from functools import lru_cache

_LIBRARY_PATH = re.compile(
    r"^<(?!ipython)|(?:^|/)(?:site|dist)-packages/|/lib(?:64)?/python\d[\d.]*t?/|\.egg/|\.pyx$"
    r"|^[A-Za-z]:/(?:.*/)?(?:[Pp]ython\d*|\w*conda\d*|miniforge\d*|envs/[^/]+)/[Ll]ib/"
    r"|(?:^|/)torch/(?:_\w+|amp|autograd|cuda|distributed|fx|jit|multiprocessing|nn|optim|serialization|utils)(?:/|\.py$)"
    r"|/rankrun/(?:worker|forkserver|services|launch|probe|engine)(?:/|\.py$)"  # the last two occur in logs of 0.1.0
    r"|/bin/[\w-]+$|/Scripts/[\w-]+(?:-script\.py|\.exe)"
)
_TORCH_OR_STDLIB_PATH = re.compile(r"/torch/|/lib(64)?/python[\d.]+t?/(?!site-packages|dist-packages)|^<")


@lru_cache(4096)
def is_user_file(path: str) -> bool:
    """Return whether `path` is the user's own code, judged by the path alone: it may come from another host's log."""
    return not _LIBRARY_PATH.search(path.replace("\\", "/"))


def is_torch_or_stdlib_file(path: str) -> bool:
    """Return whether `path` belongs to torch or the standard library, or is a pseudo-file such as `<string>`.

    This is narrower than `not is_user_file(path)`: other third-party packages, such as a trainer, do not match.
    """
    return _TORCH_OR_STDLIB_PATH.search(path) is not None
