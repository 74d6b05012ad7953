"""Times rankrun against torchrun and accelerate launch, alternating between them, and prints medians with their range.

python benchmarks/launch.py [--rounds N] [-k TEXT]
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

JOBS = Path(__file__).absolute().parent / "jobs"
BIN = Path(sys.executable).parent
LAUNCHERS = [name for name in ("torchrun", "accelerate", "rankrun") if (BIN / name).exists()]


def build_command(launcher, worker_count, job, *arguments, restarts=0):
    flags = ["--standalone", f"--nproc-per-node={worker_count}", f"--max-restarts={restarts}"]
    if launcher == "accelerate":
        with socket.create_server(("localhost", 0)) as listener:
            port = listener.getsockname()[1]
        # accelerate needs --multi_gpu to start multiple processes, even without GPUs.
        flags = ["launch", "--multi_gpu", f"--num_processes={worker_count}", f"--max_restarts={restarts}"]
        flags += ["--rdzv_backend=c10d", f"--main_process_port={port}"]
    return [BIN / launcher, *flags, JOBS / job, *arguments]


def capture_output(argv, **extra_environment):
    environment = {**os.environ, **extra_environment}
    return subprocess.run(argv, env=environment, capture_output=True, text=True, check=True, timeout=600).stdout


def build_wall_time_benchmark(worker_count, *job):
    def measure(launcher):
        start_time = time.perf_counter()
        capture_output(build_command(launcher, worker_count, *job))
        return time.perf_counter() - start_time

    return measure


def measure_recovery_time(launcher):
    # With its default shared store, torch's agent rarely recovers.
    environment = {} if launcher == "rankrun" else {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    stdout = capture_output(build_command(launcher, 4, "ddp.py", "crash", restarts=1), **environment)
    crash_time, next_step_time = map(float, re.findall(r"TIMESTAMP ([\d.]+)", stdout))
    return next_step_time - crash_time


def measure_step_time(launcher):
    stdout = capture_output(build_command(launcher, 2, "ddp.py", "steps", "6000"))
    return 1000 * float(re.findall(r"STEP ([\d.e-]+)", stdout)[0])


def measure_memory(launcher):
    """Return the total PSS in GB, which divides each shared page among the processes that map it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(build_command(launcher, 8, "ddp.py", "hold"), **pipes) as job:
        job.stdout.readline()
        launcher_process = psutil.Process(job.pid)
        processes = (launcher_process, *launcher_process.children(recursive=True))
        return sum(process.memory_full_info().pss for process in processes) / 1e9


BENCHMARKS = {
    "one all-reduce, 2 ranks (s)": build_wall_time_benchmark(2, "all_reduce.py"),
    "one all-reduce, 8 ranks (s)": build_wall_time_benchmark(8, "all_reduce.py"),
    "DDP with AdamW, one step and exit, 8 ranks (s)": build_wall_time_benchmark(8, "ddp.py", "once"),
    "crash to the next step, 4 ranks (s)": measure_recovery_time,
    "step time, 2 ranks (ms)": measure_step_time,
    "memory of all processes, DDP, 8 ranks (GB)": measure_memory,
}
SLOW_BENCHMARKS = {
    "one all-reduce, 64 ranks (s)": build_wall_time_benchmark(64, "all_reduce.py"),
    "HF Trainer, 3 steps, 4 ranks (s)": build_wall_time_benchmark(4, "hf_trainer.py"),
    "Lightning, 3 steps, 4 ranks (s)": build_wall_time_benchmark(4, "lightning_trainer.py"),
}


def format_median_and_range(values):
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("-k", default="", help="run only the benchmarks whose name contains this text")
    parser.add_argument(
        "--slow", action="store_true", help="run the 64-rank, HF Trainer and Lightning benchmarks instead"
    )
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as state_directory:
        os.chdir(state_directory)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", XDG_STATE_HOME=state_directory, HF_HUB_OFFLINE="1")
        capture_output(build_command("rankrun", 2, "ddp.py", "once"))  # warms the page cache for all launchers
        print(f"{len(os.sched_getaffinity(0))} cores\n")
        print(f"| Benchmark | {' | '.join(LAUNCHERS)} | torchrun / rankrun |\n|{' --- |' * (len(LAUNCHERS) + 2)}")
        for name, measure in (SLOW_BENCHMARKS if args.slow else BENCHMARKS).items():
            if args.k in name:
                columns = list(zip(*(list(map(measure, LAUNCHERS)) for _ in range(args.rounds)), strict=True))
                ratio = median(columns[0]) / median(columns[-1])
                print(f"| {name} | {' | '.join(map(format_median_and_range, columns))} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
