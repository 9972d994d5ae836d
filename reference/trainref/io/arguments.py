"""Checks of arguments that show the value found beside the one expected."""

import numbers

import numpy as np


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, found {value!r}")
    number = int(value)
    if number < least or (most is not None and number > most):
        expected = f"{least} or more" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {expected}, found {number}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a bool, found {value!r}")
    return bool(value)
