"""A program with fixed shapes, compiled to run on bare arrays as one node of the backward graph.

It calls the same forward functions and gradient rules as eager mode, in the same order, and so gives the same
bits. It is faster because all checks, type promotion and bookkeeping were done once, at the capture.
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
from trainref.tensor import Tensor
from trainref.tensor.dispatch import gradient_lost_in_place, is_view
from trainref.tensor.graph import record_joint, unbroadcast

_Take = Callable[[list[Any]], Sequence[Any]]
# Later than any node, so that a backward pass raises.
_OVERWRITTEN = [2**63]


class _Forward(NamedTuple):
    compute: Callable[..., Array]
    take: _Take
    output: int
    dead: list[int]  # values that nothing needs after this step


class _Backward(NamedTuple):
    take: _Take
    output: int
    rules: list[tuple[Callable[..., Array], int]]  # each with the value that gets its result


class CompiledProgram:
    """Values are numbered, the given tensors first. `wanted` says which of those want a gradient."""

    def __init__(self, program: Program, given: Sequence[str], wanted: Sequence[bool]) -> None:
        self._numbers = {name: number for number, name in enumerate(given)}
        self._given = len(given)
        self._blank: list[Any] = []  # the values after the given ones, with the literals filled in
        self._forward: list[_Forward] = []
        self._backward: list[_Backward] = []
        self._wanting = {name for name, wants in zip(given, wanted, strict=True) if wants}
        self._owners = memory_owners(program.steps)
        self._memories_read: set[str] = set()  # by gradient rules
        self._written: set[int] = set()
        self._is_overwritten = False
        for step in program.steps:
            self._add(step, program)
        self._backward.reverse()

        fetched = program.fetch_names
        self._outputs = [self._numbers[name] for name in fetched]
        self._differentiable = {
            self._numbers[name] for name in fetched if name in self._wanting and name not in given
        }
        self._owner_of = {
            self._numbers[name]: self._numbers[self._owners.get(name, name)] for name in fetched
        }
        watched = {self._numbers[name] for name in self._memories_read}
        # The memories that gradient rules read, and that the caller can change.
        self._watched = sorted(watched & {*range(self._given), *self._owner_of.values()})
        self._mark_dead()

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        values = [tensor.array for tensor in tensors] + self._blank
        for compute, take, result, dead in self._forward:
            values[result] = compute(*take(values))
            for number in dead:
                values[number] = None
        for number in self._written:
            tensors[number].mark_written()

        cells = [tensor.last_write for tensor in tensors]
        own_cells: dict[int, list[int]] = {}
        made: dict[int, Tensor] = {}
        for number, owner in self._owner_of.items():
            output = made[number] = tensors[number] if number < self._given else Tensor(values[number])
            if owner >= self._given:
                output.last_write = own_cells.setdefault(owner, output.last_write)
            elif is_view(output.array, values[owner]):
                output.last_write = cells[owner]
        if self._differentiable:
            last_writes = [own_cells.get(number) or cells[number] for number in self._watched]
            # Two given tensors may be on one memory, which their names do not show.
            is_overwritten = self._is_overwritten or any(
                cells[written] is cell
                for written in self._written
                for read, cell in zip(self._watched, last_writes, strict=True)
                if read != written
            )
            rule = functools.partial(self._gradients, tensors, values)
            outputs = [made[number] for number in self._differentiable]
            record_joint("to_static", rule, outputs, [_OVERWRITTEN] if is_overwritten else last_writes)
        return [made[number] for number in self._outputs]

    def _gradients(
        self, tensors: list[Tensor], values: list[Any], of_outputs: Sequence[Array | None]
    ) -> Iterator[tuple[Tensor, Array]]:
        pending = {
            number: each
            for number, each in zip(self._differentiable, of_outputs, strict=True)
            if each is not None
        }
        for take, output, rules in self._backward:
            if output not in pending:
                continue
            arguments = pending.pop(output), values[output], *take(values)
            for rule, number in rules:
                gradient = unbroadcast(rule(*arguments), values[number])
                if number < self._given:
                    yield tensors[number], gradient  # one at a time: summed here, the order would differ
                else:
                    pending[number] = pending[number] + gradient if number in pending else gradient

    def _add(self, step: Step, program: Program) -> None:
        (name,) = step.outputs
        inputs = [
            self._numbers[each.name] if isinstance(each, Ref) else self._new(each) for each in step.inputs
        ]
        output = self._numbers[name] = self._new(None)
        if step.operator == KEY:
            self._forward.append(_Forward(rng.next_key, _taker(inputs), output, []))
            return
        operator, variable = OPERATORS[step.operator], program.variables[name]
        compute = _with(operator.forward, step.attributes)
        compute = compute if variable.shape else _giving_array(compute)
        self._forward.append(_Forward(compute, _taker(inputs), output, []))
        if operator is layout.ASSIGN:
            target, value = step.inputs[:2]
            is_computed = target.name in self._wanting and inputs[0] >= self._given
            if not step.no_grad and (is_computed or (isinstance(value, Ref) and value.name in self._wanting)):
                raise gradient_lost_in_place()
            self._is_overwritten |= self._owners[name] in self._memories_read
            self._written |= {self._numbers[self._owners[name]]} & set(range(self._given))
        rules = [
            (_with(rule, step.attributes), inputs[position])
            for position, each in enumerate(step.inputs)
            if isinstance(each, Ref) and each.name in self._wanting and (rule := operator.rule_for(position))
        ]
        if rules and not step.no_grad and is_floating(variable.dtype):
            self._wanting.add(name)
            self._memories_read |= {self._owners.get(each, each) for each in (*step.reads(), name)}
            self._backward.append(_Backward(_taker(inputs), output, rules))

    def _new(self, value: Any) -> int:
        self._blank.append(value)
        return self._given + len(self._blank) - 1

    def _mark_dead(self) -> None:
        numbers = list(range(self._given + len(self._blank)))
        kept = {*range(self._given), *self._outputs}
        for take, output, _ in self._backward:
            kept.update(take(numbers), [output])
        for step in reversed(self._forward):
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
