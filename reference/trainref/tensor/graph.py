"""The nodes of the backward graph: one for an operator's call, and one for a call with several outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from trainref.device import Array, is_half
from trainref.device.rows import column_sums
from trainref.ops import Operator
from trainref.ops.layout import INDEX
from trainref.ops.slices import Slices
from trainref.tensor.core import Node, Tensor


class OperatorNode(Node):
    """One call of an operator. `sources` are the inputs that want a gradient, each with its position."""

    __slots__ = ("attributes", "inputs", "operator", "output", "sources")

    def __init__(
        self,
        operator: Operator,
        inputs: list[Array],
        attributes: dict[str, Any],
        output: Array,
        sources: list[tuple[int, Tensor]],
        last_writes: list[list[int]],
    ) -> None:
        Node.__init__(self, operator.name, last_writes)
        self.operator, self.inputs, self.attributes = operator, inputs, attributes
        self.output, self.sources = output, sources

    def gradients(self, output_gradient: Array) -> Iterable[tuple[Tensor, Array]]:
        if self.operator is INDEX and len(self.inputs) == 1 and output_gradient.size:
            yield self.sources[0][1], Slices.of(output_gradient, self.attributes["key"], self.inputs[0].shape)
            return
        for position, source in self.sources:
            rule = self.operator.rule_for(position)
            assert rule is not None
            gradient = rule(output_gradient, self.output, *self.inputs, **self.attributes)
            yield source, unbroadcast(gradient, self.inputs[position])

    def free(self) -> None:
        self.inputs, self.sources, self.output, self.is_freed = [], [], None, True


# Takes a gradient, or None, for each output.
JointRule: TypeAlias = Callable[[Sequence[Array | None]], Iterable[tuple[Tensor, Array]]]


class _OutputGradients(dict[int, Array]):
    """Gradients by output position. The backward pass adds two of these as it adds two gradients."""

    def __add__(self, other: _OutputGradients) -> _OutputGradients:
        return _OutputGradients(self | other)


class _JointNode(Node):
    """A call with any number of outputs, which needs the gradients of all at once."""

    __slots__ = ("_output_count", "_rule")

    def __init__(self, name: str, rule: JointRule, output_count: int, last_writes: list[list[int]]) -> None:
        super().__init__(name, last_writes)
        self._rule: JointRule | None = rule
        self._output_count = output_count

    @property
    def node(self) -> Node:
        """Its outputs send their gradients here as if this were a tensor."""
        return self

    def gradients(self, output_gradient: Any) -> Iterable[tuple[Tensor, Array]]:
        assert self._rule is not None
        if self._output_count == 1:
            return self._rule([output_gradient])
        return self._rule([output_gradient.get(position) for position in range(self._output_count)])

    def free(self) -> None:
        self._rule, self.is_freed = None, True


class _OutputNode(Node):
    def __init__(self, joint: _JointNode, position: int) -> None:
        super().__init__(joint.name, [])
        self._joint, self._position = joint, position

    def gradients(self, output_gradient: Array) -> Iterable[tuple[_JointNode, _OutputGradients]]:
        return [(self._joint, _OutputGradients({self._position: output_gradient}))]

    def free(self) -> None:
        """It holds no array."""


def record_joint(name: str, rule: JointRule, outputs: Sequence[Tensor], last_writes: list[list[int]]) -> None:
    """Make these outputs of one call pass their gradients to `rule`."""
    joint = _JointNode(name, rule, len(outputs), last_writes)
    for position, output in enumerate(outputs):
        output.stop_gradient = False
        output.node = joint if len(outputs) == 1 else _OutputNode(joint, position)


_SPENT = _JointNode("to_static", lambda gradients: (), 1, [])
_SPENT.has_run_backward = True
_SPENT.free()


def record_spent(output: Tensor) -> None:
    """Make this an output of a call that the backward pass has been through, and has freed."""
    output.stop_gradient, output.node = False, _SPENT


def unbroadcast(gradient: Array, like: Array) -> Array:
    """Undo broadcasting and type promotion."""
    if gradient.shape != like.shape:
        added = gradient.ndim - like.ndim
        stretched = [added + axis for axis, size in enumerate(like.shape) if size == 1]
        wide = "float32" if is_half(gradient.dtype) else None
        if like.ndim == 1 and not stretched and not wide:
            gradient = column_sums(gradient)
        elif like.ndim and like.size and not stretched and not wide and _is_row_major(gradient):
            gradient = column_sums(gradient.reshape(-1, like.size)).reshape(like.shape)
        else:
            gradient = gradient.sum(axis=(*range(added), *stretched), dtype=wide).reshape(like.shape)
    return gradient if gradient.dtype == like.dtype else gradient.astype(like.dtype)


def _is_row_major(x: Array) -> bool:
    return bool(sorted(x.strides, reverse=True) == list(x.strides))
