"""Saves at each epoch's end, where Lightning resumes exactly."""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

out = Path(sys.argv[1])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Dropout(0.5 * ("--dropout" in sys.argv)), torch.nn.Linear(16, 1)
        )

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
data, model = torch.utils.data.TensorDataset(torch.randn(32, 16), torch.randn(32, 1)), Model()
saver = ModelCheckpoint(out / "checkpoints", save_top_k=-1)
trainer = lightning.Trainer(default_root_dir=out, max_epochs=4, accelerator="cpu", callbacks=[saver])
newest = max(out.glob("checkpoints/*.ckpt"), default=None)
trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=8), ckpt_path=newest)
torch.save(model.state_dict(), out / "final.pt")
