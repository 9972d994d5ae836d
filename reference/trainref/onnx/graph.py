"""An ONNX graph that is being built, as plain data. Asking twice for one node gives the same value."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trainref.device import DType, is_half
from trainref.device.dtypes import float32, int32, int64

BOOL: DType = np.dtype("bool")


class ExportError(ValueError):
    """The layer does something that an ONNX model cannot."""


@dataclass(frozen=True)
class Value:
    name: str
    dtype: DType
    # Set for a program's own values, and not for those within one step's translation.
    shape: tuple[Size, ...] = field(default=(), compare=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)


# A dynamic size is an int64 value with no axes.
Size: TypeAlias = int | Value


class OnnxNode(NamedTuple):
    kind: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


class Graph:
    def __init__(self, reserved_names: Iterable[str]) -> None:
        self.nodes: list[OnnxNode] = []
        self.arrays: dict[str, NDArray[Any]] = {}
        # The values that were read off a shape, and so are not negative.
        self.measured: set[Value] = set()
        self._taken = set(reserved_names)
        self._numbers = itertools.count()
        self._known: dict[tuple[Any, ...], Value] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers)}"
        self._taken.add(name)
        return name

    def op(
        self, kind: str, *inputs: Value | float, dtype: DType | None = None, label: str = "", **options: Any
    ) -> Value:
        """Add a node. Plain numbers, and by default the output, take the dtype of the last value given."""
        last = next((each.dtype for each in reversed(inputs) if isinstance(each, Value)), int64)
        names = tuple(self.value(each, last).name for each in inputs)
        key = (kind, names, repr(options))
        if key not in self._known:
            self._known[key] = Value(self.unique(label or kind.lower()), last if dtype is None else dtype)
            self.nodes.append(OnnxNode(kind, names, self._known[key].name, options))
        return self._known[key]

    def move(self, kind: str, x: Value, *inputs: Value, **options: Any) -> Value:
        """Add a node whose output has the dtype of its first input."""
        return self.op(kind, x, *inputs, dtype=x.dtype, **options)

    def test(self, kind: str, *inputs: Value | float) -> Value:
        """Add a node whose output is bool."""
        return self.op(kind, *inputs, dtype=BOOL)

    def value(self, literal: Any, dtype: DType | None = None) -> Value:
        """A constant. A value is returned as it is."""
        if isinstance(literal, Value):
            return literal
        array = np.asarray(literal, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = Value(self.unique("literal"), array.dtype, array.shape)
            self.arrays[self._known[key].name] = array
        return self._known[key]

    def cast(self, x: Value | float, dtype: DType) -> Value:
        x = self.value(x, dtype)
        return x if x.dtype == dtype else Value(self.op("Cast", x, to=dtype).name, dtype, x.shape)

    def wide(self, x: Value) -> Value:
        """`x` in a type for which runtimes have kernels. A cast back gives what NumPy computes."""
        if is_half(x.dtype):
            return self.cast(x, float32)
        is_narrow = x.dtype.kind in "biu" and x.dtype.itemsize < 8 and x.dtype != int32
        return self.cast(x, int64) if is_narrow else x

    def unwrapped(self, indices: Value) -> Value:
        """Indices at which a Gather fails if they are negative, where it would count from the end."""
        indices = self.cast(indices, int64)
        return self.op("Where", self.test("Less", indices, 0), 2**62, indices)

    def vector(self, sizes: Iterable[Size]) -> Value:
        """Integers, plain or dynamic, as a tensor with one axis."""
        pieces: list[Value] = []
        for is_dynamic, run in itertools.groupby(sizes, lambda size: isinstance(size, Value)):
            if is_dynamic:
                pieces += [self.unsqueeze(self.value(size), 0) for size in run]
            else:
                pieces.append(self.value(list(run), int64))
        if len(pieces) > 1:
            return self.op("Concat", *pieces, axis=0)
        return pieces[0] if pieces else self.value([], int64)

    def measure(self, x: Value, axis: int) -> Value:
        size = self.op("Gather", self.shape(x), axis)
        self.measured.add(size)
        return size

    def shape(self, x: Value) -> Value:
        return self.op("Shape", x, dtype=int64)

    def reshape(self, x: Value, shape: Iterable[Size] | Value) -> Value:
        return self.move("Reshape", x, shape if isinstance(shape, Value) else self.vector(shape), allowzero=1)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.move("Unsqueeze", x, self.vector(axes)) if axes else x

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        order = list(perm)
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def reduce(self, kind: str, x: Value, axes: tuple[int, ...], keepdim: bool = False) -> Value:
        # To ONNX, no axes would mean all.
        return self.move(kind, x, self.vector(axes), keepdims=int(keepdim)) if axes else x

    def needed_for(self, outputs: Iterable[str]) -> tuple[list[OnnxNode], dict[str, NDArray[Any]]]:
        needed = set(outputs)
        for node in reversed(self.nodes):
            needed.update(node.inputs if node.output in needed else ())
        arrays = {name: array for name, array in self.arrays.items() if name in needed}
        return [node for node in self.nodes if node.output in needed], arrays
