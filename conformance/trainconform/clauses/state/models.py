"""Builds and reads models through a state part, checking what the adapter returns."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainconform.backend import Arrays, Net, NotRun, StatePart
from trainconform.backend.part import AdapterError
from trainconform.harness.expect import (
    brief,
    checked_array,
    checked_arrays,
    expect_same_bits,
    require,
    same_bits,
)
from trainconform.harness.verdict import Violation, as_control, under_test
from trainconform.scenarios.mode_axis import Mode

LEARNING_RATE = 0.01
# Room for another order of sums. Other weights move the outputs by about 1.
_TOLERANCE = 1e-4


class Model:
    """A framework's model, built from a `Net`."""

    def __init__(self, part: StatePart, net: Net, mode: Mode = Mode.EAGER) -> None:
        self.part = part
        self.net = net
        self.mode = Mode.EAGER
        self.native = part.build(net)
        first = net.weights()
        built = {name: value for name, value in self.read().items() if name in first}
        require(same_bits(built, first), "read() of a new model must give net.weights()")
        self.enter(mode)

    def enter(self, mode: Mode) -> None:
        """In graph mode, capture the model and run it, so that a later load meets a graph that exists."""
        if mode.graph:
            due = self.outputs()
            self.native, self.mode = self.part.capture(self.native), mode
            require(self.native is not None, "capture() must return the captured model")
            with as_control("a model that was just captured differs from eager", see="modes.same-results"):
                self.expect_outputs(due, "its outputs")

    def with_other_weights(self) -> "Model":
        """The same model with other weights."""
        return Model(self.part, replace(self.net, seed=self.net.seed + 1), self.mode)

    def read(self) -> Arrays:
        names = [*self.net.weights(), *(["mean", "variance"] if self.net.batch_norm else [])]
        return checked_arrays(self.part.read(self.native), names, "what read() returns")

    def outputs(self) -> Arrays:
        """In evaluation, and in training unless that would move running statistics."""
        inputs = np.random.default_rng(0).uniform(-1, 1, (8, self.net.sizes[0])).astype(np.float32)
        phases = {"evaluation": False} | ({} if self.net.batch_norm else {"training": True})
        outputs = {
            phase: checked_array(self.part.outputs(self.native, inputs, training), "what outputs() returns")
            for phase, training in phases.items()
        }
        shape = (len(inputs), self.net.sizes[-1])
        require(all(each.shape == shape for each in outputs.values()), f"outputs() must have shape {shape}")
        return outputs

    def graph_outputs(self) -> Arrays:
        """Nothing in eager mode, where the layers' values are all that there is to compute with."""
        return self.outputs() if self.mode.graph else {}

    def expect_outputs(self, due: Arrays, subject: str) -> None:
        with under_test("calling the model"):
            found = self.outputs() if due else {}
        for phase, expected in due.items():
            wrong = np.argwhere(~np.isclose(found[phase], expected, _TOLERANCE, _TOLERANCE))
            if len(wrong):
                at = tuple(wrong[0].tolist())
                shown = (f"y{list(at)} = {each[at]!s}" for each in (expected, found[phase]))
                raise Violation(f"{subject}, in {phase}", next(shown), next(shown))

    def expect_same_as(self, source: "Model", subject: str) -> None:
        """It has the source's bits, and its graph computes with them."""
        expect_same_bits(self.read(), source.read(), subject)
        self.expect_outputs(source.graph_outputs(), "outputs after the load")

    def state(self) -> dict[str, Any]:
        return state_of(self.part, self.native)

    def load(self, state: Mapping[str, Any]) -> object:
        return self.part.set_state(self.native, state)

    def saved_and_loaded(self, model_format: str) -> "Model":
        """Another model, into which the framework has loaded what it saved of this whole model."""
        other, folder = self.with_other_weights(), Path(tempfile.mkdtemp(dir=Path.cwd()))
        with under_test("saving and loading the model"):
            self.part.save_model(self.native, folder, model_format)
            self.part.load_model(other.native, folder, model_format)
        other.expect_same_as(self, "the loaded model's values")
        return other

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


def loadable_model(part: StatePart, mode: Mode = Mode.EAGER) -> Model:
    """The control of most state clauses: a plain model whose state loads into another."""
    model = Model(part, Net(), mode)
    other = model.with_other_weights()
    other.load(copy_of(part, model.state()))
    if not same_bits(other.read(), model.read()):
        raise NotRun("a plain state dict does not load; see state.round-trip")
    with as_control("a graph does not use a plain state dict", see="state.round-trip"):
        other.expect_same_as(model, "weights")
    return model


def through_file(part: StatePart, state: Any, name: str) -> Any:
    part.save(state, name)
    return part.load(name)
