"""Says how two values differ."""

import math
from typing import Any

import numpy as np

from trainconform.audit.values.tree import ABSENT, Label, Moment, Raw
from trainconform.harness.expect import brief

Mismatch = tuple[str, float]
"""In words, and as the least `rtol` that would pass it."""


def is_inexact(array: Any) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def mismatch(expected: Any, actual: Any, rtol: float) -> Mismatch | None:
    """1, 1.0 and True differ. A Python number and NumPy's of the same kind do not."""
    if expected is actual:
        return None
    if expected is ABSENT or actual is ABSENT:
        return "missing" if actual is ABSENT else "not expected", math.inf
    if isinstance(actual, Raw) and isinstance(expected, Label):
        return f"its {len(actual.data):,} bytes cannot be read", math.inf
    if isinstance(expected, Raw) and isinstance(actual, Raw):
        return _of_bytes(expected.data, actual.data)
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        return _of_arrays(expected, actual, rtol)
    expected, actual = unboxed(expected), unboxed(actual)
    if type(expected) is type(actual):
        if expected == actual:
            return None
        if isinstance(expected, float):
            return _of_arrays(np.array(expected), np.array(actual), rtol)
    return f"{_shown(actual)}, not {_shown(expected)}", math.inf


def unboxed(value: Any) -> Any:
    is_boxed = isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "biuf"
    return value.item() if is_boxed else value


def _shown(value: Any) -> str:
    match value:
        case np.ndarray():
            return f"{value.dtype}{list(value.shape)}"
        case Label(text):
            return brief(text)[1:-1]
        case Moment(when):
            return str(when)
        case Raw(data):
            return f"{len(data):,} bytes that cannot be read"
    return brief(value)


def _of_bytes(expected: bytes, actual: bytes) -> Mismatch | None:
    if expected == actual:
        return None
    shared = min(len(expected), len(actual))
    unequal = np.frombuffer(expected, np.uint8, shared) != np.frombuffer(actual, np.uint8, shared)
    first = int(unequal.argmax()) if unequal.any() else shared
    return f"the bytes differ from byte {first:,} on (its format is not known)", math.inf


def _of_arrays(expected: Any, actual: Any, rtol: float) -> Mismatch | None:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"{_shown(actual)}, not {_shown(expected)}", math.inf
    if expected.tobytes() == actual.tobytes():
        return None
    if not is_inexact(expected):
        unequal = np.asarray(expected != actual)
        if not unequal.any():
            return None
        if unequal.size == 1:
            return f"{brief(actual.item())}, not {brief(expected.item())}", math.inf
        return f"{unequal.sum():,} of {unequal.size:,} elements differ", math.inf
    with np.errstate(all="ignore"):
        wide = np.promote_types(expected.dtype, float) if expected.dtype.kind in "fc" else np.dtype(float)
        due, found = expected.astype(wide), actual.astype(wide)
        equal = (due == found) | (np.isnan(due) & np.isnan(found))
        gaps = np.where(equal, 0.0, np.nan_to_num(np.abs(due - found), nan=np.inf, posinf=np.inf))
        relative = float(gaps.max() / np.where(np.isfinite(due), np.abs(due), 0).max())
    if equal.all() or (rtol and relative <= rtol):
        return None
    if due.size == 1:
        return f"{found.item()!r}, not {due.item()!r}", relative
    count = f"{gaps.size - equal.sum():,} of {gaps.size:,} elements differ"
    return f"{count}, by up to {gaps.max():.3g} ({relative:.2g} of its largest)", relative
