"""Measures the seconds from a fault to the next training step, on network namespaces. Needs root, nftables and etcd.

python benchmarks/recovery.py [--rounds N] [-k TEXT]
"""

import argparse
import os
import re
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from hosts import Hosts
from launching import BIN, Jobs

SCRIPT = Path(__file__).parent / "jobs" / "steady.py"
STEP_TIMEOUT_SECONDS = 100
WORLD_SIZE_AFTER_FAULT = {"a rank crashes": 3, "a node is killed": 2, "a node is partitioned": 2, "a node joins": 4}
"""Each job starts with a world size of 3."""


def wait_for_first_step(agents, world_size, excluded_pid=None):
    """Return the timestamp and PID of the first step at `world_size`, or (None, None) after the timeout."""
    deadline = time.time() + STEP_TIMEOUT_SECONDS
    while time.time() < deadline:
        output = "".join(agent.stdout for agent in agents)
        for timestamp, size, pid in re.findall(r"STEP (\S+) (\d+) (\d+)\n", output):
            if int(size) == world_size and pid != excluded_pid:
                return float(timestamp), pid
        time.sleep(0.1)
    return None, None


def measure_recovery(launcher, backend, fault):
    """Return the recovery time in seconds, or None if the job does not recover."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Jobs(Path(directory))) as jobs,
        closing(Hosts(jobs)) as hosts,
    ):
        *node_hosts, etcd_host = hosts(5)
        hosts.write_hosts_file()
        endpoint = node_hosts[0].address if backend == "c10d" else etcd_host.start_etcd()
        # Both launchers wait 5 s for more nodes, instead of the default 30 s.
        flags = ["--nnodes=2:4", "--max-restarts=3", "--rdzv-conf=last_call_timeout=5", "--rdzv-id=job"]
        flags += [f"--rdzv-backend={backend}", f"--rdzv-endpoint={endpoint}"]
        environment = {"XDG_STATE_HOME": directory}
        if launcher == "torchrun":  # it rarely recovers with its shared store
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"

        def start_agent(host):
            return host.start(*flags, SCRIPT, command=[BIN / launcher], env=environment)

        agents = [start_agent(host) for host in node_hosts[:3]]
        _, initial_pid = wait_for_first_step(agents, 3)
        if not initial_pid:
            return None
        fault_injectors = (
            Path(directory, "crash1").touch,
            node_hosts[2].kill,
            node_hosts[2].drop_packets,
            lambda: agents.append(start_agent(node_hosts[3])),
        )
        fault_time = time.time()
        dict(zip(WORLD_SIZE_AFTER_FAULT, fault_injectors, strict=True))[fault]()
        resume_time, _ = wait_for_first_step(agents, WORLD_SIZE_AFTER_FAULT[fault], initial_pid)
        return resume_time and resume_time - fault_time


def format_durations(durations):
    recovered = [seconds for seconds in durations if seconds]
    parts = [f"{median(recovered):.1f} ({min(recovered):.1f}-{max(recovered):.1f})"] if recovered else []
    if timeout_count := len(durations) - len(recovered):
        parts.append(f"{timeout_count} of {len(durations)} not within {STEP_TIMEOUT_SECONDS} s")
    return "; ".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-k", default="", help="run only the rows whose name contains this text")
    options = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores\n\n| Fault | torchrun (s) | rankrun (s) |\n| --- | --- | --- |")
    for backend in ("c10d", "etcd"):
        for fault in WORLD_SIZE_AFTER_FAULT:
            if options.k in (name := f"{backend}: {fault}"):
                rounds = [
                    [measure_recovery(launcher, backend, fault) for launcher in ("torchrun", "rankrun")]
                    for _ in range(options.rounds)
                ]
                print(f"| {name} | {' | '.join(map(format_durations, zip(*rounds, strict=True)))} |", flush=True)


if __name__ == "__main__":
    main()
