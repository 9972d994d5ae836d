"""Compares two arrays, bit for bit or within a tolerance.

               bit for bit                    within a tolerance
shape          must match                     must match; nothing is broadcast
dtype          must match                     ignored, unless `check_dtype`
0.0 and -0.0   differ                         are equal
NaN            equals the same bit pattern    equals nothing, unless `equal_nan`
infinity       equals itself                  equals itself, and is close to nothing else
integers       must be equal                  must be equal
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tolerance:
    """As in `torch.testing.assert_close`: an element may be off by `atol + rtol * abs(expected)`."""

    atol: float = 0.0
    rtol: float = 0.0
    equal_nan: bool = False
    check_dtype: bool = False


@dataclass(frozen=True)
class Difference:
    expected: str
    actual: str
    """Each side in words: `w0[1, 2] = 0.5`, or `float32[4, 8]` if the dtypes or shapes differ."""
    index: tuple[int, ...] | None = None
    """The element shown: the furthest off if a tolerance applied, or else the first that differs.
    None if the dtypes or shapes differ."""
    count: int = 0
    """How many elements differ."""
    largest_gap: float = math.inf
    relative_gap: float = math.inf
    """`largest_gap` over the largest finite expected magnitude. Both are infinite if no tolerance applied."""


def compare(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance | None = None, name: str = ""
) -> Difference | None:
    """How the arrays differ, or None. Without a tolerance they must have the same bits."""
    same_dtype = actual.dtype == expected.dtype
    if actual.shape != expected.shape or (not same_dtype and (tolerance is None or tolerance.check_dtype)):
        return Difference(dtype_and_shape(expected), dtype_and_shape(actual))
    if same_dtype and (tolerance is None or tolerance.equal_nan) and actual.tobytes() == expected.tobytes():
        return None
    if tolerance is None:
        return _first_difference((_bytes(actual) != _bytes(expected)).any(axis=-1), actual, expected, name)
    if not (is_inexact(actual) or is_inexact(expected)):
        return _first_difference(np.asarray(actual != expected), actual, expected, name)
    with np.errstate(all="ignore"):
        return _largest_difference(_widened(actual), _widened(expected), tolerance, name)


def is_inexact(array: NDArray[Any]) -> bool:
    """Goes by the dtype's name, since NumPy does not count bfloat16 or float8 as floating."""
    return "float" in array.dtype.name or array.dtype.kind == "c"


def largest_magnitude(array: NDArray[Any]) -> float:
    """Of the finite elements."""
    with np.errstate(all="ignore"):
        wide = _widened(array)
        return float(np.abs(wide).max(initial=0, where=np.isfinite(wide)))


def dtype_and_shape(array: NDArray[Any]) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.frombuffer(array.tobytes(), np.uint8).reshape(*array.shape, array.itemsize)


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.promote_types(array.dtype, float) if array.dtype.kind in "fc" else float)


def _first_difference(
    differs: NDArray[np.bool_], actual: NDArray[Any], expected: NDArray[Any], name: str
) -> Difference | None:
    if not differs.any():
        return None
    index, label = _locate_largest(differs, name)
    return Difference(f"{label}{expected[index]!s}", f"{label}{actual[index]!s}", index, int(differs.sum()))


def _largest_difference(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance, name: str
) -> Difference | None:
    magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0)
    allowed = tolerance.atol + tolerance.rtol * magnitudes
    equal = (actual == expected) | (tolerance.equal_nan & np.isnan(actual) & np.isnan(expected))
    gaps = np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf)
    differs = ~(equal | (np.isfinite(gaps) & (gaps <= allowed)))
    if not differs.any():
        return None
    index, label = _locate_largest(np.where(differs, gaps, -1), name)
    return Difference(
        f"{label}{expected[index]:.7g} within {allowed[index]:.1g}",
        f"{label}{actual[index]:.7g}",
        index,
        int(differs.sum()),
        float(gaps[index]),
        float(gaps[index] / magnitudes.max()),
    )


def _locate_largest(values: NDArray[Any], name: str) -> tuple[tuple[int, ...], str]:
    """The index of the first largest value, and a label for it such as `w0[1, 2] = `."""
    index = tuple(map(int, np.unravel_index(values.argmax(), values.shape)))
    element = f"{name}{list(index)}" if index else name
    return index, f"{element} = " if element else ""
