"""Shortens a list of instructions: drops unused ones, and joins element-wise neighbours into chains.

Nothing is reordered, so a change in place stays between the same reads.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from trainref.device import DType, chains, compiled
from trainref.device.dtypes import float32, float64
from trainref.jit.plan.instructions import Access, Buffer, Call, Chain, ChainLink, Export, Instruction, View
from trainref.jit.plan.placeholders import constant_view

_COMPARISONS = ("greater", "greater_equal", "less", "less_equal", "equal", "not_equal")
# Three loads, the operation and a store.
_MOST_LINKS_OF_A_CALL = 5


def optimized(instructions: Sequence[Call | Export], kept: Collection[Buffer]) -> list[Instruction]:
    """`kept` are the buffers that are read after these instructions."""
    needed = _without_unused(instructions, kept)
    readers: dict[Buffer, set[Call | Export | None]] = defaultdict(set, {buffer: {None} for buffer in kept})
    for instruction in needed:
        for view in instruction.reads():
            readers[view.buffer].add(instruction)

    result: list[Instruction] = []
    group = _Group()
    for instruction in needed:
        work = _Elementwise.of(instruction) if isinstance(instruction, Call) and compiled.library() else None
        if work is None or not group.has_room_for(work):
            result += group.chains(readers)
            group = _Group()
        if work is not None:
            group.add(work)
            continue
        if isinstance(instruction, Export) and result and _is_made_only_for(instruction, result[-1], readers):
            instruction.maker = result.pop()  # type: ignore[assignment]
        result.append(instruction)
    return result + group.chains(readers)


def _without_unused(instructions: Sequence[Call | Export], kept: Collection[Buffer]) -> list[Call | Export]:
    needed, result = set(kept), []
    for each in reversed(instructions):
        if (
            isinstance(each, Export)
            or each.is_required
            or any(view.buffer in needed for view in each.writes())
        ):
            needed.update(view.buffer for view in each.reads())
            result.append(each)
    return result[::-1]


def _is_made_only_for(export: Export, last: Instruction, readers: dict[Buffer, set[Any]]) -> bool:
    if not isinstance(last, Call) or last.output is None or export.views != [last.output]:
        return False
    return last.output.fills_buffer and readers[last.output.buffer] == {export}


class _Elementwise:
    """A call as a chain sees it. Elements are numbered in the order of the output's memory."""

    def __init__(self, call: Call, output: View, operands: Sequence[View], dtype: DType) -> None:
        order = sorted(range(len(output.shape)), key=lambda axis: (abs(output.strides[axis]), -axis))
        self.call, self.dtype, self.size = call, dtype, output.size
        self.output = _access(output, output.shape, order)
        self.operands = [_access(each, output.shape, order) for each in operands]

    @classmethod
    def of(cls, call: Call) -> "_Elementwise | None":
        if call.operation not in chains.OPERATIONS or call.output is None:
            return None
        arguments = call.arguments[:1] if call.operation == "relu" else call.arguments
        dtypes = {each.dtype for each in arguments if hasattr(each, "dtype") and each.dtype.kind != "b"}
        if call.operation not in _COMPARISONS:
            dtypes.add(call.output.dtype)
        if len(dtypes) != 1 or (dtype := dtypes.pop()) not in (float32, float64):
            return None
        operands = [each if isinstance(each, View) else _constant(each, dtype) for each in arguments]
        work = cls(call, call.output, operands, dtype)
        return (
            work if all(len(each.axes) <= chains.MAX_AXES for each in (work.output, *work.operands)) else None
        )


def _constant(value: Any, dtype: DType) -> View:
    return constant_view(value if isinstance(value, np.ndarray) else np.array(value, dtype))


def _access(view: View, shape: tuple[int, ...], order: Sequence[int]) -> Access:
    """Broadcast a view to `shape`, and merge the axes that follow each other in its memory."""
    own = [0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True)]
    strides = [0] * (len(shape) - len(own)) + own
    axes: list[tuple[int, int]] = []
    for axis in order:
        if axes and strides[axis] == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * shape[axis], axes[-1][1]
        elif shape[axis] > 1:
            axes.append((shape[axis], strides[axis]))
    return Access(view.buffer, view.offset, tuple(axes) or ((1, view.dtype.itemsize),), view.dtype)


class _Group:
    """The calls of one chain."""

    def __init__(self) -> None:
        self._work: list[_Elementwise] = []
        self._accesses: set[Access] = set()
        self._written: set[Buffer] = set()
        self._most_links = 0

    def has_room_for(self, work: _Elementwise) -> bool:
        if not self._work:
            return True
        first = self._work[0]
        # In another order, an element of an earlier result may not have been computed yet.
        is_in_step = all(each in self._accesses or each.buffer not in self._written for each in work.operands)
        is_short = self._most_links + _MOST_LINKS_OF_A_CALL <= chains.MAX_LINKS
        return (work.dtype, work.size) == (first.dtype, first.size) and is_in_step and is_short

    def add(self, work: _Elementwise) -> None:
        self._most_links += len(set(work.operands) - self._accesses) + 2
        self._work.append(work)
        self._accesses.update(work.operands, [work.output])
        self._written.add(work.output.buffer)

    def chains(self, readers: dict[Buffer, set[Any]]) -> list[Instruction]:
        """The chain, if there is anything in it. It stores only what is read outside it."""
        calls = {work.call for work in self._work}
        links: list[ChainLink] = []
        numbers: dict[Access, int] = {}
        for work in self._work:
            for access in work.operands:
                if access not in numbers:
                    numbers[access] = len(links)
                    links.append(ChainLink("load_bool" if access.dtype.kind == "b" else "load", (), access))
            output, operands = work.output, tuple(numbers[each] for each in work.operands)
            is_stored, is_bool = not readers[output.buffer] <= calls, output.dtype.kind == "b"
            is_direct = is_stored and output.is_contiguous and not is_bool
            if work.call.operation == "copy" and not is_direct:
                (numbers[output],) = operands
            else:
                numbers[output] = len(links)
                links.append(ChainLink(str(work.call.operation), operands, output if is_direct else None))
            if is_stored and not is_direct:
                links.append(ChainLink("store_bool" if is_bool else "store", (numbers[output],), output))
        return [Chain(work.dtype, work.size, links) for work in self._work[:1]]
