import os

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


world_size = int(os.environ["WORLD_SIZE"])
trainer = lightning.Trainer(accelerator="cpu", devices=world_size, strategy="ddp", max_steps=3, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(128, 4), batch_size=4))
