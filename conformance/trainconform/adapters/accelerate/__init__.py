"""The adapter for Hugging Face's Accelerate."""

from pathlib import Path

import accelerate

from trainconform.adapters.accelerate.loader import Loader
from trainconform.adapters.accelerate.parallel import Parallel
from trainconform.adapters.accelerate.state import State
from trainconform.adapters.accelerate.trainer import Setup, Trainer
from trainconform.adapters.common import WithOption, import_ahead, installed_versions, read_lacks
from trainconform.backend import Backend, Glue, Option

# Preparing a loader imports these if they are installed.
import_ahead("datasets", "torchdata.stateful_dataloader")

_ORDER = ("resume.epoch-order", "resume.random-state", "resume.exact*", "parallel.resume-per-rank")


class AccelerateBackend(Backend):
    name = "accelerate"
    version = str(accelerate.__version__)
    packages = installed_versions("torch", "torchdata")
    options = (
        "ProjectConfiguration(automatic_checkpoint_naming=True), without which nothing is rotated.",
        "A loader's own state is graded with use_stateful_dataloader=True, without which it has none.",
        "Mixed precision is Accelerator(mixed_precision=...). On a CPU it makes no loss scaler.",
        "Ranks meet through a file store, and have find_unused_parameters where a layer may go unused.",
    )
    glue = (
        Glue(
            "The adapter has the training loop. It counts updates in a registered object, saves and stops. "
            "A restart calls load_state() if checkpoints/ has any entry.",
            touches=(
                "snapshot",
                "crash",
                "resume.learning-rate",
                "resume.optimizer",
                "resume.same-snapshots",
                *_ORDER,
                "parallel.one-snapshot-per-step",
            ),
        ),
        Glue(
            "The adapter saves the number of saves, and restores it to ProjectConfiguration.iteration. "
            "load_state leaves that at 0, and a restart then fails at its first save.",
            touches=("snapshot", "crash", "resume.same-snapshots"),
            does=("snapshot.holds-its-step",),
        ),
        Glue(
            "The adapter counts batches, and passes the position to set_epoch and skip_first_batches.",
            touches=(*_ORDER, "resume.loader-state", "loader.reshuffles", "loader.ranks-partition"),
            does=("resume.data-order", "resume.accumulation", "parallel.resume-other-world"),
        ),
    )
    documented_options = (
        Option("use_seedable_sampler=True", f"{__name__}:Seedable", ("resume.loader-state",)),
        Option("use_seedable_sampler=True and DataLoader(generator=...)", f"{__name__}:OwnGenerator", _ORDER),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")
    setup = Setup()

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer(self.setup)

    def loader(self) -> Loader:
        return Loader(self.setup.seedable_sampler)

    def parallel(self) -> Parallel:
        return Parallel(self.setup)


class Seedable(WithOption, AccelerateBackend):
    setup = Setup(seedable_sampler=True)


class OwnGenerator(WithOption, AccelerateBackend):
    setup = Setup(seedable_sampler=True, own_generator=True)
