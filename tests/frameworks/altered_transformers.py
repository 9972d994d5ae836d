"""The adapter, on a dataset that draws nothing. Shuffling, dropout, workers and the schedule stay."""

from dataclasses import replace

from trainconform.adapters.transformers import TransformersBackend
from trainconform.adapters.transformers.trainer import Trainer


class NoAugmentationTrainer(Trainer):
    def train(self, plan, probe):
        return super().train(replace(plan, augment=False), probe)


class NoAugmentation(TransformersBackend):
    known_deviations = None

    def trainer(self):
        return NoAugmentationTrainer()
