"""Work that is not a plain array expression, so that each device needs its own code. This is the CPU's."""

import math
from typing import Any

import numpy as np

from trainref.device.current import Array

# Abramowitz and Stegun, formula 7.1.26, highest power first. Its error, 1.5e-7, is float32's own.
_ERF_SCALE = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def random_words(key: int, count: int) -> Array:
    """Return the first `count` 32-bit words of the Philox4x64-10 stream with key (`key`, 0).

    Word i is in the block with counter (i // 8 + 1, 0, 0, 0). A block's four outputs give their low half,
    then their high half. So any word can be computed alone, on any device.
    """
    outputs = np.random.Philox(key=key).random_raw((count + 1) // 2)
    return outputs.astype("<u8", copy=False).view("<u4")[:count]


def scatter_add(target: Array, index: Any, values: Array) -> None:
    """Do `target[index] += values`, adding repeated indices one by one in their order. Nothing broadcasts."""
    is_rows = isinstance(index, np.ndarray) and index.dtype == np.int64
    if is_rows and target.ndim == 2 and target.flags.c_contiguous:
        # NumPy is several times faster on single elements than on rows, and the order of sums is the same.
        width = target.shape[1]
        elements = index.reshape(-1, 1) * width + np.arange(width)
        np.add.at(target.reshape(-1), elements.reshape(-1), values.reshape(-1))
    else:
        np.add.at(target, index, values)


def check_indices(indices: Array, size: int, what: str) -> None:
    """Raise unless all indices are in [0, size). Reading them is free on the CPU."""
    if indices.size and (indices.min() < 0 or indices.max() >= size):
        found = indices[(indices < 0) | (indices >= size)].flat[0]
        raise ValueError(f"{what} {found} is out of range; expected 0 to {size - 1}")


def erf(x: Array) -> Array:
    """Return the error function of each element, which NumPy lacks."""
    if x.dtype == np.float64:
        return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)
    t = 1 / (1 + _ERF_SCALE * np.abs(x))
    series = np.zeros_like(t)
    for coefficient in _ERF_COEFFICIENTS:
        series += coefficient
        series *= t
    return np.copysign(1 - series * np.exp(-x * x), x)


def adam_update(
    weight: Array,
    gradient: Array,
    moment1: Array,
    moment2: Array,
    *,
    beta1: float,
    beta2: float,
    step_size: float,
    epsilon: float,
    shrink: float,
) -> None:
    """Take one Adam step in place. The caller has folded the bias corrections into the scalars."""
    moment1 *= beta1
    moment1 += (1 - beta1) * gradient
    moment2 *= beta2
    moment2 += (1 - beta2) * gradient * gradient
    if shrink != 1:
        weight *= shrink
    weight -= step_size * moment1 / (np.sqrt(moment2) + epsilon)
