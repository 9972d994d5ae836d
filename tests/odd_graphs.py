"""Graph parts that are correct in unusual ways, or that must get no verdict."""

import numpy as np

from faulty.modes import GraphInHalfPrecision
from plain import PlainBackend, PlainGraph
from trainconform.backend import GraphPart, Unsupported


def backend(part):
    return type(part.__name__, (PlainBackend,), {"graph": lambda _: part(), "paddle_conventions": True})


@backend
class NeverCaptures(PlainGraph):
    def capture(self, model):
        return model

    def capture_function(self, function):
        return function


@backend
class EagerInTraining(PlainGraph):
    def run_graph(self, model, x):
        if model.training:
            return self.python(model, x, *self.state_of(model))[0]
        return super().run_graph(model, x)


@backend
class AlwaysCaptured(PlainGraph):
    def build(self, plan):
        return self.capture(super().build(plan))


@backend
class OtherModel(PlainGraph):
    def apply(self, operator, *arguments):
        return super().apply("sigmoid" if operator == "tanh" else operator, *arguments)


@backend
class MisspeltOperator(PlainGraph):
    def operators(self):
        return {"sofmax": super().operators()["softmax"]}


@backend
class ListsNoOperations(PlainGraph):
    def exported_operators(self, loaded):
        return []


WrongInAnyGraph = backend(GraphInHalfPrecision)


@backend
class WarmsUp(PlainGraph):
    """Its first three calls in each mode are eager."""

    def run_graph(self, model, x):
        calls = vars(model).setdefault("calls", [])
        calls.append(model.training)
        if model.plan and calls.count(model.training) <= 3:
            return self.python(model, x, *self.state_of(model))[0]
        return super().run_graph(model, x)


@backend
class RoundsOtherwise(PlainGraph):
    """Each result in a graph is off by up to 8 units in the last place."""

    noise = np.random.default_rng(0)

    def compute(self, operator, *arguments):
        result = np.asarray(super().compute(operator, *arguments))
        if not self.replaying or result.dtype != np.float32:
            return result
        return result * (1 + self.noise.uniform(-1, 1, result.shape) * 2**-21).astype(np.float32)


@backend
class RefusesChanges(PlainGraph):
    def read_factor(self, model):
        factor = super().read_factor(model)
        if model.is_captured and vars(model).setdefault("first_factor", factor) != factor:
            raise RuntimeError("the factor has changed since the capture")
        return factor


@backend
class CapturesNoFactor(PlainGraph):
    def capture(self, model):
        if model.plan.factor:
            raise RuntimeError("cannot follow the call")
        return super().capture(model)


@backend
class IgnoresTheFactor(PlainGraph):
    def read_factor(self, model):
        return 1.0


@backend
class Least(PlainGraph):
    """Only what the protocol requires."""

    supports = ()
    set_training, seed = GraphPart.set_training, GraphPart.seed
    load_state, assign = GraphPart.load_state, GraphPart.assign
    forward_no_grad, operators, export = GraphPart.forward_no_grad, GraphPart.operators, GraphPart.export

    def __init__(self):
        self.recording, self.tracing, self.replaying = True, None, False

    def build(self, plan):
        if plan.net.batch_norm:
            raise Unsupported("no batch normalization")
        return super().build(plan)
