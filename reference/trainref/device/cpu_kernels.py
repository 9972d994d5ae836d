"""The CPU's kernels. `Kernels` says what each one computes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainref.device import compiled
from trainref.device.base import AdamUpdate, Array, SgdUpdate
from trainref.device.compiled import Loop
from trainref.device.rows import minus_row_maxima, row_sums

# Abramowitz and Stegun, formula 7.1.26, highest power first. Its error, 1.5e-7, is float32's own.
_ERF_SCALE = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

COMPILED = "compiled"
# In NumPy, Adam passes over its arrays a dozen times, so it works on blocks that stay in the cache.
_ADAM_BLOCKS = {f"blocks of {size}": size for size in (65536, 8192, 32768, 262144)}
_SGD_BLOCK = 65536
_SUM_BLOCK = 8192  # `longest_sum` in cpu_rows.h


class CpuKernels:
    @functools.cached_property
    def adam_variants(self) -> Sequence[str]:
        return (*([COMPILED] if compiled.library() else []), *_ADAM_BLOCKS)

    def adam(self, updates: Sequence[AdamUpdate], variant: str) -> None:
        if variant == COMPILED and (loops := compiled.library()):
            updates = [
                update
                for update in updates
                if not (loops.adam(update) if update.rounded is None else _step_compiled("adam", update))
            ]
            variant = next(iter(_ADAM_BLOCKS))
        for update in updates:
            _step_in_blocks(_adam_block, update, update[:4], _ADAM_BLOCKS[variant])

    def sgd(self, updates: Sequence[SgdUpdate]) -> None:
        for update in updates:
            if not _step_compiled("sgd", update):
                _step_in_blocks(_sgd_block, update, update[:2], _SGD_BLOCK)

    def sum_of_squares(self, arrays: Sequence[Array]) -> Array:
        total, loops = np.zeros(()), compiled.library()
        for array in arrays:
            if loops and loops.sum_of_squares((total, array)):
                continue
            flat = array.reshape(-1)
            for start in range(0, flat.size, _SUM_BLOCK):
                total += np.square(flat[start : start + _SUM_BLOCK], dtype=np.float64).sum()
        return total

    def random_words(self, key: int, count: int) -> Array:
        return _random_words(key, count)

    def dropout(self, x: Array, key: int, p: float) -> Array:
        return _dropout(x, key, p)

    def scatter_add(self, target: Array, rows: Array, values: Array) -> None:
        if (loops := compiled.library()) and loops.scatter_add((target, rows, values)):
            return
        # NumPy is several times faster on single elements than on rows, and the order of sums is the same.
        width = target.shape[1]
        elements = rows.reshape(-1, 1) * width + np.arange(width)
        np.add.at(target.reshape(-1), elements.reshape(-1), values.reshape(-1))

    def erf(self, x: Array) -> Array:
        if x.dtype == np.float64:
            return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)
        t = 1 / (1 + _ERF_SCALE * np.abs(x))
        series = _ERF_COEFFICIENTS[0] * t
        for coefficient in _ERF_COEFFICIENTS[1:]:
            series += coefficient
            series *= t
        return np.copysign(1 - series * np.exp(-x * x), x)

    def mean_cross_entropy(self, logits: Array, labels: Array, ignore_index: int) -> Array:
        shifted = minus_row_maxima(logits.astype(logits.dtype, order="C", copy=False))
        return _mean_of_losses(shifted, np.log(row_sums(np.exp(shifted))), labels, ignore_index)

    def mean_cross_entropy_gradient(self, g: Array, logits: Array, labels: Array, ignore_index: int) -> Array:
        shifted = minus_row_maxima(logits.astype(logits.dtype, order="C", copy=False))
        powers = np.exp(shifted, shifted)
        return _cross_entropy_gradient(powers, row_sums(powers), labels, g, ignore_index, overwrite=True)


def try_adam(updates: Sequence[tuple[Any, ...]]) -> bool:
    """Take all of these steps in the compiled loop, or none if it does not fit one.

    Each has the fields of an `AdamUpdate`, without `rounded`. Its arrays may be any.
    """
    loops = compiled.library()
    return loops is not None and bool(loops.adam_for_all(tuple(updates)))


def _random_words(key: int, count: int) -> Array:
    outputs = np.random.Philox(key=operator.index(key)).random_raw((count + 1) // 2)
    return outputs.astype("<u8", copy=False).view("<u4")[:count]


@functools.partial(Loop, "dropout")
def _dropout(x: Array, key: int, p: float) -> Array:
    kept = _random_words(key, x.size).reshape(x.shape) >= int(p * 2**32)
    return x * kept * (1 / (1 - p))


@functools.partial(Loop, "mean_of_losses", axes=slice(0))
def _mean_of_losses(shifted: Array, logarithms: Array, labels: Array, ignore_index: int) -> Array:
    (rows,) = np.nonzero(labels != ignore_index)
    return np.asarray(np.add.reduce(logarithms[rows] - shifted[rows, labels[rows]]) / max(len(rows), 1))


@functools.partial(Loop, "cross_entropy_gradient")
def _cross_entropy_gradient(powers: Array, sums: Array, labels: Array, g: Array, ignore_index: int) -> Array:
    counted = labels != ignore_index
    (rows,) = np.nonzero(counted)
    gradient = powers / sums[:, None]
    gradient[rows, labels[rows]] -= 1
    gradient *= g / max(len(rows), 1)
    gradient[~counted] = 0
    return gradient


def _step_compiled(name: str, update: AdamUpdate | SgdUpdate) -> bool:
    """Take a master weight's step in a compiled loop, and say whether there was one that fits."""
    if (loops := compiled.library()) is None:
        return False
    weight, gradient, *rest = update[:-1]
    rounded: Array = update.rounded
    if gradient.dtype == rounded.dtype:
        gradient = gradient.view(np.uint16)
    loop = getattr(loops, f"{name}_{rounded.dtype.type.__name__}")
    return bool(loop((weight, gradient, *rest, rounded.view(np.uint16))))


def _step_in_blocks(
    step: Callable[..., None], update: AdamUpdate | SgdUpdate, arrays: Sequence[Array], size: int
) -> None:
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, update.weight.size, size):
        weight, gradient, *moments = (array[start : start + size] for array in flat)
        if update.rounded is None:
            step(update, weight, gradient, *moments)
            continue
        rounded = update.rounded.reshape(-1)[start : start + size]
        is_stale = weight.astype(rounded.dtype).view(np.uint16) != rounded.view(np.uint16)
        weight[is_stale] = rounded[is_stale]
        step(update, weight, gradient.astype(weight.dtype, copy=False), *moments)
        rounded[...] = weight


def _sgd_block(update: SgdUpdate, weight: Array, gradient: Array) -> None:
    weight -= update.rate * (gradient + update.decay * weight if update.decay else gradient)


def _adam_block(update: AdamUpdate, weight: Array, gradient: Array, moment1: Array, moment2: Array) -> None:
    if update.decay:
        gradient = gradient + update.decay * weight
    term = (1 - update.beta1) * gradient
    moment1 *= update.beta1
    moment1 += term
    np.multiply(1 - update.beta2, gradient, out=term)
    term *= gradient
    moment2 *= update.beta2
    moment2 += term
    if update.shrink != 1:
        weight *= update.shrink
    root = np.sqrt(moment2)
    root += update.epsilon
    np.multiply(update.step_size, moment1, out=term)
    term /= root
    weight -= term
