"""Comparisons. `expect_*` blames the framework; `require` and `checked_*` blame the adapter."""

import reprlib
from collections.abc import Iterable, Mapping

import numpy as np

from trainconform.backend import Array, Arrays
from trainconform.backend.part import AdapterError
from trainconform.harness.verdict import Violation

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = _brief.maxdict = 24
_brief.maxstring = _brief.maxother = 120
brief = _brief.repr


def expect(holds: object, subject: str, expected: str, actual: str) -> None:
    if not holds:
        raise Violation(subject, expected, actual)


def expect_equal(actual: object, expected: object, subject: str) -> None:
    if actual == expected:
        return
    shown, wanted = brief(actual), brief(expected)
    if shown == wanted and isinstance(actual, list) and isinstance(expected, list):
        # They differ only in the part that was cut for display.
        expect_equal(len(actual), len(expected), f"{subject}, length")
        for index, (found, due) in enumerate(zip(actual, expected, strict=True)):
            expect_equal(found, due, f"{subject}, item {index}")
    raise Violation(subject, wanted, shown)


def expect_same_bits(actual: Mapping[str, Array], expected: Mapping[str, Array], subject: str) -> None:
    expect_equal(sorted(actual), sorted(expected), f"{subject}, names")
    for name, due in expected.items():
        found = actual[name]
        forms = [f"{array.dtype}{list(array.shape)}" for array in (due, found)]
        expect(forms[0] == forms[1], f"{subject}, {name}", *forms)
        if found.tobytes() != due.tobytes():
            index = next(at for at in np.ndindex(due.shape) if found[at].tobytes() != due[at].tobytes())
            place = f"{name}{list(index)}"
            raise Violation(subject, f"{place} = {due[index]!s}", f"{place} = {found[index]!s}")


def same_bits(first: Mapping[str, Array], second: Mapping[str, Array]) -> bool:
    try:
        expect_same_bits(first, second, "")
    except Violation:
        return False
    return True


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise AdapterError(complaint)


def checked_array(value: object, source: str) -> Array:
    """A copy, as a plain array, of what the adapter gave."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSU":
        raise AdapterError(f"{source} must be a NumPy array of numbers; found {brief(value)}")
    return np.array(value)


def checked_arrays(value: object, names: Iterable[str], source: str) -> Arrays:
    """Copies of the named arrays, from a mapping that the adapter gave."""
    if not isinstance(value, Mapping):
        raise AdapterError(f"{source} must be a mapping of names to arrays; found {brief(value)}")
    missing = [name for name in names if name not in value]
    require(not missing, f"{source} must have the names {missing}; found {brief(list(value))}")
    return {name: checked_array(value[name], f"{source}[{name!r}]") for name in names}


def checked_count(value: object, source: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise AdapterError(f"{source} must be an integer, 0 or more; found {brief(value)}")
    return int(value)
