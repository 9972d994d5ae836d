"""Arrays that note the NumPy calls which are made on them.

Anything that they cannot note raises, and reading a value does too. So code that runs on them to its end does
the same for any values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from trainref.device import Array, compiled
from trainref.device.base import HostArray
from trainref.jit.plan.instructions import Buffer, Call, Style, View

# From this size, NumPy writes the result of `a * b + c` over `a * b`, which thereby decides its strides.
_ELIDED_BYTES = 256 << 10
_COSTLY = (np.exp, np.log, np.tanh, np.sin, np.cos)


class UntraceableError(Exception):
    pass


class Tape:
    """The calls so far. If it `reuses`, a rule that repeats a costly call gets the forward pass's result."""

    def __init__(self, reuses: bool) -> None:
        self.calls: list[Call] = []
        self.is_forward, self._reuses = True, reuses
        self._results: dict[tuple[Any, ...], tuple[View, HostArray]] = {}
        # What such calls would have read.
        self.reread: set[Buffer] = set()
        # What the running operator has made, and has taken no view of.
        self.temporaries: set[Buffer] = set()

    def new(self, example: Array, given: int | None = None) -> Traced:
        """A placeholder for an array like `example`, in a buffer of its own."""
        example = np.asarray(example)
        low, high = byte_bounds(example)
        view = View(Buffer(high - low, given=given), _address(example) - low, *_layout(example))
        return Traced(self, view, example)

    def note(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        example: Array,
        style: Style,
        operation: str | None = None,
    ) -> Traced:
        views = views_of(arguments)
        is_costly = style is Style.LOOP or function in _COSTLY
        key = (id(function), *views) if self._reuses and is_costly and len(views) == 1 else None
        if key is not None and not self.is_forward and key in self._results:
            result = Traced(self, *self._results[key])
            self.reread.add(views[0].buffer)
        else:
            result = self.new(example)
            self.calls.append(Call(function, views, result.view, style, operation))
            if key is not None and self.is_forward:
                self._results[key] = result.view, result.example
        self.temporaries.add(result.view.buffer)
        return result

    def cut(self, length: int) -> None:
        """Forget the calls after so many."""
        dropped = {call.output for call in self.calls[length:]}
        self._results = {key: result for key, result in self._results.items() if result[0] not in dropped}
        del self.calls[length:]

    def note_whole(self, function: Callable[..., Array], arguments: tuple[Any, ...]) -> Traced:
        """Note a call without looking into it."""
        example = function(*examples_of(arguments))
        for argument in arguments:
            if isinstance(argument, Traced) and np.may_share_memory(example, argument.example):
                return argument.viewed_as(example)
        return self.note(function, arguments, example, Style.RETURN)

    def note_effect(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        function(*examples_of(arguments))
        self.calls.append(Call(function, views_of(arguments), None, Style.EFFECT, is_required=True))


def _operator(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    return lambda x, y: ufunc(x, y), lambda x, y: ufunc(y, x), lambda x, y: ufunc(x, y, out=x)


def _method(name: str) -> Callable[..., Traced]:
    def note(x: Traced, *args: Any, **kwargs: Any) -> Traced:
        return x.tape.note_whole(lambda array: getattr(array, name)(*args, **kwargs), (x,))

    return note


class Traced(compiled.Placeholder):
    """`example` is what eager mode has in its place, in the run that the plan is made from."""

    def __init__(self, tape: Tape, view: View, example: HostArray) -> None:
        self.tape, self.view, self.example, self.strides = tape, view, example, example.strides
        self.shape, self.dtype, self.ndim, self.size = (
            example.shape,
            example.dtype,
            example.ndim,
            example.size,
        )

    def __len__(self) -> int:
        return len(self.example)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UntraceableError

    # NumPy's ** is not always its `power`.
    __array__ = __bool__ = __iter__ = __pow__ = __rpow__ = _refuse

    __add__, __radd__, __iadd__ = _operator(np.add)
    __sub__, __rsub__, __isub__ = _operator(np.subtract)
    __mul__, __rmul__, __imul__ = _operator(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operator(np.divide)
    __matmul__, __rmatmul__, _ = _operator(np.matmul)
    __and__, __rand__, _ = _operator(np.bitwise_and)
    __or__, __ror__, _ = _operator(np.bitwise_or)
    __gt__, __ge__ = _operator(np.greater)[0], _operator(np.greater_equal)[0]
    __lt__, __le__ = _operator(np.less)[0], _operator(np.less_equal)[0]
    __eq__, __ne__ = _operator(np.equal)[0], _operator(np.not_equal)[0]
    sum, max, swapaxes, transpose = map(_method, ("sum", "max", "swapaxes", "transpose"))

    def __neg__(self) -> Any:
        return np.negative(self)

    def __abs__(self) -> Any:
        return np.absolute(self)

    @property
    def T(self) -> Traced:  # noqa: N802 - NumPy's name
        return self.viewed_as(self.example.T)

    def reshape(self, *shape: Any) -> Traced:
        example = self.example.reshape(*shape)
        if np.may_share_memory(example, self.example):
            return self.viewed_as(example)
        return self._copied_as(example.reshape(self.shape)).viewed_as(example)

    def astype(self, *args: Any, **kwargs: Any) -> Traced:
        example = self.example.astype(*args, **kwargs)
        return self if example is self.example else self._copied_as(example)

    def _copied_as(self, example: HostArray) -> Traced:
        is_exact = self.dtype == example.dtype or self.dtype.kind == "b"
        return self.tape.note(copy_into, (self,), example, Style.OUT, "copy" if is_exact else None)

    def viewed_as(self, example: HostArray) -> Traced:
        """A placeholder for a view of this one's example."""
        self.tape.temporaries.discard(self.view.buffer)
        offset = self.view.offset + _address(example) - _address(self.example)
        return Traced(self.tape, View(self.view.buffer, offset, *_layout(example)), example)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Traced:
        (target,) = options.pop("out", (None,))
        if method != "__call__" or options or ufunc.nout != 1:
            raise UntraceableError
        if ufunc.signature and self._is_temporary(target):  # a product, in its target's layout
            example = ufunc(*examples_of(operands), out=np.empty_like(target.example))
        else:
            example = np.asarray(ufunc(*examples_of(operands)))
        if example.nbytes >= _ELIDED_BYTES and ufunc is not np.matmul:
            for each in filter(self._is_temporary, operands):
                if each.shape == example.shape and each.dtype == example.dtype:
                    self._check_layout(each, example)
        is_relu = ufunc is np.maximum and type(operands[1]) is int and operands[1] == 0
        result = self.tape.note(ufunc, operands, example, Style.OUT, "relu" if is_relu else ufunc.__name__)
        if target is None:
            return result
        # Nothing else sees a temporary's memory, so a change in place is a new value under the old name.
        if not self._is_temporary(target):
            raise UntraceableError
        self._check_layout(target, example)
        vars(target).update(vars(result))
        return target  # type: ignore[no-any-return]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Traced:
        if function is np.empty_like and len(args) == 1 and not kwargs:
            empty = self.tape.new(np.empty_like(self.example))
            self.tape.temporaries.add(empty.view.buffer)
            return empty
        if function is not np.where or len(args) != 3:
            raise UntraceableError
        return self.tape.note(np.where, args, np.where(*examples_of(args)), Style.RETURN, "where")

    def _is_temporary(self, value: object) -> bool:
        return isinstance(value, Traced) and value.view.buffer in self.tape.temporaries

    @staticmethod
    def _check_layout(traced: Traced, example: HostArray) -> None:
        if _layout(traced.example) != _layout(example):
            raise UntraceableError

    def note_loop(self, loop: compiled.Loop, arguments: tuple[Any, ...]) -> Array:
        if (example := loop.compiled(examples_of(arguments))) is None:
            return loop.definition(*arguments)
        return self.tape.note(getattr(compiled.library(), loop.name), arguments, example, Style.LOOP)

    def note_check(self, check: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self.tape.note_effect(check, arguments)


def copy_into(source: HostArray, out: HostArray) -> None:
    np.copyto(out, source, casting="unsafe")


def examples_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.example if isinstance(each, Traced) else each for each in values)


def views_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.view if isinstance(each, Traced) else each for each in values)


def constant_view(array: HostArray) -> View:
    return View(Buffer(array.nbytes, constant=array), 0, *_layout(array))


def _layout(array: HostArray) -> tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]:
    return array.shape, array.strides, array.dtype


def _address(array: HostArray) -> int:
    return array.ctypes.data
