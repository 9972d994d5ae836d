"""What the readers return: lists, arrays, numbers, strings, bytes and the nodes below."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import ml_dtypes
import numpy as np

from trainconform.audit.values.formats.buffers import Buffer

MAX_VALUES = 1_000_000
MAX_DEPTH = 100
_SPARE_BYTES = 512 << 20
_MAX_EXPANSION = 16

ABSENT = object()
"""Stands for a value that only the other run has."""


@dataclass(frozen=True)
class RawBytes:
    """Bytes in an unknown format."""

    data: Buffer


@dataclass(frozen=True)
class Label:
    """Metadata, such as a class name or a format version. It is compared, but does not count as a result."""

    text: str


@dataclass(frozen=True)
class Timestamp:
    """A pickled date or time, in its own local time."""

    when: datetime
    resolution: float


@dataclass(frozen=True)
class ArchiveMember:
    """A file inside a file."""

    data: Buffer


@dataclass(frozen=True)
class MetaKey:
    """A key that the file's author did not choose. It stays out of a value's name unless it is `shown`."""

    text: str
    shown: bool = False


class DictNode:
    """A mapping that hashes nothing, so it keeps every key, even a tensor or a duplicate."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]] = ()) -> None:
        self.pairs = list(pairs)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))


class SetNode:
    """A set that hashes nothing."""

    def __init__(self, elements: Iterable[Any] = ()) -> None:
        self.elements = list(elements)

    def add(self, element: Any) -> None:
        self.elements.append(element)


class TooLarge(Exception):
    """The file is past a limit, and is compared as bytes."""


class Budget:
    """Limits what one file may expand to through compression, shared references and strides of zero."""

    def __init__(self, file_size: int) -> None:
        self.bytes_left = _SPARE_BYTES + _MAX_EXPANSION * file_size
        self._values = MAX_VALUES

    def spend(self, size: int = 0, values: int = 0) -> None:
        self.bytes_left -= size
        self._values -= values
        if self.bytes_left < 0 or self._values < 0:
            raise TooLarge


def annotated(value: Any, **notes: Any) -> Any:
    """Attach the notes that are not None to the value, without changing its name."""
    extras = [(MetaKey(key, shown=True), note) for key, note in notes.items() if note is not None]
    return DictNode([(MetaKey(""), value), *extras]) if extras else value


def named_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name) if name.startswith(("bfloat", "float8")) else name)
