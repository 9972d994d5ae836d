"""Operators that make an array from its description. With no input array, it is on the current device."""

import math
from typing import Any

import numpy as np

from trainref.device import CPU, Array, Device, DType, current_device, device_of, xp
from trainref.ops.registry import define

Shape = tuple[int, ...]


def assignable(number: float, target: Array) -> Any:
    """Return a number in the form that can be assigned to a part of `target`."""
    device, scalar = device_of(target), np.array(number, target.dtype)
    # CuPy fills by clearing the memory if the value equals 0, as -0.0 does.
    return device.upload(scalar) if device is not CPU and not number and any(scalar.tobytes()) else scalar[()]


def _filled(device: Device, shape: Shape, value: float, dtype: DType) -> Array:
    array = device.xp.empty(shape, dtype)
    array[...] = assignable(value, array)
    return array


# Unlike a cast, it passes no gradient on.
COPY = define("copy", lambda x, dtype: x.astype(dtype, order="C"), moves_data=True)
FULL = define("full", lambda shape, value, dtype: _filled(current_device(), shape, value, dtype))
FULL_LIKE = define(
    "full_like", lambda x, value, dtype: _filled(device_of(x), x.shape, value, dtype), moves_data=True
)
ARANGE = define(
    "arange",
    lambda start, end, step, dtype: current_device().xp.arange(start, end, step).astype(dtype, copy=False),
)


def _draw(key: int, count: int) -> Array:
    return current_device().kernels.random_words(key, 2 * count).view("<u8")


def _fractions(key: int, count: int, bits: int) -> Array:
    return (_draw(key, count) >> (64 - bits)) * 2.0**-bits


def _uniform(key: int, shape: Shape, dtype: DType) -> Array:
    # No more bits than the type holds, or rounding could give 1.
    bits = {"bfloat16": 8, "float16": 11, "float32": 24}.get(dtype.name, 53)
    return _fractions(key, math.prod(shape), bits).astype(dtype).reshape(shape)


def _normal(key: int, shape: Shape, dtype: DType) -> Array:
    """By the Box-Muller method."""
    fractions = _fractions(key, 2 * math.prod(shape), 53)
    radius = xp(fractions).sqrt(-2 * xp(fractions).log(1 - fractions[::2]))
    return (radius * xp(fractions).cos(2 * math.pi * fractions[1::2])).astype(dtype).reshape(shape)


def _integers(key: int, shape: Shape, dtype: DType, low: int, high: int) -> Array:
    # Unsigned sums wrap around, so this is right for a negative `low` too.
    values = _draw(key, math.prod(shape)) % np.uint64(high - low) + np.uint64(low % 2**64)
    return values.astype(dtype).reshape(shape)


UNIFORM = define("uniform", _uniform)
NORMAL = define("normal", _normal)
RANDINT = define("randint", _integers)
