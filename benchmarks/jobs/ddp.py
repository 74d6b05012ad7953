"""DDP with AdamW. Rank 0 prints the measurement that the mode in argv[1] selects."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)))
optimizer = torch.optim.AdamW(model.parameters())


def train_step():
    optimizer.zero_grad()
    model(torch.randn(64, 256)).square().mean().backward()
    optimizer.step()


train_step()
if sys.argv[1] == "crash":
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if dist.get_rank() == 1:
            print("TIMESTAMP", time.time())
            raise RuntimeError("injected failure")
        train_step()
    elif dist.get_rank() == 0:
        print("TIMESTAMP", time.time())
elif sys.argv[1] == "hold":
    dist.barrier()
    if dist.get_rank() == 0:
        print(flush=True)
        sys.stdin.read()
elif sys.argv[1] == "steps":
    step_count, start_time = int(sys.argv[2]), time.perf_counter()
    for _ in range(step_count):
        train_step()
    if dist.get_rank() == 0:
        print("STEP", (time.perf_counter() - start_time) / step_count)
dist.barrier()
dist.destroy_process_group()
