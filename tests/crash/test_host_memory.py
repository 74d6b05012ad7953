"""Classification of a real SIGKILL, with fake /proc and cgroup files for the kernel's OOM kill counters."""

import sys

import pytest

AGENT_SCRIPT = """
import pathlib, sys
import rankrun.host.memory
from rankrun.cli.main import main
rankrun.host.memory.PROC = pathlib.Path(sys.argv.pop(1))
sys.exit(main())
"""
SIGKILL_SCRIPT = """
import os, pathlib, sys, time
if os.environ["RANK"] == "0":
    time.sleep(600)
allocation = b"x" * (100 << 20)
for name in sys.argv[1:]:
    file = pathlib.Path(name)
    file.write_text(file.read_text().replace("oom_kill 4", "oom_kill 5"))
os.kill(os.getpid(), 9)
"""
CGROUP_LAYOUTS = {
    "v2": {
        "proc/self/cgroup": "0::/jobs/7\n",
        "proc/self/mountinfo": "30 20 0:26 / {root}/cg rw shared:4 - cgroup2 cgroup2 rw\n",
        "cg/jobs/7/memory.events": "oom 9\noom_kill 4\noom_group_kill 0\n",
        "cg/jobs/7/memory.max": "max\n",
        "cg/jobs/memory.max": f"{200 << 20}\n",
    },
    "v1": {
        "proc/self/cgroup": "5:memory:/docker/7\n0::/\n",
        "proc/self/mountinfo": "30 20 0:26 / {root}/unified rw - cgroup2 cgroup2 rw\n"
        "31 20 0:27 /docker/7 {root}/cg rw - cgroup cgroup rw,memory\n",
        "cg/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 4\n",
        "cg/memory.limit_in_bytes": f"{200 << 20}\n",
    },
    "none": {},
}


@pytest.mark.parametrize(
    ("layout", "incremented_files", "expected"),
    [
        ("v2", ["cg/jobs/7/memory.events", "proc/vmstat"], ("host-oom", "certain")),
        ("v1", ["cg/memory.oom_control"], ("host-oom", "certain")),
        ("none", ["proc/vmstat"], ("host-oom", "likely")),
        ("v2", ["proc/vmstat"], ("killed", "certain")),
        ("v1", [], ("killed", "certain")),
    ],
)
def test_counters_distinguish_oom_kill_from_other_sigkill(jobs, layout, incremented_files, expected):
    for name, text in {**CGROUP_LAYOUTS[layout], "proc/vmstat": "pgfault 1\noom_kill 4\n"}.items():
        jobs.write_script(text.format(root=jobs.directory), name=name)
    command = [sys.executable, "-c", AGENT_SCRIPT, jobs.directory / "proc"]
    job = jobs.run("--nproc-per-node=2", jobs.write_script(SIGKILL_SCRIPT), *incremented_files, command=command)
    assert (job.cause["id"], job.cause["certainty"]) == expected
    assert (job.exit_code, job.cause["ranks"]) == (137, [1])
    peak_bytes = job.report["attempts"][0]["ranks"][1]["peak_memory"]
    assert peak_bytes > 100 << 20
    assert f"1: {peak_bytes / 2**20:.0f} MiB" in job.cause["details"][0]
    assert ("the limit is 200 MiB" in job.cause["details"][0]) == (layout != "none")
