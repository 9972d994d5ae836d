"""Lightning in the set-ups that some of its public bugs need."""

from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from trainconform.adapters.lightning import LightningBackend
from trainconform.adapters.lightning.trainer import Setup, Trainer
from trainconform.backend import Plan


class LastOnlyTrainer(Trainer):
    supports = ("save_every", "keep", "resume")

    def by_steps(self, plan: Plan) -> dict[str, Any]:
        """These releases would also save at each epoch's end."""
        return super().by_steps(plan) | {"save_on_train_epoch_end": False}

    def checkpoints(self, plan: Plan) -> list[Any]:
        if plan.keep != 1:
            return super().checkpoints(plan)
        return [ModelCheckpoint(save_top_k=0, save_last=True, **self.by_steps(plan))]


class LastOnly(LightningBackend):
    """One checkpoint file, which each save replaces."""

    options = (*LightningBackend.options, "A limit of 1 is save_top_k=0, so that last.ckpt is the only file.")

    def trainer(self) -> Trainer:
        return LastOnlyTrainer(self.setup)


class SeededWorkers(LightningBackend):
    options = (*LightningBackend.options, "seed_everything(workers=True).")
    setup = Setup(seeds_workers=True)


class ForegroundTrainer(Trainer):
    supports = ("save_every", "keep", "resume")


class Foreground(LightningBackend):
    def trainer(self) -> Trainer:
        return ForegroundTrainer(self.setup)
