"""The adapter for pytorch-pfn-extras. Its loaders and tensors are torch's own, and are graded there."""

from pathlib import Path

import pytorch_pfn_extras
import torch

# A process's first optimizer imports this, which takes seconds. Here that happens once, before the forks.
import torch._dynamo

from trainconform.adapters.ppe.parallel import Parallel
from trainconform.adapters.ppe.state import State
from trainconform.adapters.ppe.trainer import Trainer
from trainconform.backend import Backend


class PpeBackend(Backend):
    name = "ppe"
    version = str(pytorch_pfn_extras.__version__)
    packages = {"torch": str(torch.__version__)}  # noqa: RUF012
    options = (
        "snapshot(autoload=True) resumes. Background saves use ThreadWriter.",
        "The best model has a snapshot extension of its own, under a MinValueTrigger.",
        "Ranks meet through a file store, and use ppe's DistributedDataParallel and snapshot(saver_rank=0).",
    )
    glue = (
        "An endless iterator is given a train_len, since the trainer needs an epoch's length.",
        "Each rank adds its number to the seed.",
        "Clipping is a call of clip_grad_norm_ before the optimizer's step.",
    )
    known_deviations = Path(__file__).with_name("known.toml")

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer()

    def parallel(self) -> Parallel:
        return Parallel()
