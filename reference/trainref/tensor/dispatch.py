"""Running an operator on tensors. Every operator call goes through `apply`.

Half-precision tensors are computed in float32 and rounded once.
"""

import operator as builtin_operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from trainref.device import CPU, Array, Device, DType, device_of, is_floating, is_half
from trainref.device.dtypes import float32
from trainref.ops import Operator
from trainref.ops.elementwise import CAST
from trainref.ops.layout import ASSIGN
from trainref.tensor import autocast, capturing
from trainref.tensor.core import Tensor, tick
from trainref.tensor.grad_mode import mode
from trainref.tensor.graph import OperatorNode


def apply(operator: Operator, *operands: Any, **attributes: Any) -> Tensor:
    """Run `operator` on tensors and scalars, and record the call if an input wants a gradient."""
    if autocast.current.policy is not None:
        return _apply_mixed(operator, operands, attributes)
    if (recorder := capturing.current.recorder) is not None:
        halves = (each.dtype for each in operands if isinstance(each, Tensor) and is_half(each.dtype))
        if operator.moves_data or (half := next(halves, None)) is None:
            return recorder.apply(operator, operands, attributes)
        return _apply_in_float32(operator, operands, attributes, half)
    if operator is ASSIGN and not mode.no_grad_depth:
        target, value = operands[:2]
        if target.node is not None or not getattr(value, "stop_gradient", True):
            raise gradient_lost_in_place()
    inputs = []
    sources = []
    last_writes = []
    device = None
    for position, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            inputs.append(operand)
            continue
        array = operand.array
        if array.itemsize == 2 and is_half(array.dtype) and not operator.moves_data:
            return _apply_in_float32(operator, operands, attributes, array.dtype)
        holder = CPU if type(array) is np.ndarray else device_of(array)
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
    result = Tensor(output)
    if operator.moves_data and is_view(output, inputs[0]):
        result.last_write = last_writes[0]
        if operator is ASSIGN:
            result.last_write[0] = tick()
    if sources and not mode.no_grad_depth and is_floating(output.dtype):
        last_writes.append(result.last_write)
        result.stop_gradient = False
        result.node = OperatorNode(operator, inputs, attributes, output, sources, last_writes)
    return result


def gradient_lost_in_place() -> RuntimeError:
    return RuntimeError(
        "a change in place would lose a gradient; use where() or concat(), or do it under no_grad()"
    )


def is_view(output: Array, source: Array) -> bool:
    if output is source:
        return True
    if type(output) is type(source) is np.ndarray:
        return np.may_share_memory(output, source)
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
        cast(operand, float32) if isinstance(operand, Tensor) and is_half(operand.dtype) else operand
        for operand in operands
    ]
    result = apply(operator, *widened, **attributes)
    return cast(result, half) if is_floating(result.dtype) else result


def _apply_mixed(operator: Operator, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Tensor:
    policy, autocast.current.policy = autocast.current.policy, None
    assert policy is not None
    try:
        with np.errstate(all="ignore"):  # an overflow is for the loss scaler to find
            if (dtype := policy.dtype_for(operator.name)) is not None:
                operands = tuple(_cast_if_eligible(operand, dtype) for operand in operands)
            return apply(operator, *operands, **attributes)
    finally:
        autocast.current.policy = policy


def autocast_for(name: str, x: Tensor) -> Tensor:
    """Return `x` in the type that `auto_cast` has for a function which is made of several operators."""
    policy = autocast.current.policy
    if policy is None or (dtype := policy.dtype_for(name)) is None:
        return x
    converted: Tensor = _cast_if_eligible(x, dtype)
    return converted


def _cast_if_eligible(operand: Any, dtype: DType) -> Any:
    is_eligible = isinstance(operand, Tensor) and (operand.dtype == float32 or is_half(operand.dtype))
    return cast(operand, dtype) if is_eligible else operand


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Return `x` in `dtype`: itself if it has that type."""
    return x if x.array.dtype == dtype else apply(CAST, x, dtype=dtype)


def normalize_axis(axis: int, ndim: int) -> int:
    """Return `axis` counted from the front."""
    axis = builtin_operator.index(axis)
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} axes")
    return axis % ndim
