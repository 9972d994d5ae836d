"""Says how two values differ."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from trainconform import arrays
from trainconform.audit.values.formats.buffers import PART_ELEMENTS, Buffer, drop_pages, elements_of, parts_of
from trainconform.audit.values.formats.tree import ABSENT, Label, RawBytes, Timestamp
from trainconform.harness.expect import brief

Mismatch = tuple[str, float]
"""A description, and the smallest `rtol` that would accept it."""

_EXACT = arrays.Tolerance(equal_nan=True, check_dtype=True)


def mismatch(expected: Any, actual: Any, rtol: float) -> Mismatch | None:
    """1, 1.0 and True differ. A Python number and NumPy's of the same kind do not."""
    if expected is actual:
        return None
    if expected is ABSENT or actual is ABSENT:
        return "missing" if actual is ABSENT else "not expected", math.inf
    if isinstance(actual, RawBytes) and isinstance(expected, Label):
        return f"its {len(actual.data):,} bytes cannot be read", math.inf
    if isinstance(expected, RawBytes) and isinstance(actual, RawBytes):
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
            return arrays.dtype_and_shape(value)
        case Label(text):
            return brief(text)[1:-1]
        case Timestamp(when):
            return str(when)
        case RawBytes(data):
            return f"{len(data):,} bytes that cannot be read"
    return brief(value)


def _of_bytes(expected: Buffer, actual: Buffer) -> Mismatch | None:
    first = min(len(expected), len(actual))
    for (at, ours), (_, theirs) in zip(parts_of(expected[:first]), parts_of(actual[:first]), strict=True):
        if ours != theirs:
            first = at + int((np.frombuffer(ours, np.uint8) != np.frombuffer(theirs, np.uint8)).argmax())
            break
    if first == len(expected) == len(actual):
        return None
    return f"the bytes differ from byte {first:,} on (its format is unknown)", math.inf


def _of_arrays(expected: Any, actual: Any, rtol: float) -> Mismatch | None:
    # `rtol` is relative to the whole tensor's largest magnitude, not to each element.
    found = _compare_in_parts(expected, actual)
    if found is None or (rtol and found.relative_gap <= rtol):
        return None
    if found.index is None:
        return f"{found.actual}, not {found.expected}", math.inf
    if expected.size == 1:
        return f"{brief(actual.item())}, not {brief(expected.item())}", found.relative_gap
    text = f"{found.count:,} of {expected.size:,} elements differ"
    if arrays.is_inexact(expected):
        text += f", by up to {found.largest_gap:.3g} ({found.relative_gap:.2g} of its largest)"
    return text, found.relative_gap


def _compare_in_parts(expected: Any, actual: Any) -> arrays.Difference | None:
    """A comparison needs many times the memory of what it compares."""
    if expected.size <= PART_ELEMENTS or (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        drop_pages()
        return arrays.compare(actual, expected, _EXACT)
    if expected.flags.f_contiguous and actual.flags.f_contiguous:
        expected, actual = expected.T, actual.T
    parts = zip(elements_of(actual), elements_of(expected), strict=True)
    if not (found := [each for part in parts if (each := arrays.compare(*part, _EXACT))]):
        return None
    worst = replace(max(found, key=lambda each: each.largest_gap), count=sum(each.count for each in found))
    if not arrays.is_inexact(expected):
        return worst
    largest = max(map(arrays.largest_magnitude, elements_of(expected)))
    return replace(worst, relative_gap=worst.largest_gap / largest if largest else math.inf)
