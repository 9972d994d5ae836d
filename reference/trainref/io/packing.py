"""Pickles a message for another process, and leaves its large arrays where they are."""

from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any

import numpy as np

from trainref.ipc import pickle_out_of_band

Pieces = list[memoryview]  # the bytes of one array, in order
Packed = tuple[memoryview, Sequence[Pieces]]

_LARGE_ARRAY_BYTES = 16 * 1024
_LARGE_ROW_BYTES = 4 * 1024


class Unstacked:
    """Rows that arrive as one array. They are stacked by being sent, which saves a copy."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows

    @staticmethod
    def suits(rows: Sequence[Any]) -> bool:
        first = rows[0]
        return (
            type(first) is np.ndarray
            and first.nbytes >= _LARGE_ROW_BYTES
            and all(_is_plain(row) and (row.shape, row.dtype) == (first.shape, first.dtype) for row in rows)
        )


class _Placeholder(bytearray):
    """A buffer that is large enough to be left out of a pickle. `pieces` are sent in its place."""

    pieces: Pieces


def pack(message: object) -> Packed:
    """Return the pickle, and the `buffers` that `pickle.loads` needs with it."""
    pickled, *buffers = pickle_out_of_band(message, _LARGE_ARRAY_BYTES)
    if not buffers:
        return pickled, ()
    return pickled, [each.obj.pieces if type(each.obj) is _Placeholder else [each] for each in buffers]


def encode_array(array: Any) -> Any:
    """Prepare one of a batch's arrays for `pack`. NumPy takes several times as long to pickle a small one."""
    if type(array) is Unstacked:
        placeholder, first = _Placeholder(_LARGE_ARRAY_BYTES), array.rows[0]
        placeholder.pieces = [row.data.cast("B") for row in array.rows]
        return (len(array.rows), *first.shape), first.dtype.char, PickleBuffer(placeholder)
    if array.nbytes < _LARGE_ARRAY_BYTES and _is_plain(array):
        return array.shape, array.dtype.char, bytearray(array.data)
    return array


def decode_array(encoded: Any) -> Any:
    return np.ndarray(*encoded) if type(encoded) is tuple else encoded


def _is_plain(value: Any) -> bool:
    """Whether it is an array that its shape, its dtype's letter and its bytes describe in full."""
    if type(value) is not np.ndarray:
        return False
    dtype = value.dtype
    return dtype.kind in "biufc" and dtype.isbuiltin == 1 and value.flags.c_contiguous
