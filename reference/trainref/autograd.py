"""Reverse-mode differentiation over the operators that a forward pass recorded.

The walk is a loop, so a graph may be of any depth. A backward pass that raises changes no gradient.
"""

from __future__ import annotations

import functools
import heapq
import importlib
import inspect
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from trainref.device import Array, is_half
from trainref.device.dtypes import float32
from trainref.ops import Operator

if TYPE_CHECKING:
    from trainref.py_layer import PyLayer, PyLayerContext
    from trainref.tensor import Tensor

__all__ = ["PyLayer", "PyLayerContext"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Orders operator calls and in-place writes. A node is always later than the nodes that it read.
tick = itertools.count(1).__next__


class GradientSink(ABC):
    """Takes the gradients of the leaves whose `sink` it is, all at once, and sets their `grad` itself."""

    serial: int
    """Sinks are served in this order."""

    @staticmethod
    @abstractmethod
    def receive(gradients: Mapping[Any, Mapping[Tensor, Array]]) -> None:
        """Take what one backward pass has for all sinks, by sink."""

    @abstractmethod
    def before_step(self) -> None:
        """An optimizer is about to use the gradients."""

    @abstractmethod
    def after_step(self, changed: Collection[Tensor]) -> None: ...


class _Mode(threading.local):
    def __init__(self) -> None:
        self.no_grad_depth = 0
        # Sinks that the next backward pass calls, even with no gradient for them.
        self.expecting: set[GradientSink] = set()


mode = _Mode()


class no_grad:  # noqa: N801 - Paddle's name
    """Record no gradients in this thread, inside a `with` block or a function decorated `@no_grad()`."""

    def __enter__(self) -> None:
        mode.no_grad_depth += 1

    def __exit__(self, *exception: object) -> None:
        mode.no_grad_depth -= 1

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("no_grad cannot decorate a generator or coroutine; use `with no_grad():` in it")

        @functools.wraps(function)
        def without_gradients(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return without_gradients


def is_grad_enabled() -> bool:
    """Say whether this thread records gradients."""
    return not mode.no_grad_depth


class Node(ABC):
    """One call that the backward pass goes through."""

    __slots__ = ("has_run_backward", "is_freed", "last_writes", "name", "time")

    def __init__(self, name: str, last_writes: list[list[int]]) -> None:
        self.name = name
        # The `last_write` cells of the tensors whose values its gradients need.
        self.last_writes = last_writes
        self.time = tick()
        self.has_run_backward = self.is_freed = False

    @abstractmethod
    def gradients(self, output_gradient: Any) -> Iterable[tuple[Any, Any]]:
        """Yield each input that wants a gradient with that gradient, once for each time that it was used."""

    @abstractmethod
    def free(self) -> None:
        """Let go of the arrays, and of the graph behind this node."""

    def check(self) -> None:
        """Raise if the values of the forward pass are gone."""
        if self.is_freed:
            raise RuntimeError(
                "backward() has already run through this graph and freed it; "
                "run the forward pass again, or pass retain_graph=True the first time"
            )
        if self.last_writes and max(self.last_writes)[0] > self.time:
            raise RuntimeError(
                f"a tensor that {self.name!r} used was changed in place after the forward pass, "
                "so its gradient would be wrong; call backward() before step() or set_value()"
            )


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
        for position, source in self.sources:
            rule = self.operator.rule_for(position)
            assert rule is not None
            gradient = rule(output_gradient, self.output, *self.inputs, **self.attributes)
            yield source, fit(gradient, self.inputs[position])

    def free(self) -> None:
        self.inputs, self.sources, self.output, self.is_freed = [], [], None, True


# Takes a gradient, or None, for each output.
JointRule: TypeAlias = Callable[[Sequence[Array | None]], Iterable[tuple["Tensor", Array]]]


class _Bundle(dict[int, Array]):
    """Gradients by output. The walk adds two bundles as it would two gradients."""

    def __add__(self, other: _Bundle) -> _Bundle:
        return _Bundle(self | other)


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

    def gradients(self, output_gradient: Array) -> Iterable[tuple[_JointNode, _Bundle]]:
        return [(self._joint, _Bundle({self._position: output_gradient}))]

    def free(self) -> None:
        """It holds no array."""


def record_joint(name: str, rule: JointRule, outputs: Sequence[Tensor], last_writes: list[list[int]]) -> None:
    """Make these outputs of one call pass their gradients to `rule`."""
    joint = _JointNode(name, rule, len(outputs), last_writes)
    for position, output in enumerate(outputs):
        output.stop_gradient = False
        output.node = joint if len(outputs) == 1 else _OutputNode(joint, position)


def leaf_gradients(root: Tensor, seed: Array, retain_graph: bool) -> list[tuple[Tensor, Array]]:
    """Return each leaf behind `root` with its gradient, an array that nothing else refers to."""
    leaves: dict[Tensor, Array] = {}
    pending: dict[Node, Array] = {}
    latest_first: list[tuple[int, Node]] = []

    def send(tensor: Tensor, gradient: Array) -> None:
        node = tensor.node
        if node is None:
            leaves[tensor] = _widened(leaves[tensor]) + _widened(gradient) if tensor in leaves else gradient
        elif node in pending:
            pending[node] = pending[node] + gradient
        else:
            pending[node] = gradient
            heapq.heappush(latest_first, (-node.time, node))

    send(root, seed)
    while latest_first:
        _, node = heapq.heappop(latest_first)
        node.check()
        for source, gradient in node.gradients(pending.pop(node)):
            send(source, gradient)
        node.has_run_backward = True
        if not retain_graph:
            node.free()
    for leaf, gradient in leaves.items():
        if leaf.array.itemsize == 2:
            # Only a gradient that is added to an earlier one is left in float32.
            leaves[leaf] = gradient.astype(leaf.dtype if leaf.grad is None else float32, copy=False)
    return list(zip(leaves, _unshared(list(leaves.values())), strict=True))


def _widened(gradient: Array) -> Array:
    """Return a term of a sum. In half precision, a sum of a few hundred would stop growing."""
    return gradient.astype(float32) if gradient.itemsize == 2 else gradient


def fit(gradient: Array, like: Array) -> Array:
    """Undo broadcasting and type promotion."""
    if gradient.shape != like.shape:
        added = gradient.ndim - like.ndim
        stretched = [added + axis for axis, size in enumerate(like.shape) if size == 1]
        wide = "float32" if is_half(gradient.dtype) else None
        gradient = gradient.sum(axis=(*range(added), *stretched), dtype=wide).reshape(like.shape)
    return gradient if gradient.dtype == like.dtype else gradient.astype(like.dtype)


def _unshared(gradients: Sequence[Array]) -> list[Array]:
    """Copy the gradients that are views or repeats, as when a sum hands one array to both of its terms."""
    seen: set[int] = set()
    arrays = []
    for given in gradients:
        gradient = np.asarray(given) if isinstance(given, np.generic) else given
        shared = gradient.base is not None or id(gradient) in seen
        seen.add(id(gradient))
        arrays.append(gradient.copy() if shared else gradient)
    return arrays


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # They are built on tensors, which are built on this module.
        if name in __all__:
            return getattr(importlib.import_module("trainref.py_layer"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
