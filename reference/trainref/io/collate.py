"""Collates samples into a batch of host arrays, and converts that into a batch of tensors."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trainref.device import Device, to_host
from trainref.tensor import Tensor

_NOT_NUMBERS = "OSUMm"  # dtype kinds: objects, strings and times


def default_collate(samples: Sequence[Any]) -> Any:
    """Stack the samples field by field, into new host arrays."""
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Tensor):
        return _stack([to_host(sample.array) if isinstance(sample, Tensor) else sample for sample in samples])
    if isinstance(first, np.ndarray | np.generic | numbers.Number):
        return _stack(samples)
    if isinstance(first, Mapping):
        for sample in samples:
            if not isinstance(sample, Mapping) or sample.keys() != first.keys():
                found = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
                raise ValueError(f"samples of a batch must have the same keys: {list(first)} and {found}")
        return {key: default_collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, Sequence):
        lengths = set(map(len, samples))
        if len(lengths) > 1:
            raise ValueError(f"samples of a batch must have the same number of fields: {sorted(lengths)}")
        return [default_collate(field) for field in zip(*samples, strict=True)]
    raise TypeError(
        f"cannot batch a {type(first).__name__}: expected arrays, Tensors, numbers or strings, alone or "
        "in lists, tuples and dicts; pass a collate_fn for anything else"
    )


def to_host_batch(batch: Any, copy: bool) -> Any:
    """Replace the batch's tensors by host arrays. `copy` detaches them from buffers that are reused."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = to_host(leaf.array)
        if isinstance(leaf, np.ndarray | np.number | np.bool_):
            return np.array(leaf, copy=copy or None)
        return leaf

    return _map_leaves(convert, batch)


def to_tensor_batch(batch: Any, device: Device) -> Any:
    """Replace each numeric array of the batch by a tensor on `device`."""
    hosts: list[Any] = []
    _map_leaves(lambda leaf: hosts.append(leaf) if _holds_numbers(leaf) else None, batch)
    arrays = iter(device.upload_batch(hosts))
    return _map_leaves(lambda leaf: Tensor(next(arrays)) if _holds_numbers(leaf) else leaf, batch)


def _holds_numbers(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind not in _NOT_NUMBERS and not leaf.dtype.names


def _stack(samples: Sequence[Any]) -> Any:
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


def _map_leaves(convert: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map_leaves(convert, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        fields = [_map_leaves(convert, value) for value in tree]
        return tree._make(fields) if hasattr(tree, "_make") else fields
    return convert(tree)
