"""Operators that select and rearrange elements without computing on them."""

import math
from functools import partial
from typing import Any

from trainref.device import CPU, Array, device_of, is_half, xp
from trainref.device.dtypes import float32, int64
from trainref.ops.creation import assignable
from trainref.ops.registry import Operator, define, register

# In an index's `key`, this stands for the next of the operator's index arrays.
INDEX_ARRAY = "array"

Key = tuple[Any, ...]


def fill_key(key: Key, arrays: tuple[Array, ...]) -> Key:
    """Put index arrays in the places that `key` keeps for them."""
    remaining = iter(arrays)
    return tuple(next(remaining) if part == INDEX_ARRAY else part for part in key)


def check_key(shape: tuple[int, ...], key: Key, arrays: tuple[Array, ...]) -> None:
    """Check the integer arrays of an index against their axes, as NumPy does and CuPy does not."""
    parts = [part for part in fill_key(key, arrays) if part is not None]
    is_mask = [hasattr(part, "dtype") and part.dtype.kind == "b" for part in parts]
    spans = [
        part.ndim if mask else int(part is not Ellipsis) for part, mask in zip(parts, is_mask, strict=True)
    ]
    axis = 0
    for part, span in zip(parts, spans, strict=True):
        if hasattr(part, "dtype") and part.dtype.kind in "iu" and 0 <= axis < len(shape):
            size = shape[axis]
            device_of(part).check_indices(part, range(-size, size), partial(_out_of_bounds, axis, size))
        axis += len(shape) - sum(spans) if part is Ellipsis else span


def _out_of_bounds(axis: int, size: int, index: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")


def summed_into_rows(g: Array, rows: Array, shape: tuple[int, ...]) -> Array:
    """Return zeros of `shape`, with each part of `g` added, in order, to the row that `rows` names for it."""
    device, width = device_of(g), math.prod(shape[1:])
    dtype = float32 if is_half(g.dtype) else g.dtype
    sums = device.xp.zeros(shape, dtype)
    values = g.astype(dtype, copy=False).reshape(rows.size, width)
    device.kernels.scatter_add(sums.reshape(shape[0], width), rows.reshape(-1), values)
    return sums


def _index(x: Array, *arrays: Array, key: Key) -> Array:
    if arrays and device_of(x) is not CPU:
        check_key(x.shape, key, arrays)
    # Without an ellipsis, a single element would come back as a copy instead of a view.
    selected = x[fill_key(key if Ellipsis in key else (*key, ...), arrays)]
    if arrays and any(array.dtype.kind == "b" for array in arrays):
        device_of(x).raise_async_error()  # the result's size was read from the device
    return selected


def _index_gradient(g: Array, out: Array, x: Array, *arrays: Array, key: Key) -> Array:
    if not arrays or not g.size:
        gradient = xp(x).zeros(x.shape, g.dtype)
        if g.size:
            gradient[key] = g
        return gradient
    if key == (INDEX_ARRAY,) and arrays[0].dtype.kind != "b":
        return summed_into_rows(g, arrays[0].astype(int64, copy=False) % len(x), x.shape)
    elements = xp(x).arange(x.size, dtype=int64).reshape(x.shape)[fill_key(key, arrays)]
    return summed_into_rows(g, elements, (x.size,)).reshape(x.shape)


def _assign(x: Array, value: Any, *arrays: Array, key: Key) -> Array:
    if arrays and device_of(x) is not CPU:
        check_key(x.shape, key, arrays)
        if getattr(value, "size", 1) > 1 and any(array.dtype.kind != "b" for array in arrays):
            value = _last_values(x, value, arrays, key)
    x[fill_key(key, arrays)] = assignable(value, x) if isinstance(value, int | float) else value
    return x


def _last_values(x: Array, value: Array, arrays: tuple[Array, ...], key: Key) -> Array:
    """Give each repeat of an index the last one's value. On a GPU any of the writes may win."""
    module = xp(x)
    if not x.size:
        return value
    if key == (INDEX_ARRAY,):
        places, rest = arrays[0].astype(int64, copy=False) % len(x), x.shape[1:]
    else:
        places, rest = module.arange(x.size, dtype=int64).reshape(x.shape)[fill_key(key, arrays)], ()
    values = module.empty((*places.shape, *rest), x.dtype)
    values[...] = value.reshape(value.shape[max(value.ndim - values.ndim, 0) :])  # NumPy drops leading 1s
    places = places.reshape(-1)
    order = module.argsort(places)  # CuPy's is stable
    last = order[module.searchsorted(places[order], places, side="right") - 1]
    return values.reshape(places.size, *rest)[last].reshape(values.shape)


def _concat_gradient(position: int, g: Array, out: Array, *parts: Array, axis: int) -> Array:
    start = sum(part.shape[axis] for part in parts[:position])
    return g[(slice(None),) * axis + (slice(start, start + parts[position].shape[axis]),)]


RESHAPE = define(
    "reshape", lambda x, shape: x.reshape(shape), lambda g, out, x, shape: g.reshape(x.shape), moves_data=True
)
TRANSPOSE = define(
    "transpose",
    lambda x, perm: x.transpose(perm),
    lambda g, out, x, perm: g.transpose([perm.index(axis) for axis in range(len(perm))]),
    moves_data=True,
)
EXPAND = define(
    "expand",
    lambda x, shape: xp(x).broadcast_to(x, shape).copy(),
    lambda g, out, x, shape: g,
    moves_data=True,
)
INDEX = define("index", _index, _index_gradient, moves_data=True)
DETACH = define("detach", lambda x: x, moves_data=True)
# The one operator that changes an input.
ASSIGN = define("assign", _assign, moves_data=True)
CONCAT = register(
    Operator(
        "concat",
        lambda *parts, axis: xp(*parts).concatenate(parts, axis=axis),
        lambda position: partial(_concat_gradient, position),
        moves_data=True,
    )
)


def _define_triangle(name: str) -> Operator:
    def keep(x: Array, diagonal: int) -> Array:
        return getattr(xp(x), name)(x, diagonal).astype(x.dtype, copy=False)  # CuPy widens bfloat16

    return define(name, keep, lambda g, out, x, diagonal: keep(g, diagonal), moves_data=True)


TRIL = _define_triangle("tril")
TRIU = _define_triangle("triu")
