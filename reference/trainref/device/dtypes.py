"""The element types that a tensor can have. They are NumPy dtypes; bfloat16 comes from ml_dtypes."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = str | type | np.dtype[Any]

float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")


def as_dtype(dtype: DTypeLike) -> DType:
    """Return the NumPy dtype that a name, type or dtype stands for, if a tensor can have it."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes

        dtype = ml_dtypes.bfloat16
    try:
        found = None if dtype is None else np.dtype(dtype)  # NumPy reads None as float64
    except TypeError:
        found = None
    if found is None or not (found.kind in "biuc" or is_floating(found)):
        raise TypeError(f"unsupported dtype {dtype!r}; expected a bool, integer, float or complex type")
    return found if found.isnative else found.newbyteorder("=")


def is_floating(dtype: DType) -> bool:
    """Say whether `dtype` is a real floating-point type, the only kind that has gradients."""
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.type.__name__ == "bfloat16")


def is_half(dtype: DType) -> bool:
    """Say whether `dtype` is float16 or bfloat16, which are too coarse to compute in."""
    return dtype.itemsize == 2 and is_floating(dtype)
