"""Compares two sets of files by their values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainconform.audit.states import State
from trainconform.audit.values.clocks import is_clock_reading
from trainconform.audit.values.reading import Raw, read_values
from trainconform.scenarios.expect import brief

SCRATCH_PREFIX = "trainconform-audit-"
# A file may hold its own folder's path, and each lane has another.
_LANE = rf"({SCRATCH_PREFIX}\w+)/\d+"


@dataclass(frozen=True)
class Difference:
    file: str
    name: str
    how: str
    relative: float = np.inf
    """The least `rtol` that would pass it."""
    is_scalar: bool = False

    def __str__(self) -> str:
        return f"{self.file}{', ' if self.name else ''}{self.name}: {self.how}"


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """Time stamps that differed."""
    as_bytes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        # A tensor says more than the counters beside it.
        first = min(self.differences, key=lambda each: (each.is_scalar, each.relative == np.inf))
        more = len(self.differences) - 1
        return f"{first}" + (f"; {more} more differ" if more > 1 else "; 1 more differs" if more else "")


def compare(expected: State, actual: State, rtol: float, read_all: bool = False) -> Comparison:
    """Files with the same bytes are read only with `read_all`, which learns their formats."""
    found = Comparison()
    for file in dict.fromkeys([*expected, *actual]):
        if file not in expected or file not in actual:
            found.differences.append(Difference(file, "", "missing" if file in expected else "not expected"))
        elif read_all or expected[file] != actual[file]:
            found.differences += _compare_file(file, expected[file].read(), actual[file].read(), rtol, found)
    return found


def _compare_file(
    file: str, first: bytes, second: bytes, rtol: float, found: Comparison
) -> Iterator[Difference]:
    expected, actual = read_values(first), read_values(second)
    if any(isinstance(value, Raw) for value in expected.values()):
        found.as_bytes.append(file)
    if isinstance(actual.get(""), Raw) and not isinstance(expected.get(""), Raw):
        yield Difference(file, "", f"its {len(second):,} bytes cannot be read")
        return
    for name in dict.fromkeys([*expected, *actual]):
        if name not in expected or name not in actual:
            yield Difference(file, name, "missing" if name in expected else "not expected")
        elif mismatch := _mismatch(expected[name], actual[name], rtol):
            if is_clock_reading(name, expected[name]) and is_clock_reading(name, actual[name]):
                found.ignored.append(f"{file}, {name}")
            else:
                yield Difference(file, name, *mismatch, is_scalar=np.size(expected[name]) == 1)


def _mismatch(expected: Any, actual: Any, rtol: float) -> tuple[str, float] | None:
    if isinstance(expected, Raw) and isinstance(actual, Raw):
        return _byte_mismatch(*(re.sub(_LANE.encode(), rb"\1/00", each.data) for each in (expected, actual)))
    if isinstance(expected, str) and isinstance(actual, str):
        expected, actual = (re.sub(_LANE, r"\1", each) for each in (expected, actual))
    if all(isinstance(each, np.ndarray | float) for each in (expected, actual)):
        return _array_mismatch(np.asarray(expected), np.asarray(actual), rtol)
    if not any(isinstance(each, np.ndarray) for each in (expected, actual)) and expected == actual:
        return None
    return f"{brief(actual)}, not {brief(expected)}", np.inf


def _byte_mismatch(expected: bytes, actual: bytes) -> tuple[str, float] | None:
    if expected == actual:
        return None
    shared = min(len(expected), len(actual))
    unequal = np.frombuffer(expected, np.uint8, shared) != np.frombuffer(actual, np.uint8, shared)
    first = int(unequal.argmax()) if unequal.any() else shared
    return f"the bytes differ from byte {first:,} on (its format is not known)", np.inf


def _array_mismatch(expected: Any, actual: Any, rtol: float) -> tuple[str, float] | None:
    forms = [f"{each.dtype}{list(each.shape)}" for each in (actual, expected)]
    if forms[0] != forms[1]:
        return ", not ".join(forms), np.inf
    if expected.tobytes() == actual.tobytes():
        return None
    if not is_inexact(expected):
        unequal = np.asarray(expected != actual)
        if unequal.size == 1:
            return f"{actual.item()!r}, not {expected.item()!r}", np.inf
        return f"{unequal.sum():,} of {unequal.size:,} elements differ", np.inf
    due, found = (each.astype(complex if each.dtype.kind == "c" else float) for each in (expected, actual))
    with np.errstate(all="ignore"):
        equal = (due == found) | (np.isnan(due) & np.isnan(found))
        gaps = np.where(equal, 0.0, np.nan_to_num(np.abs(due - found), nan=np.inf, posinf=np.inf))
        relative = float(gaps.max() / np.abs(due, where=np.isfinite(due), out=np.zeros(due.shape)).max())
    if equal.all() or relative <= rtol:
        return None
    if due.size == 1:
        return f"{found.item()!r}, not {due.item()!r}", relative
    count = f"{gaps.size - equal.sum():,} of {gaps.size:,} elements differ"
    return f"{count}, by up to {gaps.max():.3g} ({relative:.2g} of its largest)", relative


def is_inexact(array: Any) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"
