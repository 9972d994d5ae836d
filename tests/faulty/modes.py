import copy
import os
import pickle

import numpy as np

from faulty.registry import fails
from plain import PlainGraph
from plain.tracing import Tensor


@fails("modes.same-results", "graph mode: an MLP, batch 2 the outputs")
class KeepsItsFirstInput(PlainGraph):
    def run_graph(self, model, x):
        return super().run_graph(model, vars(model).setdefault("example", x))


@fails("modes.same-results", "graph mode: an MLP, batch 1 the outputs")
class GraphInHalfPrecision(PlainGraph):
    def replay_step(self, operator, *arguments):
        result = super().replay_step(operator, *arguments)
        result.data = result.data.astype(np.float16).astype(np.float32)
        return result


@fails("modes.same-results", "graph mode: an MLP, batch 1 the gradients: expected one for b1")
class GraphLosesBiasGradients(PlainGraph):
    def replay_step(self, operator, *arguments):
        if operator == "dense":
            arguments = (*arguments[:2], Tensor(arguments[2].data))
        return super().replay_step(operator, *arguments)


@fails("modes.same-results", "graph mode: an MLP, trained by SGD the weights after step 1")
class TrainsACopy(PlainGraph):
    def step(self, model, *arguments):
        super().step(copy.deepcopy(model) if model.is_captured else model, *arguments)


@fails("modes.same-results", "graph mode: an MLP, on a shorter batch than before the outputs, shape")
class PadsToItsFirstBatch(PlainGraph):
    def run_graph(self, model, x):
        return super().run_graph(
            model, Tensor(np.resize(x.data, vars(model).setdefault("shape", x.data.shape)))
        )


@fails("modes.train-eval", "graph mode: one call each in train, eval the outputs in eval")
class FrozenTrainingFlag(PlainGraph):
    def key(self, model):
        return None


@fails("modes.train-eval", "graph mode: one call each in train, eval, train the outputs dropped")
class StaysInEvaluation(PlainGraph):
    def set_training(self, model, training):
        model.training = training and (model.training or not model.is_captured)


@fails("modes.train-eval", "graph mode: one call each in train the model's values, against eager mode's")
class DropsBufferUpdates(PlainGraph):
    def replay_step(self, operator, *arguments):
        return arguments[0] if operator == "track" else super().replay_step(operator, *arguments)


@fails("modes.train-eval", "graph mode: one call each in train, eval the model's values after a call in eval")
class TracksInEvaluation(PlainGraph):
    def normalize(self, model, x, mean, variance):
        result = super().normalize(model, x, mean, variance)
        if model.is_captured and not model.training:
            self.apply("track", x, mean, variance)
        return result


@fails("modes.custom-op", "graph mode: a user's tanh whose rule halves the gradient, batch 1 the gradients")
class LosesTheCustomGradient(PlainGraph):
    def replay_step(self, operator, *arguments):
        if operator == "own_tanh":
            return self.apply("tanh", arguments[0])
        return super().replay_step(operator, *arguments)


@fails("modes.custom-op", "graph mode: a user's tanh, batch 1 the gradients: expected one for w0")
class CustomOperatorEndsTheGraph(PlainGraph):
    def replay_step(self, operator, *arguments):
        result = super().replay_step(operator, *arguments)
        return Tensor(result.data) if operator == "own_tanh" else result


@fails("modes.custom-op", "eager mode: a user's tanh whose rule halves the gradient")
class NeverCallsTheCustomRule(PlainGraph):
    def apply(self, operator, *arguments):
        return super().apply(*(("tanh", arguments[0]) if operator == "own_tanh" else (operator, *arguments)))


@fails("modes.fresh-randomness", "graph mode: dropout, 3 calls on the same inputs call 2, against call 1")
class ConstantMask(PlainGraph):
    def mask(self, x, share):
        drawn = super().mask(x, share)
        return vars(self).setdefault("constant", drawn) if self.replaying else drawn


@fails("modes.fresh-randomness", "graph mode: dropout, 3 calls after the same seed again call 1")
class GraphHasItsOwnGenerator(PlainGraph):
    own = np.random.default_rng(5)

    def mask(self, x, share):
        with self.having("random", self.own if self.replaying else self.random):
            return super().mask(x, share)


@fails("modes.fresh-randomness", "graph mode: dropout, after another seed")
class GraphIgnoresTheSeedsValue(GraphHasItsOwnGenerator):
    def seed(self, seed):
        super().seed(seed)
        self.own = np.random.default_rng(5)


@fails("modes.fresh-randomness", "graph mode: dropout, with a backward pass the gradients for the mask")
class BackwardDrawsAgain(PlainGraph):
    def replay_step(self, operator, *arguments):
        result = super().replay_step(operator, *arguments)
        if operator == "masked":
            result.arguments = (arguments[0], self.mask(result.data, 0.25))
        return result


@fails("modes.no-grad", "graph mode: in training, the first call is under no-grad backward from those")
class IgnoresNoGrad(PlainGraph):
    def records(self):
        return self.recording or self.replaying


@fails("modes.no-grad", "graph mode: a plain call follows one under no-grad")
class FrozenNoGrad(PlainGraph):
    def run_graph(self, model, x):
        with self.having("recording", vars(model).setdefault("records", self.recording)):
            return super().run_graph(model, x)


@fails("modes.no-grad", "graph mode: in training, the first call is under no-grad the outputs")
class NoGradMeansEvaluation(PlainGraph):
    def run_graph(self, model, x):
        model.training = self.recording
        return super().run_graph(model, x)


@fails("modes.no-grad", "loaded graph mode: under no-grad, in training the call under no-grad")
class LoadedNeedsGradientsToTrain(PlainGraph):
    def run_graph(self, model, x):
        if model.plan is None and model.training and not self.recording:
            raise RuntimeError("the backward program has no inputs")
        return super().run_graph(model, x)


class Folding(PlainGraph):
    def folded(self, name, value):
        return value.copy()

    def state_of(self, model):
        if not model.is_captured:
            return super().state_of(model)
        kept = vars(model).setdefault(
            "kept", {name: self.folded(name, v) for name, v in model.values.items()}
        )
        return [Tensor(model.values[name] if kept[name] is None else kept[name], name) for name in kept]


@fails("modes.sees-new-state", "graph mode: another model's state is loaded after the first calls")
class StaleWeights(Folding):
    pass


@fails("modes.sees-new-state", "graph mode: another model's state is loaded after the first calls")
class StaleStatistics(Folding):
    def folded(self, name, value):
        return value.copy() if name in ("mean", "variance") else None


@fails("modes.sees-new-state", "graph mode: w0 is written in place after the first calls")
class FoldsAgainOnlyOnALoad(Folding):
    def load_state(self, model, source):
        super().load_state(model, source)
        vars(model).pop("kept", None)


class Remembering(PlainGraph):
    """It reads the factor again only when what it watches has changed."""

    def read_factor(self, model):
        watched = self.watched(model.plan.factor)
        if not model.is_captured or vars(model).get("watched") != watched:
            model.watched, model.remembered = watched, super().read_factor(model)
        return model.remembered


@fails("modes.sees-python-state", "graph mode: an attribute is changed after the first calls the outputs")
class ReadsPythonOnce(Remembering):
    def watched(self, holder):
        return id(holder)


@fails("modes.sees-python-state", "graph mode: a dict's item is changed after the first calls the outputs")
class WatchesOnlyAttributes(Remembering):
    def watched(self, holder):
        return [id(value) for value in vars(holder).values()]


@fails("modes.sees-python-state", "graph mode: a class attribute is changed")
class WatchesOnlyTheInstance(Remembering):
    def watched(self, holder):
        return pickle.dumps(vars(holder))


@fails("modes.sees-python-state", "graph mode: a NumPy array's element is changed")
class KnowsArraysByIdentity(Remembering):
    def watched(self, holder):
        return id(holder.values) if hasattr(holder, "values") else holder()


@fails("modes.sees-python-state", "graph mode: a model that draws from its own NumPy generator the outputs")
class RepeatsItsFirstDraw(Remembering):
    def watched(self, holder):
        return id(holder) if hasattr(holder, "generator") else str(holder())


@fails("modes.operator-outputs", "graph mode: gelu(float32[3, 4, 5]) the result")
class ApproximatesGelu(PlainGraph):
    def compute(self, operator, x, *others):
        if operator == "gelu" and self.replaying:
            return x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))) / 2
        return super().compute(operator, x, *others)


@fails("modes.operator-outputs", "eager mode: softmax(float32[4, 6], -1) the result")
class SoftmaxOverflows(PlainGraph):
    def compute(self, operator, x, *others):
        if operator == "softmax":
            return np.exp(x) / np.exp(x).sum(*others, keepdims=True)
        return super().compute(operator, x, *others)


@fails("modes.operator-outputs", "graph mode: mean(float32[3, 4, 5], -1) the result's dtype")
class WidensMeans(PlainGraph):
    def compute(self, operator, x, *others):
        return super().compute(
            operator, x.astype(float) if operator == "mean" and self.replaying else x, *others
        )


@fails("modes.operator-outputs", "graph mode: clip(float32[3, 4, 5], -1.0, 2.0) the call in graph mode")
class CannotCaptureClip(PlainGraph):
    def replay_step(self, operator, *arguments):
        if operator == "clip":
            raise RuntimeError("no kernel")
        return super().replay_step(operator, *arguments)


@fails("modes.bad-arguments", "graph mode: a model for 4 features gets [4, 8] after a good call")
class CountsOnlyTheValues(PlainGraph):
    def run_graph(self, model, x):
        return super().run_graph(model, Tensor(x.data.reshape(vars(model).setdefault("shape", x.data.shape))))


@fails("modes.bad-arguments", "graph mode: softmax(float32[4, 6], 2) the call: expected an exception")
class GraphWrapsAxes(PlainGraph):
    def replay_step(self, operator, x, *others):
        return super().replay_step(
            operator, x, *([others[0] % x.data.ndim] if operator == "softmax" else others)
        )


@fails("modes.bad-arguments", "eager mode: max_pool2d(float32[2, 2, 5, 6], -2)")
class PoolsWithAnySize(PlainGraph):
    def compute(self, operator, x, *others):
        return super().compute(operator, x, *([abs(others[0])] if operator == "max_pool2d" else others))


@fails("modes.bad-arguments", "graph mode: matmul(float32[3, 4, 5], float32[6, 2]) the call in graph mode")
class DiesOfABadShape(PlainGraph):
    def replay_step(self, operator, *arguments):
        if operator == "matmul" and arguments[0].data.shape[-1] != len(arguments[1].data):
            os._exit(1)
        return super().replay_step(operator, *arguments)
