"""An integer of a captured program that is known only when it runs: a free size, or a random key.

Arithmetic on one is captured too. Where Python needs a plain answer, from a comparison or from `int()`, it
gets the example's, and the program checks at every run that this answer still holds.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from operator import truediv
from typing import Any, Protocol

import numpy as np

from trainref.ops import Operator, elementwise


class Calculator(Protocol):
    def calculate(self, operator: Operator, x: Number | int, y: Number | int) -> Number: ...

    def settle(self, number: Number) -> int:
        """Return the example's value, and hold the program to it."""


def _captured(operator: Operator, is_reflected: bool = False) -> Callable[[Number, Any], Any]:
    def method(number: Number, other: Any) -> Any:
        if isinstance(other, float | np.floating):
            return operator.forward(*(int(number), other)[:: -1 if is_reflected else 1])
        if not isinstance(other, Number | int | np.integer):
            return NotImplemented
        other = other if isinstance(other, Number) else int(other)
        return number.calculator.calculate(operator, *(number, other)[:: -1 if is_reflected else 1])

    return method


def _answered(operator: Operator, is_reflected: bool = False) -> Callable[[Number, Any], Any]:
    compare = _captured(operator, is_reflected)

    def method(number: Number, other: Any) -> Any:
        result = compare(number, other)
        return bool(result.calculator.settle(result)) if isinstance(result, Number) else result

    return method


def _settled(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(number: Number, *others: Any) -> Any:
        if any(hasattr(other, "stop_gradient") for other in others):
            return NotImplemented  # a tensor, which keeps the size free
        return function(*(int(number), *others)[:: -1 if is_reflected else 1])

    return method


class Number:
    __slots__ = ("calculator", "example", "name")
    __array_ufunc__ = None  # NumPy's scalars then leave the arithmetic to this class

    def __init__(self, calculator: Calculator, name: str, example: int) -> None:
        self.calculator = calculator
        self.name = name
        self.example = example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` goes the way that it goes in eager mode."""
        return int

    def __index__(self) -> int:
        return self.calculator.settle(self)

    __int__ = __index__

    def __repr__(self) -> str:
        return repr(self.example)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    __add__, __radd__ = _captured(elementwise.ADD), _captured(elementwise.ADD, True)
    __sub__, __rsub__ = _captured(elementwise.SUBTRACT), _captured(elementwise.SUBTRACT, True)
    __mul__, __rmul__ = _captured(elementwise.MULTIPLY), _captured(elementwise.MULTIPLY, True)
    __floordiv__, __rfloordiv__ = (
        _captured(elementwise.FLOOR_DIVIDE),
        _captured(elementwise.FLOOR_DIVIDE, True),
    )
    __mod__, __rmod__ = _captured(elementwise.REMAINDER), _captured(elementwise.REMAINDER, True)
    __eq__, __ne__ = _answered(elementwise.EQUAL), _answered(elementwise.NOT_EQUAL)
    __lt__, __gt__ = _answered(elementwise.LESS_THAN), _answered(elementwise.LESS_THAN, True)
    __le__, __ge__ = _answered(elementwise.LESS_EQUAL), _answered(elementwise.LESS_EQUAL, True)
    __truediv__, __rtruediv__ = _settled(truediv), _settled(truediv, True)
    __pow__, __rpow__ = _settled(pow), _settled(pow, True)
    __float__, __hash__, __str__ = _settled(float), _settled(hash), _settled(str)


numbers.Integral.register(Number)
