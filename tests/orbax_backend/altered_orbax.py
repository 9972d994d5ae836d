"""The Orbax adapter, changed in ways that show what its verdicts rest on."""

from dataclasses import replace
from operator import itemgetter

import grain

from trainconform.adapters.orbax import OrbaxBackend
from trainconform.adapters.orbax.loader import IN_MEMORY
from trainconform.adapters.orbax.trainer import Trainer


class _GlobalDraws(Trainer):
    def batches(self, plan):
        samples = grain.MapDataset.source(plan.dataset()).seed(plan.seed)
        samples = samples.shuffle() if plan.shuffle else samples
        return iter(samples.batch(plan.batch_size).repeat().to_iter_dataset(IN_MEMORY))


class WithoutRandomMap(OrbaxBackend):
    def trainer(self):
        return _GlobalDraws()


class _BestFn(Trainer):
    def options(self, plan):
        return replace(super().options(plan), best_fn=itemgetter("score") if plan.keep_best else None)


class WithBestFn(OrbaxBackend):
    def trainer(self):
        return _BestFn()


class RestoresNoIterator(OrbaxBackend):
    def start(self):
        grain.checkpoint.CheckpointHandler.restore = lambda *_, **__: None
