"""New tensors: from data, filled, or random. The default dtypes are float32 and int64."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainref.device import Array, device_at, device_of, is_gpu_array
from trainref.device.dtypes import DType, DTypeLike, as_dtype, is_floating
from trainref.device.places import CUDAPinnedPlace, Place, as_place
from trainref.device.transfer import pinned_copy, to_device
from trainref.ops import creation as operators
from trainref.ops import elementwise
from trainref.tensor import capturing, dispatch
from trainref.tensor.core import Tensor
from trainref.tensor.sym_int import SymInt


def to_tensor(
    data: Any, dtype: DTypeLike | None = None, place: Place | str | None = None, stop_gradient: bool = True
) -> Tensor:
    """Return a tensor with a copy of `data`. Arrays and tensors keep their dtype, and a tensor its device."""
    if isinstance(data, Tensor):
        tensor = _copy(data, data.dtype if dtype is None else as_dtype(dtype), place)
    else:
        source, device = data if is_gpu_array(data) else _host_array(data), device_at(place)
        if dtype is None:
            dtype = "float32" if source.dtype == np.float64 and _is_python_data(data) else source.dtype
        # A move to another device is a copy already.
        array = source.astype(as_dtype(dtype), order="C", copy=device_of(source) is device)
        tensor = Tensor(to_device(array, device))
        if (recorder := capturing.current.recorder) is not None:
            recorder.add_constant(tensor)
            tensor = _copy(tensor, tensor.dtype, None)  # each run gets its own, which it may change
    if place is not None and isinstance(as_place(place), CUDAPinnedPlace):
        capturing.refuse("pinning")
        tensor.array = pinned_copy(tensor.array)
    if not stop_gradient and not is_floating(tensor.dtype):
        raise TypeError(f"only a float tensor can have a gradient, found dtype {tensor.dtype}")
    tensor.stop_gradient = stop_gradient
    return tensor


def _copy(tensor: Tensor, dtype: DType, place: Place | str | None) -> Tensor:
    copy = dispatch.apply(operators.COPY, tensor, dtype=dtype)
    if place is None or device_at(place) is device_of(copy.array):
        return copy
    return dispatch.apply(elementwise.TO_DEVICE, copy, place=device_at(place).place)


def _host_array(data: Any) -> Array:
    host = np.asarray(data)
    if host.dtype.kind in "OSU":
        raise TypeError(f"a tensor holds numbers, found {type(data).__name__} data of dtype {host.dtype}")
    return host


def _is_python_data(data: Any) -> bool:
    """Say whether `data` starts with a Python number, which names no precision of its own."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not (isinstance(data, np.ndarray | np.generic | Tensor) or is_gpu_array(data))


def full(shape: Sequence[int], fill_value: float, dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor filled with one value: float32, or bool for a bool, unless `dtype` says otherwise."""
    default = "bool" if isinstance(fill_value, bool) else "float32"
    wanted = as_dtype(default if dtype is None else dtype)
    if not isinstance(fill_value, int | float | SymInt):
        filled = zeros(shape, wanted)
        filled[...] = fill_value
        return filled
    return dispatch.apply(operators.FULL, shape=_sizes(shape), value=fill_value, dtype=wanted)


def zeros(shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor of ones."""
    return full(shape, 1, dtype)


def zeros_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Return zeros with the shape, the device and, by default, the dtype of `x`."""
    return dispatch.apply(
        operators.FULL_LIKE, x, value=0, dtype=x.dtype if dtype is None else as_dtype(dtype)
    )


def ones_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Return ones with the shape, the device and, by default, the dtype of `x`."""
    return dispatch.apply(
        operators.FULL_LIKE, x, value=1, dtype=x.dtype if dtype is None else as_dtype(dtype)
    )


def arange(
    start: float = 0, end: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """Return evenly spaced values from `start` up to, but without, `end`."""
    if end is None:
        start, end = 0, start
    bounds = [each.item() if isinstance(each, np.generic | Tensor) else each for each in (start, end, step)]
    default = "float32" if any(isinstance(bound, float) for bound in bounds) else "int64"
    named = dict(zip(("start", "end", "step"), bounds, strict=True))
    return dispatch.apply(operators.ARANGE, **named, dtype=as_dtype(default if dtype is None else dtype))


def rand(shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """Return values drawn uniformly from [0, 1)."""
    sizes, wanted = _sizes(shape), _float_dtype(dtype)
    return dispatch.apply(operators.UNIFORM, capturing.next_key(), shape=sizes, dtype=wanted)


def randn(shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """Return values drawn from the standard normal distribution."""
    sizes, wanted = _sizes(shape), _float_dtype(dtype)
    return dispatch.apply(operators.NORMAL, capturing.next_key(), shape=sizes, dtype=wanted)


def randint(
    low: int = 0, high: int | None = None, shape: Sequence[int] = (1,), dtype: DTypeLike | None = None
) -> Tensor:
    """Return integers drawn uniformly from [low, high), or from [0, low) if there is no `high`."""
    low, high = (0, operator.index(low)) if high is None else (operator.index(low), operator.index(high))
    sizes, wanted = _sizes(shape), as_dtype("int64" if dtype is None else dtype)
    if wanted.kind not in "iu":
        raise TypeError(f"randint needs an integer dtype, found {wanted}")
    if not np.iinfo(wanted).min <= low < high <= np.iinfo(wanted).max + 1 or high - low >= 2**64:
        raise ValueError(f"randint needs low < high, both within {wanted}; found {low} and {high}")
    return dispatch.apply(
        operators.RANDINT, capturing.next_key(), shape=sizes, dtype=wanted, low=low, high=high
    )


def _float_dtype(dtype: DTypeLike | None) -> DType:
    found = as_dtype("float32" if dtype is None else dtype)
    if not is_floating(found):
        raise TypeError(f"expected a float dtype, found {found}")
    return found


def _sizes(shape: Sequence[int]) -> tuple[Any, ...]:
    try:
        sizes = tuple(size if isinstance(size, SymInt) else operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"a shape is a list of integers, found {shape!r}") from None
    if any(type(size) is int and size < 0 for size in sizes):
        raise ValueError(f"a shape has no negative sizes, found {list(sizes)}")
    return sizes
