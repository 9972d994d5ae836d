"""A model is a box of arrays and a function of them. Its graph mode traces that function."""

import pickle
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from plain.tracing import FORMULAS, PUBLIC, Program, Symbol, Tensor, backward, bare
from trainconform.backend import GraphPart, mark_python


class Model:
    def __init__(self, values, plan=None):
        self.values, self.plan = values, plan
        self.training, self.is_captured = True, False
        self.programs, self.factor = {}, None


class PlainGraph(GraphPart):
    supports = ("dropout", "custom_gradient", "dead_branch", "factor")

    def __init__(self):
        self.recording, self.tracing, self.replaying = True, None, False
        self.seed(0)

    @contextmanager
    def having(self, name, value):
        outer = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, outer)

    def apply(self, operator, *arguments):
        if self.tracing is not None:
            return self.tracing.add(operator, arguments)
        data = np.asarray(self.compute(operator, *bare(arguments)))
        return Tensor(data, "", operator, arguments) if self.records() else Tensor(data)

    def compute(self, operator, *arguments):
        return self.mask(*arguments) if operator == "mask" else FORMULAS[operator](*arguments)

    def records(self):
        return self.recording

    def mask(self, x, share):
        # The two modes draw different masks from one seed, as a compiler's kernels do.
        draws = self.random.random(x.shape)
        return ((1 - draws if self.replaying else draws) >= share) / np.float32(1 - share)

    def trace(self, function, inputs):
        with self.having("tracing", Program(inputs)):
            self.tracing.outputs = function(*map(Symbol, range(inputs)))
            return self.tracing

    def replay(self, program, tensors):
        known = dict(enumerate(tensors))
        with self.having("replaying", True):
            for number, (operator, arguments) in program.steps.items():
                given = (known[each.number] if isinstance(each, Symbol) else each for each in arguments)
                known[number] = self.replay_step(operator, *given)
        return [known[symbol.number] for symbol in program.outputs]

    def replay_step(self, operator, *arguments):
        return self.apply(operator, *arguments)

    def python(self, model, x, *state):
        mark_python()
        plan, named = model.plan, dict(zip(model.values, state, strict=True))
        if plan.dead_branch:
            self.apply("sin", x)
        for layer in range(len(plan.net.sizes) - 1):
            if layer == 1 and plan.net.batch_norm:
                x = self.normalize(model, x, named["mean"], named["variance"])
            if layer > 0 and plan.custom_gradient is None:
                x = self.apply("tanh", x)
            elif layer > 0:
                x = self.apply("own_tanh", x, plan.custom_gradient)
            x = self.apply("dense", x, named[f"w{layer}"], named[f"b{layer}"])
        if plan.factor:
            x = self.apply("multiply", x, np.float32(model.factor))
        if plan.dropout and model.training:
            x = self.apply("masked", x, self.apply("mask", x, plan.dropout))
        return [x]

    def normalize(self, model, x, mean, variance):
        if model.training:
            return self.apply("batch_norm", self.apply("track", x, mean, variance))
        return self.apply("fixed_norm", x, mean, variance)

    def program_of(self, model):
        return self.trace(partial(self.python, model), 1 + len(model.values))

    def key(self, model):
        """What selects a program."""
        return model.training, model.factor

    def read_factor(self, model):
        return np.asarray(model.plan.factor()).item()

    def state_of(self, model):
        return [Tensor(value, name) for name, value in model.values.items()]

    def run_graph(self, model, x):
        if model.plan is None:
            program = model.programs["loaded"]
        elif (program := model.programs.get(self.key(model))) is None:
            program = model.programs[self.key(model)] = self.program_of(model)
        return self.replay(program, [x, *self.state_of(model)])[0]

    def tensor(self, array):
        return Tensor(np.array(array))

    def array(self, tensor):
        return tensor.data

    def build(self, plan):
        values = plan.net.weights()
        if plan.net.batch_norm:
            width = plan.net.sizes[1]
            values |= {"mean": np.zeros(width, np.float32), "variance": np.ones(width, np.float32)}
        return Model(values, plan)

    def capture(self, model):
        captured = Model(model.values, model.plan)
        captured.is_captured = True
        return captured

    def read(self, model):
        return model.values

    def forward(self, model, inputs):
        if model.plan and model.plan.factor:
            model.factor = self.read_factor(model)
        if model.is_captured:
            return self.run_graph(model, self.tensor(inputs))
        return self.python(model, self.tensor(inputs), *self.state_of(model))[0]

    def gradients(self, model, inputs, targets):
        outputs = self.forward(model, inputs)
        found = backward(outputs, 2 * (outputs.data - targets) / targets.size)
        return outputs.data, {name: found.get(name) for name in model.plan.net.weights()}

    def step(self, model, inputs, targets, learning_rate):
        for name, gradient in self.gradients(model, inputs, targets)[1].items():
            model.values[name] -= learning_rate * gradient

    def set_training(self, model, training):
        model.training = training

    def seed(self, seed):
        self.random = np.random.default_rng(seed)

    def load_state(self, model, source):
        for name, value in source.values.items():
            model.values[name] = value.copy()

    def assign(self, model, name, value):
        model.values[name][...] = value

    def forward_no_grad(self, model, inputs):
        with self.having("recording", False):
            return self.forward(model, inputs)

    def backward(self, model, outputs):
        found = backward(outputs, np.ones_like(outputs.data))
        return [found.get(name) for name in model.values]

    def operators(self):
        return {name: partial(self.apply, name) for name in PUBLIC}

    def capture_function(self, function):
        programs = []

        def captured(*tensors):
            if not programs:
                programs.append(self.trace(function, len(tensors)))
            return self.replay(programs[0], tensors)

        return captured

    def pruned(self, program):
        reached = program.reached()
        steps = {number: step for number, step in program.steps.items() if number in reached}
        return Program(program.inputs, steps, program.outputs)

    def exported(self, model, example):
        loaded = Model(dict(model.values))
        loaded.is_captured, loaded.programs = True, {"loaded": self.pruned(self.program_of(model))}
        return loaded

    def export(self, model, example, path):
        Path(path).write_bytes(pickle.dumps(self.exported(model, example)))

    def load(self, path):
        return pickle.loads(Path(path).read_bytes())

    def exported_operators(self, loaded):
        return [operator for operator, _ in loaded.programs["loaded"].steps.values()]
