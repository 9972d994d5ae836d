"""The adapter for MMEngine, the training library of OpenMMLab."""

import os
from pathlib import Path

import mmengine

from trainconform.adapters.common import installed_versions
from trainconform.adapters.mmengine.trainer import Trainer
from trainconform.backend import Backend, Glue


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
    )
    glue = (
        Glue(
            "MMEngine counts batches, so with accumulation the adapter multiplies each limit and period.",
            touches=("resume.accumulation", "resume.exact"),
        ),
    )
    known_deviations = Path(__file__).with_name("known.toml")

    def start(self) -> None:
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

    def trainer(self) -> Trainer:
        return Trainer()
