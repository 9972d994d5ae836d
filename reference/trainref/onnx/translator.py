"""Turning a program into a graph, step by step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainref.device import to_host
from trainref.device.dtypes import int64
from trainref.onnx.graph import ExportError, Graph, OnnxNode, Size, Value
from trainref.onnx.operators import REFUSALS, TRANSLATIONS
from trainref.onnx.shapes import RULES
from trainref.ops import OPERATORS
from trainref.ops.layout import ASSIGN
from trainref.static.program import KEY, REQUIRE, SIZE, Program, Step, mapped
from trainref.static.pruning import memory_owners


class Translator:
    """Has `graph`, and its `inputs` and `outputs` with their shapes."""

    def __init__(self, program: Program, output_names: Sequence[str]) -> None:
        _refuse_complex_numbers(program)
        _refuse_writes_seen_elsewhere(program)
        self.graph = Graph([*program.feed_names, *program.state])
        output_names = [self.graph.unique(name) for name in output_names]
        self._variables = program.variables
        self._values: dict[str, Any] = {}
        self._guards: list[Value] = []
        for name, tensor in program.state.items():
            self.graph.arrays[name] = to_host(tensor.array)
        for name in [*program.feed_names, *program.state]:
            self._define(name, Value(name, self._variables[name].dtype), None)
        self.inputs: list[Value] = [self._values[name] for name in program.feed_names]
        for step in program.steps:
            self._translate(step)
        self.outputs = [
            self._output(name, self._values[fetched])
            for name, fetched in zip(output_names, program.fetch_names, strict=True)
        ]

    def _translate(self, step: Step) -> None:
        (inputs, attributes), name = step.arguments(self._values), step.outputs[0]
        if step.operator == KEY:
            self._values[name] = None  # whatever draws with it is refused
        elif step.operator == SIZE:
            self._values[name] = inputs[0].shape[attributes["axis"]]
        elif step.operator == REQUIRE:
            self._require(inputs[0], **attributes)
        elif step.operator not in TRANSLATIONS:
            reason = REFUSALS.get(step.operator, "it has no translation")
            raise ExportError(f"the operator {step.operator!r} cannot be exported to ONNX: {reason}")
        elif name not in self._variables:
            self._values[name] = self._calculate(step.operator, *inputs)
        else:
            inputs = mapped(inputs, np.generic, self.graph.value)
            result = TRANSLATIONS[step.operator](self.graph, *inputs, **attributes)
            rule = RULES.get(step.operator)
            self._define(name, result, rule(*inputs, **attributes) if rule else None)
            if step.operator == ASSIGN.name:
                self._values[step.inputs[0].name] = self._values[name]

    def _define(self, name: str, value: Value, known: Sequence[Size | None] | None) -> None:
        variable = self._variables[name]
        value = self.graph.cast(value, variable.dtype)
        shape: list[Size] = []
        for axis, declared in enumerate(variable.shape):
            size = known[axis] if declared is None and known is not None else declared
            # Arithmetic on sizes may come out negative, and is then not the axis's size.
            is_size = (isinstance(size, int) and size >= 0) or size in self.graph.measured
            shape.append(size if is_size and size is not None else self.graph.measure(value, axis))
        self._values[name] = Value(value.name, variable.dtype, tuple(shape))

    def _calculate(self, operator: str, x: Size, y: Size) -> Any:
        if not isinstance(x, Value) and not isinstance(y, Value):
            return OPERATORS[operator].forward(x, y)
        if x == y and operator in ("equal", "not_equal", "less_than", "less_equal"):
            return OPERATORS[operator].forward(0, 0)
        if operator == "multiply" and 1 in (x, y):  # as math.prod starts
            return y if x == 1 else x
        return TRANSLATIONS[operator](self.graph, self.graph.value(x, int64), self.graph.value(y, int64))

    def _require(self, found: Size, expected: int, place: str) -> None:
        """Leave out a check that always holds. For another, add a Reshape that fails where it does not."""
        if not isinstance(found, Value):
            assert found == expected, f"{place} has {found} where the capture had {expected}"
            return
        holds = self.graph.test("Equal", self.graph.cast(found, int64), int(expected))
        length = self.graph.vector([self.graph.op("Where", holds, self.graph.value(1, int64), 2)])
        label = f"these shapes do not fit the model: {place} relied on a size"
        self._guards.append(self.graph.op("Reshape", self.graph.vector([0]), length, label=label))

    def _output(self, name: str, value: Value) -> Value:
        result = value
        if self._guards:
            # Each guard gives a zero. A runtime cannot skip what an output depends on.
            zero = self.graph.op("ReduceSum", self.graph.op("Concat", *self._guards, axis=0), keepdims=0)
            lifted = self.graph.unsqueeze(value, 0)
            result = self.graph.move("Gather", lifted, zero)
        self.graph.nodes.append(OnnxNode("Identity", (result.name,), name, {}))
        return Value(name, value.dtype, value.shape)


def _refuse_complex_numbers(program: Program) -> None:
    for variable in program.variables.values():
        if variable.dtype.kind == "c" or variable.dtype.itemsize > 8:
            raise ExportError(f"{variable.name} has dtype {variable.dtype}, in which ONNX cannot compute")


def _refuse_writes_seen_elsewhere(program: Program) -> None:
    """ONNX has no memory to share, so a write can only give its own target a new value."""
    owners = memory_owners(program.steps)
    made_at = {name: place for place, step in enumerate(program.steps) for name in step.outputs}
    last_read = {name: place for place, step in enumerate(program.steps) for name in step.reads()}
    last_read |= dict.fromkeys(program.fetch_names, len(program.steps))
    for place, step in enumerate(program.steps):
        if step.operator != ASSIGN.name:
            continue
        target, owner = step.inputs[0].name, owners[step.outputs[0]]
        if owner not in made_at:
            raise ExportError(
                f"the layer writes to {owner!r} in eval mode, and an ONNX model cannot change its inputs or "
                "its state. Write to a clone(), or return the new value."
            )
        sharers = {owner, *(name for name in owners if owners[name] == owner)} - {target}
        if any(made_at[name] < place < last_read.get(name, 0) for name in sharers):
            raise ExportError(
                f"the write `{step}` would be seen through another view of its tensor, and ONNX has no "
                "views. Write x[i, j] = ... rather than x[i][j] = ..., and take views after the write."
            )
