"""Turns a program's two passes into instructions, by running its operators and rules on placeholders."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainref.device import Array
from trainref.device.base import HostArray
from trainref.jit.array_program import ArrayProgram, Forward
from trainref.jit.plan.instructions import Call, Export, Style, View
from trainref.jit.plan.placeholders import Tape, Traced, copy_into
from trainref.ops import layout
from trainref.ops.slices import Slices
from trainref.static.program import KEY
from trainref.tensor.graph import unbroadcast

# What literals alone make, such as a mask, is computed once and kept, up to this size.
_MAX_CONSTANT_BYTES = 64 << 10


class Pass(NamedTuple):
    """A backward pass. The outputs' gradients go in `seeds`. `totals` are by a given tensor's number."""

    seeds: list[View]
    instructions: list[Call | Export]
    totals: dict[int, View]


class Trace:
    """The forward pass on `arrays`, which it does not change. The first `feeds` differ in each run."""

    def __init__(self, program: ArrayProgram, arrays: Sequence[HostArray], feeds: int) -> None:
        self._program, self._tape = program, Tape(reuses=bool(program.backward) and not program.has_writes)
        self.values: list[Any] = [
            self._tape.new(
                array.copy() if number in program.written else array, None if number < feeds else number
            )
            for number, array in enumerate(arrays)
        ]
        self.reread = self._tape.reread
        self.values += program.blank
        for step in program.forward:
            self.values[step.output] = self._forward(step)
            for number in step.dead:
                self.values[number] = None
        self.forward: list[Call | Export] = [*self._tape.calls]
        self._tape.is_forward = False

    def _forward(self, step: Forward) -> Any:
        tape, arguments = self._tape, tuple(step.take(self.values))
        if step.operator == KEY:
            key = tape.note(step.compute, (), np.zeros((), np.uint64), Style.RETURN)
            tape.calls[-1].is_required = True
            return key
        if step.operator == layout.ASSIGN.name:
            tape.note_effect(step.compute, arguments)
            return arguments[0]
        if any(isinstance(each, Traced) for each in arguments):
            return self._call(step.compute, arguments)
        result = step.compute(*arguments)
        is_view = any(
            isinstance(each, np.ndarray) and np.may_share_memory(each, result) for each in arguments
        )
        if step.output not in self._program.exposed and (is_view or result.nbytes <= _MAX_CONSTANT_BYTES):
            return result
        return tape.note(step.compute, arguments, result, Style.RETURN)

    def _call(self, function: Callable[..., Array], arguments: tuple[Any, ...]) -> Traced:
        """Look into the function if that is possible. An error of its own comes again from the whole call."""
        tape, before = self._tape, len(self._tape.calls)
        tape.temporaries.clear()
        try:
            if isinstance(result := function(*arguments), Traced):
                return result
        except Exception:
            pass
        if len(tape.calls) > before:
            tape.cut(before)
        return tape.note_whole(function, arguments)

    def backward(self, outputs: Collection[int]) -> Pass:
        """The pass from the gradients of these outputs, which exports each gradient when it is computed."""
        seeds, instructions, _ = self._backward(outputs, exports=True)
        return Pass(seeds, instructions, {})

    def summed_backward(self, loss: int) -> Pass:
        """The pass that leaves each given tensor's whole gradient in the workspace, contiguous."""
        seeds, _, pending = self._backward([loss], exports=False)
        totals = {number: self._joined(each) for number, each in pending.items()}
        views = {
            number: each.astype(each.dtype, order="C", copy=False).view for number, each in totals.items()
        }
        return Pass(seeds, [*self._tape.calls, Export([])], views)

    def _backward(
        self, outputs: Collection[int], exports: bool
    ) -> tuple[list[View], list[Call | Export], dict[int, Traced | Slices]]:
        tape, values = self._tape, self.values
        seeds = [tape.new(np.ones(values[number].shape, values[number].dtype)) for number in outputs]
        pending: dict[int, Traced | Slices] = dict(zip(outputs, seeds, strict=True))
        instructions: list[Call | Export] = []
        tape.calls = []
        for step in self._program.backward:
            if step.output not in pending:
                continue
            arguments = self._joined(pending.pop(step.output)), values[step.output], *step.take(values)
            for rule, number in step.rules:
                gradient: Traced | Slices
                if step.key is None:
                    gradient = self._call(unbroadcast, (self._call(rule, arguments), values[number]))
                else:
                    gradient = Slices.of(arguments[0], step.key, values[number].shape)
                if exports and number < self._program.given:
                    export = Export([self._joined(gradient).view], number)
                    instructions += [*tape.calls, export]
                    tape.calls = []
                else:
                    pending[number] = self._sum(pending[number], gradient) if number in pending else gradient
        return [seed.view for seed in seeds], instructions, pending

    def _sum(self, first: Traced | Slices, second: Traced | Slices) -> Traced | Slices:
        if isinstance(first, Slices) and isinstance(second, Slices) and (merged := first.merged(second)):
            return merged
        return self._call(np.add, (self._joined(first), self._joined(second)))

    def _joined(self, gradient: Traced | Slices) -> Traced:
        """As `Slices.joined`."""
        if isinstance(gradient, Traced):
            return gradient
        tape, parts = self._tape, gradient.parts
        whole = tape.new(np.zeros(gradient.shape, parts[0][1].dtype))
        if not gradient.is_complete:
            tape.calls.append(Call(copy_into, (0,), whole.view, Style.OUT))
        for key, part in parts:
            place = whole.viewed_as(whole.example[key]).view
            if len(parts) == 1:
                tape.calls.append(Call(copy_into, (part.view,), place, Style.OUT, "copy"))
            else:
                tape.calls.append(Call(np.add, (part.view, part.dtype.type(0)), place, Style.OUT, "add"))
        return whole
