"""An MLP with hand-written gradients, and Adam."""

import numpy as np


class Mlp:
    def __init__(self, net):
        self.depth = len(net.sizes) - 1
        self.values = net.weights()
        self.trained = [name for name in self.values if not (net.tied and name == "w1")]
        if net.tied:
            self.values["w1"] = self.values["w0"]
        if net.batch_norm:
            width = net.sizes[1]
            self.values |= {"mean": np.zeros(width, np.float32), "variance": np.ones(width, np.float32)}

    def operands(self, training):
        return self.values

    def outputs(self, inputs, training):
        values = self.operands(training)
        for layer in range(self.depth):
            inputs = (np.tanh(inputs) if layer else inputs) @ values[f"w{layer}"] + values[f"b{layer}"]
            if layer == 0 and "mean" in values and not training:
                inputs = (inputs - values["mean"]) / np.sqrt(values["variance"] + 1e-5)
        return inputs

    def gradients(self, inputs, targets, mask=1):
        values, seen = self.operands(True), [inputs]
        for layer in range(self.depth):
            output = seen[-1] @ values[f"w{layer}"] + values[f"b{layer}"]
            if layer == 0 and "mean" in values:
                values["mean"] += (output.mean(0) - values["mean"]) / 10
                values["variance"] += (output.var(0) - values["variance"]) / 10
            seen.append(np.tanh(output) if layer < self.depth - 1 else output)
        slope = 2 * (seen.pop() - targets) * mask / targets.size
        gradients = dict.fromkeys(self.trained, 0)
        for layer in reversed(range(self.depth)):
            below = seen.pop()
            gradients[f"w{layer}" if f"w{layer}" in gradients else "w0"] += below.T @ slope
            gradients[f"b{layer}"] += slope.sum(0)
            slope = slope @ values[f"w{layer}"].T * (1 - below**2)
        return gradients


class Half(Mlp):
    """Its values are float32 masters. What is read of it is rounded."""

    def __init__(self, net, dtype):
        super().__init__(net)
        self.dtype = dtype

    def rounded(self):
        return {name: value.astype(self.dtype) for name, value in self.values.items()}

    def gradients(self, inputs, targets):
        return super().gradients(inputs.astype(np.float32), targets.astype(np.float32))


class Traced(Mlp):
    """Graph mode, as far as state goes: a phase's first call settles where its operands come from."""

    def __init__(self, model):
        vars(self).update(vars(model))
        self.sources = {}

    def operands(self, training):
        if training not in self.sources:
            self.sources[training] = {name: self.source(name, training) for name in self.values}
        return {name: fetch() for name, fetch in self.sources[training].items()}

    def source(self, name, training):
        return lambda: self.values[name]


class Adam:
    def __init__(self, model, rate):
        self.model, self.rate = model, rate
        self.state = {"t": np.array(0)}
        for name in model.trained:
            self.state |= {f"{moment}/{name}": np.zeros_like(model.values[name]) for moment in "mv"}

    def step(self, gradients):
        self.state["t"] = self.state["t"] + 1
        t = int(self.state["t"])
        for name, gradient in gradients.items():
            m = self.state[f"m/{name}"] = 0.9 * self.state[f"m/{name}"] + 0.1 * gradient
            v = self.state[f"v/{name}"] = 0.999 * self.state[f"v/{name}"] + 0.001 * gradient**2
            self.model.values[name] -= self.rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


class JointAdam:
    """An Adam for each model, with one state under the models' names."""

    def __init__(self, models, rate):
        self.parts = {name: Adam(model, rate) for name, model in models.items()}

    def of(self, model):
        return next(part for part in self.parts.values() if part.model is model)

    @property
    def state(self):
        return {f"{name}/{key}": part.state[key] for name, part in self.parts.items() for key in part.state}

    @state.setter
    def state(self, state):
        for name, part in self.parts.items():
            part.state = {key: state[f"{name}/{key}"] for key in part.state}
