"""The moving average of diffusers, saved by Accelerate as diffusers' training examples do it."""

from typing import Any

import diffusers
from accelerate_loop import Loop
from diffusers.training_utils import EMAModel

from trainconform.adapters.common import installed_versions
from trainconform.backend import Backend
from trainconform.pytorch import Job


class AveragingLoop(Loop):
    supports = (*Loop.supports, "average")
    _ema: Any = None

    def register(self, accelerator: Any, job: Job) -> None:
        self._weights = dict(job.model.named_parameters())
        if job.plan.average:
            self._ema = EMAModel(self._weights.values(), decay=job.plan.average)
            accelerator.register_for_checkpointing(self._ema)

    def average(self) -> Any:
        return self._ema and dict(zip(self._weights, self._ema.shadow_params, strict=True))

    def after_update(self) -> None:
        if self._ema:
            self._ema.step(self._weights.values())


class Diffusers(Backend):
    name = "diffusers"
    version = diffusers.__version__
    packages = installed_versions("accelerate")

    def trainer(self) -> Loop:
        return AveragingLoop()
