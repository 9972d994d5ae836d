"""Operators that reduce over `axes`, a tuple of non-negative axes."""

import math

from trainref.device import Array, xp
from trainref.ops.registry import define

Axes = tuple[int, ...]


def _with_axes_kept(reduced: Array, x: Array, axes: Axes) -> Array:
    return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _sum_gradient(g: Array, out: Array, x: Array, axes: Axes, keepdim: bool) -> Array:
    spread = xp(x).empty(x.shape, g.dtype)
    spread[...] = _with_axes_kept(g, x, axes)
    return spread


def _count(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _extreme_gradient(g: Array, out: Array, x: Array, axes: Axes, keepdim: bool) -> Array:
    """Share the gradient evenly among the elements that tie for the extreme."""
    winners = (x == _with_axes_kept(out, x, axes)).astype(g.dtype)
    return winners * (_with_axes_kept(g, x, axes) / winners.sum(axis=axes, keepdims=True))


SUM = define("sum", lambda x, axes, keepdim: x.sum(axis=axes, keepdims=keepdim), _sum_gradient)
MEAN = define(
    "mean",
    lambda x, axes, keepdim: x.sum(axis=axes, keepdims=keepdim) / _count(x, axes),
    lambda g, out, x, axes, keepdim: _sum_gradient(g / _count(x, axes), out, x, axes, keepdim),
)
MAX = define("max", lambda x, axes, keepdim: x.max(axis=axes, keepdims=keepdim), _extreme_gradient)
MIN = define("min", lambda x, axes, keepdim: x.min(axis=axes, keepdims=keepdim), _extreme_gradient)
ALL = define("all", lambda x, axes, keepdim: x.all(axis=axes, keepdims=keepdim))
ANY = define("any", lambda x, axes, keepdim: x.any(axis=axes, keepdims=keepdim))
ARGMAX = define("argmax", lambda x, axis, keepdim: x.argmax(axis=axis, keepdims=keepdim))
ARGMIN = define("argmin", lambda x, axis, keepdim: x.argmin(axis=axis, keepdims=keepdim))
