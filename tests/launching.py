"""Runs the installed command on small scripts, and exposes its output, exit code and report."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 150

GLOO = """\
import os, sys, time
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
"""
"""The preamble of most test scripts."""


def wait_until(condition, description=""):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"timed out waiting {description() if callable(description) else description}"
        )
        time.sleep(0.02)
    return result


class Job:
    def __init__(self, argv, directory, name, environment, **options):
        self.directory = directory
        self._report_path, self._stdout_path, self._stderr_path = (
            directory / f"{name}.{suffix}" for suffix in ("json", "out", "err")
        )
        with self._stdout_path.open("wb") as stdout, self._stderr_path.open("wb") as stderr:
            options = {"cwd": directory, "stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **options}
            environment = {"RANKRUN_REPORT": str(self._report_path), **environment}
            self.process = subprocess.Popen(list(map(str, argv)), env=environment, **options)

    @property
    def stdout(self):
        text = self._stdout_path.read_text(errors="replace")
        return re.sub(r"\[Gloo\] Rank .*\n", "", text)  # torch 2.8 prints these lines

    @property
    def stderr(self):
        return self._stderr_path.read_text(errors="replace")

    @property
    def report(self):
        return json.loads(self._report_path.read_text()) if self._report_path.exists() else {}

    @property
    def cause(self):
        return self.report.get("cause")

    @property
    def exit_code(self):
        return self.process.poll()

    def wait_until(self, condition):
        """Return the first truthy result of `condition`. Fail if the job exits before that."""

        def check_condition():
            has_exited = self.exit_code is not None
            result = condition()
            assert result or not has_exited, (
                f"the job exited early with code {self.exit_code}:\n{self.stdout}\n{self.stderr}"
            )
            return result

        return wait_until(check_condition, lambda: f"for a job that printed:\n{self.stdout}\n{self.stderr}")

    def wait(self):
        self.wait_until(lambda: self.exit_code is not None)
        return self


class Jobs:
    def __init__(self, directory):
        self.directory = directory
        self._marker = uuid.uuid4().hex
        self._jobs = []

    def write_script(self, *parts, name="train.py"):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(textwrap.dedent(part).lstrip("\n") for part in parts))
        return path

    def start(self, *argv, command=(BIN / "rankrun",), env=(), **options):
        environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "TEST_JOB": self._marker, **dict(env)}
        self._jobs.append(Job([*command, *argv], self.directory, f"job{len(self._jobs)}", environment, **options))
        return self._jobs[-1]

    def run(self, *argv, **options):
        return self.start(*argv, **options).wait()

    def find_processes(self):
        """Return all processes of these jobs, identified by their unique TEST_JOB environment variable."""
        processes = psutil.process_iter(["environ"])
        return [process for process in processes if (process.info["environ"] or {}).get("TEST_JOB") == self._marker]

    def close(self):
        try:
            for job in self._jobs:
                job.process.terminate()
            wait_until(lambda: not self.find_processes(), lambda: f"for {self.find_processes()} to exit")
        finally:
            for process in self.find_processes():
                with suppress(psutil.Error):
                    process.kill()
            for job in self._jobs:
                job.process.wait()
