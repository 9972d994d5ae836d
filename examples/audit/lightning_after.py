"""lightning_before.py, fixed so that it passes the audit. See docs/audit-fixes.md."""

import os
import sys
import zipfile
from pathlib import Path

import torch
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class SafeCheckpointIO(TorchCheckpointIO):
    """For a local or mounted folder."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        path = Path(path).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.tmp")
        with temporary.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        for folder in path.parents[:2]:
            descriptor = os.open(folder, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def load_checkpoint(self, path, *args, **kwargs):
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise ValueError(f"{path} is corrupted, in {member}")
        return super().load_checkpoint(path, *args, **kwargs)


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["rng"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        torch.set_rng_state(checkpoint["rng"])


out = Path(sys.argv[1])
seed_everything(0)
model, data = Model(), TensorDataset(torch.randn(32, 16), torch.randn(32, 1))
folder = out / "checkpoints"
last = ModelCheckpoint(folder, "last", enable_version_counter=False)
trainer = Trainer(
    default_root_dir=out, max_epochs=4, accelerator="cpu", callbacks=[last], plugins=[SafeCheckpointIO()]
)
trainer.fit(model, DataLoader(data, batch_size=8, shuffle=True), ckpt_path="last")
torch.save(model.state_dict(), out / "final.pt")
