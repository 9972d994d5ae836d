"""Argument checks. Each error shows what was expected and what was found."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np


def number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, below: bool = False
) -> float:
    """Return `value` as a finite float from `low` to `high`. With `below`, `high` itself is refused."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, found {value!r}")
    found = float(value)
    if not (math.isfinite(found) and low <= found <= high) or (below and found == high):
        closing = ")" if below or high == math.inf else "]"
        raise ValueError(f"{name} must be in [{low:g}, {high:g}{closing}, found {value!r}")
    return found


def positive_number(name: str, value: object) -> float:
    """Return `value` as a finite float above 0."""
    found = number(name, value)
    if found == 0:
        raise ValueError(f"{name} must be above 0, found {value!r}")
    return found


def integer(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, found {value!r}")
    found = int(value)
    if found < low or (high is not None and found > high):
        expected = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {expected}, found {found}")
    return found


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, found {value!r}")
    return bool(value)


def check_type(name: str, value: object, kind: Any, expected: str = "") -> None:
    """Raise unless `value` is an instance of `kind`. `expected` replaces the class's name in the message."""
    if not isinstance(value, kind):
        expected = expected or ("a dict" if kind is Mapping else f"a {kind.__name__}")
        raise TypeError(f"{name} must be {expected}, found {type(value).__name__}")


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"{what} must be a non-empty string, found {name!r}")
