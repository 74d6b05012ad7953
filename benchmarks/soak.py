"""Injects a random fault into jobs at a random time, and checks the invariants that must hold after any fault.

python benchmarks/soak.py faults [--runs N] [--seed N]     (filling a disk needs root, to mount a tmpfs)
python benchmarks/soak.py healthy [--runs N]               (under CPU load)
python benchmarks/soak.py restarts [--runs N]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from launching import GLOO, Jobs, wait_until

WORKER_COUNT = 3
TRAINING_LOOP = """
    for step in range(int(sys.argv[1])):
        total = torch.ones(8)
        dist.all_reduce(total)
        assert total[0] == world
        print(rank, step)
        time.sleep(0.02)
    dist.destroy_process_group()
    """
DDP = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    model(torch.ones(4)).sum().backward()
    """
SIGNALS = {"worker": "KILL STOP SEGV TERM", "fork-server": "KILL STOP", "store": "KILL STOP", "agent": "KILL STOP TERM"}
FAULTS = [*((target, name) for target, names in SIGNALS.items() for name in names.split()), ("disk", "full")]
EXPECTED_CAUSE_IDS = {"KILL": "killed", "STOP": "rank-stalled", "SEGV": "native-crash", "TERM": "terminated"}


def find_targets(job, target):
    """Return (process, rank or None) pairs of that type. The store is forked from the fork server, so it is newer."""
    agent = psutil.Process(job.process.pid)
    children = [(child, child.environ()) for child in sorted(agent.children(), key=lambda child: child.pid)]
    workers = [(child, int(env["RANK"])) for child, env in children if "RANK" in env]
    services = [(child, None) for child, env in children if not {"RANK", "GUARD"} & env.keys()]
    return {"agent": [(agent, None)], "worker": workers, "fork-server": services[:1], "store": services[1:2]}[target]


def inject_fault(job, rng, target, name, state_directory):
    """Send the signal SIG`name` to a random process of type `target`, or fill the disk. Return the target's rank."""
    if target == "disk":
        with suppress(OSError):
            (state_directory / "filler").write_bytes(bytes(1 << 20))
        return None
    while job.exit_code is None:
        with suppress(psutil.Error, IndexError):
            process, rank = rng.choice(find_targets(job, target))
            process.send_signal(signal.Signals[f"SIG{name}"])
            if (target, name) == ("agent", "STOP"):
                time.sleep(rng.uniform(0, 8))
                process.resume()
            return rank
        time.sleep(0.01)
    return None


def run_fault_trial(rng, directory):
    target, name = rng.choice(FAULTS)
    (state_directory := directory / "state").mkdir()
    with ExitStack() as stack:
        if target == "disk":
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", state_directory], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", state_directory])
        jobs = stack.enter_context(closing(Jobs(directory)))
        flags = [f"--nproc-per-node={WORKER_COUNT}", f"--max-restarts={rng.randrange(2)}", "--shutdown-timeout=2"]
        env = {"XDG_STATE_HOME": str(state_directory)}
        job = jobs.start(
            *flags, "--stall-notice=2", "--hang-timeout=5", jobs.write_script(GLOO, TRAINING_LOOP), 40, env=env
        )
        if rng.random() < 0.6:  # otherwise most faults would occur while torch is imported
            job.wait_until(lambda: job.report.get("attempts"))
        time.sleep(rng.uniform(0, 1.3))
        rank = inject_fault(job, rng, target, name, state_directory)
        job.wait()
        wait_until(lambda: not jobs.find_processes(), "for orphans to exit")
        assert "/src/rankrun/" not in job.stderr, job.stderr
        if target == "disk" or (target, name) == ("agent", "STOP"):
            assert (job.exit_code, len(job.stdout.splitlines())) == (0, 40 * WORKER_COUNT), job.stderr
        for cause in filter(None, (attempt["cause"] for attempt in job.report.get("attempts", ()))):
            if cause["certainty"] == "certain":
                expected = (EXPECTED_CAUSE_IDS[name], [] if rank is None else [rank])
                assert (cause["id"], cause["ranks"]) == expected, f"{target} {name} {expected}: {cause}"
        for run_directory in state_directory.glob("rankrun/runs/*"):
            explain_job = jobs.run("explain", "--json", run_directory)
            assert explain_job.exit_code == 0, f"{target} {name}: {explain_job.stderr}"
            assert json.loads(explain_job.stdout)["outcome"] != "running"
        return f"{target} {name}: {job.report.get('outcome', 'no report')}"


def run_healthy_trial(rng, directory):
    with closing(Jobs(directory)) as jobs:
        steps, warm_start = rng.randrange(30), rng.choice(["auto", "auto", "auto", "off"])
        training_loop = (
            TRAINING_LOOP if rng.random() < 0.5 else TRAINING_LOOP.replace("dist.destroy_process_group", "dist.barrier")
        )
        script = jobs.write_script(GLOO, DDP * (rng.random() < 0.3), training_loop)
        job = jobs.run(
            "--nproc-per-node=2", "--warm-start", warm_start, script, steps, env={"XDG_STATE_HOME": str(directory)}
        )
        assert (job.exit_code, job.stderr, len(job.stdout.splitlines())) == (0, "", 2 * steps), (
            job.exit_code,
            warm_start,
            job.stderr,
        )
        return "clean"


def run_trials(run_trial, runs, seed):
    outcomes = Counter()
    for trial_seed in range(seed, seed + runs):
        with tempfile.TemporaryDirectory() as directory:
            try:
                outcomes[run_trial(random.Random(trial_seed), Path(directory))] += 1
            except AssertionError as error:
                outcomes["FAILED"] += 1
                print(f"seed {trial_seed}: {error}", flush=True)
    print(*(f"{count:4}  {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    return "FAILED" in outcomes


def measure_restart_leaks(count):
    with tempfile.TemporaryDirectory() as directory, closing(Jobs(Path(directory))) as jobs:
        failing_script = f"""
            dist.barrier()
            if rank == 0:
                print(flush=True)
                assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "{count}"
            dist.barrier()
            time.sleep(600)
            """
        env = {"XDG_STATE_HOME": directory}
        job = jobs.start(
            "--nproc-per-node=2", f"--max-restarts={count}", jobs.write_script(GLOO, failing_script), env=env
        )
        for restart_count in range(0, count + 1, count // 5):
            job.wait_until(lambda restart_count=restart_count: len(job.stdout) > restart_count)
            agent, store = (
                psutil.Process(job.process.pid),
                (find_targets(job, "store") or find_targets(job, "fork-server"))[0][0],
            )
            sizes = (f"{process.memory_info().rss / 1e6:.1f} MB, {process.num_fds()} fds" for process in (agent, store))
            print(f"after {restart_count} restarts: agent {next(sizes)}; store {next(sizes)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["faults", "healthy", "restarts"])
    parser.add_argument("--runs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if args.kind == "restarts":
        return measure_restart_leaks(args.runs or 500)
    if args.kind == "faults":
        return run_trials(run_fault_trial, args.runs or 300, args.seed)
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        return run_trials(run_healthy_trial, args.runs or 200, args.seed)


if __name__ == "__main__":
    sys.exit(main())
