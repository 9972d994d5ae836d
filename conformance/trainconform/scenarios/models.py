"""Builds and reads models through a state part, checking what the adapter returns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainconform.backend import Arrays, Net, NotRun, StatePart
from trainconform.backend.part import AdapterError
from trainconform.scenarios.expect import brief, checked_array, checked_arrays, require, same_bits

LEARNING_RATE = 0.01


class Model:
    """A framework's model, built from a `Net`."""

    def __init__(self, part: StatePart, net: Net) -> None:
        self.part = part
        self.net = net
        self.native = part.build(net)
        first = net.weights()
        built = {name: value for name, value in self.read().items() if name in first}
        require(same_bits(built, first), "read() of a new model must give net.weights()")

    def sibling(self) -> "Model":
        """The same model with other weights."""
        return Model(self.part, replace(self.net, seed=self.net.seed + 1))

    def read(self) -> Arrays:
        names = [*self.net.weights(), *(["mean", "variance"] if self.net.batch_norm else [])]
        return checked_arrays(self.part.read(self.native), names, "what read() returns")

    def state(self) -> dict[str, Any]:
        return state_of(self.part, self.native)

    def load(self, state: Mapping[str, Any]) -> object:
        return self.part.set_state(self.native, state)

    def optimizer(self) -> Any:
        return self.part.optimizer(self.native, LEARNING_RATE)

    def train(self, optimizer: Any, steps: range) -> None:
        """One update for each step, on a batch that depends on the step alone."""
        for step in steps:
            random = np.random.default_rng(step)
            inputs = random.uniform(-1, 1, (8, self.net.sizes[0])).astype(np.float32)
            targets = random.uniform(-1, 1, (8, self.net.sizes[-1])).astype(np.float32)
            self.part.step(self.native, optimizer, inputs, targets)


def state_of(part: StatePart, native: Any) -> dict[str, Any]:
    state = part.get_state(native)
    if not (isinstance(state, Mapping) and all(isinstance(key, str) for key in state)):
        raise AdapterError(f"get_state() must return a mapping with string keys; found {brief(state)}")
    # A framework's own dict class may carry what its loader needs.
    return state if isinstance(state, dict) else dict(state)


def values_of(part: StatePart, state: Mapping[str, Any]) -> Arrays:
    return {key: checked_array(part.array(tensor), "what array() returns") for key, tensor in state.items()}


def tensors_of(part: StatePart, values: Arrays) -> dict[str, Any]:
    return {key: part.tensor(value.copy()) for key, value in values.items()}


def copy_of(part: StatePart, state: Mapping[str, Any]) -> dict[str, Any]:
    return tensors_of(part, values_of(part, state))


def loadable_model(part: StatePart) -> Model:
    """The control of most state clauses: a plain model whose state loads into its sibling."""
    model = Model(part, Net())
    other = model.sibling()
    other.load(copy_of(part, model.state()))
    if not same_bits(other.read(), model.read()):
        raise NotRun("a plain state dict does not load; see state.round-trip")
    return model


def through_file(part: StatePart, state: Any, name: str) -> Any:
    part.save(state, name)
    return part.load(name)
