"""The adapter for pytorch-pfn-extras. Its loaders and tensors are torch's own, and are graded there."""

from pathlib import Path

import pytorch_pfn_extras

from trainconform.adapters.common import WithOption, installed_versions, read_lacks
from trainconform.adapters.ppe.parallel import Parallel
from trainconform.adapters.ppe.state import State
from trainconform.adapters.ppe.trainer import Setup, Trainer
from trainconform.adapters.torch.parallel import CLIPPING
from trainconform.backend import Backend, Glue, Option


class PpeBackend(Backend):
    name = "ppe"
    version = str(pytorch_pfn_extras.__version__)
    packages = installed_versions("torch")
    options = (
        "snapshot(autoload=True) resumes. Background saves use ProcessWriter, as its docs show.",
        "The best model has a snapshot extension of its own, under a MinValueTrigger.",
        "Mixed precision is Logic's autocast option, for the CPU. Its grad_scaler option needs a GPU.",
        "The log is LogReport's, at every iteration.",
        "Ranks meet through a file store, and use ppe's DistributedDataParallel and snapshot(saver_rank=0).",
    )
    glue = (
        Glue(
            "An endless iterator is given a train_len, since the trainer needs an epoch's length.",
            touches=("trainer.stops-at-limit",),
        ),
        Glue("Each rank adds its number to the seed.", touches=("parallel.resume-per-rank",)),
        Glue(CLIPPING, touches=("parallel.equals-one-process",)),
    )
    documented_options = (
        Option('a filename that ends in ".pt"', f"{__name__}:WithSuffix", ("snapshot.spares-other-files",)),
        Option(
            "DistributedSampler(num_replicas=1, rank=0)", f"{__name__}:WithSampler", ("resume.epoch-order",)
        ),
        Option("FailOnNonNumber", f"{__name__}:FailsOnNan", ("snapshot.keeps-last-good",)),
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


class WithSuffix(WithOption, PpeBackend):
    setup = Setup(suffix=".pt")


class FailsOnNan(WithOption, PpeBackend):
    setup = Setup(fail_on_non_number=True)


class WithSampler(WithOption, PpeBackend):
    setup = Setup(distributed_sampler=True)
