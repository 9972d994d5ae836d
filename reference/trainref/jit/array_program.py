"""A program with fixed shapes as two lists of calls on bare arrays: its forward and its backward pass.

It calls the same forward functions and gradient rules as eager mode, in the same order, and so gives the same
bits. All checks, type promotion and bookkeeping were done once, at the capture.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from trainref import rng
from trainref.device import Array, is_floating
from trainref.ops import OPERATORS, layout
from trainref.static.program import KEY, Program, Ref, Step
from trainref.static.pruning import memory_owners
from trainref.tensor.dispatch import gradient_lost_in_place
from trainref.tensor.graph import unbroadcast

_Take = Callable[[list[Any]], Sequence[Any]]


class Forward(NamedTuple):
    operator: str
    compute: Callable[..., Array]
    take: _Take
    output: int
    dead: list[int]  # values that nothing needs after this step


class Backward(NamedTuple):
    take: _Take
    output: int
    rules: list[tuple[Callable[..., Array], int]]  # each with the value that gets its result
    key: layout.Key | None  # if the output is a slice of the input


class ArrayProgram:
    """Values are numbered, the given tensors first. `wanted` says which of those want a gradient."""

    def __init__(self, program: Program, given: Sequence[str], wanted: Sequence[bool]) -> None:
        self._numbers = numbers = {name: number for number, name in enumerate(given)}
        self._wanting = {name for name, wants in zip(given, wanted, strict=True) if wants}
        self._owners = memory_owners(program.steps)
        self._memories_read: set[str] = set()  # by gradient rules
        self._memories_written: set[int] = set()
        self.given = len(given)
        self.blank: list[Any] = []  # the values after the given ones, with the literals filled in
        self.forward: list[Forward] = []
        self.backward: list[Backward] = []
        # Whether it changes what a gradient rule reads.
        self.is_overwritten = False
        for step in program.steps:
            self._add(step, program)
        self.backward.reverse()

        fetched = program.fetch_names
        self.outputs = [numbers[name] for name in fetched]
        self.owner_of = {numbers[name]: numbers[self._owners.get(name, name)] for name in fetched}
        self.differentiable = sorted(numbers[name] for name in fetched if name in self._wanting)
        self.has_writes = bool(self._memories_written)
        self.written = {number for number in self._memories_written if number < self.given}
        # The values whose memory the program or its caller may change.
        self.exposed = {*range(self.given), *self.owner_of.values(), *self._memories_written}
        watched = {numbers[name] for name in self._memories_read}
        # The memories that gradient rules read, and that the caller can change.
        self.watched = sorted(watched & {*range(self.given), *self.owner_of.values()})
        self._mark_dead()

    def run(self, values: list[Any]) -> None:
        """Fill in the outputs and what `gradients` needs. `values` are the given arrays and `blank`."""
        for _, compute, take, result, dead in self.forward:
            values[result] = compute(*take(values))
            for number in dead:
                values[number] = None

    def gradients(self, values: list[Any], of_outputs: dict[int, Array]) -> Iterator[tuple[int, Array]]:
        """Yield a given tensor's number and gradient for each use. Summed here, the order would differ."""
        pending = dict(of_outputs)
        for take, output, rules, _ in self.backward:
            if output not in pending:
                continue
            arguments = pending.pop(output), values[output], *take(values)
            for rule, number in rules:
                gradient = unbroadcast(rule(*arguments), values[number])
                if number < self.given:
                    yield number, gradient
                else:
                    pending[number] = pending[number] + gradient if number in pending else gradient

    def _add(self, step: Step, program: Program) -> None:
        (name,) = step.outputs
        inputs = [
            self._numbers[each.name] if isinstance(each, Ref) else self._new(each) for each in step.inputs
        ]
        output = self._numbers[name] = self._new(None)
        if step.operator == KEY:
            self.forward.append(Forward(KEY, rng.next_key, _taker(inputs), output, []))
            return
        operator, variable = OPERATORS[step.operator], program.variables[name]
        compute = _with(operator.forward, step.attributes)
        compute = compute if variable.shape else _giving_array(compute)
        self.forward.append(Forward(step.operator, compute, _taker(inputs), output, []))
        if operator is layout.ASSIGN:
            target, value = step.inputs[:2]
            is_computed = target.name in self._wanting and inputs[0] >= self.given
            if not step.no_grad and (is_computed or (isinstance(value, Ref) and value.name in self._wanting)):
                raise gradient_lost_in_place()
            self.is_overwritten |= self._owners[name] in self._memories_read
            self._memories_written.add(self._numbers[self._owners[name]])
        rules = [
            (_with(rule, step.attributes), inputs[position])
            for position, each in enumerate(step.inputs)
            if isinstance(each, Ref) and each.name in self._wanting and (rule := operator.rule_for(position))
        ]
        if rules and not step.no_grad and is_floating(variable.dtype):
            self._wanting.add(name)
            self._memories_read |= {self._owners.get(each, each) for each in (*step.reads(), name)}
            key = step.attributes["key"] if operator is layout.INDEX and len(inputs) == 1 else None
            self.backward.append(Backward(_taker(inputs), output, rules, key))

    def _new(self, value: Any) -> int:
        self.blank.append(value)
        return self.given + len(self.blank) - 1

    def _mark_dead(self) -> None:
        numbers = list(range(self.given + len(self.blank)))
        kept = {*range(self.given), *self.outputs}
        for take, output, *_ in self.backward:
            kept.update(take(numbers), [output])
        for step in reversed(self.forward):
            step.dead.extend({*step.take(numbers), step.output} - kept)
            kept.update(step.dead)


def _taker(numbers: list[int]) -> _Take:
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))


def _with(function: Callable[..., Array], attributes: dict[str, Any]) -> Callable[..., Array]:
    return functools.partial(function, **attributes) if attributes else function


def _giving_array(compute: Callable[..., Array]) -> Callable[..., Array]:
    """NumPy gives a scalar where the result has no axes."""

    def as_array(*inputs: Any) -> Array:
        result = compute(*inputs)
        return np.asarray(result) if isinstance(result, np.generic) else result

    return as_array
