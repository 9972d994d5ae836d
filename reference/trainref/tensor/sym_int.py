"""An integer of a captured program that is known only at run time: a dynamic size, or a random key.

Arithmetic on one is captured too. Where Python needs a real number, as for a comparison or `int()`, it gets
the example's value, and the program checks at every run that the answer is still the same.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from operator import truediv
from typing import Any, Protocol

import numpy as np

from trainref.ops import Operator, elementwise


class SizeRecorder(Protocol):
    def calculate(self, operator: Operator, x: SymInt | int, y: SymInt | int) -> SymInt: ...

    def specialize(self, number: SymInt) -> int:
        """Return the example's value, and make the program check that it has this value."""


def _symbolic(operator: Operator, is_reflected: bool = False) -> Callable[[SymInt, Any], Any]:
    def method(number: SymInt, other: Any) -> Any:
        if isinstance(other, float | np.floating):
            return operator.forward(*(int(number), other)[:: -1 if is_reflected else 1])
        if not isinstance(other, SymInt | int | np.integer):
            return NotImplemented
        other = other if isinstance(other, SymInt) else int(other)
        return number.recorder.calculate(operator, *(number, other)[:: -1 if is_reflected else 1])

    return method


def _comparison(operator: Operator, is_reflected: bool = False) -> Callable[[SymInt, Any], Any]:
    compare = _symbolic(operator, is_reflected)

    def method(number: SymInt, other: Any) -> Any:
        result = compare(number, other)
        return bool(result.recorder.specialize(result)) if isinstance(result, SymInt) else result

    return method


def _specialized(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(number: SymInt, *others: Any) -> Any:
        if any(hasattr(other, "stop_gradient") for other in others):
            return NotImplemented  # a tensor, which keeps the size dynamic
        return function(*(int(number), *others)[:: -1 if is_reflected else 1])

    return method


class SymInt:
    __slots__ = ("example", "name", "recorder")
    __array_ufunc__ = None  # NumPy's scalars then leave the arithmetic to this class

    def __init__(self, recorder: SizeRecorder, name: str, example: int) -> None:
        self.recorder = recorder
        self.name = name
        self.example = example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` goes the way that it goes in eager mode."""
        return int

    def __index__(self) -> int:
        return self.recorder.specialize(self)

    __int__ = __index__

    def __repr__(self) -> str:
        return repr(self.example)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    __add__, __radd__ = _symbolic(elementwise.ADD), _symbolic(elementwise.ADD, True)
    __sub__, __rsub__ = _symbolic(elementwise.SUBTRACT), _symbolic(elementwise.SUBTRACT, True)
    __mul__, __rmul__ = _symbolic(elementwise.MULTIPLY), _symbolic(elementwise.MULTIPLY, True)
    __floordiv__, __rfloordiv__ = (
        _symbolic(elementwise.FLOOR_DIVIDE),
        _symbolic(elementwise.FLOOR_DIVIDE, True),
    )
    __mod__, __rmod__ = _symbolic(elementwise.REMAINDER), _symbolic(elementwise.REMAINDER, True)
    __eq__, __ne__ = _comparison(elementwise.EQUAL), _comparison(elementwise.NOT_EQUAL)
    __lt__, __gt__ = _comparison(elementwise.LESS_THAN), _comparison(elementwise.LESS_THAN, True)
    __le__, __ge__ = _comparison(elementwise.LESS_EQUAL), _comparison(elementwise.LESS_EQUAL, True)
    __truediv__, __rtruediv__ = _specialized(truediv), _specialized(truediv, True)
    __pow__, __rpow__ = _specialized(pow), _specialized(pow, True)
    __float__, __hash__, __str__ = _specialized(float), _specialized(hash), _specialized(str)


numbers.Integral.register(SymInt)
