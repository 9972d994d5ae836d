"""Operators that select and rearrange elements without computing on them."""

from functools import partial
from typing import Any

from trainref.device import Array, xp
from trainref.device.kernels import scatter_add
from trainref.ops.registry import Operator, define, register

# In an index's `key`, this stands for the next of the operator's index arrays.
INDEX_ARRAY = "array"

Key = tuple[Any, ...]


def fill_key(key: Key, arrays: tuple[Array, ...]) -> Key:
    """Put index arrays in the places that `key` keeps for them."""
    remaining = iter(arrays)
    return tuple(next(remaining) if part == INDEX_ARRAY else part for part in key)


def _index(x: Array, *arrays: Array, key: Key) -> Array:
    # Without an ellipsis, a single element would come back as a copy instead of a view.
    return x[fill_key(key if Ellipsis in key else (*key, ...), arrays)]


def _index_gradient(g: Array, out: Array, x: Array, *arrays: Array, key: Key) -> Array:
    gradient = xp().zeros(x.shape, g.dtype)
    if arrays:
        scatter_add(gradient, fill_key(key, arrays), g)
    else:
        gradient[key] = g
    return gradient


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
    "expand", lambda x, shape: xp().broadcast_to(x, shape).copy(), lambda g, out, x, shape: g, moves_data=True
)
INDEX = define("index", _index, _index_gradient, moves_data=True)
CONCAT = register(
    Operator(
        "concat",
        lambda *parts, axis: xp().concatenate(parts, axis=axis),
        lambda position: partial(_concat_gradient, position),
        moves_data=True,
    )
)
TRIL = define(
    "tril",
    lambda x, diagonal: xp().tril(x, diagonal),
    lambda g, out, x, diagonal: xp().tril(g, diagonal),
    moves_data=True,
)
TRIU = define(
    "triu",
    lambda x, diagonal: xp().triu(x, diagonal),
    lambda g, out, x, diagonal: xp().triu(g, diagonal),
    moves_data=True,
)
