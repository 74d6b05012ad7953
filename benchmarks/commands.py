"""Measures the wall time of rankrun's subcommands, and the overhead of monitoring a running job.

python benchmarks/commands.py
"""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from launch import BIN, JOBS, build_command, format_median_and_range

NULL_STREAMS = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdin": subprocess.DEVNULL}
RANKRUN = BIN / "rankrun"
SAMPLE_SECONDS = 30


def measure_wall_time(name, *argv, rounds=5):
    times = []
    for _ in range(rounds):
        start_time = time.perf_counter()
        subprocess.run(argv, check=True, **NULL_STREAMS)
        times.append(time.perf_counter() - start_time)
    print(f"| {name} | {format_median_and_range(times)} s |", flush=True)


@contextmanager
def start_steady_job(worker_count):
    with subprocess.Popen(build_command("rankrun", worker_count, "steady.py"), stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        yield psutil.Process(job.pid)
        job.terminate()
        job.stdout.read()


def measure_cpu_overhead(agent):
    """Print the CPU usage per worker. The monitor thread is a worker's second thread: it starts before torch's."""
    workers = [child for child in agent.children() if "RANK" in child.environ()]
    threads = [(worker.pid, sorted(thread.id for thread in worker.threads())[1]) for worker in workers]

    def read_cpu_seconds():
        paths = [Path(f"/proc/{pid}/task/{thread}/schedstat") for pid, thread in threads]
        return sum(int(path.read_text().split()[0]) for path in paths) / 1e9, sum(agent.cpu_times()[:2])

    initial = read_cpu_seconds()
    time.sleep(SAMPLE_SECONDS)
    thread_percent, agent_percent = (
        100 * (end - start) / SAMPLE_SECONDS / len(workers)
        for start, end in zip(initial, read_cpu_seconds(), strict=True)
    )
    usage = f"monitor thread {thread_percent:.2f}% of a core, agent {agent_percent:.2f}%"
    print(f"| CPU for each of {len(workers)} ranks | {usage} |")


def measure_output_throughput():
    start_time, peak_rss = time.perf_counter(), 0
    job = subprocess.Popen(build_command("rankrun", 4, "flood.py", "250"), stdout=subprocess.DEVNULL)
    while job.poll() is None:
        with suppress(psutil.Error):
            peak_rss = max(peak_rss, psutil.Process(job.pid).memory_info().rss)
        time.sleep(0.02)
    throughput = 1000 / (time.perf_counter() - start_time)
    print(f"| 4 ranks print 1 GB | {throughput:.0f} MB/s, agent {peak_rss / 1e6:.0f} MB |")


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as state_directory:
        os.chdir(state_directory)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", XDG_STATE_HOME=state_directory)
        print("| Command | Median (range) |\n| --- | --- |")
        measure_wall_time("`--help`", RANKRUN, "--help")
        measure_wall_time("`causes`", RANKRUN, "causes")
        measure_wall_time("`check`", RANKRUN, "check")
        measure_wall_time("`watch -- true`", RANKRUN, "watch", "--", "true")
        job = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", JOBS / "all_reduce.py"]
        measure_wall_time("torchrun, one all-reduce, 2 ranks", *job)
        measure_wall_time("the same under `watch`", RANKRUN, "watch", "--", *job)
        for worker_count in (8, 64):
            with start_steady_job(worker_count) as agent:
                measure_cpu_overhead(agent)
                measure_wall_time(f"`ps`, {worker_count} ranks", RANKRUN, "ps")
            measure_wall_time(f"`explain`, a run of {worker_count} ranks", RANKRUN, "explain")
            measure_wall_time(
                f"`explain --html`, a run of {worker_count} ranks", RANKRUN, "explain", "--html", f"{worker_count}.html"
            )
        measure_output_throughput()


if __name__ == "__main__":
    main()
