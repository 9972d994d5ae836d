"""New tensors: from data, filled, or random. The default dtypes are float32 and int64."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainref import rng
from trainref.device import (
    CPU,
    Array,
    CUDAPinnedPlace,
    Device,
    DType,
    DTypeLike,
    Place,
    as_dtype,
    current_device,
    device_at,
    device_of,
    is_floating,
    is_gpu_array,
    to_device,
    xp,
)
from trainref.device.moving import pinned_copy
from trainref.device.places import as_place
from trainref.tensor import core

if TYPE_CHECKING:
    from trainref.tensor.core import Tensor


def to_tensor(
    data: Any, dtype: DTypeLike | None = None, place: Place | str | None = None, stop_gradient: bool = True
) -> Tensor:
    """Return a tensor with a copy of `data`. Arrays and tensors keep their dtype, and a tensor its device."""
    is_tensor = isinstance(data, core.Tensor)
    device = device_of(data.array) if is_tensor and place is None else device_at(place)
    source = data.array if is_tensor else data if is_gpu_array(data) else _host_array(data)
    if dtype is None:
        dtype = "float32" if source.dtype == np.float64 and _is_plain(data) else source.dtype
    # A move to another device is a copy already.
    array = to_device(source.astype(as_dtype(dtype), order="C", copy=device_of(source) is device), device)
    if place is not None and isinstance(as_place(place), CUDAPinnedPlace):
        array = pinned_copy(array)
    if not stop_gradient and not is_floating(array.dtype):
        raise TypeError(f"only a float tensor can have a gradient, found dtype {array.dtype}")
    return core.Tensor(array, stop_gradient)


def _host_array(data: Any) -> Array:
    host = np.asarray(data)
    if host.dtype.kind in "OSU":
        raise TypeError(f"a tensor holds numbers, found {type(data).__name__} data of dtype {host.dtype}")
    return host


def _is_plain(data: Any) -> bool:
    """Say whether `data` starts with a Python number, which names no precision of its own."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not (isinstance(data, np.ndarray | np.generic | core.Tensor) or is_gpu_array(data))


def full(shape: Sequence[int], fill_value: float, dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor filled with one value: float32, or bool for a bool, unless `dtype` says otherwise."""
    default = "bool" if isinstance(fill_value, bool) else "float32"
    return _filled(shape, fill_value, default if dtype is None else dtype, current_device())


def _filled(shape: Sequence[int], value: float, dtype: DTypeLike, device: Device) -> Tensor:
    array = device.xp.empty(_sizes(shape), as_dtype(dtype))
    array[...] = assignable(value, array)
    return core.Tensor(array)


def assignable(value: Any, target: Array) -> Any:
    """Return a number, an array or a tensor in the form that can be assigned to a part of `target`."""
    device = device_of(target)
    if not isinstance(value, int | float):
        return to_tensor(value, target.dtype, device.place).array
    number = np.array(value, target.dtype)
    # CuPy fills by clearing the memory if the value equals 0, as -0.0 does.
    return device.upload(number) if device is not CPU and not value and any(number.tobytes()) else number[()]


def zeros(shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor of ones."""
    return full(shape, 1, dtype)


def zeros_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Return zeros with the shape, the device and, by default, the dtype of `x`."""
    return _filled(x.shape, 0, x.dtype if dtype is None else dtype, device_of(x.array))


def ones_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Return ones with the shape, the device and, by default, the dtype of `x`."""
    return _filled(x.shape, 1, x.dtype if dtype is None else dtype, device_of(x.array))


def arange(
    start: float = 0, end: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """Return evenly spaced values from `start` up to, but without, `end`."""
    if end is None:
        start, end = 0, start
    values = current_device().xp.arange(start, end, step)
    default = "float32" if values.dtype.kind == "f" else "int64"
    return core.Tensor(values.astype(as_dtype(default if dtype is None else dtype), copy=False))


def rand(shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """Return values drawn uniformly from [0, 1)."""
    sizes, wanted = _sizes(shape), _float_dtype(dtype)
    # No more bits than the type holds, or rounding could give 1.
    bits = {"bfloat16": 8, "float16": 11, "float32": 24}.get(wanted.name, 53)
    return core.Tensor(_fractions(math.prod(sizes), bits).astype(wanted).reshape(sizes))


def randn(shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
    """Return values drawn from the standard normal distribution, by the Box-Muller method."""
    sizes, wanted = _sizes(shape), _float_dtype(dtype)
    fractions = _fractions(2 * math.prod(sizes), 53)
    radius = xp(fractions).sqrt(-2 * xp(fractions).log(1 - fractions[::2]))
    values = radius * xp(fractions).cos(2 * math.pi * fractions[1::2])
    return core.Tensor(values.astype(wanted).reshape(sizes))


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
    # Unsigned sums wrap around, so this is right for a negative `low` too.
    values = _draw(math.prod(sizes)) % np.uint64(high - low) + np.uint64(low % 2**64)
    return core.Tensor(values.astype(wanted).reshape(sizes))


def _draw(count: int) -> Array:
    return current_device().kernels.random_words(rng.next_key(), 2 * count).view("<u8")


def _fractions(count: int, bits: int) -> Array:
    return (_draw(count) >> (64 - bits)) * 2.0**-bits


def _float_dtype(dtype: DTypeLike | None) -> DType:
    found = as_dtype("float32" if dtype is None else dtype)
    if not is_floating(found):
        raise TypeError(f"expected a float dtype, found {found}")
    return found


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"a shape is a list of integers, found {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape has no negative sizes, found {list(sizes)}")
    return sizes
