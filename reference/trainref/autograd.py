"""Reverse-mode differentiation over the operators that a forward pass recorded.

The walk is a loop, so a graph may be of any depth. A backward pass that raises changes no gradient.
"""

from __future__ import annotations

import functools
import heapq
import inspect
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from trainref.device import Array, is_half, xp
from trainref.ops import Operator

if TYPE_CHECKING:
    from trainref.tensor import Tensor

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Orders operator calls and in-place writes. A node is always later than the nodes that it read.
tick = itertools.count(1).__next__


class GradientSink(ABC):
    """Takes the gradients of the leaves whose `sink` it is, all at once, and sets their `grad` itself."""

    def __init__(self) -> None:
        self.serial = tick()

    @abstractmethod
    def receive(self, gradients: Mapping[Tensor, Array]) -> None: ...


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


@dataclass(slots=True, eq=False)
class Node:
    """One call of an operator, with all that its gradient rules need."""

    operator: Operator
    inputs: list[Array]
    attributes: dict[str, Any]
    output: Array
    # The inputs that want a gradient, each with its position.
    sources: list[tuple[int, Tensor]]
    # The `last_write` cells of the tensors behind `inputs` and `output`.
    last_writes: list[list[int]]
    time: int
    has_run_backward: bool = False

    def check(self) -> None:
        """Raise if the values of the forward pass are gone."""
        if self.output is None:
            raise RuntimeError(
                "backward() has already run through this graph and freed it; "
                "run the forward pass again, or pass retain_graph=True the first time"
            )
        if max(self.last_writes)[0] > self.time:
            raise RuntimeError(
                f"a tensor that {self.operator.name!r} used was changed in place after the forward pass, "
                "so its gradient would be wrong; call backward() before step() or set_value()"
            )

    def free(self) -> None:
        """Let go of the arrays, and of the graph behind this node."""
        self.inputs = []
        self.sources = []
        self.output = None


def leaf_gradients(root: Tensor, seed: Array, retain_graph: bool) -> list[tuple[Tensor, Array]]:
    """Return each leaf behind `root` with its gradient, an array that nothing else refers to."""
    leaves: dict[Tensor, Array] = {}
    pending: dict[Node, Array] = {}
    latest_first: list[tuple[int, Node]] = []

    def send(tensor: Tensor, gradient: Array) -> None:
        node = tensor.node
        if node is None:
            leaves[tensor] = leaves[tensor] + gradient if tensor in leaves else gradient
        elif node in pending:
            pending[node] = pending[node] + gradient
        else:
            pending[node] = gradient
            heapq.heappush(latest_first, (-node.time, node))

    send(root, seed)
    while latest_first:
        _, node = heapq.heappop(latest_first)
        node.check()
        output_gradient = pending.pop(node)
        for position, source in node.sources:
            rule = node.operator.rule_for(position)
            assert rule is not None
            gradient = rule(output_gradient, node.output, *node.inputs, **node.attributes)
            send(source, _fit(gradient, node.inputs[position]))
        node.has_run_backward = True
        if not retain_graph:
            node.free()
    return list(zip(leaves, _unshared(list(leaves.values())), strict=True))


def _fit(gradient: Array, like: Array) -> Array:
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
        gradient = xp(given).asarray(given)
        shared = gradient.base is not None or id(gradient) in seen
        seen.add(id(gradient))
        arrays.append(gradient.copy() if shared else gradient)
    return arrays
