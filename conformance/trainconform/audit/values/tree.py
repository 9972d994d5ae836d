"""What a reader gives: lists, arrays, numbers, strings, bytes and the nodes below."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import ml_dtypes
import numpy as np

MOST_VALUES = 1_000_000
MOST_DEPTH = 100
_SPARE_BYTES = 512 << 20
_MOST_EXPANSION = 16

ABSENT = object()
"""In place of a value that only the other run has."""


@dataclass(frozen=True)
class Raw:
    """Bytes in a format that is not known."""

    data: bytes


@dataclass(frozen=True)
class Label:
    """Says what holds the values, such as a class or a format's version. It is compared, but is no result."""

    text: str


@dataclass(frozen=True)
class Moment:
    """A pickled date or time, on its own wall clock."""

    when: datetime
    resolution: float


@dataclass(frozen=True)
class ArchiveMember:
    """A file inside a file."""

    data: bytes


@dataclass(frozen=True)
class Aside:
    """A key that the file's author did not choose. It stays out of a value's name unless it is `shown`."""

    text: str
    shown: bool = False


class Pairs:
    """A mapping that hashes nothing, and so keeps every key: also one that is a tensor or comes twice."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]] = ()) -> None:
        self.pairs = list(pairs)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))


class Unordered:
    """A set that hashes nothing."""

    def __init__(self, elements: Iterable[Any] = ()) -> None:
        self.elements = list(elements)

    def add(self, element: Any) -> None:
        self.elements.append(element)


class TooLarge(Exception):
    """The file is past a limit, and is compared as bytes."""


class Budget:
    """What one file may expand to, through compression, shared references and strides of zero."""

    def __init__(self, file_size: int) -> None:
        self._bytes = _SPARE_BYTES + _MOST_EXPANSION * file_size
        self._values = MOST_VALUES

    @property
    def bytes_left(self) -> int:
        return self._bytes

    def spend(self, size: int = 0, values: int = 0) -> None:
        self._bytes -= size
        self._values -= values
        if self._bytes < 0 or self._values < 0:
            raise TooLarge


def annotated(value: Any, **notes: Any) -> Any:
    """The value under its own name, with those of the notes that are not None below it."""
    extras = [(Aside(key, shown=True), note) for key, note in notes.items() if note is not None]
    return Pairs([(Aside(""), value), *extras]) if extras else value


def named_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name) if name.startswith(("bfloat", "float8")) else name)
