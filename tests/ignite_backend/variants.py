"""The Ignite adapter, each time with one documented option changed."""

from dataclasses import replace

from ignite.engine import Engine

from trainconform.adapters.ignite import IgniteBackend
from trainconform.adapters.ignite.trainer import Trainer


class _WithDefaults(Trainer):
    engine_class = Engine
    include_self = False


class _WithWorkers(Trainer):
    def loader(self, plan, engine):
        return super().loader(replace(plan, workers=2), engine)


class WithDefaults(IgniteBackend):
    known_deviations = None

    def trainer(self):
        return _WithDefaults()


class WithWorkers(IgniteBackend):
    known_deviations = None

    def trainer(self):
        return _WithWorkers()
