"""The adapter for Hugging Face's Accelerate."""

from pathlib import Path

import accelerate
import torch

# A process's first optimizer imports this, which takes seconds. Here that happens once, before the forks.
import torch._dynamo

from trainconform.adapters.accelerate.loader import Loader
from trainconform.adapters.accelerate.parallel import Parallel
from trainconform.adapters.accelerate.state import State
from trainconform.adapters.accelerate.trainer import Trainer
from trainconform.adapters.torch.loader import torchdata_version
from trainconform.backend import Backend


class AccelerateBackend(Backend):
    name = "accelerate"
    version = str(accelerate.__version__)
    packages = {"torch": str(torch.__version__)} | torchdata_version()
    options = (
        "ProjectConfiguration(automatic_checkpoint_naming=True), without which nothing is rotated.",
        "use_seedable_sampler=True: it cures resume.epoch-order and resume.data-order.",
        "A job's DataLoader has its own generator, so that starting it takes no draw from dropout's.",
        "resume.loader-state grades use_stateful_dataloader=True.",
        "Ranks meet through a file store, and have find_unused_parameters where a layer may go unused.",
    )
    glue = (
        "The loop is the adapter's: it counts updates and batches in a registered object, saves and stops.",
        "A restart calls load_state() if checkpoints/ has any entry, then set_epoch and skip_first_batches.",
        "It also sets ProjectConfiguration.iteration, which load_state leaves at 0: "
        "that cures snapshot.holds-its-step, whose restart otherwise dies at its first save.",
    )
    known_deviations = Path(__file__).with_name("known.toml")

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer()

    def loader(self) -> Loader:
        return Loader()

    def parallel(self) -> Parallel:
        return Parallel()
