"""Training results are identical to those under torchrun, and to those of a run without a crash."""

import re
from importlib.util import find_spec

import pytest
from launching import BIN, ROOT

TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
settings = TrainingArguments(
    "out", use_cpu=True, ddp_backend="gloo", max_steps=3, logging_steps=1, save_strategy="no", report_to=[]
)
trainer = Trainer(model, settings, train_dataset=data)
trainer.train()
assert settings.world_size == 2
rank, losses = settings.process_index, [entry["loss"] for entry in trainer.state.log_history[:3]]
"""
LIGHTNING = """
import lightning
import torch

losses = []

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

lightning.seed_everything(0)
initial_rank = lightning.pytorch.utilities.rank_zero_only.rank
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=3, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4))
rank = trainer.global_rank
assert initial_rank == rank
"""
FSDP2 = """
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
rank, losses = dist.get_rank(), []
for step in range(3):
    loss = model(torch.randn(4, 4) + rank).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
"""
SAVE_LOSSES = """
import pathlib, sys, time
pathlib.Path(f"{sys.argv[1]}{rank}").write_text(" ".join(map(repr, losses)))
torch.distributed.barrier()
time.sleep(0.3)  # torch aborts if the interpreter exits while gloo's thread is still freeing a tensor
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("package", "script"),
    [("transformers", TRAINER), ("lightning", LIGHTNING), ("torch", FSDP2)],
    ids=["hf", "pl", "fsdp2"],
)
def test_framework_losses_match_torchrun(jobs, package, script):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    jobs.write_script(script, SAVE_LOSSES)
    losses = {}
    for name in ("torchrun", "rankrun"):
        argv = ["--nproc-per-node=2", "--local-addr=localhost", "train.py", name]
        job = jobs.run(*argv, command=[BIN / name], env={"HF_HUB_OFFLINE": "1"})
        assert job.exit_code == 0, job.stderr
        losses[name] = [(jobs.directory / f"{name}{rank}").read_text().split() for rank in (0, 1)]
    assert losses["rankrun"] == losses["torchrun"]
    assert len(losses["rankrun"][0]) == 3
    assert job.report["attempts"][0]["start"]["mode"] == "warm"


def test_example_weights_are_identical_after_two_restarts(jobs):
    example = ["--nproc-per-node=3", "--max-restarts=2", ROOT / "examples/train.py", "--steps=40", "--save-every=10"]
    baseline = jobs.run(*example, env={"CUDA_VISIBLE_DEVICES": ""})
    crashed = jobs.run(*example, "--checkpoint=last.pt", "--bad-label-at", 15, 33, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (baseline.exit_code, crashed.exit_code) == (0, 0)
    assert re.findall(r"start at step (\d+)", crashed.stdout) == ["0", "10", "30"]
    assert [attempt["cause"]["ranks"] for attempt in crashed.report["attempts"][:2]] == [[2], [2]]
    assert "weights" in baseline.stdout.splitlines()[-1]
    assert crashed.stdout.splitlines()[-1] == baseline.stdout.splitlines()[-1]
