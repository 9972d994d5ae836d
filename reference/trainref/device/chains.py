"""Encodes a chain of element-wise operations for the loop of cpu_chains.h, which runs it in one pass."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from trainref.device import compiled
from trainref.device.dtypes import DType

# As in cpu_chains.h. Most have the name of NumPy's function.
OPERATIONS = (
    *("load", "load_bool", "store", "store_bool"),
    *("copy", "add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "relu"),
    *("greater", "greater_equal", "less", "less_equal", "equal", "not_equal", "where"),
)
MAX_LINKS, MAX_AXES = 32, 6

# The size and the stride in bytes of each axis, the innermost first.
Axes: TypeAlias = tuple[tuple[int, int], ...]


class Link(NamedTuple):
    """One operation on the results of earlier links. With an address and no axes, its elements are there."""

    operation: str
    operands: tuple[int, ...] = ()
    address: int = 0
    axes: Axes = ()


def chain(dtype: DType, size: int, links: Sequence[Link]) -> Callable[[], object]:
    """Return a function that runs the links on `size` elements. The caller keeps their memory alive."""
    loops = compiled.library()
    assert loops is not None
    assert len(links) <= MAX_LINKS
    code = [dtype.itemsize, size]
    for operation, operands, address, axes in links:
        sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
        period = math.prod(sizes[:-1] if axes and not strides[-1] else sizes)
        code += [OPERATIONS.index(operation), *_padded(operands, 3), address, len(axes)]
        code += [*_padded(sizes, MAX_AXES), *_padded(strides, MAX_AXES), period]
    return partial(loops.chain, (np.array(code, np.int64),))


def _padded(numbers: Sequence[int], length: int) -> list[int]:
    assert len(numbers) <= length
    return [*numbers, *[0] * (length - len(numbers))]
