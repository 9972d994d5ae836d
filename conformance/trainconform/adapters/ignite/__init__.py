"""The adapter for PyTorch-Ignite. Its loaders and tensors are torch's own, and are graded there."""

from pathlib import Path

import ignite
import torch

# A process's first optimizer imports this, which takes seconds. Here that happens once, before the forks.
import torch._dynamo

from trainconform.adapters.ignite.parallel import Parallel
from trainconform.adapters.ignite.state import State
from trainconform.adapters.ignite.trainer import Trainer
from trainconform.backend import Backend


class IgniteBackend(Backend):
    name = "ignite"
    version = str(ignite.__version__)
    packages = {"torch": str(torch.__version__)}  # noqa: RUF012
    options = (
        "DeterministicEngine, in place of Engine: it cures resume.epoch-order.",
        "Checkpoint(include_self=True), loaded with the rest: it cures snapshot.rotates-after-restart.",
        "DiskSaver(require_empty=False), without which no job starts in a used folder.",
        "The best model has a Checkpoint of its own, whose state the regular one saves.",
        "Ranks meet through a file store. auto_model has find_unused_parameters where a layer may go unused.",
    )
    glue = (
        "A restart loads the checkpoint_N.pt with the highest N, if there is one.",
        "It is read by torch.load(weights_only=False): load_objects refuses DeterministicEngine's own state.",
        "Each rank adds its number to the seed, and calls DistributedSampler.set_epoch as an epoch starts.",
    )
    known_deviations = Path(__file__).with_name("known.toml")

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer()

    def parallel(self) -> Parallel:
        return Parallel()
