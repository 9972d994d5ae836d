"""Short stand-ins for tensors. The audit computes the same ones for the tensors in a checkpoint."""

from __future__ import annotations

import zlib
from typing import Any

_SAMPLE = 8192


def stride(size: int) -> int:
    """Odd, so that a sample of a matrix whose width is a power of two covers every column."""
    return 1 if size <= _SAMPLE else (size // _SAMPLE + 1) | 1


def of_bytes(data: bytes) -> str:
    return f"#{zlib.crc32(data):08x}"


def of_array(array: Any) -> str:
    """For an array of NumPy or CuPy."""
    return of_bytes(array.reshape(-1)[:: stride(array.size)].tobytes())


def combined(values: list[Any]) -> str:
    return of_bytes(repr(values).encode())


def is_digest(value: object) -> bool:
    return isinstance(value, str) and value.startswith("#")
