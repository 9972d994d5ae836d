"""Lightning 2.6.6 loses an epoch if a StatefulDataLoader resumes from an epoch's last batch.

Exits with 0 if that shows, and a plain DataLoader loses none.
"""

import tempfile

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader


def steps_after_three_epochs(kind, folder, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        limit_val_batches=0,
        callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)],
        plugins=[LightningEnvironment()],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(BoringModel(), kind(RandomDataset(32, 4)), ckpt_path=checkpoint)
    return trainer.global_step


steps = []
for kind in (DataLoader, StatefulDataLoader):
    with tempfile.TemporaryDirectory() as folder:
        straight = steps_after_three_epochs(kind, folder)
        resumed = steps_after_three_epochs(kind, folder, f"{folder}/step=4.ckpt")
    print(f"{kind.__name__}: {straight} steps in a straight run, {resumed} if resumed from step 4")
    steps.append((straight, resumed))
assert steps == [(12, 12), (12, 8)]
print("reproduced")
