"""Reshaping, indexing, joining and splitting. Results are views wherever NumPy's would be."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainref.device import device_of
from trainref.ops import layout
from trainref.tensor import capturing, dispatch, placement
from trainref.tensor.core import Tensor
from trainref.tensor.promotion import as_tensor, common_dtype
from trainref.tensor.sym_int import SymInt


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `x` in another shape. One size may be -1, for the rest; 0 copies the size of that axis."""
    x = as_tensor(x)
    sizes = [
        x.shape[axis] if not isinstance(size, SymInt) and size == 0 and axis < x.ndim else size
        for axis, size in enumerate(shape)
    ]
    return _reshape(x, sizes)


def _reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return dispatch.apply(layout.RESHAPE, x, shape=tuple(shape))


def flatten(x: Tensor, start_axis: int = 0, stop_axis: int = -1) -> Tensor:
    """Merge the axes from `start_axis` to `stop_axis`, both included."""
    x = as_tensor(x)
    shape = x.shape or [1]
    start = dispatch.normalize_axis(start_axis, len(shape))
    stop = dispatch.normalize_axis(stop_axis, len(shape)) + 1
    if start >= stop:
        raise ValueError(f"start_axis, {start_axis}, comes after stop_axis, {stop_axis}")
    return _reshape(x, [*shape[:start], math.prod(shape[start:stop]), *shape[stop:]])


def squeeze(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """Remove the axes of size 1: all of them, or those among `axis`."""
    x = as_tensor(x)
    listed = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = {dispatch.normalize_axis(one, x.ndim) for one in listed}
    return _reshape(x, [size for one, size in enumerate(x.shape) if one not in axes or size != 1])


def unsqueeze(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """Insert an axis of size 1 at `axis`, or at each of several in turn."""
    x = as_tensor(x)
    shape = x.shape
    for one in axis if isinstance(axis, Sequence) else [axis]:
        shape.insert(dispatch.normalize_axis(one, len(shape) + 1), 1)
    return _reshape(x, shape)


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    """Return `x` with its axes in the order `perm`."""
    x = as_tensor(x)
    order = tuple(dispatch.normalize_axis(axis, x.ndim) for axis in perm)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"perm is {list(perm)}; expected each of the {x.ndim} axes once")
    return dispatch.apply(layout.TRANSPOSE, x, perm=order)


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a copy of `x` broadcast to `shape`, where -1 keeps a size."""
    x = as_tensor(x)
    present = [-1] * (len(shape) - x.ndim) + x.shape
    if len(present) != len(shape):
        raise ValueError(f"cannot expand the shape {x.shape} to {list(shape)}, which has fewer axes")
    sizes = tuple(
        old if not isinstance(new, SymInt) and new == -1 else new
        for old, new in zip(present, shape, strict=True)
    )
    return dispatch.apply(layout.EXPAND, x, shape=sizes)


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what lies above a diagonal of the last two axes."""
    return dispatch.apply(layout.TRIL, _matrices(x), diagonal=diagonal)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what lies below a diagonal of the last two axes."""
    return dispatch.apply(layout.TRIU, _matrices(x), diagonal=diagonal)


def _matrices(x: Tensor) -> Tensor:
    x = as_tensor(x)
    if x.ndim < 2:
        raise ValueError(f"a triangle needs two axes or more, found the shape {x.shape}")
    return x


def concat(x: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    parts = [as_tensor(part) for part in x]
    if not parts:
        raise ValueError("there are no tensors to join")
    dtype = functools.reduce(common_dtype, (part.dtype for part in parts))
    parts = [dispatch.cast(part, dtype) for part in parts]
    return dispatch.apply(layout.CONCAT, *parts, axis=dispatch.normalize_axis(axis, parts[0].ndim))


def stack(x: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return concat([unsqueeze(part, axis) for part in x], axis)


def split(x: Tensor, num_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut `x` into that many equal parts, or into parts of those sizes, of which one may be -1."""
    x = as_tensor(x)
    axis = dispatch.normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    if isinstance(num_or_sections, Sequence):
        sizes = list(num_or_sections)
        if -1 in sizes:
            sizes[sizes.index(-1)] = length - (sum(sizes) + 1)
    else:
        sizes = [length // num_or_sections for _ in range(num_or_sections)]
    if not sizes or min(sizes) < 0 or sum(sizes) != length:
        raise ValueError(f"cannot split an axis of size {length} into {num_or_sections} parts")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in bounds]


def index(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`, by NumPy's rules."""
    parts, tensors = parse_key(key, x)
    if (recorder := capturing.current.recorder) is not None:
        recorder.check_masks(tensors)
    return dispatch.apply(layout.INDEX, x, *tensors, key=parts)


def parse_key(key: Any, x: Tensor) -> tuple[layout.Key, list[Tensor]]:
    """Separate an index of `x` into its plain parts and its arrays, which go to the device of `x`."""
    parts: list[Any] = []
    indices: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, Tensor | np.ndarray | list | tuple | range | bool):
            index = part if isinstance(part, Tensor) else np.asarray(part)
            is_empty_list = index.dtype.kind not in "biu" and not index.size
            indices.append(index.astype("int64") if is_empty_list else index)
            parts.append(layout.INDEX_ARRAY)
        elif part is None or part is Ellipsis or isinstance(part, SymInt):
            parts.append(part)
        elif isinstance(part, slice):
            parts.append(slice(*map(_as_bound, (part.start, part.stop, part.step))))
        else:
            parts.append(operator.index(part))
    device = device_of(x.array)
    arrays = tuple(index.array if isinstance(index, Tensor) else index for index in indices)
    if any(device_of(array) is not device for array in arrays) and capturing.current.recorder is None:
        layout.check_key(x.array.shape, tuple(parts), arrays)  # on the host it can still raise at once
    return tuple(parts), [placement.at(as_tensor(index, beside=x), device.place) for index in indices]


def _as_bound(bound: Any) -> Any:
    return bound if bound is None or isinstance(bound, SymInt) else operator.index(bound)
