"""What is certain about a step's output shape, whatever the dynamic sizes are.

A program treats every axis of a value that depends on a dynamic size as dynamic. These rules recover the
fixed sizes and the equal ones, which settles most checks at export. None is always a safe answer.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from trainref.onnx import arithmetic
from trainref.onnx.graph import Size, Value
from trainref.onnx.indexing import without_ellipsis
from trainref.ops.layout import Key

Known = Sequence[Size | None]


def _broadcast(*shapes: Sequence[Size]) -> Known:
    known: list[Size | None] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = set(sizes) - {1} or {1}
        known.append(others.pop() if len(others) == 1 else next(filter(_is_fixed, others), None))
    return known[::-1]


def _is_fixed(size: object) -> bool:
    return not isinstance(size, Value)


def _reshaped(x: Value, shape: tuple[Any, ...]) -> Known:
    if -1 not in shape:
        return shape
    left: list[Any] = list(x.shape)
    divisor = 1
    for size in shape:
        if size in left:
            left.remove(size)
        elif not _is_fixed(size):
            return [None if size == -1 else size for size in shape]
        else:
            divisor *= abs(size)
    rest = math.prod(left) // divisor if all(map(_is_fixed, left)) else None
    return [rest if size == -1 else size for size in shape]


def _indexed(x: Value, *arrays: Value, key: Key) -> Known | None:
    if arrays:
        return None
    sizes = iter(x.shape)
    known: list[Size | None] = []
    for part in without_ellipsis(key, x):
        size = 1 if part is None else next(sizes)
        if part is None or part == slice(None):
            known.append(size)
        elif isinstance(part, slice):
            is_fixed = all(map(_is_fixed, (part.start, part.stop, part.step)))
            known.append(len(range(size)[part]) if is_fixed and isinstance(size, int) else None)
    return known


def _joined(*parts: Value, axis: int) -> Known:
    lengths: list[Any] = [part.shape[axis] for part in parts]
    total = sum(lengths) if all(map(_is_fixed, lengths)) else None
    return [*parts[0].shape[:axis], total, *parts[0].shape[axis + 1 :]]


def _reduced(x: Value, axes: Sequence[int], keepdim: bool) -> Known:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]


def _position(x: Value, axis: int | None, keepdim: bool) -> Known:
    return _reduced(x, range(x.ndim) if axis is None or not x.ndim else [axis % x.ndim], keepdim)


RULES: dict[str, Callable[..., Known | None]] = {
    **dict.fromkeys(arithmetic.TRANSLATIONS, lambda *inputs, **_: _broadcast(*(x.shape for x in inputs))),
    **dict.fromkeys(
        ["assign", "detach", "lost_gradient", "full_like", "tril", "triu", "softmax", "log_softmax"],
        lambda x, *others, **_: x.shape,
    ),
    "standardize": lambda x, **_: x.shape,
    **dict.fromkeys(["sum", "mean", "max", "min", "all", "any"], _reduced),
    **dict.fromkeys(["argmax", "argmin"], _position),
    **dict.fromkeys(["full", "expand"], lambda *inputs, shape, **_: shape),
    "arange": lambda start, end, step, dtype: [end] if (start, step) == (0, 1) else None,
    "reshape": _reshaped,
    "transpose": lambda x, perm: [x.shape[axis] for axis in perm],
    "index": _indexed,
    "concat": _joined,
    "matmul": lambda x, y: [*_broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]],
    "linear": lambda x, weight, *bias: [*x.shape[:-1], weight.shape[1]],
    "embedding": lambda weight, ids: [*ids.shape, weight.shape[1]],
    "one_hot": lambda ids, classes: [*ids.shape, classes],
}
