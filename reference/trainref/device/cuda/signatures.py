"""Reads the kernels' parameters from their source, so that no second copy of them can go stale.

A parameter is one of:
    T                              a number
    T* or const T*                 device memory
    Pinned<T>                      pinned host memory
    Table<Entry<T>, capacity>      a `long long` count, then that many structs of numbers and pointers
    Table<Entry<T, G>, capacity>   the same, with a second type
"""

import re
from typing import Literal, NamedTuple

import numpy as np

from trainref.device.dtypes import DType, as_dtype

_DTYPES: dict[str, DType] = {
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    "Float16": np.dtype(np.float16),
    "Bfloat16": as_dtype("bfloat16"),
    "int": np.dtype(np.int32),
    "unsigned int": np.dtype(np.uint32),
    "long long": np.dtype(np.int64),
    "unsigned long long": np.dtype(np.uint64),
}

_ENTRY_POINT = re.compile(r'extern\s+"C"\s+__global__\s+void\s+(\w+)\s*\(([^)]*)\)')
_COMMA_BETWEEN_PARAMETERS = re.compile(r",(?![^<]*>)")
_TABLE = re.compile(r"(?:const )?Table<(\w+)<([\w ,]+)>, (\d+)> (\w+)")
_PINNED = re.compile(r"Pinned<([\w ]+)> (\w+)")
_PLAIN = re.compile(r"(?:const )?([\w ]+?)(\*?) (\w+)")
_THREADS = re.compile(r"constexpr int THREADS = (\d+);")


class Argument(NamedTuple):
    name: str
    kind: Literal["number", "device", "pinned"]
    dtype: DType


class Table(NamedTuple):
    name: str
    fields: tuple[Argument, ...]
    capacity: int


class Signature(NamedTuple):
    parameters: tuple[Argument | Table, ...]
    threads: int | None
    """The only block size that the kernel works with, if its file defines THREADS."""


def read_signatures(source: str) -> dict[str, Signature]:
    """Return the signature of each entry point."""
    source = re.sub(r"//.*", "", source)
    threads = int(found[1]) if (found := _THREADS.search(source)) else None
    return {
        name: Signature(
            tuple(_parameter(text, source) for text in _COMMA_BETWEEN_PARAMETERS.split(listed) if text),
            threads,
        )
        for name, listed in _ENTRY_POINT.findall(source)
    }


def _parameter(declaration: str, source: str) -> Argument | Table:
    table = _TABLE.fullmatch(" ".join(declaration.split()))
    if not table:
        return _value(declaration)
    entry, types, capacity, name = table.groups()
    body = re.search(rf"struct {entry} \{{([^}}]*);\s*\}}", source)
    if not body:
        raise ValueError(f"the kernel's source does not define struct {entry}")
    given = dict(zip("TG", types.split(", "), strict=False))
    fields = re.sub(r"\b[TG]\b", lambda letter: given[letter[0]], body[1]).split(";")
    return Table(name, tuple(map(_value, fields)), int(capacity))


def _value(declaration: str) -> Argument:
    declaration = " ".join(declaration.split())
    if (pinned := _PINNED.fullmatch(declaration)) and pinned[1] in _DTYPES:
        return Argument(pinned[2], "pinned", _DTYPES[pinned[1]])
    if (plain := _PLAIN.fullmatch(declaration)) and plain[1] in _DTYPES:
        return Argument(plain[3], "device" if plain[2] else "number", _DTYPES[plain[1]])
    raise ValueError(f"the launcher cannot pass the kernel parameter {declaration!r}")
