"""A typical Lightning job. docs/audit-fixes.md turns it into lightning_after.py."""

import sys
from pathlib import Path

import torch
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


out = Path(sys.argv[1])
seed_everything(0)
model, data = Model(), TensorDataset(torch.randn(32, 16), torch.randn(32, 1))
folder = out / "checkpoints"
last = ModelCheckpoint(folder, save_last="link")
trainer = Trainer(default_root_dir=out, max_epochs=4, accelerator="cpu", callbacks=[last])
trainer.fit(model, DataLoader(data, batch_size=8, shuffle=True), ckpt_path="last")
torch.save(model.state_dict(), out / "final.pt")
