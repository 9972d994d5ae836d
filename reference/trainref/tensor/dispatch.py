"""Running an operator on tensors. Every operator call goes through `apply`.

Types: a Python number takes the tensor's dtype, an integer tensor takes a float tensor's, and where integers
need a fraction the result is float32. Half-precision tensors are computed in float32 and rounded once.
"""

from __future__ import annotations

import operator as builtin_operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trainref import autograd
from trainref.device import Array, Device, DType, device_of, is_floating, is_half
from trainref.device.dtypes import float32, int64
from trainref.ops import Operator
from trainref.ops.elementwise import CAST
from trainref.ops.layout import ASSIGN
from trainref.tensor import capturing, core, creation
from trainref.tensor.number import Number

if TYPE_CHECKING:
    from trainref.tensor.core import Tensor

Operand: TypeAlias = "Tensor | float | np.generic | NDArray[Any]"


def apply(operator: Operator, *operands: Any, **attributes: Any) -> Tensor:
    """Run `operator` on tensors and scalars, and record the call if an input wants a gradient."""
    if (recorder := capturing.current.recorder) is not None:
        halves = (each.dtype for each in operands if isinstance(each, core.Tensor) and is_half(each.dtype))
        if operator.moves_data or (half := next(halves, None)) is None:
            return recorder.apply(operator, operands, attributes)
        return _apply_in_float32(operator, operands, attributes, half)
    if operator is ASSIGN and autograd.is_grad_enabled():
        target, value = operands[:2]
        if target.node is not None or not getattr(value, "stop_gradient", True):
            raise gradient_lost_in_place()
    inputs = []
    sources = []
    last_writes = []
    device = None
    for position, operand in enumerate(operands):
        if not isinstance(operand, core.Tensor):
            inputs.append(operand)
            continue
        array = operand.array
        if array.itemsize == 2 and is_half(array.dtype) and not operator.moves_data:
            return _apply_in_float32(operator, operands, attributes, array.dtype)
        holder = device_of(array)
        if device is not None and holder is not device:
            raise _mixed_devices(f"the operands of {operator.name!r}", device, holder)
        device = holder
        inputs.append(array)
        last_writes.append(operand.last_write)
        if not operand.stop_gradient and operator.rule_for(position):
            sources.append((position, operand))

    output = operator.forward(*inputs, **attributes)
    if isinstance(output, np.generic):
        output = np.asarray(output)
    result = core.Tensor(output)
    if operator.moves_data and is_view(output, inputs[0]):
        result.last_write = last_writes[0]
        if operator is ASSIGN:
            result.last_write[0] = autograd.tick()
    if sources and not autograd.mode.no_grad_depth and is_floating(output.dtype):
        last_writes.append(result.last_write)
        result.stop_gradient = False
        result.node = autograd.OperatorNode(operator, inputs, attributes, output, sources, last_writes)
    return result


def gradient_lost_in_place() -> RuntimeError:
    return RuntimeError(
        "a change in place would lose a gradient; use where() or concat(), or do it under no_grad()"
    )


def is_view(output: Array, source: Array) -> bool:
    if output is source:
        return True
    device = device_of(output)
    return device is device_of(source) and bool(device.xp.may_share_memory(output, source))


def common_device(tensors: Iterable[Tensor], what: str) -> Device:
    """Return the device that holds all of these tensors, of which there is at least one."""
    one_of_each_type = {type(tensor.array): tensor.array for tensor in tensors}
    first, *others = dict.fromkeys(map(device_of, one_of_each_type.values()))
    if others:
        raise _mixed_devices(what, first, others[0])
    return first


def _mixed_devices(what: str, first: Device, second: Device) -> ValueError:
    return ValueError(f"{what} are on {first.name} and on {second.name}; move one with cpu() or cuda()")


def _apply_in_float32(
    operator: Operator, operands: tuple[Any, ...], attributes: dict[str, Any], half: DType
) -> Tensor:
    widened = [
        cast(operand, float32) if isinstance(operand, core.Tensor) and is_half(operand.dtype) else operand
        for operand in operands
    ]
    result = apply(operator, *widened, **attributes)
    return cast(result, half) if is_floating(result.dtype) else result


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Return `x` in `dtype`: itself if it has that type."""
    return x if x.array.dtype == dtype else apply(CAST, x, dtype=dtype)


def as_tensor(x: Operand, beside: object = None) -> Tensor:
    """Return `x` if it is a tensor, or else its values as one, on the device of `beside` if that has one."""
    if isinstance(x, core.Tensor):
        return x
    return creation.to_tensor(
        x, place=device_of(beside.array).place if isinstance(beside, core.Tensor) else None
    )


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
    if isinstance(x, Number) or isinstance(y, Number):
        # A free size takes the other's type, as a Python integer would.
        size: Any
        size, other = (x, as_tensor(y, beside)) if isinstance(x, Number) else (y, as_tensor(x, beside))
        other, scalar = _promote_number(other, 0)
        pair = creation.full([], size, scalar.dtype), other
        return pair if isinstance(x, Number) else pair[::-1]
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


def normalize_axis(axis: int, ndim: int) -> int:
    """Return `axis` counted from the front."""
    axis = builtin_operator.index(axis)
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} axes")
    return axis % ndim
