"""Chooses damage to a checkpoint where it will tell."""

import re
from collections.abc import Iterator

import numpy as np

from trainconform.audit.layout import is_text
from trainconform.audit.values.comparing import is_inexact
from trainconform.audit.values.reading import read_values

_LEADING_DIGIT = re.compile(rb"\d\.\d{3}")
# In the last byte but one of a float: the top of its mantissa, or near it, so that the number stays finite.
_BIT = {2: 0x40, 4: 0x40, 8: 0x08}


def bits_to_flip(data: bytes) -> Iterator[tuple[int, int, str]]:
    """Offsets and masks, each with its tensor's name if that is known. The likeliest to show come first."""
    is_readable = is_text(data[:4096])
    if is_readable:
        digits = (_LEADING_DIGIT.search(data, len(data) * quarter // 4) for quarter in (1, 2, 3))
        yield from ((digit.start(), 0x01, "") for digit in digits if digit)
    else:
        yield from _in_tensors(data)
    for sixths, odd in [(3, 0), (4, 6), (2, 3)]:
        yield min(len(data) * sixths // 6 + odd, len(data) - 1), 0x01 if is_readable else 0x10, ""


def _in_tensors(data: bytes) -> Iterator[tuple[int, int, str]]:
    """In the largest element of each, from the largest tensor down."""
    tensors = {
        name: value
        for name, value in read_values(data).items()
        if isinstance(value, np.ndarray) and value.size and is_inexact(value) and value.itemsize in _BIT
    }
    for name in sorted(tensors, key=lambda name: -tensors[name].size):
        flat = tensors[name].ravel(order="K")
        if flat.any() and (start := data.find(flat.tobytes())) >= 0:
            end = start + (int(np.abs(flat).argmax()) + 1) * flat.itemsize
            yield end - 2, _BIT[flat.itemsize], name
