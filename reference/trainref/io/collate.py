"""Collates samples into a batch of host arrays, and converts that into a batch of tensors."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trainref.device import to_host
from trainref.device.base import Array
from trainref.io.packing import Unstacked
from trainref.tensor import Tensor

T = TypeVar("T")

_NOT_NUMBERS = "OSUMm"  # dtype kinds: objects, strings and times
_TREES = dict, list, tuple


def default_collate(samples: Sequence[Any], to_send: bool = False) -> Any:
    """Stack the samples field by field, into new host arrays. `to_send` leaves large ones to the channel."""
    first = samples[0]
    if isinstance(first, np.ndarray):
        return _stack(samples, to_send)
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Tensor):
        hosts = [to_host(sample.array) if isinstance(sample, Tensor) else sample for sample in samples]
        return _stack(hosts, to_send)
    if isinstance(first, np.generic | numbers.Number):
        return _stack(samples, to_send)
    if isinstance(first, Mapping):
        for sample in samples:
            if not isinstance(sample, Mapping) or sample.keys() != first.keys():
                found = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
                raise ValueError(f"samples of a batch must have the same keys: {list(first)} and {found}")
        return {key: default_collate([sample[key] for sample in samples], to_send) for key in first}
    if isinstance(first, Sequence):
        lengths = set(map(len, samples))
        if len(lengths) > 1:
            raise ValueError(f"samples of a batch must have the same number of fields: {sorted(lengths)}")
        return [default_collate(field, to_send) for field in zip(*samples, strict=True)]
    raise TypeError(
        f"cannot batch a {type(first).__name__}: expected arrays, Tensors, numbers or strings, alone or "
        "in lists, tuples and dicts; pass a collate_fn for anything else"
    )


def to_host_batch(batch: Any, copy: bool) -> Any:
    """Replace the batch's tensors by contiguous host arrays. `copy` detaches them from reused buffers."""
    if isinstance(batch, Tensor):
        batch = to_host(batch.array)
    if isinstance(batch, np.ndarray | np.number | np.bool_):
        # A worker cannot send every layout, and the last bits of a sum depend on the layout.
        array = np.array(batch, copy=copy or None, order="C")
        # An array that is in the batch twice would be pickled once, and arrive as one memory.
        return array if copy else array.view()
    return _map_fields(to_host_batch, batch, copy)


def take_arrays(batch: Any, arrays: list[Any]) -> Any:
    """Move the batch's numeric arrays to `arrays`, and return its layout, which has `()` in their places."""
    if isinstance(batch, np.ndarray):
        if batch.dtype.kind in _NOT_NUMBERS or batch.dtype.names:
            return batch
    elif type(batch) is not Unstacked:
        return _map_fields(take_arrays, batch, arrays)
    arrays.append(batch)
    return ()


def to_tensor_batch(layout: Any, arrays: Iterator[Array]) -> Any:
    """Put the arrays back, as tensors. A layout has no other plain tuples, since those have become lists."""
    return Tensor(next(arrays)) if type(layout) is tuple else _map_fields(to_tensor_batch, layout, arrays)


def _stack(samples: Sequence[Any], to_send: bool) -> Any:
    if to_send and Unstacked.suits(samples):
        return Unstacked(samples)
    try:
        stacked = np.array(samples)
    except ValueError:
        shapes = list(dict.fromkeys(np.shape(sample) for sample in samples))
        raise ValueError(
            f"cannot stack samples of shapes {shapes[:4]}; pad them in the dataset or in a collate_fn"
        ) from None
    if stacked.dtype.kind in "OSU" and np.asarray(samples[0]).dtype.kind not in "OSU":
        kinds = sorted({type(sample).__name__ for sample in samples})
        raise TypeError(f"cannot stack a field that mixes numbers with other values: found {kinds}")
    return stacked


def _map_fields(convert: Callable[[Any, T], Any], tree: Any, argument: T) -> Any:
    """Convert each field of a dict, list or tuple. Anything else stays as it is."""
    if not isinstance(tree, _TREES):
        return tree
    if isinstance(tree, dict):
        return {key: convert(value, argument) for key, value in tree.items()}
    fields = [convert(value, argument) for value in tree]
    return tree._make(fields) if hasattr(tree, "_make") else fields
