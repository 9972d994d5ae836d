"""Elementwise arithmetic, comparisons and the matrix product."""

from trainref.device import DTypeLike, as_dtype
from trainref.device.dtypes import float32
from trainref.ops import Operator, elementwise, network
from trainref.tensor import dispatch
from trainref.tensor.core import Operand, Tensor
from trainref.tensor.promotion import as_floating, as_tensor, promote


def binary(operator: Operator, x: Operand, y: Operand) -> Tensor:
    """Apply an operator to two operands, brought to one type."""
    return dispatch.apply(operator, *promote(x, y))


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Return a copy of `x` with another element type."""
    return dispatch.apply(elementwise.CAST, as_tensor(x), dtype=as_dtype(dtype))


def divide(x: Operand, y: Operand) -> Tensor:
    """Return `x / y`. Integers give float32."""
    first, second = promote(x, y)
    if first.dtype.kind in "biu":
        first, second = (
            as_floating(each) if isinstance(each, Tensor) else float32.type(each) for each in (first, second)
        )
    return dispatch.apply(elementwise.DIVIDE, first, second)


def pow(x: Operand, y: Operand) -> Tensor:
    """Return `x ** y`."""
    return binary(elementwise.POW, x, y)


def maximum(x: Operand, y: Operand) -> Tensor:
    """Return the larger of each pair of elements."""
    return binary(elementwise.MAXIMUM, x, y)


def minimum(x: Operand, y: Operand) -> Tensor:
    """Return the smaller of each pair of elements."""
    return binary(elementwise.MINIMUM, x, y)


def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """Return `x` limited to the range from `min` to `max`."""
    if min is not None and max is not None and min > max:
        raise ValueError(f"clip's min, {min}, is above its max, {max}")
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """Return `x` where `condition` holds and `y` elsewhere."""
    condition = as_tensor(condition, beside=x if isinstance(x, Tensor) else y)
    if condition.dtype.kind != "b":
        raise TypeError(f"the condition has dtype {condition.dtype}; expected bool")
    return dispatch.apply(elementwise.WHERE, condition, *promote(x, y, beside=condition))


def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """Return `x` with `value` wherever `mask` holds."""
    return where(mask, value, x)


def abs(x: Tensor) -> Tensor:
    """Return each element's absolute value."""
    return dispatch.apply(elementwise.ABS, as_tensor(x))


def exp(x: Tensor) -> Tensor:
    """Return e to the power of each element."""
    return dispatch.apply(elementwise.EXP, as_floating(x))


def log(x: Tensor) -> Tensor:
    """Return each element's natural logarithm."""
    return dispatch.apply(elementwise.LOG, as_floating(x))


def sqrt(x: Tensor) -> Tensor:
    """Return each element's square root."""
    return dispatch.apply(elementwise.SQRT, as_floating(x))


def square(x: Tensor) -> Tensor:
    """Return each element's square."""
    x = dispatch.autocast_for("square", x)
    return binary(elementwise.MULTIPLY, x, x)


def sin(x: Tensor) -> Tensor:
    """Return each element's sine."""
    return dispatch.apply(elementwise.SIN, as_floating(x))


def cos(x: Tensor) -> Tensor:
    """Return each element's cosine."""
    return dispatch.apply(elementwise.COS, as_floating(x))


def tanh(x: Tensor) -> Tensor:
    """Return each element's hyperbolic tangent."""
    return dispatch.apply(elementwise.TANH, as_floating(x))


def matmul(x: Operand, y: Operand, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """Return the matrix product over the last two axes. Leading axes broadcast; a vector is as in NumPy."""
    x, y = as_tensor(x, beside=y), as_tensor(y, beside=x)
    if x.dtype != y.dtype:
        x, y = dispatch.autocast_for("matmul", x), dispatch.autocast_for("matmul", y)
    if x.dtype != y.dtype:
        raise TypeError(f"matmul needs one dtype, found {x.dtype} and {y.dtype}; convert one with astype()")
    left = x.unsqueeze(0) if x.ndim == 1 else _last_axes_swapped(x) if transpose_x else x
    right = y.unsqueeze(1) if y.ndim == 1 else _last_axes_swapped(y) if transpose_y else y
    if not (x.ndim and y.ndim) or left.shape[-1] != right.shape[-2]:
        raise ValueError(f"matmul cannot multiply the shapes {left.shape} and {right.shape}")
    # One matrix for the whole batch is a linear layer, which is faster.
    product = dispatch.apply(network.LINEAR if right.ndim == 2 else network.MATMUL, left, right)
    if x.ndim == 1:
        product = product.squeeze(-2)
    return product.squeeze(-1) if y.ndim == 1 else product


def _last_axes_swapped(x: Tensor) -> Tensor:
    return x.transpose([*range(x.ndim - 2), -1, -2])
