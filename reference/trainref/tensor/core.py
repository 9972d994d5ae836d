"""The tensor: a device array that remembers how it was computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainref import autograd
from trainref.device import Array, DType, Place, device_of, is_floating, to_host, xp
from trainref.device.moving import place_of
from trainref.ops import Operator, elementwise
from trainref.ops.layout import ASSIGN, DETACH
from trainref.tensor import arithmetic, capturing, creation, dispatch, layout, placement, reduction, storage
from trainref.tensor.number import Number

if TYPE_CHECKING:
    from trainref.tensor.dispatch import Operand


def _infix(operator: Operator) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, y: arithmetic.binary(operator, x, y)


def _reflected(operator: Operator) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, y: arithmetic.binary(operator, y, x)


def _equality(operator: Operator) -> Callable[[Any, Any], Any]:
    def compare(x: Tensor, y: Any) -> Any:
        # `tensor == None` and `tensor in ["a"]` must answer, not raise.
        is_numeric = isinstance(y, Tensor | Number | int | float | list | tuple | np.generic | np.ndarray)
        return arithmetic.binary(operator, x, y) if is_numeric else NotImplemented

    return compare


class Tensor:
    """An n-dimensional array with reverse-mode gradients. Make one with `to_tensor`.

    The constructor wraps a device array without a copy. `array`, `node`, `sink`, `last_write` and
    `mark_written` are internal.
    """

    __slots__ = ("__weakref__", "array", "grad", "last_write", "name", "node", "sink", "stop_gradient")

    # Makes `ndarray + tensor` call this class, which keeps the gradient, while `np.exp(tensor)` still works.
    __array_priority__ = 100

    def __init__(self, array: Array, stop_gradient: bool = True) -> None:
        if not hasattr(array, "strides"):
            raise TypeError(f"Tensor() wraps an array, found {type(array).__name__}; use to_tensor()")
        self.array = array
        self.stop_gradient = stop_gradient
        self.name = "tensor"
        self.grad: Tensor | None = None
        self.node: autograd.Node | None = None
        self.sink: autograd.GradientSink | None = None
        # When the memory was last changed in place: one cell, shared by all views of it.
        self.last_write = [0]

    @property
    def shape(self) -> list[int]:
        return list(self.array.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.array.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.array.shape)

    @property
    def size(self) -> int:
        return int(self.array.size)

    @property
    def place(self) -> Place:
        return place_of(self.array)

    @property
    def T(self) -> Tensor:  # noqa: N802 - NumPy's name
        return self.transpose(range(self.ndim)[::-1])

    # Reading values

    def _read(self) -> NDArray[Any]:
        if (recorder := capturing.current.recorder) is not None:
            recorder.check_readable(self)
        self.array.strides  # noqa: B018 - raises for a symbol outside its capture
        return to_host(self.array)

    def numpy(self) -> NDArray[Any]:
        """Return a copy of the values."""
        host = self._read()
        return host.copy() if host is self.array or host.base is not None else host

    def item(self) -> Any:
        """Return the only element as a Python number."""
        if self.size != 1:
            raise ValueError(f"only a tensor of one element is a number, found the shape {self.shape}")
        return self._read().item()

    def tolist(self) -> Any:
        """Return the values as nested lists."""
        return self._read().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor's values are given to NumPy only as a copy")
        return np.array(self._read(), dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.size != 1:
            raise TypeError(f"an index is one integer, found dtype {self.dtype} and shape {self.shape}")
        return int(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        values = np.array2string(to_host(self.array), separator=", ", prefix=" " * 4)
        facts = f"shape={self.shape}, dtype={self.dtype}, stop_gradient={self.stop_gradient}"
        return f"{type(self).__name__}({facts},\n    {values})"

    def __reduce__(self) -> tuple[object, ...]:
        # A copy or a pickle holds the values, not the graph behind them.
        # CuPy pickles an array without our `download`, which is what raises for a bad index.
        device_of(self.array).synchronize()
        return type(self), (self.array, self.stop_gradient)

    # Gradients

    def backward(self, grad_tensor: Tensor | None = None, retain_graph: bool = False) -> None:
        """Add to each leaf's `grad` the gradient of this tensor's sum, weighted by `grad_tensor`.

        A half-precision leaf's `grad` becomes float32 when a second gradient is added to it.
        """
        capturing.refuse("backward()")
        if self.stop_gradient or not is_floating(self.dtype):
            raise RuntimeError(
                "backward() has nothing to differentiate: this tensor was computed under no_grad, "
                "or from no float tensor with stop_gradient=False"
            )
        if grad_tensor is None:
            seed = xp(self.array).ones(self.array.shape, self.dtype)
        else:
            seed = creation.to_tensor(grad_tensor, self.dtype, device_of(self.array).place).array
            if seed.shape != self.array.shape:
                raise ValueError(f"grad_tensor has the shape {list(seed.shape)}; expected {self.shape}")
        gradients = autograd.leaf_gradients(self, seed, retain_graph)
        by_sink: dict[autograd.GradientSink, dict[Tensor, Array]] = {
            sink: {} for sink in autograd.mode.expecting
        }
        autograd.mode.expecting.clear()
        for leaf, gradient in gradients:
            if leaf.sink is not None:
                by_sink.setdefault(leaf.sink, {})[leaf] = gradient
                continue
            if leaf.grad is not None:
                gradient += leaf.grad.array
            leaf.grad = Tensor(gradient)
        if by_sink:
            next(iter(by_sink)).receive(by_sink)

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """Drop the gradient, or with `set_to_zero` replace it by zeros."""
        self.grad = creation.zeros_like(self) if set_to_zero and self.grad is not None else None

    clear_gradient = clear_grad

    def detach(self) -> Tensor:
        """Return a tensor on the same memory through which no gradient flows."""
        return dispatch.apply(DETACH, self)

    def clone(self) -> Tensor:
        """Return a copy through which gradients flow."""
        return self.astype(self.dtype)

    # Changes in place. They are seen through every view, and autograd does not record them.

    def set_value(self, value: Tensor | NDArray[Any]) -> None:
        """Copy in a tensor or array of the same shape and dtype."""
        source = dispatch.as_tensor(value, beside=self)
        if source.shape != self.shape or source.dtype != self.dtype:
            raise ValueError(f"the value is {source.dtype}{source.shape}; expected {self.dtype}{self.shape}")
        self[...] = source.detach()

    def fill_(self, value: float) -> Tensor:
        """Set every element to `value`."""
        self[...] = value
        return self

    def zero_(self) -> Tensor:
        """Set every element to zero."""
        return self.fill_(0)

    def __setitem__(self, key: Any, value: Operand) -> None:
        parts, indices = layout.parse_key(key, self)
        if isinstance(value, Tensor):
            value = placement.at(
                value.astype(self.dtype), device_of(self.array).place
            )  # a copy: it may overlap
        elif not isinstance(value, int | float | Number) or isinstance(value, np.generic):
            value = creation.to_tensor(value, self.dtype, device_of(self.array).place)
        dispatch.apply(ASSIGN, self, value, *indices, key=parts)

    def mark_written(self) -> None:
        """Note that `array` was changed in place, so that a stale graph refuses to run backward."""
        if (recorder := capturing.current.recorder) is not None and not recorder.is_building:
            capturing.refuse("loading a state")
        self.last_write[0] = autograd.tick()

    def value(self) -> Tensor:
        """Return this tensor. Paddle reaches the memory by `tensor.value().get_tensor()`."""
        return self

    def get_tensor(self) -> storage.ArraySlot:
        """Return a handle on this tensor's memory."""
        return storage.ArraySlot(self)

    # Operators

    __add__, __radd__ = _infix(elementwise.ADD), _reflected(elementwise.ADD)
    __sub__, __rsub__ = _infix(elementwise.SUBTRACT), _reflected(elementwise.SUBTRACT)
    __mul__, __rmul__ = _infix(elementwise.MULTIPLY), _reflected(elementwise.MULTIPLY)
    __floordiv__, __rfloordiv__ = _infix(elementwise.FLOOR_DIVIDE), _reflected(elementwise.FLOOR_DIVIDE)
    __mod__, __rmod__ = _infix(elementwise.REMAINDER), _reflected(elementwise.REMAINDER)
    __pow__, __rpow__ = _infix(elementwise.POW), _reflected(elementwise.POW)
    __and__, __rand__ = _infix(elementwise.BITWISE_AND), _reflected(elementwise.BITWISE_AND)
    __or__, __ror__ = _infix(elementwise.BITWISE_OR), _reflected(elementwise.BITWISE_OR)
    __lt__, __gt__ = _infix(elementwise.LESS_THAN), _reflected(elementwise.LESS_THAN)
    __le__, __ge__ = _infix(elementwise.LESS_EQUAL), _reflected(elementwise.LESS_EQUAL)
    __eq__, __ne__ = _equality(elementwise.EQUAL), _equality(elementwise.NOT_EQUAL)
    __hash__ = object.__hash__
    __truediv__ = arithmetic.divide
    __matmul__ = arithmetic.matmul
    __abs__ = arithmetic.abs
    __getitem__ = layout.index

    def __rtruediv__(self, other: Operand) -> Tensor:
        return arithmetic.divide(other, self)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return arithmetic.matmul(other, self)

    def __neg__(self) -> Tensor:
        return dispatch.apply(elementwise.NEGATIVE, self)

    def __invert__(self) -> Tensor:
        return dispatch.apply(elementwise.BITWISE_NOT, self)

    # Functions that are methods too

    astype = arithmetic.cast
    cast = arithmetic.cast
    abs = arithmetic.abs
    clip = arithmetic.clip
    cos = arithmetic.cos
    exp = arithmetic.exp
    log = arithmetic.log
    masked_fill = arithmetic.masked_fill
    matmul = arithmetic.matmul
    pow = arithmetic.pow
    sin = arithmetic.sin
    sqrt = arithmetic.sqrt
    square = arithmetic.square
    tanh = arithmetic.tanh

    cpu = placement.cpu
    cuda = placement.cuda
    pin_memory = placement.pin_memory

    all = reduction.all
    any = reduction.any
    argmax = reduction.argmax
    argmin = reduction.argmin
    max = reduction.max
    mean = reduction.mean
    min = reduction.min
    sum = reduction.sum

    expand = layout.expand
    flatten = layout.flatten
    reshape = layout.reshape
    split = layout.split
    squeeze = layout.squeeze
    transpose = layout.transpose
    unsqueeze = layout.unsqueeze
