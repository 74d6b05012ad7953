"""Trains a small classifier with DistributedDataParallel, and resumes from its checkpoint.

    rankrun --nproc-per-node 4 examples/train.py

A batch depends only on its step, so a resumed run ends with the same weights as an uninterrupted one.
"""

import argparse
import gc
import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

CLASSES = 3


def generate_batch(step, size):
    """Return points on three interleaved spirals, each labeled with the index of its spiral."""
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    radius = torch.rand(size, generator=generator)
    angle = labels * 2 * torch.pi / CLASSES + radius * 4 + torch.randn(size, generator=generator) * 0.1
    return torch.stack([radius * angle.sin(), radius * angle.cos()], dim=1), labels


def save_checkpoint(path, state):
    """Write a temporary file and rename it, so that a crash during the write leaves the previous checkpoint intact."""
    torch.save(state, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=96, help="global batch size")
    parser.add_argument("--checkpoint", type=Path, help="checkpoint file to save to and resume from")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    parser.add_argument("--bad-label-at", type=int, nargs="*", default=[], help="the step to fail at, per attempt")
    return parser.parse_args()


def train(args, device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    assert args.batch_size % world_size == 0, "the batch size must be divisible by the world size"

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    first_step = 0
    if args.checkpoint and args.checkpoint.exists():
        state = torch.load(args.checkpoint, map_location=device)
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        first_step = state["step"]
    if rank == 0:
        print(f"{world_size} ranks start at step {first_step}")
    model = nn.parallel.DistributedDataParallel(net)
    # DDP reduces gradients in a different order in its first iteration, so run a warm-up step for reproducibility.
    model(torch.zeros(1, 2, device=device)).sum().backward()

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for step in range(first_step + 1, args.steps + 1):
        points, labels = (part.chunk(world_size)[rank].to(device) for part in generate_batch(step, args.batch_size))
        if [step] == args.bad_label_at[attempt : attempt + 1] and rank == world_size - 1:
            labels[0] = CLASSES
        loss = nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(args.pause)
        if step % args.save_every == 0 and rank == 0:
            if args.checkpoint:
                state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                save_checkpoint(args.checkpoint, state)
            print(f"step {step:4}  loss {loss.item():.4f}")

    if rank == 0:
        points, labels = (part.to(device) for part in generate_batch(0, 1000))
        accuracy = (net(points).argmax(1) == labels).float().mean()
        weights = hashlib.sha256(str([tensor.tolist() for tensor in net.parameters()]).encode()).hexdigest()[:12]
        print(f"accuracy {accuracy:.1%}  weights {weights}")


def main():
    args = parse_arguments()
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    train(args, device)
    gc.collect()  # a DDP model that outlives its process group can hang or abort the exit
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
