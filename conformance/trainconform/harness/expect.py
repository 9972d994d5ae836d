"""Assertions for clauses. `expect_*` blames the framework; `require` and `checked_*` blame the adapter."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainconform.arrays import Tolerance, compare
from trainconform.backend import Array, Arrays
from trainconform.backend.part import AdapterError
from trainconform.comparison import Series, compared
from trainconform.harness.verdict import Violation

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = _brief.maxdict = 24
_brief.maxstring = _brief.maxother = 120
brief = _brief.repr


def expect(holds: object, subject: str, expected: str, actual: str) -> None:
    if not holds:
        raise Violation(subject, expected, actual)


@contextmanager
def plotted(axis: str, series: Series, restart: int | None = None) -> Iterator[None]:
    """Gives any violation a plot of that series."""
    try:
        yield
    except Violation as violation:
        violation.comparison = compared(axis, [series], restart=restart)
        raise


def expect_equal(actual: object, expected: object, subject: str) -> None:
    if actual == expected:
        return
    shown, wanted = brief(actual), brief(expected)
    if shown == wanted and isinstance(actual, list) and isinstance(expected, list):
        # They differ only in the part that was cut for display.
        expect_equal(len(actual), len(expected), f"{subject}, length")
        for index, (item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            expect_equal(item, expected_item, f"{subject}, item {index}")
    raise Violation(subject, wanted, shown)


def expect_same_bits(actual: Mapping[str, Array], expected: Mapping[str, Array], subject: str) -> None:
    expect_equal(sorted(actual), sorted(expected), f"{subject}, names")
    for name in expected:
        if difference := compare(actual[name], expected[name], name=name):
            where = f"{subject}, {name}" if difference.index is None else subject
            raise Violation(where, difference.expected, difference.actual)


def expect_within(actual: Array, expected: Array, tolerance: Tolerance, subject: str, name: str = "") -> None:
    expect_equal(list(actual.shape), list(expected.shape), f"{subject}, shape")
    if difference := compare(actual, expected, tolerance, name):
        raise Violation(subject, difference.expected, difference.actual)


def same_bits(first: Mapping[str, Array], second: Mapping[str, Array]) -> bool:
    return first.keys() == second.keys() and not any(compare(first[name], second[name]) for name in first)


def same_values(first: Array, second: Array) -> bool:
    """Equal as numbers, in any dtype. NaN equals nothing."""
    return not compare(first, second, Tolerance())


def require(holds: object, message: str) -> None:
    if not holds:
        raise AdapterError(message)


def checked_array(value: object, source: str) -> Array:
    """Copies an array that the adapter returned."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSU":
        raise AdapterError(f"{source} must be a NumPy array of numbers; found {brief(value)}")
    return np.array(value)


def to_numpy(part: Any, tensor: Any) -> Array:
    """Copies a framework's tensor through the part's `array` method."""
    return checked_array(part.array(tensor), "what array() returns")


def checked_arrays(value: object, names: Iterable[str], source: str) -> Arrays:
    """Copies the named arrays from a mapping that the adapter returned."""
    if not isinstance(value, Mapping):
        raise AdapterError(f"{source} must be a mapping of names to arrays; found {brief(value)}")
    if missing := [name for name in names if name not in value]:
        raise AdapterError(f"{source} must have the names {missing}; found {brief(list(value))}")
    return {name: checked_array(value[name], f"{source}[{name!r}]") for name in names}


def checked_count(value: object, source: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise AdapterError(f"{source} must be an integer, 0 or more; found {brief(value)}")
    return int(value)
