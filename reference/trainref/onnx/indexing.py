"""NumPy's indexing, for reading and for writing, from Slice, Gather and Scatter."""

from functools import partial, reduce
from typing import Any

from trainref.device.dtypes import int64
from trainref.onnx.graph import BOOL, Graph, Size, Value
from trainref.ops.layout import INDEX_ARRAY, Key, fill_key

_LARGEST = 2**63 - 1


def without_ellipsis(key: Key, x: Value) -> list[Any]:
    """The key with a full slice for each axis that it does not name."""
    named = sum(part.ndim if _is_mask(part) else part is not None and part is not Ellipsis for part in key)
    at = key.index(Ellipsis) if Ellipsis in key else len(key)
    return [*key[:at], *[slice(None)] * (x.ndim - named), *key[at + 1 :]]


def index(graph: Graph, x: Value, *arrays: Value, key: Key) -> Value:
    sizes, new_axes = iter(x.shape), []
    parts: list[tuple[Any, Size]] = []
    # With the new axes put in first, each part stands for one axis.
    for part in without_ellipsis(fill_key(key, arrays), x):
        if part is None or (_is_mask(part) and not part.ndim):
            new_axes.append(len(parts))
            parts.append((slice(None) if part is None else _positions(graph, part)[0], 1))
        else:
            parts += [(each, next(sizes)) for each in (_positions(graph, part) if _is_mask(part) else [part])]
    x = graph.unsqueeze(x, *new_axes)
    picks: dict[int, Value] = {}
    for axis, (part, size) in enumerate(parts):
        if isinstance(part, slice):
            x = _sliced(graph, x, axis, size, part)
        else:
            picks[axis] = graph.cast(part, int64)
    if len(picks) > 1 and arrays:
        places = [place for place, part in enumerate(key) if part == INDEX_ARRAY or _is_integer(part)]
        return _picked(graph, x, len(parts), picks, are_adjacent=places[-1] - places[0] < len(places))
    for axis in reversed(picks):
        x = graph.move("Gather", x, picks[axis], axis=axis)
    return x


def assign(graph: Graph, x: Value, value: Value | float, *arrays: Value, key: Key) -> Value:
    """What `x` holds after `x[key] = value`. Indexing the elements' numbers tells which ones change."""
    numbers = graph.reshape(graph.op("Range", 0, graph.op("Size", x, dtype=int64), 1), x.shape)
    chosen = index(graph, Value(numbers.name, int64, x.shape), *arrays, key=key)
    values = graph.move("Expand", graph.wide(graph.cast(value, x.dtype)), graph.shape(chosen))
    flat, chosen, values = (graph.reshape(each, [-1]) for each in (graph.wide(x), chosen, values))
    if not all(map(_is_mask, arrays)):
        # Of several writes to one element, NumPy keeps the last and a runtime any. So all write the last.
        order = graph.op("Range", 0, graph.op("Size", chosen, dtype=int64), 1)
        zeros = graph.op("Mul", graph.reshape(numbers, [-1]), 0)
        last = graph.op("ScatterElements", zeros, chosen, order, reduction="max")
        values = graph.move("Gather", values, graph.move("Gather", last, chosen))
    return graph.reshape(graph.op("ScatterElements", flat, chosen, values), x.shape)


def _is_mask(part: Any) -> bool:
    return isinstance(part, Value) and part.dtype == BOOL


def _is_integer(part: Any) -> bool:
    return isinstance(part, int | Value)


def _positions(graph: Graph, mask: Value) -> list[Value]:
    """For each axis of the mask, where it holds."""
    found = graph.op("NonZero", mask if mask.ndim else graph.unsqueeze(mask, 0), dtype=int64)
    rows = [graph.op("Gather", found, axis) for axis in range(max(mask.ndim, 1))]
    return [Value(row.name, int64, (graph.measure(row, 0),)) for row in rows]


def _sliced(graph: Graph, x: Value, axis: int, size: Size, part: slice) -> Value:
    if part == slice(None):
        return x
    start, stop, step = (
        max(-_LARGEST, min(each, _LARGEST)) if isinstance(each, int) else each
        for each in (part.start, part.stop, 1 if part.step is None else part.step)
    )
    if isinstance(step, int) and step > 0:
        bounds = 0 if start is None else start, _LARGEST if stop is None else stop, axis, step
        return graph.move("Slice", x, *(graph.vector([each]) for each in bounds))
    # Going backward from before the first element, Slice takes that element and NumPy takes none.
    is_backward = graph.test("Less", step, 0)
    low = graph.op("Neg", graph.cast(is_backward, int64))
    high = graph.op("Add", low, size)

    def clamped(bound: Size | None, if_backward: Value, if_forward: Value) -> Value:
        if bound is None:
            return graph.op("Where", is_backward, if_backward, if_forward)
        wrap = graph.op("Mul", graph.cast(graph.test("Less", bound, 0), int64), size)
        place = graph.op("Add", bound, wrap)
        place = graph.op("Where", graph.test("Less", place, low), low, place)
        return graph.op("Where", graph.test("Less", high, place), high, place)

    places = graph.op("Range", clamped(start, high, low), clamped(stop, low, high), step)
    # Abs changes nothing. It stops onnxruntime from fusing these into a Slice, which misreads a stop of -1.
    return graph.move("Gather", x, graph.op("Abs", places), axis=axis)


def _picked(graph: Graph, x: Value, ndim: int, picks: dict[int, Value], are_adjacent: bool) -> Value:
    """Index arrays broadcast. Their axes replace those that they index if adjacent, or else go first."""
    # Adding zeros broadcasts them. onnxruntime drops an Expand from size 1 to size 0.
    zeros = graph.op("Mul", reduce(partial(graph.op, "Add"), picks.values()), 0)
    columns = [graph.unsqueeze(graph.op("Add", pick, zeros), -1) for pick in picks.values()]
    kept = [axis for axis in range(ndim) if axis not in picks]
    x = graph.move("GatherND", graph.transpose(x, [*picks, *kept]), graph.op("Concat", *columns, axis=-1))
    new, before = max(pick.ndim for pick in picks.values()), min(picks) if are_adjacent else 0
    return graph.transpose(x, [*range(new, new + before), *range(new), *range(new + before, new + len(kept))])
