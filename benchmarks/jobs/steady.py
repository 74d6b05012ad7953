"""Runs until the file `crashN` makes rank N fail. For each step, rank 0 prints the time, world size and its PID."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
crash_file, pid = Path(f"crash{dist.get_rank()}"), os.getpid()
while True:
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 0:
        print("STEP", time.time(), dist.get_world_size(), pid, flush=True)
    if crash_file.exists():
        crash_file.unlink()
        raise RuntimeError("injected failure")
    time.sleep(0.05)
