"""Type promotion: turning an operator's operands into tensors of one dtype.

A Python number takes the tensor's dtype, and an integer tensor takes a float tensor's. Where integers need a
fraction, the result is float32.
"""

from typing import Any

import numpy as np

from trainref.device import DType, device_of, is_half
from trainref.device.dtypes import float32, int64
from trainref.tensor import creation
from trainref.tensor.core import Operand, Tensor
from trainref.tensor.dispatch import cast
from trainref.tensor.sym_int import SymInt


def as_tensor(x: Operand, beside: object = None) -> Tensor:
    """Return `x` if it is a tensor, or else its values as one, on the device of `beside` if that has one."""
    if isinstance(x, Tensor):
        return x
    return creation.to_tensor(x, place=device_of(beside.array).place if isinstance(beside, Tensor) else None)


def as_floating(x: Operand) -> Tensor:
    """Return `x` as a tensor that can hold fractions."""
    x = as_tensor(x)
    return cast(x, float32) if x.array.dtype.kind in "biu" else x


def common_dtype(first: DType, second: DType) -> DType:
    """Return the type in which two tensors are combined."""
    if first == second:
        return first
    if (first.kind in "biu") != (second.kind in "biu"):
        return second if first.kind in "biu" else first
    if is_half(first) and is_half(second):
        return float32
    return np.promote_types(first, second)


def promote(x: Operand, y: Operand, beside: Tensor | None = None) -> tuple[Any, Any]:
    """Return two operands in one type. At least one comes back as a tensor; a number stays a scalar."""
    if isinstance(x, Tensor) and isinstance(y, Tensor) and x.array.dtype == y.array.dtype:
        return x, y
    if isinstance(x, SymInt) or isinstance(y, SymInt):
        # A dynamic size takes the other's type, as a Python integer would.
        size: Any
        size, other = (x, as_tensor(y, beside)) if isinstance(x, SymInt) else (y, as_tensor(x, beside))
        other, scalar = _promote_number(other, 0)
        pair = creation.full([], size, scalar.dtype), other
        return pair if isinstance(x, SymInt) else pair[::-1]
    if isinstance(y, int | float | np.generic):
        return _promote_number(as_tensor(x, beside), y)
    if isinstance(x, int | float | np.generic):
        return _promote_number(as_tensor(y, beside), x)[::-1]
    first = as_tensor(x, y if beside is None else beside)
    second = as_tensor(y, first)
    dtype = common_dtype(first.array.dtype, second.array.dtype)
    return cast(first, dtype), cast(second, dtype)


def _promote_number(x: Tensor, number: float | np.generic) -> tuple[Any, Any]:
    value = number.item() if isinstance(number, np.generic) else number
    if isinstance(value, float):
        x = as_floating(x)
    elif x.dtype.kind == "b" and not isinstance(value, bool):
        x = cast(x, int64)
    return x, (float32 if is_half(x.dtype) else x.dtype).type(value)
