"""A few values of each weight, kept in an optimizer's state, by which a load knows whose moments are whose.

Names cannot tell two models of one class apart, but their weights can. The state's "weight_samples" is
{"values": one flat tensor, "parameters": {name: [start, stop, model, layer, age]}}. A parameter whose shape
no other has is left out.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainref.device import Array, device_of, to_host
from trainref.device.base import HostArray
from trainref.tensor import Parameter, Tensor
from trainref.tensor.loading import array_of
from trainref.tensor.parameter import Location

_MOST = 8


class Sample(NamedTuple):
    values: HostArray
    model: int
    """Equal for the parameters of one model."""
    layer: int
    age: int
    """Its place in the order in which the optimizer's parameters were made."""


def sample_state(parameters: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """Return the samples as a state holds them, or None if shapes tell all apart. The host does not wait."""
    counts = Counter(tensor.array.shape for tensor in parameters.values())
    alike = {name: tensor for name, tensor in parameters.items() if counts[tensor.array.shape] > 1}
    if not alike:
        return None
    tensors = list(alike.values())
    places = [tensor.location if isinstance(tensor, Parameter) else Location() for tensor in tensors]
    models, layers = [place.root() for place in places], [place.parent or place for place in places]
    facts = dict(
        zip(alike, zip(_numbered(models), _numbered(layers), ages(tensors), strict=True), strict=True)
    )
    try:
        return _packed(facts, [_spread_values(tensor.array) for tensor in tensors])
    except MemoryError:  # a full GPU must not stop a save
        return _packed(facts, [_spread_values(to_host(tensor.array)).copy() for tensor in tensors])


def repacked(samples: Mapping[str, Sample]) -> dict[str, Any] | None:
    """Undo `read_samples`."""
    if not samples:
        return None
    facts = {name: sample[1:] for name, sample in samples.items()}
    return _packed(facts, [sample.values for sample in samples.values()])


def read_samples(state: Any) -> dict[str, Sample]:
    """Return the samples in a state's "weight_samples", by name."""
    if state is None:
        return {}
    match state:
        case {"values": Tensor() | np.ndarray() as packed, "parameters": Mapping() as records} if (
            packed.ndim == 1 and all(map(_is_record, records.values()))
        ):
            values = to_host(array_of(packed)).astype(np.float64)
            return {name: Sample(values[start:stop], *rest) for name, (start, stop, *rest) in records.items()}
    raise ValueError("the state's 'weight_samples' are not as trainref writes them")


def _is_record(record: object) -> bool:
    return isinstance(record, list | tuple) and [type(number) for number in record] == [int] * 5


def ages(tensors: Sequence[Tensor]) -> list[int]:
    """Return each one's place in the order in which they were made. Plain tensors keep the order given."""
    serials = [tensor.serial if isinstance(tensor, Parameter) else -1 for tensor in tensors]
    ranks: list[int] = np.argsort(np.argsort(serials, kind="stable")).tolist()
    return ranks


def _numbered(places: Sequence[Location]) -> list[int]:
    numbers: dict[Location, int] = {}
    return [numbers.setdefault(place, len(numbers)) for place in places]


def _spread_values(array: Array) -> Array:
    stride = array.size // _MOST | 1  # an odd one seldom stays in one column
    return array.reshape(-1)[: stride * _MOST : stride]


def _packed(facts: Mapping[str, Sequence[int]], parts: Sequence[Array]) -> dict[str, Any]:
    if len({type(part) for part in parts}) > 1:
        parts = [to_host(part) for part in parts]
    dtypes = {part.dtype for part in parts}
    dtype = np.float64 if any(each.itemsize > 4 for each in dtypes) else np.float32
    if len(dtypes) > 1:
        parts = [part.astype(dtype, copy=False) for part in parts]
    records, start = {}, 0
    for (name, own), part in zip(facts.items(), parts, strict=True):
        records[name] = [start, start + part.size, *own]
        start += part.size
    values = device_of(parts[0]).xp.concatenate(parts).astype(dtype, copy=False)
    return {"values": Tensor(values), "parameters": records}
