import itertools
import os

import numpy as np

from faulty.registry import fails
from plain import PlainState
from plain.model import Mlp, Traced
from plain.state import Parameters, Replicated


@fails("state.round-trip", "weights after loading zeros")
class LeavesOutBiases(PlainState):
    def live(self, model):
        return {key: value for key, value in super().live(model).items() if "/b" not in key}


@fails("state.round-trip", "weights after loading the state")
class RoundsToHalf(PlainState):
    def get_state(self, model):
        return {key: value.astype(np.float16).astype(np.float32) for key, value in self.live(model).items()}


@fails("state.file-round-trip", "a transposed tensor")
class WritesMemoryOrder(PlainState):
    def save(self, state, path):
        super().save({key: value.ravel("K").reshape(value.shape) for key, value in state.items()}, path)


@fails("state.file-round-trip", "expected float32[]; actual: float32[1]")
class WidensScalars(PlainState):
    def save(self, state, path):
        super().save({key: np.ascontiguousarray(value) for key, value in state.items()}, path)


@fails("state.file-round-trip", "a bfloat16 tensor")
class ForgetsBfloat16(PlainState):
    dtypes = ("float32", "bfloat16")


@fails("state.file-round-trip", "= -0.0")
class LosesTheSignOfZero(PlainState):
    dtypes = ("float32",)

    def load(self, path):
        return {key: value + np.float32(0) for key, value in super().load(path).items()}


@fails("state.load-copies", "= 0.0")
class KeepsTheGivenArrays(PlainState):
    def set_state(self, model, state):
        model.values = {key.removeprefix("net/"): value for key, value in state.items()}


@fails("state.buffers", "mean[0]")
class LeavesOutStatistics(PlainState):
    def live(self, model):
        return {f"net/{name}": model.values[name] for name in model.trained}


@fails("state.tied-weights", "the second use of the shared weight")
class UntiesOnLoad(PlainState):
    def set_state(self, model, state):
        model.values = {key.removeprefix("net/"): value.copy() for key, value in state.items()}


@fails("state.tied-weights", "through a .npz file")
class WritesASharedWeightOnce(PlainState):
    def save(self, state, path):
        firsts = {value.tobytes(): key for key, value in reversed(state.items())}
        super().save({key: state[key] for key in firsts.values()}, path)


class RegistersAtFirst(Parameters):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.first = list(parameters)

    def registered(self):
        return self.first


@fails("state.parameter-list", "values in its state dict")
class AppendsWithoutRegistering(PlainState):
    def parameter_list(self, parameters):
        return RegistersAtFirst(parameters)


@fails("state.parameter-list", "actual: [1, 2, 11, 3,")
class OrdersIndicesAsText(PlainState):
    def parameter_list(self, parameters):
        return Parameters(parameters[index] for index in sorted(range(len(parameters)), key=str))


@fails("state.replaced-parameter", "expected [2, 6, 40]; actual: [2, 4, 6]")
class TrainsTheReplacedEntry(AppendsWithoutRegistering):
    pass


@fails("state.wrapper-round-trip", "the inner model's weights")
class WrapperLoadsNothing(PlainState):
    def set_state(self, model, state):
        if not isinstance(model, Replicated):
            super().set_state(model, state)


@fails("state.mismatch-reported", "is missing")
class SkipsMissingKeys(PlainState):
    def check(self, key, target, state):
        if key in state:
            super().check(key, target, state)


@fails("state.mismatch-reported", "is missing")
class NamesEveryKeyAlike(SkipsMissingKeys):
    def check(self, key, target, state):
        print(f"loading {key}")
        super().check(key, target, state)


@fails("state.mismatch-reported", "has length 1")
class Broadcasts(PlainState):
    def check(self, key, target, state):
        if key not in state or state[key].size != 1:
            super().check(key, target, state)


@fails("state.mismatch-reported", "does not fit")
class RefusesWithoutAName(PlainState):
    def check(self, key, target, state):
        super().check("something", target, {"something": state[key]} if key in state else {})


@fails("state.rejected-load-changes-nothing", "weights after the load raised ValueError")
class ChecksAsItCopies(PlainState):
    def set_state(self, model, state):
        for key, target in self.live(model).items():
            self.check(key, target, state)
            target[...] = state[key]


@fails("state.optimizer-round-trip", "in a new process")
class ForgetsTheStepCount(PlainState):
    def set_optimizer_state(self, optimizer, state):
        optimizer.state = dict(state, t=np.array(0))


@fails("state.optimizer-round-trip", "in the same process")
class NamesByACounter(PlainState):
    models = itertools.count()

    def build(self, net):
        model = Mlp(net)
        model.prefix = f"model{next(self.models)}/"
        return model

    def get_optimizer_state(self, optimizer):
        return {optimizer.model.prefix + key: value for key, value in optimizer.state.items()}

    def set_optimizer_state(self, optimizer, state):
        optimizer.state = {
            key: state.get(optimizer.model.prefix + key, old) for key, old in optimizer.state.items()
        }


@fails("state.optimizer-mismatch-reported", "they pass in silence")
class LoadsTheMomentsThatItFinds(PlainState):
    def set_optimizer_state(self, optimizer, state):
        optimizer.state |= state


# Right in eager mode, and wrong in graph mode.


def folding(is_constant):
    """A capture that takes some operands for constants."""

    class Folding(Traced):
        def source(self, name, training):
            constant = self.values[name].copy()
            return (lambda: constant) if is_constant(name, training) else super().source(name, training)

    return staticmethod(Folding)


@fails("state.round-trip", "graph mode; two dense layers outputs after loading zeros, in evaluation")
class FoldsWeightsForEvaluation(PlainState):
    capture = folding(lambda name, training: not training)


@fails("state.round-trip", "graph mode; two dense layers outputs after loading zeros, in training")
class FoldsBiasesForTraining(PlainState):
    capture = folding(lambda name, training: training and name.startswith("b"))


@fails("state.round-trip", "graph mode; two dense layers loading zeros: expected it comes to an end")
class DiesOfALoadIntoAGraph(PlainState):
    def set_state(self, model, state):
        if isinstance(model, Traced):
            os._exit(1)
        super().set_state(model, state)


@fails("state.buffers", "graph mode; batch normalization, after 3 steps outputs after the load")
class FoldsStatistics(PlainState):
    capture = folding(lambda name, training: not training and name in ("mean", "variance"))


@fails("state.buffers", "graph mode; batch normalization, after 3 steps, a load and 3 steps of the graph")
class GraphMovesItsOwnStatistics(PlainState):
    capture = folding(lambda name, training: training and name in ("mean", "variance"))


@fails("state.tied-weights", "graph mode; two layers share a weight; the state goes direct the second use")
class CaptureUnties(PlainState):
    def capture(self, model):
        model.values = {name: value.copy() for name, value in model.values.items()}
        return Traced(model)


@fails("state.load-copies", "graph mode; a state dict is loaded, and then zeroed in place")
class GraphAdoptsTheGivenArrays(KeepsTheGivenArrays):
    def set_state(self, model, state):
        (KeepsTheGivenArrays if isinstance(model, Traced) else PlainState).set_state(self, model, state)


@fails("state.parameter-list", "graph mode; a list of 11 parameters; one is appended gradients")
class CapturesTenEntriesAtMost(PlainState):
    def captured_square_gradients(self, parameter_list):
        return self.square_gradients(parameter_list)[:10]


@fails("state.mismatch-reported", "graph mode; net/b1 is missing")
class GraphLoadsWhatItFinds(PlainState):
    def set_state(self, model, state):
        super().set_state(model, (self.live(model) if isinstance(model, Traced) else {}) | state)


@fails("state.optimizer-round-trip", "graph mode; 3 steps; a new model and optimizer in a new process")
class GraphKeepsItsOwnStepCount(PlainState):
    def set_optimizer_state(self, optimizer, state):
        own = {"t": optimizer.state["t"]} if isinstance(optimizer.model, Traced) else {}
        super().set_optimizer_state(optimizer, state | own)


@fails("state.crosses-modes", "saved in graph mode, and loaded in eager mode")
class CaptureAddsAPrefix(PlainState):
    def live(self, model):
        prefix = "traced/" if isinstance(model, Traced) else ""
        return {prefix + key: value for key, value in super().live(model).items()}
