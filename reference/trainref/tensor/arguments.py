"""Checks of the numbers that configure layers, optimizers and schedules."""

import math
import numbers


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


def integer(name: str, value: object, low: int = 1) -> int:
    """Return `value` as an int of at least `low`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, found {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, found {value!r}")
    return int(value)


def checked_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be an integer of at least 1, found {value!r}")
    return int(value)
