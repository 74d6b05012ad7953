"""Reads the stack of a worker that cannot report it: one that holds the GIL, is stopped, or has no monitor thread."""

import ast
import json
import linecache
import os
import shutil
import subprocess
import sysconfig
from functools import lru_cache

from rankrun.model.exceptions import Frame
from rankrun.model.observations import LoopRange
from rankrun.model.snapshots import Stack

DUMP_TIMEOUT_SECONDS = 3.0


def dump_stack(pid: int) -> Stack:
    """Return the main thread's stack, using py-spy without pausing or signalling `pid`. Raises if ptrace is denied."""
    directories = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), *os.get_exec_path()]
    executable = shutil.which("py-spy", path=os.pathsep.join(directories)) or "py-spy"
    argv = [executable, "dump", "--nonblocking", "--json", f"--pid={pid}"]
    result = subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, timeout=DUMP_TIMEOUT_SECONDS)
    if not result.stdout:
        raise RuntimeError(f"py-spy exited with code {result.returncode}: {result.stderr.decode(errors='replace')}")
    threads = json.loads(result.stdout)
    main_thread = next((thread for thread in threads if thread["thread_name"] == "MainThread"), threads[-1])
    return tuple(
        Frame(
            frame["filename"], frame["line"], frame["name"], linecache.getline(frame["filename"], frame["line"]).strip()
        )
        for frame in reversed(main_thread["frames"])
    )


def find_innermost_loop(stack: Stack) -> LoopRange | None:
    for frame in reversed(stack):
        if enclosing := [loop for loop in _list_loops(frame.file) if loop.first_line <= frame.line <= loop.last_line]:
            return max(enclosing, key=lambda loop: loop.first_line)
    return None


@lru_cache(64)
def _list_loops(path: str) -> list[LoopRange]:
    nodes = ast.walk(ast.parse("".join(linecache.getlines(path))))
    loops = [node for node in nodes if isinstance(node, (ast.For, ast.While))]
    return [LoopRange(path, loop.lineno, loop.end_lineno or loop.lineno) for loop in loops]
