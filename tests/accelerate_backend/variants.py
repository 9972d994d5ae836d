"""The Accelerate adapter, each time without one setting that it says is a cure."""

from trainconform.adapters.accelerate import AccelerateBackend
from trainconform.adapters.accelerate.trainer import Trainer


class _PlainSampler(Trainer):
    seedable_sampler = False


class _NumbersFromZero(Trainer):
    def number_next_save(self, accelerator, progress):
        pass


class PlainSampler(AccelerateBackend):
    known_deviations = None

    def trainer(self):
        return _PlainSampler()


class NumbersFromZero(AccelerateBackend):
    known_deviations = None

    def trainer(self):
        return _NumbersFromZero()
