"""The Accelerate adapter, without the settings that it says are cures."""

from trainconform.adapters.accelerate import AccelerateBackend
from trainconform.adapters.accelerate.trainer import Trainer


class _WithDefaults(Trainer):
    seedable_sampler = False

    def number_next_save(self, accelerator, progress):
        pass


class WithDefaults(AccelerateBackend):
    known_deviations = None

    def trainer(self):
        return _WithDefaults()
