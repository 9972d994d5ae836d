"""The Orbax adapter, changed in ways that show what its passes rest on."""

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


class RestoresNoIterator(OrbaxBackend):
    def start(self):
        grain.checkpoint.CheckpointHandler.restore = lambda *_, **__: None
