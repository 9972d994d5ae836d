"""Optimizers that lose small updates, or give one parameter another's moments."""

import itertools
import warnings

import numpy as np

from faulty.registry import fails
from plain import PlainState
from plain.model import Half


@fails("precision.small-updates", "bfloat16 parameters; 64 updates")
class KeepsNoMasterWeights(PlainState):
    def step(self, model, optimizer, inputs, targets):
        super().step(model, optimizer, inputs, targets)
        if self.rounds(model):
            model.values |= {name: each.astype(np.float32) for name, each in self.read(model).items()}

    def rounds(self, model):
        return isinstance(model, Half)


@fails("precision.small-updates", "expected about 0.00391")
class KeepsMastersForBfloat16Alone(KeepsNoMasterWeights):
    def rounds(self, model):
        return isinstance(model, Half) and model.dtype == "float16"


@fails("state.moments-follow-parameters", "built in the same order, and listed in the other")
class MatchesMomentsByPosition(PlainState):
    def joint_optimizer(self, models, learning_rate):
        return super().joint_optimizer(dict(enumerate(models.values())), learning_rate)


@fails("state.moments-follow-parameters", "built in the same order, and listed in the other")
class WarnsAndSwapsMoments(MatchesMomentsByPosition):
    def set_optimizer_state(self, optimizer, state):
        warnings.warn("moments are matched by their order", stacklevel=1)
        super().set_optimizer_state(optimizer, state)


@fails("state.moments-follow-parameters", "built and listed in the other order")
class MatchesMomentsByAge(PlainState):
    def __init__(self):
        self.built = itertools.count()

    def build(self, net):
        model = super().build(net)
        model.age = next(self.built)
        return model

    def joint_optimizer(self, models, learning_rate):
        return super().joint_optimizer({model.age: model for model in models.values()}, learning_rate)
