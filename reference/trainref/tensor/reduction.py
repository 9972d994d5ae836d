"""Sums, means and extremes, over one axis, several or (by default) all."""

from collections.abc import Sequence

from trainref.device import DTypeLike, as_dtype
from trainref.ops import Operator, reduction
from trainref.tensor import dispatch
from trainref.tensor.core import Axis, Tensor
from trainref.tensor.promotion import as_floating, as_tensor


def _reduce(operator: Operator, x: Tensor, axis: Axis, keepdim: bool) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        axes = tuple(range(x.ndim))
    else:
        listed = axis if isinstance(axis, Sequence) else [axis]
        axes = tuple(dispatch.normalize_axis(one, x.ndim) for one in listed)
    return dispatch.apply(operator, x, axes=axes, keepdim=keepdim)


def sum(x: Tensor, axis: Axis = None, dtype: DTypeLike | None = None, keepdim: bool = False) -> Tensor:
    """Return the sum, of `x` cast to `dtype` if one is given."""
    if dtype is None:
        return _reduce(reduction.SUM, x, axis, keepdim)
    wanted = as_dtype(dtype)
    return dispatch.cast(sum(dispatch.cast(as_tensor(x), wanted), axis, keepdim=keepdim), wanted)


def mean(x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
    """Return the mean. Integers and bools give float32."""
    return _reduce(reduction.MEAN, as_floating(x), axis, keepdim)


def max(x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
    """Return the largest element. Ties share the gradient evenly."""
    return _reduce(reduction.MAX, x, axis, keepdim)


def min(x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
    """Return the smallest element. Ties share the gradient evenly."""
    return _reduce(reduction.MIN, x, axis, keepdim)


def all(x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
    """Return whether all elements are true."""
    return _reduce(reduction.ALL, x, axis, keepdim)


def any(x: Tensor, axis: Axis = None, keepdim: bool = False) -> Tensor:
    """Return whether any element is true."""
    return _reduce(reduction.ANY, x, axis, keepdim)


def argmax(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the index of the first largest element; with no axis, in the flattened tensor."""
    return dispatch.apply(reduction.ARGMAX, as_tensor(x), axis=axis, keepdim=keepdim)


def argmin(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the index of the first smallest element; with no axis, in the flattened tensor."""
    return dispatch.apply(reduction.ARGMIN, as_tensor(x), axis=axis, keepdim=keepdim)
