"""For each operator of `trainref.ops`, its ONNX nodes or why there are none.

A translation takes the graph, then what the operator's forward takes. Its caller casts the result.
"""

import math
from typing import Any

from trainref.device import DType
from trainref.device.dtypes import float64, int64
from trainref.onnx import arithmetic, indexing
from trainref.onnx.arithmetic import Translation, differs
from trainref.onnx.graph import BOOL, Graph, Size, Value

Axes = tuple[int, ...]
_DIGIT = 2**22


def _expand(graph: Graph, x: Value, shape: tuple[Size, ...]) -> Value:
    return graph.move("Expand", graph.wide(x), graph.vector(shape))


def _full(graph: Graph, shape: tuple[Size, ...], value: Value | float, dtype: DType) -> Value:
    return _expand(graph, graph.cast(value, dtype), shape) if shape else graph.cast(value, dtype)


def _arange(graph: Graph, start: Any, end: Any, step: Any, dtype: DType) -> Value:
    if not any(isinstance(bound, float) for bound in (start, end, step)):
        return graph.op("Range", start, end, step)
    # Range adds up its steps, and their rounding errors with them.
    start, end, step = (graph.cast(bound, float64) for bound in (start, end, step))
    count = graph.op("Ceil", graph.op("Div", graph.op("Sub", end, start), step))
    counted = graph.cast(graph.op("Range", 0, graph.cast(count, int64), 1), float64)
    stride = graph.op("Sub", graph.op("Add", start, step), start)  # as NumPy rounds it
    return graph.op("Add", start, graph.op("Mul", counted, stride))


def _triangle(upper: int) -> Translation:
    return lambda graph, x, diagonal: graph.move(
        "Trilu", graph.wide(x), graph.value(diagonal, int64), upper=upper
    )


def _extreme(kind: str) -> Translation:
    def translate(graph: Graph, x: Value, axes: Axes, keepdim: bool) -> Value:
        x = graph.wide(x)
        found = graph.reduce(kind, x, axes, keepdim)
        if x.dtype.kind != "f":
            return found
        # ONNX leaves NaN to the runtime, which may skip it.
        return graph.op("Where", _any(graph, graph.test("IsNaN", x), axes, keepdim), math.nan, found)

    return translate


def _sum(graph: Graph, x: Value, axes: Axes, keepdim: bool = False) -> Value:
    if x.dtype.kind == "f" or x.dtype.itemsize < 4:
        return graph.reduce("ReduceSum", x if x.dtype.kind == "f" else graph.cast(x, int64), axes, keepdim)
    # onnxruntime adds integers as float64. Sums of digits stay below 2**53, where that is exact.
    digits, rest = [], graph.cast(x, int64)
    for _ in range(2):
        higher = graph.op("Div", rest, _DIGIT)
        digits.append(graph.op("Sub", rest, graph.op("Mul", higher, _DIGIT)))
        rest = higher
    total = graph.reduce("ReduceSum", rest, axes, keepdim)
    for digit in reversed(digits):
        total = graph.op(
            "Add", graph.op("Mul", total, _DIGIT), graph.reduce("ReduceSum", digit, axes, keepdim)
        )
    return total


def _mean(graph: Graph, x: Value, axes: Axes, keepdim: bool) -> Value:
    """ReduceMean leaves the mean of nothing undefined."""
    count = graph.op("ReduceProd", graph.vector([1, *(x.shape[axis] for axis in axes)]), keepdims=0)
    return graph.op("Div", _sum(graph, x, axes, keepdim), graph.cast(count, x.dtype))


def _any(graph: Graph, x: Value, axes: Axes, keepdim: bool) -> Value:
    return graph.cast(_sum(graph, graph.cast(x, BOOL), axes, keepdim), BOOL)


def _all(graph: Graph, x: Value, axes: Axes, keepdim: bool) -> Value:
    return graph.op("Not", _any(graph, graph.op("Not", graph.cast(x, BOOL)), axes, keepdim))


def _position(kind: str) -> Translation:
    def along(graph: Graph, x: Value, axis: int, keepdim: bool) -> Value:
        x = graph.wide(x)
        found = graph.op(kind, x, dtype=int64, axis=axis, keepdims=int(keepdim))
        if x.dtype.kind != "f":
            return found
        is_nan = graph.test("IsNaN", x)
        first_nan = graph.op(
            "ArgMax", graph.cast(is_nan, x.dtype), dtype=int64, axis=axis, keepdims=int(keepdim)
        )
        return graph.op("Where", _any(graph, is_nan, (axis,), keepdim), first_nan, found)

    def translate(graph: Graph, x: Value, axis: int | None, keepdim: bool) -> Value:
        if axis is not None and x.ndim:
            return along(graph, x, int(axis) % x.ndim, keepdim)
        found = along(graph, graph.reshape(x, [-1]), 0, False)
        return graph.reshape(found, [1] * x.ndim) if keepdim else found

    return translate


def _linear(graph: Graph, x: Value, weight: Value, *bias: Value) -> Value:
    product = graph.op("MatMul", graph.wide(x), graph.wide(weight))
    return graph.op("Add", product, graph.cast(bias[0], product.dtype)) if bias else product


def _standardize(graph: Graph, x: Value, axes: Axes, epsilon: float) -> Value:
    centered = graph.op("Sub", x, graph.reduce("ReduceMean", x, axes, True))
    variance = graph.reduce("ReduceMean", graph.op("Mul", centered, centered), axes, True)
    return graph.op("Div", centered, graph.op("Sqrt", graph.op("Add", variance, epsilon)))


def _embedding(graph: Graph, weight: Value, ids: Value) -> Value:
    return graph.move("Gather", weight, graph.unwrapped(ids), label="an id is out of range")


def _one_hot(graph: Graph, ids: Value, classes: int) -> Value:
    known = graph.op("Range", 0, classes, 1)
    return graph.test("Equal", graph.unsqueeze(_embedding(graph, known, ids), -1), known)


def _negative_pick(graph: Graph, x: Value, labels: Value, ignore_index: int) -> Value:
    counted = differs(graph, labels, ignore_index)
    columns = graph.unsqueeze(graph.unwrapped(graph.op("Where", counted, labels, 0)), 1)
    picked = graph.move("GatherElements", x, columns, axis=1, label="a label is out of range")
    picked = graph.reshape(picked, [-1])
    return graph.op("Where", counted, graph.op("Neg", picked), 0)


def _counted_mean(graph: Graph, x: Value, counts: Value) -> Value:
    total = graph.op("ReduceSum", graph.cast(counts, x.dtype), keepdims=0)
    divisor = graph.op("Where", graph.test("Equal", total, 0), 1, total)
    return graph.op("Div", graph.op("ReduceSum", x, keepdims=0), divisor)


def _mean_cross_entropy(graph: Graph, x: Value, labels: Value, ignore_index: int) -> Value:
    losses = _negative_pick(graph, graph.op("LogSoftmax", x, axis=1), labels, ignore_index)
    return _counted_mean(graph, losses, differs(graph, labels, ignore_index))


TRANSLATIONS: dict[str, Translation] = {
    **arithmetic.TRANSLATIONS,
    "full": _full,
    "full_like": lambda graph, x, value, dtype: _full(graph, x.shape, value, dtype),
    "arange": _arange,
    "reshape": lambda graph, x, shape: graph.reshape(x, shape),
    "transpose": lambda graph, x, perm: graph.transpose(x, perm),
    "expand": _expand,
    "index": indexing.index,
    "assign": indexing.assign,
    "detach": lambda graph, x: x,
    "lost_gradient": lambda graph, x, *sources, name: x,
    "concat": lambda graph, *parts, axis: graph.op("Concat", *parts, axis=axis),
    "tril": _triangle(upper=0),
    "triu": _triangle(upper=1),
    "sum": _sum,
    "mean": _mean,
    "max": _extreme("ReduceMax"),
    "min": _extreme("ReduceMin"),
    "all": _all,
    "any": _any,
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "matmul": _linear,
    "linear": _linear,
    "softmax": lambda graph, x, axis: graph.op("Softmax", x, axis=axis),
    "log_softmax": lambda graph, x, axis: graph.op("LogSoftmax", x, axis=axis),
    "standardize": _standardize,
    "embedding": _embedding,
    "one_hot": _one_hot,
    "negative_pick": _negative_pick,
    "counted_mean": _counted_mean,
    "mean_cross_entropy": _mean_cross_entropy,
}

_RANDOM = "it draws random numbers, and no runtime has trainref's generator. Pass them in as an input"
REFUSALS = {
    "uniform": _RANDOM,
    "normal": _RANDOM,
    "randint": _RANDOM,
    "dropout": "it draws random numbers even in eval mode. Pass training=self.training to it",
    "to_device": "an ONNX model has no devices",
}
