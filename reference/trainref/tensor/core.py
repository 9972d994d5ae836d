"""The tensor, and the types that its fields and methods refer to.

The functions that compute on tensors are in the modules above this one. methods.py attaches them as methods.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trainref.device import Array, DType, DTypeLike, Place, device_at, device_of, to_host
from trainref.device.transfer import place_of

Operand: TypeAlias = "Tensor | float | np.generic | NDArray[Any]"
Axis: TypeAlias = int | Sequence[int] | None

# Orders operator calls and in-place writes. A node is always later than the nodes that it read.
tick = itertools.count(1).__next__


class Tensor:
    """An n-dimensional array with reverse-mode gradients. Make one with `to_tensor`.

    The constructor wraps a device array without a copy. `array`, `node`, `reducer`, `last_write` and
    `mark_written` are internal.
    """

    __slots__ = ("__weakref__", "array", "grad", "last_write", "name", "node", "reducer", "stop_gradient")

    # Makes `ndarray + tensor` call this class, which keeps the gradient, while `np.exp(tensor)` still works.
    __array_priority__ = 100

    def __init__(self, array: Array, stop_gradient: bool = True) -> None:
        if not hasattr(array, "strides"):
            raise TypeError(f"Tensor() wraps an array, found {type(array).__name__}; use to_tensor()")
        self.array = array
        self.stop_gradient = stop_gradient
        self.name = "tensor"
        self.grad: Tensor | None = None
        self.node: Node | None = None
        self.reducer: GradientReducer | None = None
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

    def clone(self) -> Tensor:
        """Return a copy through which gradients flow."""
        return self.astype(self.dtype)

    def fill_(self, value: float) -> Tensor:
        """Set every element to `value`."""
        self[...] = value
        return self

    def zero_(self) -> Tensor:
        """Set every element to zero."""
        return self.fill_(0)

    def value(self) -> Tensor:
        """Return this tensor. Paddle reaches the memory by `tensor.value().get_tensor()`."""
        return self

    def get_tensor(self) -> TensorHandle:
        """Return a handle on this tensor's memory."""
        return TensorHandle(self)

    if TYPE_CHECKING:  # methods.py attaches these, and mypy checks each function against its declaration

        def _unary(self, /) -> Tensor: ...
        def _binary(self, y: Operand, /) -> Tensor: ...
        def _equality(self, y: object, /) -> Any: ...
        def _reduction(self, /, axis: Axis = None, keepdim: bool = False) -> Tensor: ...

        __neg__ = __invert__ = __abs__ = abs = cos = exp = log = sin = sqrt = square = tanh = _unary
        detach = cpu = pin_memory = _unary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _binary
        __rmatmul__ = __and__ = __rand__ = __or__ = __ror__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __eq__ = __ne__ = _equality
        all = any = max = mean = min = _reduction

        def __getitem__(self, key: Any, /) -> Tensor: ...
        def __setitem__(self, key: Any, value: Operand, /) -> None: ...
        def _read(self, /) -> NDArray[Any]: ...
        def argmax(self, /, axis: int | None = None, keepdim: bool = False) -> Tensor: ...
        def astype(self, /, dtype: DTypeLike) -> Tensor: ...
        def backward(self, /, grad_tensor: Tensor | None = None, retain_graph: bool = False) -> None: ...
        def clear_grad(self, /, set_to_zero: bool = False) -> None: ...
        def clip(self, /, min: float | None = None, max: float | None = None) -> Tensor: ...
        def cuda(self, /, device_id: int | None = None) -> Tensor: ...
        def expand(self, /, shape: Sequence[int]) -> Tensor: ...
        def flatten(self, /, start_axis: int = 0, stop_axis: int = -1) -> Tensor: ...
        def mark_written(self, /) -> None: ...
        def masked_fill(self, /, mask: Tensor, value: Operand) -> Tensor: ...
        def matmul(self, /, y: Operand, transpose_x: bool = False, transpose_y: bool = False) -> Tensor: ...
        def pow(self, /, y: Operand) -> Tensor: ...
        def reshape(self, /, shape: Sequence[int]) -> Tensor: ...
        def set_value(self, /, value: Tensor | NDArray[Any]) -> None: ...
        def split(self, /, num_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]: ...
        def squeeze(self, /, axis: Axis = None) -> Tensor: ...
        def sum(
            self, /, axis: Axis = None, dtype: DTypeLike | None = None, keepdim: bool = False
        ) -> Tensor: ...
        def transpose(self, /, perm: Sequence[int]) -> Tensor: ...
        def unsqueeze(self, /, axis: int | Sequence[int]) -> Tensor: ...

        argmin, cast, clear_gradient = argmax, astype, clear_grad


class Node(ABC):
    """One call that the backward pass goes through."""

    __slots__ = ("has_run_backward", "is_freed", "last_writes", "name", "time")

    def __init__(self, name: str, last_writes: list[list[int]]) -> None:
        self.name = name
        # The `last_write` cells of the tensors whose values its gradients need.
        self.last_writes = last_writes
        self.time = tick()
        self.has_run_backward = self.is_freed = False

    @abstractmethod
    def gradients(self, output_gradient: Any) -> Iterable[tuple[Any, Any]]:
        """Yield each input that wants a gradient with that gradient, once for each time that it was used."""

    @abstractmethod
    def free(self) -> None:
        """Release the arrays, and the graph behind this node."""

    def check(self) -> None:
        """Raise if the values of the forward pass are gone."""
        if self.is_freed:
            raise RuntimeError(
                "backward() has already run through this graph and freed it; "
                "run the forward pass again, or pass retain_graph=True the first time"
            )
        if self.last_writes and max(self.last_writes)[0] > self.time:
            raise RuntimeError(
                f"a tensor that {self.name!r} used was changed in place after the forward pass, "
                "so its gradient would be wrong; call backward() before step() or set_value()"
            )


class GradientReducer(ABC):
    """Takes the gradients of the leaves whose `reducer` it is, all at once, and sets their `grad` itself."""

    serial: int
    """Reducers run in this order."""

    @staticmethod
    @abstractmethod
    def receive(gradients: Mapping[Any, Mapping[Tensor, Array]]) -> None:
        """Take one backward pass's gradients for all reducers."""

    @abstractmethod
    def before_step(self) -> None:
        """An optimizer is about to use the gradients."""

    @abstractmethod
    def after_step(self, changed: Collection[Tensor]) -> None: ...

    @abstractmethod
    def all_gather(self, operation: str, value: Any) -> list[Any]:
        """Return the small values of all ranks that share the gradients."""


class TensorHandle:
    """Paddle's low-level handle on a tensor's memory: `tensor.value().get_tensor()`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def set(self, array: Tensor | NDArray[Any], place: Place | str | None = None) -> None:
        """Copy `array` into the tensor, which keeps its shape, dtype and place."""
        device_at(place)
        self.tensor.set_value(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.tensor, dtype, copy=copy)
