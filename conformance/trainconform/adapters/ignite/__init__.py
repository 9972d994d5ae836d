"""The adapter for PyTorch-Ignite. Its loaders and tensors are torch's own, and are graded there."""

from pathlib import Path

import ignite

from trainconform.adapters.common import WithOption, installed_versions, read_lacks
from trainconform.adapters.ignite.parallel import Parallel
from trainconform.adapters.ignite.state import State
from trainconform.adapters.ignite.trainer import Setup, Trainer
from trainconform.backend import Backend, Glue, Option

_ORDER = (
    *("resume.epoch-order", "resume.data-order", "resume.random-state", "resume.accumulation"),
    *("resume.exact*", "parallel.resume-*"),
)


class IgniteBackend(Backend):
    name = "ignite"
    version = str(ignite.__version__)
    packages = installed_versions("torch")
    options = (
        "DiskSaver(require_empty=False), without which no job starts in a used folder.",
        "The best model has a Checkpoint of its own, whose state the regular one saves.",
        'Mixed precision is the training step of amp_mode="amp".',
        "Ranks meet through a file store. auto_model has find_unused_parameters where a layer may go unused.",
    )
    glue = (
        Glue(
            "Ignite does not look for a checkpoint. The adapter picks the file with the highest step.",
            touches=("snapshot", "resume", "crash", "parallel.one-snapshot-per-step", *_ORDER),
            does=(
                *("snapshot.moved-folder", "snapshot.ignores-mtime"),
                *("crash.truncated-newest", "crash.missing-part", "crash.second-writer"),
            ),
        ),
        Glue(
            "Ignite counts batches, so with accumulation the adapter multiplies each limit and period.",
            touches=("resume.accumulation", "resume.exact"),
        ),
        Glue(
            "Ignite's autocast is CUDA's. To grade its use of a scaler, the adapter gives it a GradScaler "
            "for the CPU, and a model_fn that computes in float16.",
            touches=("*.overflow-skips-step", "resume.loss-scale"),
        ),
        Glue(
            "The adapter names what Checkpoint saves, including the scaler, EMAHandler's model and "
            "EarlyStopping. It attaches those handlers to the Checkpoint's event, and before it.",
            touches=("resume.loss-scale", "resume.weight-average", "resume.early-stopping"),
        ),
        Glue(
            "Each rank adds its number to the seed, and calls DistributedSampler.set_epoch at each epoch.",
            touches=("parallel.resume-*",),
        ),
    )
    documented_options = (
        Option(
            "Checkpoint(include_self=True)",
            f"{__name__}:IncludeSelf",
            (
                "snapshot.keeps-best",
                "snapshot.rotates-after-restart",
                "snapshot.limit-lowered",
                "resume.same-snapshots",
            ),
        ),
        Option("a save on Events.COMPLETED", f"{__name__}:SavesOnCompleted", ("snapshot.saves-at-end",)),
        Option("TerminateOnNan", f"{__name__}:StopsOnNan", ("snapshot.keeps-last-good",)),
        Option("DeterministicEngine", f"{__name__}:Deterministic", _ORDER),
        Option(
            "DeterministicEngine and num_workers=2",
            f"{__name__}:DeterministicWithWorkers",
            ("resume.data-order", "resume.exact*"),
        ),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")
    setup = Setup()

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer(self.setup)

    def parallel(self) -> Parallel:
        return Parallel(self.setup)


class IncludeSelf(WithOption, IgniteBackend):
    setup = Setup(include_self=True)


class SavesOnCompleted(WithOption, IgniteBackend):
    setup = Setup(save_on_completed=True)


class StopsOnNan(WithOption, IgniteBackend):
    setup = Setup(terminate_on_nan=True)


class Deterministic(WithOption, IgniteBackend):
    setup = Setup(deterministic=True)


class DeterministicWithWorkers(WithOption, IgniteBackend):
    setup = Setup(deterministic=True, least_workers=2)
