"""Work on rows, which lie along an array's last axis. NumPy is slow at it when they are short."""

import operator

import numpy as np

from trainref.device.base import Array
from trainref.device.compiled import Loop


def _add_to(x: Array, row: Array) -> Array:
    x += row
    return x


# Call it with `overwrite`. The result has the type of `x`.
add_row_to = Loop("plus_row", _add_to, is_elementwise=True)
_plus_row = Loop("plus_row", operator.add)
_times_row = Loop("times_row", operator.mul)
# In a row with a NaN, the compiled loop leaves the other elements as numbers.
minus_row_maxima = Loop("minus_row_maxima", lambda x: x - x.max(axis=-1, keepdims=True))
over_row_sums = Loop("over_row_sums", lambda x: x / x.sum(axis=-1, keepdims=True))
row_sums = Loop("row_sums", lambda x: x.sum(axis=-1), axes=slice(-1))
column_sums = Loop("column_sums", lambda x: x.sum(axis=tuple(range(x.ndim - 1))), axes=slice(-1, None))


def add(x: Array, y: Array) -> Array:
    return _plus_row(x, y) if _repeats(y, x) else x + y


def multiply(x: Array, y: Array) -> Array:
    return _times_row(x, y) if _repeats(y, x) else x * y


def _repeats(row: Array, x: Array) -> bool:
    """Whether `row` is broadcast along the leading axes of `x`, and no others."""
    is_shorter = type(x) is type(row) is np.ndarray and 0 < row.ndim < x.ndim
    return is_shorter and x.shape[-row.ndim :] == row.shape
