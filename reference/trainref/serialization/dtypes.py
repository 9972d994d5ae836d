"""The dtypes that a file may hold, and arrays made safely from what a file says of them."""

import math

import numpy as np

from trainref.device import DType, as_dtype
from trainref.serialization.errors import DamagedFileError

MAX_DIMENSIONS = 64  # NumPy's own limit

_NUMPY_CODES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
_NUMPY_DTYPES = {order + code: np.dtype(order + code) for code in _NUMPY_CODES for order in ("", *"<>|=")}
_STORABLE = frozenset(_NUMPY_DTYPES.values())


def bfloat16() -> DType:
    return as_dtype("bfloat16")


def is_storable(dtype: DType) -> bool:
    return dtype in _STORABLE or dtype == bfloat16()


def dtype_from_code(code: str) -> DType:
    """The dtype for a code such as `<f4`. A file's text never reaches NumPy's own parser."""
    if code not in _NUMPY_DTYPES:
        raise DamagedFileError(f"it holds an array of dtype {code[:20]!r}, expected booleans or numbers")
    return _NUMPY_DTYPES[code]


def checked_shape(shape: object, dtype: DType, byte_count: int) -> tuple[int, ...]:
    """`shape` as a tuple, if it is a shape and describes exactly `byte_count` bytes."""
    if not isinstance(shape, tuple | list) or len(shape) > MAX_DIMENSIONS:
        raise DamagedFileError(f"an array's shape is not a list of at most {MAX_DIMENSIONS} sizes")
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**63:
            raise DamagedFileError("an array's shape holds something that is not a size")
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:  # NumPy refuses these even when empty
        raise DamagedFileError(f"an array's shape, {list(shape)}, is larger than any memory")
    needed = math.prod(shape) * dtype.itemsize
    if needed != byte_count:
        raise DamagedFileError(f"a {dtype} array of shape {list(shape)} has {byte_count} bytes, not {needed}")
    return tuple(shape)
