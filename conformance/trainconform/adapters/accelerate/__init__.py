"""The adapter for Hugging Face's Accelerate."""

from pathlib import Path

import accelerate
import torch

# A process's first optimizer imports this, which takes seconds. Here that happens once, before the forks.
import torch._dynamo

from trainconform.adapters.accelerate.loader import Loader
from trainconform.adapters.accelerate.parallel import Parallel
from trainconform.adapters.accelerate.state import State
from trainconform.adapters.accelerate.trainer import Shuffling, Trainer
from trainconform.adapters.torch.loader import torchdata_version
from trainconform.adapters.with_option import WithOption
from trainconform.backend import Backend, Glue, Option

_ORDER = ("resume.epoch-order", "resume.random-state", "resume.exact*", "parallel.resume-per-rank")


class AccelerateBackend(Backend):
    name = "accelerate"
    version = str(accelerate.__version__)
    packages = {"torch": str(torch.__version__)} | torchdata_version()
    options = (
        "ProjectConfiguration(automatic_checkpoint_naming=True), without which nothing is rotated.",
        "resume.loader-state grades use_stateful_dataloader=True, without which a loader has no state.",
        "Ranks meet through a file store, and have find_unused_parameters where a layer may go unused.",
    )
    glue = (
        Glue(
            "The loop is the adapter's. It counts updates in a registered object, saves and stops. "
            "A restart calls load_state() if checkpoints/ has any entry.",
            touches=(
                "snapshot",
                "crash",
                "resume.learning-rate",
                "resume.optimizer",
                *_ORDER,
                "parallel.one-snapshot-per-step",
            ),
        ),
        Glue(
            "The adapter saves the count of saves, and puts it back into ProjectConfiguration.iteration. "
            "load_state leaves that at 0, and a restart then dies at its first save.",
            touches=("snapshot", "crash"),
            does=("snapshot.holds-its-step",),
        ),
        Glue(
            "The adapter counts batches, and gives the place to set_epoch and skip_first_batches.",
            touches=(*_ORDER, "resume.loader-state", "loader.reshuffles", "loader.ranks-partition"),
            does=("resume.data-order", "resume.accumulation", "parallel.resume-other-world"),
        ),
    )
    documented_options = (
        Option("use_seedable_sampler=True", f"{__name__}:Seedable", ("resume.loader-state",)),
        Option("use_seedable_sampler=True and DataLoader(generator=...)", f"{__name__}:OwnGenerator", _ORDER),
    )
    known_deviations = Path(__file__).with_name("known.toml")
    shuffling = Shuffling()

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer(self.shuffling)

    def loader(self) -> Loader:
        return Loader(self.shuffling.seedable_sampler)

    def parallel(self) -> Parallel:
        return Parallel(self.shuffling)


class Seedable(WithOption, AccelerateBackend):
    shuffling = Shuffling(seedable_sampler=True)


class OwnGenerator(WithOption, AccelerateBackend):
    shuffling = Shuffling(seedable_sampler=True, own_generator=True)
