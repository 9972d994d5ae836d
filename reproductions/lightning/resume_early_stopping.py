"""A save by steps at an epoch's last batch makes a restart lose that epoch's early-stopping check.

Needs lightning 2.6.6. Exits with 0 if that shows.
"""

import contextlib
import sys
import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, stop_at):
        super().__init__()
        self.layer, self.stop_at = torch.nn.Linear(1, 1), stop_at

    def training_step(self, batch, _index):
        if self.global_step == self.stop_at:
            raise InterruptedError
        return self.layer(batch).sum()

    def validation_step(self, _batch, _index):
        self.log("val_loss", abs(self.global_step - 8.0), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(folder, stop_at=None):
    """An epoch is 4 steps. It goes on from the folder, and returns its last step."""
    saver = ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=10,
        callbacks=[EarlyStopping("val_loss", patience=3), saver],
        plugins=[LightningEnvironment()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with contextlib.suppress(InterruptedError):
        trainer.fit(Model(stop_at), DataLoader(torch.ones(4, 1)), DataLoader([0]), ckpt_path="last")
    return trainer.global_step


with tempfile.TemporaryDirectory() as scratch:
    uninterrupted = fit(f"{scratch}/uninterrupted")
    fit(f"{scratch}/restarted", stop_at=12)
    restarted = fit(f"{scratch}/restarted")
print(f"the job stops at step {uninterrupted}, and at {restarted} if it is restarted after step 12")
shown = (uninterrupted, restarted) == (20, 24)
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
