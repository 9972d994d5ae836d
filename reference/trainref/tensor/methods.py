"""Attaches the functions on tensors to `Tensor`, as its operators and methods. core.py declares them."""

# mypy: disable-error-code="method-assign"

from collections.abc import Callable
from typing import Any

import numpy as np

from trainref.ops import Operator, elementwise
from trainref.tensor import arithmetic, dispatch, engine, inplace, layout, placement, reduction
from trainref.tensor.arithmetic import binary
from trainref.tensor.core import Operand, Tensor
from trainref.tensor.sym_int import SymInt

_Binary = Callable[[Tensor, Operand], Tensor]


def _both_ways(operator: Operator) -> tuple[_Binary, _Binary]:
    return lambda x, y: binary(operator, x, y), lambda x, y: binary(operator, y, x)


def _equality(operator: Operator) -> Callable[[Tensor, Any], Any]:
    def compare(x: Tensor, y: Any) -> Any:
        # `tensor == None` and `tensor in ["a"]` must answer, not raise.
        is_numeric = isinstance(y, Tensor | SymInt | int | float | list | tuple | np.generic | np.ndarray)
        return binary(operator, x, y) if is_numeric else NotImplemented

    return compare


Tensor.__add__, Tensor.__radd__ = _both_ways(elementwise.ADD)
Tensor.__sub__, Tensor.__rsub__ = _both_ways(elementwise.SUBTRACT)
Tensor.__mul__, Tensor.__rmul__ = _both_ways(elementwise.MULTIPLY)
Tensor.__floordiv__, Tensor.__rfloordiv__ = _both_ways(elementwise.FLOOR_DIVIDE)
Tensor.__mod__, Tensor.__rmod__ = _both_ways(elementwise.REMAINDER)
Tensor.__pow__, Tensor.__rpow__ = _both_ways(elementwise.POW)
Tensor.__and__, Tensor.__rand__ = _both_ways(elementwise.BITWISE_AND)
Tensor.__or__, Tensor.__ror__ = _both_ways(elementwise.BITWISE_OR)  # type: ignore[assignment]
Tensor.__lt__, Tensor.__gt__ = _both_ways(elementwise.LESS_THAN)
Tensor.__le__, Tensor.__ge__ = _both_ways(elementwise.LESS_EQUAL)
Tensor.__eq__ = _equality(elementwise.EQUAL)  # type: ignore[assignment]
Tensor.__ne__ = _equality(elementwise.NOT_EQUAL)  # type: ignore[assignment]
Tensor.__truediv__, Tensor.__rtruediv__ = arithmetic.divide, lambda x, y: arithmetic.divide(y, x)
Tensor.__matmul__, Tensor.__rmatmul__ = arithmetic.matmul, lambda x, y: arithmetic.matmul(y, x)
Tensor.__neg__ = lambda x: dispatch.apply(elementwise.NEGATIVE, x)
Tensor.__invert__ = lambda x: dispatch.apply(elementwise.BITWISE_NOT, x)
Tensor.__getitem__, Tensor.__setitem__ = layout.index, inplace.set_item

Tensor.abs = Tensor.__abs__ = arithmetic.abs
Tensor.astype = Tensor.cast = arithmetic.cast
Tensor.clip = arithmetic.clip
Tensor.cos = arithmetic.cos
Tensor.exp = arithmetic.exp
Tensor.log = arithmetic.log
Tensor.masked_fill = arithmetic.masked_fill
Tensor.matmul = arithmetic.matmul
Tensor.pow = arithmetic.pow
Tensor.sin = arithmetic.sin
Tensor.sqrt = arithmetic.sqrt
Tensor.square = arithmetic.square
Tensor.tanh = arithmetic.tanh

Tensor.all = reduction.all
Tensor.any = reduction.any
Tensor.argmax = reduction.argmax
Tensor.argmin = reduction.argmin
Tensor.max = reduction.max
Tensor.mean = reduction.mean
Tensor.min = reduction.min
Tensor.sum = reduction.sum

Tensor.expand = layout.expand
Tensor.flatten = layout.flatten
Tensor.reshape = layout.reshape
Tensor.split = layout.split
Tensor.squeeze = layout.squeeze
Tensor.transpose = layout.transpose
Tensor.unsqueeze = layout.unsqueeze

Tensor.backward = engine.backward
Tensor.clear_grad = Tensor.clear_gradient = engine.clear_grad
Tensor.detach = engine.detach
Tensor.mark_written = inplace.mark_written
Tensor.set_value = inplace.set_value
Tensor._read = placement.host_values
Tensor.cpu = placement.cpu
Tensor.cuda = placement.cuda
Tensor.pin_memory = placement.pin_memory
