"""The adapter for MMEngine, the training library of OpenMMLab."""

import os
from pathlib import Path

import mmengine

from trainconform.adapters.common import WithOption, import_ahead, installed_versions, read_lacks
from trainconform.adapters.mmengine.loader import Loader
from trainconform.adapters.mmengine.parallel import Parallel
from trainconform.adapters.mmengine.state import State
from trainconform.adapters.mmengine.trainer import Trainer
from trainconform.backend import Backend, Glue, Option

# Each Runner imports these.
import_ahead("distutils", "matplotlib.backends.backend_agg", "matplotlib.figure")


class MmengineBackend(Backend):
    name = "mmengine"
    version = str(mmengine.__version__)
    packages = installed_versions("torch")
    options = (
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1, without which MMEngine cannot load its own checkpoints on "
        "torch 2.6 or later.",
        "A limit in steps is the iteration-based loop with InfiniteSampler, and one in epochs the "
        "epoch-based loop with DefaultSampler.",
        "The best checkpoint and early stopping take their score from a validation loop over one sample.",
        "The log is LoggerHook's vis_data/scalars.json, with interval=1.",
        "Ranks meet through a file store, and the model is given in an MMDistributedDataParallel. The "
        "Runner's own set-up of both needs a GPU.",
        "loader.* grade torch's DataLoader as Runner.build_dataloader makes it, with DefaultSampler.",
    )
    glue = (
        Glue(
            "MMEngine counts batches, so with accumulation the adapter multiplies each limit and period.",
            touches=("resume.accumulation", "resume.exact"),
        ),
        Glue(
            "The loader's sampler is told each epoch, as the Runner's DistSamplerSeedHook does.",
            touches=("loader.reshuffles",),
        ),
    )
    documented_options = (
        Option("persistent_workers=True", f"{__name__}:PersistentWorkers", ("loader.worker-randomness",)),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")
    persistent_workers = False

    def start(self) -> None:
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

    def trainer(self) -> Trainer:
        return Trainer()

    def state(self) -> State:
        return State()

    def loader(self) -> Loader:
        return Loader(self.persistent_workers)

    def parallel(self) -> Parallel:
        return Parallel()


class PersistentWorkers(WithOption, MmengineBackend):
    persistent_workers = True
