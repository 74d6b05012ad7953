"""Helpers for multi-node jobs on the simulated hosts of `hosts.py`."""

import re

from launching import GLOO

TRAINING_LOOP = (
    GLOO
    + """\
import pathlib
print(f"START rank {rank} of {world} restart {os.environ['TORCHELASTIC_RESTART_COUNT']}")
step = 0
while True:
    done = torch.tensor(int(os.path.exists("finish")))
    dist.all_reduce(done)
    if done:
        break
    if pathlib.Path(f"crash{rank}").exists():
        pathlib.Path(f"crash{rank}").unlink()
        raise ValueError("planted")
    step += 1
    if step % 10 == 1:
        print(f"STEP {step} rank {rank} of {world}")
    time.sleep(0.05)
dist.destroy_process_group()
"""
)
"""Runs until the file `finish` exists. The file `crashN` makes rank N fail once."""


def build_rendezvous_flags(hosts, backend, nodes):
    """Return the flags for a rendezvous at the first host. For the etcd backends, start etcd on an additional host."""
    if backend == "static":
        return ["--nnodes", nodes, "--master-addr", hosts.first.address]
    endpoint = hosts.first.address if backend == "c10d" else hosts(1)[0].start_etcd()
    return [f"--nnodes={nodes}", f"--rdzv_backend={backend}", f"--rdzv_endpoint={endpoint}", "--rdzv_id=JOB"]


def start_on_hosts(hosts, flags, *argv, **options):
    is_static = "--master-addr" in flags
    return [
        host.start(*flags, *["--node-rank", node_rank] * is_static, *argv, **options)
        for node_rank, host in enumerate(hosts)
    ]


def parse_starts(job):
    """Return (rank, world size, restart count) for each START line that `TRAINING_LOOP` printed."""
    return [tuple(map(int, groups)) for groups in re.findall(r"START rank (\d+) of (\d+) restart (\d+)", job.stdout)]


def wait_for_step(jobs, world_size):
    """Wait until each job prints a new training step with the given world size."""
    offsets = [len(job.stdout) for job in jobs]
    for job, offset in zip(jobs, offsets, strict=True):
        job.wait_until(lambda job=job, offset=offset: re.search(rf"STEP .* of {world_size}\n", job.stdout[offset:]))


def wait_for_exit_codes(jobs):
    return [job.wait().exit_code for job in jobs]


def finish_job(jobs):
    (jobs[0].directory / "finish").touch()
    assert wait_for_exit_codes(jobs) == [0] * len(jobs), [job.stderr for job in jobs]
