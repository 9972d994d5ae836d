"""Chooses the bits of a checkpoint to flip, so that the flip changes the result."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from trainconform.arrays import is_inexact
from trainconform.audit.checkpoints.layout import is_text
from trainconform.audit.values.formats.buffers import PART_ELEMENTS, Buffer, buffer_of, elements_of, offset_in
from trainconform.audit.values.reading import read_values
from trainconform.faults.content import Content

_LEADING_DIGIT = re.compile(rb"\d\.\d{3}")
# By item size: a high mantissa bit in the float's second-last byte, so that the number stays finite.
_BIT = {2: 0x40, 4: 0x40, 8: 0x08}


def bits_to_flip(content: Content, count: int) -> list[tuple[int, int, str]]:
    """(offset, mask, tensor name or ""), starting with the flip most likely to change the result."""
    return list(islice(_flips(buffer_of(content)), count))


def _flips(data: Buffer) -> Iterator[tuple[int, int, str]]:
    is_readable = is_text(bytes(data[:4096]))
    if is_readable:
        digits = (_LEADING_DIGIT.search(data, len(data) * quarter // 4) for quarter in (1, 2, 3))
        yield from ((digit.start(), 0x01, "") for digit in digits if digit)
    else:
        yield from _in_tensors(data)
    for sixths, odd in [(3, 0), (4, 6), (2, 3)]:
        yield min(len(data) * sixths // 6 + odd, len(data) - 1), 0x01 if is_readable else 0x10, ""


def _in_tensors(data: Buffer) -> Iterator[tuple[int, int, str]]:
    """One flip in the largest element of each tensor, largest tensor first."""
    tensors = {
        name: value
        for name, value in read_values(data).items()
        if isinstance(value, np.ndarray) and value.size and is_inexact(value) and value.itemsize in _BIT
    }
    for name in sorted(tensors, key=lambda name: -tensors[name].size):
        flat = tensors[name].ravel(order="K")
        peaks = [(int(at := np.abs(part).argmax()), abs(complex(part[at]))) for part in elements_of(flat)]
        part = int(np.argmax([size for _, size in peaks]))
        if peaks[part][1] and (start := offset_in(data, flat)) >= 0:
            end = start + (part * PART_ELEMENTS + peaks[part][0] + 1) * flat.itemsize
            yield end - 2, _BIT[flat.itemsize], name
