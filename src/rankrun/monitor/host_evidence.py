"""Adds to a diagnosis the evidence that only this host has: OOM kill counters, files, ports and /dev/shm."""

import asyncio
import linecache
import os
import re
import shlex
import shutil
import time
from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from rankrun.diagnosis.certainty import cap_at_likely
from rankrun.diagnosis.crash import fixes
from rankrun.diagnosis.crash.candidates import get_active_exception
from rankrun.host import paths, ports
from rankrun.host.memory import MemoryInfo
from rankrun.model.diagnoses import Diagnosis, Evidence, Message
from rankrun.model.exceptions import ExceptionInfo
from rankrun.model.failures import WorkerExitInfo
from rankrun.model.spec import MonitorConfig
from rankrun.script_analysis.exits import find_raised_exit
from rankrun.script_analysis.kernel_calls import find_kernel_call
from rankrun.utils.formatting import format_size
from rankrun.utils.redaction import redact_command

_OOM_SAMPLE_INTERVAL_SECONDS = 2.0
_OOM_WINDOW_SECONDS = 20.0
"""A DataLoader takes up to 5 s to notice that its worker died. An older OOM kill hit an unrelated process."""
_KERNEL_ASSERTION = re.compile(r"[\w.]{1,80}:\d+: .{0,2000}?block: \[[\d,]+\], thread: \[[\d,]+\] Assertion .*")


class HostEvidenceCollector:
    def __init__(self, config: MonitorConfig) -> None:
        self._config = config
        self._memory = MemoryInfo()
        self._oom_samples = deque([(time.monotonic(), self._memory.read_oom_kills())])

    async def sample_oom_kills(self) -> None:
        while True:
            await asyncio.sleep(_OOM_SAMPLE_INTERVAL_SECONDS)
            self._oom_samples.append((now := time.monotonic(), self._memory.read_oom_kills()))
            while self._oom_samples[1][0] < now - _OOM_WINDOW_SECONDS:
                self._oom_samples.popleft()

    def add_evidence(
        self, diagnosis: Diagnosis, exit_info: WorkerExitInfo, world_size: int, peak_bytes: Mapping[int, int]
    ) -> Diagnosis:
        """May block on an unresponsive mount."""
        snapshot = exit_info.snapshot
        if (
            snapshot
            and snapshot.is_final
            and not (diagnosis.location or snapshot.exit_call or snapshot.uncaught_exception)
        ):
            diagnosis = self._locate_raised_exit(diagnosis, exit_info)
        if diagnosis.id == "cuda-kernel-fault":
            diagnosis = locate_kernel_fault(diagnosis, exit_info)
        if (frame := diagnosis.location) and not frame.source:
            source = linecache.getline(frame.file, frame.line).strip()
            diagnosis = replace(diagnosis, location=replace(frame, source=source))
        match diagnosis.id:
            case "killed":
                counts = zip(self._oom_samples[0][1], self._memory.read_oom_kills(), strict=True)
                in_cgroup, on_host = (None if old is None or new is None else new - old for old, new in counts)
                limit_bytes = self._memory.read_limit_bytes()
                return fixes.diagnose_sigkill(diagnosis, in_cgroup, on_host, peak_bytes, limit_bytes)
            case "missing-file" if path := diagnosis.arguments.get("path"):
                working_directory = (snapshot and snapshot.working_directory) or os.getcwd()
                return add_path_fixes(diagnosis, str(path), working_directory, self._config.script)
            case "batch-indivisible":
                raised = snapshot and get_active_exception(snapshot)
                batch_sizes = raised.batch_sizes if raised else {}
                return fixes.suggest_batch_sizes(diagnosis, world_size, batch_sizes, self._config.arguments)
            case "bad-arguments":
                return fixes.suggest_arguments(diagnosis, exit_info.output_tail)
            case "port-in-use" if port := diagnosis.arguments.get("port"):
                return add_port_owner(diagnosis, int(str(port)))
            case "shm-exhausted" if os.path.isdir("/dev/shm"):
                details = [Message("shm_size", {"size": format_size(shutil.disk_usage("/dev/shm").total)})]
                details += [Message("mapped_file")] if diagnosis.certainty == "possible" else []
                return replace(diagnosis, details=(*diagnosis.details, *details))
        return diagnosis

    def _locate_raised_exit(self, diagnosis: Diagnosis, exit_info: WorkerExitInfo) -> Diagnosis:
        config = self._config
        if not exit_info.exit_code or config.no_python:
            return diagnosis
        frame = find_raised_exit(config.script, config.as_module, exit_info.exit_code, exit_info.output_tail)
        return replace(cap_at_likely(diagnosis), location=frame) if frame else diagnosis  # a library may have raised


def locate_kernel_fault(diagnosis: Diagnosis, exit_info: WorkerExitInfo) -> Diagnosis:
    """Point to the line that launched the kernel if it can be inferred, and state which line is shown."""
    raised = get_active_exception(exit_info.snapshot) if exit_info.snapshot else None
    assertion_lines = (line for line in exit_info.output_tail.splitlines() if "] Assertion " in line)
    assertion = _KERNEL_ASSERTION.search(next(assertion_lines, ""))
    if assertion and all(assertion[0] not in evidence.text for evidence in diagnosis.evidence):
        first, others = diagnosis.evidence[:1], diagnosis.evidence[1:]
        diagnosis = replace(diagnosis, evidence=(*first, Evidence(assertion[0], exit_info.rank), *others))
    if not (reporting_frame := diagnosis.location):
        return diagnosis
    frames = raised.exception.frames if raised else (reporting_frame,)
    if raised and _is_raised_with_launch_blocking(raised.exception):
        detail = Message(fixes.EXACT_KERNEL_LINE_KEY)
    elif assertion and (launching_frame := find_kernel_call(assertion[0], frames)):
        diagnosis = replace(cap_at_likely(diagnosis), location=launching_frame)
        location = f"{os.path.basename(reporting_frame.file)}:{reporting_frame.line}"
        detail = Message("kernel_line_inferred", {"location": location})
    else:
        detail = Message("kernel_line_later")
    return replace(diagnosis, details=(detail, *diagnosis.details))


def _is_raised_with_launch_blocking(exception: ExceptionInfo) -> bool:
    """torch's own CUDA errors recommend CUDA_LAUNCH_BLOCKING unless it is set. Those of extensions never do."""
    is_from_torch = exception.type.endswith("AcceleratorError") or "TORCH_USE_CUDA_DSA" in exception.message
    return is_from_torch and "CUDA_LAUNCH_BLOCKING" not in exception.message and exception.previous is None


def add_path_fixes(diagnosis: Diagnosis, path: str, working_directory: str, script: str) -> Diagnosis:
    """Add fixes that say where the missing `path` was looked for, and what it may have been meant to be."""
    search = paths.search_path(path, working_directory, [os.path.dirname(os.path.abspath(script))])
    if os.path.exists(search.full_path):
        if "NotADirectoryError" in str(diagnosis.arguments.get("error")):  # then the file existed before the failure
            return diagnosis
        return fixes.add_fixes(diagnosis, Message("path_appeared", {"path": search.full_path}))
    messages = []
    if link := search.dangling_link:
        messages.append(Message("path_dangles", {"link": link, "to": os.readlink(link)}))
    elif search.alternative_path:
        key = "path_unexpanded" if path != os.path.expandvars(os.path.expanduser(path.strip())) else "path_elsewhere"
        messages.append(Message(key, {"directory": working_directory, "found": search.alternative_path}))
    elif search.similar_names:
        messages.append(Message("path_similar", {"similar": ", ".join(search.similar_names)}))
    messages.append(Message("path_looked_for", {"path": search.full_path, "folder": search.deepest_directory}))
    return fixes.add_fixes(diagnosis, *messages)


def add_port_owner(diagnosis: Diagnosis, port: int) -> Diagnosis:
    if owner := ports.find_port_owner(port):
        command = shlex.join(redact_command(owner.argv))[:100]
        return fixes.add_fixes(diagnosis, Message("port_holder", {"port": port, "pid": owner.pid, "command": command}))
    return diagnosis
