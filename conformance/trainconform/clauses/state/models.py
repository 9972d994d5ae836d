"""Builds and reads models through a state part, checking what the adapter returns."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainconform.arrays import Tolerance
from trainconform.backend import Arrays, Net, NotRun, StatePart
from trainconform.backend.part import AdapterError
from trainconform.harness.expect import (
    brief,
    checked_array,
    expect_same_bits,
    expect_within,
    require,
    same_bits,
    to_numpy,
)
from trainconform.harness.verdict import as_control, under_test
from trainconform.scenarios import mlp
from trainconform.scenarios.both_modes import Mode

LEARNING_RATE = 0.01
# Allows sums in another order. Different weights change the outputs by about 1.
_TOLERANCE = Tolerance(atol=1e-4, rtol=1e-4)


class ModelHandle:
    """A framework's model, built from a `Net`."""

    def __init__(self, part: StatePart, net: Net, mode: Mode = Mode.EAGER) -> None:
        self.part = part
        self.net = net
        self.mode = Mode.EAGER
        self.native = part.build(net)
        mlp.require_initial_weights(net, self.read())
        self.enter(mode)

    def enter(self, mode: Mode) -> None:
        """In graph mode, captures and runs the model, so that a later load meets a compiled graph."""
        if mode.graph:
            expected = self.outputs()
            self.native, self.mode = self.part.capture(self.native), mode
            require(self.native is not None, "capture() must return the captured model")
            with as_control("a model that was just captured differs from eager", see="modes.same-results"):
                self.expect_outputs(expected, "its outputs")

    def with_other_weights(self) -> "ModelHandle":
        return ModelHandle(self.part, replace(self.net, seed=self.net.seed + 1), self.mode)

    def read(self) -> Arrays:
        return mlp.checked_values(self.net, self.part.read(self.native))

    def outputs(self) -> Arrays:
        """The outputs in evaluation, and in training unless that would update running statistics."""
        inputs, _ = mlp.random_batch(self.net, 0)
        phases = {"evaluation": False} | ({} if self.net.batch_norm else {"training": True})
        outputs = {
            phase: checked_array(self.part.outputs(self.native, inputs, training), "what outputs() returns")
            for phase, training in phases.items()
        }
        shape = (len(inputs), self.net.sizes[-1])
        require(all(each.shape == shape for each in outputs.values()), f"outputs() must have shape {shape}")
        return outputs

    def graph_outputs(self) -> Arrays:
        """Empty in eager mode, where the outputs can depend only on the layers' values."""
        return self.outputs() if self.mode.graph else {}

    def expect_outputs(self, expected: Arrays, subject: str) -> None:
        with under_test("calling the model"):
            found = self.outputs() if expected else {}
        for phase in expected:
            expect_within(found[phase], expected[phase], _TOLERANCE, f"{subject}, in {phase}", "y")

    def expect_same_as(self, source: "ModelHandle", subject: str) -> None:
        """The weights must be bit-identical to the source's, and a captured graph must use them."""
        expect_same_bits(self.read(), source.read(), subject)
        self.expect_outputs(source.graph_outputs(), "outputs after the load")

    def state(self) -> dict[str, Any]:
        return state_of(self.part, self.native)

    def load(self, state: Mapping[str, Any]) -> object:
        return self.part.set_state(self.native, state)

    def saved_and_loaded(self, model_format: str) -> "ModelHandle":
        """Saves the whole model in the framework's own way, and loads it into a new one."""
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
            self.part.step(self.native, optimizer, *mlp.random_batch(self.net, step))


def state_of(part: StatePart, native: Any) -> dict[str, Any]:
    state = part.get_state(native)
    if not (isinstance(state, Mapping) and all(isinstance(key, str) for key in state)):
        raise AdapterError(f"get_state() must return a mapping with string keys; found {brief(state)}")
    # Keep a framework's own dict subclass, which may carry metadata for loading.
    return state if isinstance(state, dict) else dict(state)


def values_of(part: StatePart, state: Mapping[str, Any]) -> Arrays:
    return {key: to_numpy(part, tensor) for key, tensor in state.items()}


def tensors_of(part: StatePart, values: Arrays) -> dict[str, Any]:
    return {key: part.tensor(value.copy()) for key, value in values.items()}


def copy_of(part: StatePart, state: Mapping[str, Any]) -> dict[str, Any]:
    return tensors_of(part, values_of(part, state))


def loadable_model(part: StatePart, mode: Mode = Mode.EAGER) -> ModelHandle:
    """The control of most state clauses: a simple model whose state loads into another."""
    model = ModelHandle(part, Net(), mode)
    other = model.with_other_weights()
    other.load(copy_of(part, model.state()))
    if not same_bits(other.read(), model.read()):
        raise NotRun("even a simple state dict does not load; see state.round-trip")
    with as_control("a captured model ignores even a simple state dict", see="state.round-trip"):
        other.expect_same_as(model, "weights")
    return model
