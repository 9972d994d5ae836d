"""The tensors that captured code sees. They hold an example's values, which that code must not read."""

from __future__ import annotations

import math
from typing import Any, NoReturn

from trainref.device import Array
from trainref.tensor import Tensor, capturing
from trainref.tensor.capturing import CaptureError


class Symbol(Tensor):
    """A value of a program. Its `name` is that value's."""

    __slots__ = ()

    @property
    def shape(self) -> list[Any]:
        recorder = capturing.current.recorder
        if isinstance(self.array, NoArray):
            return [-1 if size is None else size for size in self.array.declared_shape]
        return list(self.array.shape) if recorder is None else recorder.shape_of(self)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return int(self.shape[0]) if self.ndim else len(self.array)

    def __repr__(self) -> str:
        return f"Symbol({self.name!r}, shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> NoReturn:
        raise CaptureError(
            f"{self.name} is a value of a program and cannot be copied or pickled; use clone()"
        )


class NoArray:
    """Takes the place of a symbol's array outside its capture, so that any use of the values raises."""

    def __init__(self, name: str, example: Array, declared_shape: tuple[int | None, ...]) -> None:
        self._name = name
        self.shape, self.dtype, self.declared_shape = example.shape, example.dtype, declared_shape

    def __getattr__(self, attribute: str) -> NoReturn:
        raise CaptureError(
            f"{self._name} belongs to a captured program, and has no values here. Return it from the "
            "captured code, or name it in an Executor's fetch_list."
        )
