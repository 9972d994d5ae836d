"""State dicts that are copies, with their own key names, in .npz files."""

from dataclasses import dataclass

import numpy as np

from plain.model import Adam, Half, JointAdam, Mlp, Traced
from trainconform.backend import StatePart


@dataclass
class Replicated:
    inner: Mlp


class Parameters(list):
    def registered(self):
        return list(self)


class PlainState(StatePart):
    dtypes = ("bool", "uint16", "int32", "int64", "float16", "float32", "float64", "complex128")
    suffixes = (".npz",)

    def build(self, net):
        return Mlp(net)

    def build_half(self, net, dtype):
        return Half(net, dtype)

    def read(self, model):
        return model.rounded() if isinstance(model, Half) else model.values

    def live(self, model):
        if isinstance(model, Replicated):
            return {f"replica/{key}": value for key, value in self.live(model.inner).items()}
        if isinstance(model, Parameters):
            return {f"item/{index}": value for index, value in enumerate(model.registered())}
        return {f"net/{name}": value for name, value in model.values.items()}

    def get_state(self, model):
        return {key: value.copy() for key, value in self.live(model).items()}

    def set_state(self, model, state):
        targets = self.live(model)
        for key, target in targets.items():
            self.check(key, target, state)
        for key, target in targets.items():
            target[...] = state.get(key, target)

    def check(self, key, target, state):
        if key not in state or (state[key].shape, state[key].dtype) != (target.shape, target.dtype):
            raise ValueError(f"{key} is absent or does not fit")

    def tensor(self, array):
        return np.array(array)

    parameter = array = tensor

    def overwrite(self, tensor, array):
        tensor[...] = array

    def save(self, state, path):
        np.savez(path, **state)

    def load(self, path):
        return dict(np.load(path))

    def optimizer(self, model, learning_rate):
        return Adam(model, learning_rate)

    def joint_optimizer(self, models, learning_rate):
        return JointAdam(models, learning_rate)

    def step(self, model, optimizer, inputs, targets):
        optimizer = optimizer.of(model) if isinstance(optimizer, JointAdam) else optimizer
        optimizer.step(model.gradients(inputs, targets))

    def get_optimizer_state(self, optimizer):
        return dict(optimizer.state)

    def set_optimizer_state(self, optimizer, state):
        if state.keys() != optimizer.state.keys():
            raise ValueError("the state is another optimizer's")
        optimizer.state = dict(state)

    def capture(self, model):
        return Traced(model)

    def outputs(self, model, inputs, training):
        return model.outputs(inputs, training)

    def wrap(self, model):
        return Replicated(model)

    def parameter_list(self, parameters):
        return Parameters(parameters)

    def square_gradients(self, parameter_list):
        return [2 * entry for entry in parameter_list.registered()]

    def captured_square_gradients(self, parameter_list):
        return self.square_gradients(parameter_list)
