"""Damages a checkpoint where the damage will tell."""

import re

import numpy as np

from trainconform.audit.saves import is_text
from trainconform.audit.values.comparing import is_inexact
from trainconform.audit.values.reading import read_values

_LEADING_DIGIT = re.compile(rb"\d\.\d{3}")
# In the last byte but one of a float: the top of its mantissa, or near it, so that the number stays finite.
_BIT = {2: 0x40, 4: 0x40, 8: 0x08}


def cut(data: bytes) -> tuple[bytes, str]:
    return data[: len(data) // 2], f"cut to {len(data) // 2:,} of its {len(data):,} bytes"


def flipped(data: bytes) -> tuple[bytes, str]:
    """The bit is in the largest element of the largest tensor, where that can be found."""
    offset, bit, where = len(data) // 2, 0x40, ""
    if is_text(data[:4096]):
        digit = _LEADING_DIGIT.search(data, len(data) // 4)
        offset, bit = digit.start() if digit else offset, 0x01
    elif found := _in_a_tensor(data):
        offset, bit, where = found
    damaged = bytearray(data)
    damaged[offset] ^= bit
    return bytes(damaged), f"with one bit flipped at byte {offset:,}{where}"


def _in_a_tensor(data: bytes) -> tuple[int, int, str] | None:
    tensors = {
        name: value
        for name, value in read_values(data).items()
        if isinstance(value, np.ndarray) and value.size and is_inexact(value) and value.itemsize in _BIT
    }
    for name in sorted(tensors, key=lambda name: -tensors[name].size):
        flat = tensors[name].ravel(order="K")
        if flat.any() and (start := data.find(flat.tobytes())) >= 0:
            end = start + (int(np.abs(flat).argmax()) + 1) * flat.itemsize
            return end - 2, _BIT[flat.itemsize], f", in {name}" if name else ""
    return None
