"""The adapter for Lightning: its Trainer, and the loaders and replicas that Fabric sets up."""

import gc
from pathlib import Path

import lightning

from trainconform.adapters.lightning.loader import Loader
from trainconform.adapters.lightning.parallel import Parallel
from trainconform.adapters.lightning.trainer import Trainer
from trainconform.adapters.torch.loader import torchdata_version
from trainconform.backend import Backend

# A full collection over all that is imported would take a fork longer than its job.
gc.freeze()


class LightningBackend(Backend):
    name = "lightning"
    version = str(lightning.__version__)
    packages = torchdata_version()
    options = (
        "ModelCheckpoint has every_n_train_steps, save_on_train_epoch_end=False and save_last=True.",
        'A restart is fit(ckpt_path="last").',
        'The newest are kept by save_top_k with monitor="global_step"; the best by a second ModelCheckpoint.',
        "save_on_exception=True, so that an error, Ctrl-C or SIGTERM leads to a save.",
        "The Trainer reads a StatefulDataLoader, which cures resume.data-order and resume.epoch-order.",
        "Background saves are AsyncCheckpointIO's.",
        "LightningEnvironment is given, so that Lightning does not look for SLURM or start MPI.",
        'Ranks have strategy="ddp". They are started outside Lightning, and meet through a file store.',
        "seed_everything(workers=True). loader.* grade torch's DataLoader after Fabric.setup_dataloaders.",
    )
    glue = ("The training step logs global_step, so that ModelCheckpoint can rank snapshots by it.",)
    known_deviations = Path(__file__).with_name("known.toml")

    def trainer(self) -> Trainer:
        return Trainer()

    def loader(self) -> Loader:
        return Loader()

    def parallel(self) -> Parallel:
        return Parallel()
