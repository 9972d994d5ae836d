"""A few values of each weight, saved in an optimizer's state so that a load can match moments to weights.

Names cannot tell two models of one class apart, but their weights can. The state's "weight_samples" is
{"values": one flat tensor, "parameters": {name: [start, stop, model, layer, creation rank]} as JSON}; one
string is saved much faster than its parts. A parameter with a unique shape is left out.
"""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainref.device import Array, device_of, to_host
from trainref.device.base import HostArray
from trainref.nn.state import array_of
from trainref.tensor import Parameter, Tensor
from trainref.tensor.parameter import Location

_MAX_VALUES = 8


class Fingerprint(NamedTuple):
    values: HostArray
    model: int
    """Equal for the parameters of one model."""
    layer: int
    creation_rank: int
    """Its place in the order in which the optimizer's parameters were made."""


class Fingerprinter:
    """Works out once which values to take, because a state may be saved at every step."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        counts = Counter(tensor.array.shape for tensor in parameters.values())
        alike = {name: tensor for name, tensor in parameters.items() if counts[tensor.array.shape] > 1}
        tensors = list(alike.values())
        places = [tensor.location if isinstance(tensor, Parameter) else Location() for tensor in tensors]
        models, layers = [place.root() for place in places], [place.parent or place for place in places]
        facts = zip(_numbered(models), _numbered(layers), creation_ranks(tensors), strict=True)
        self._slices = [(tensor, _strided(tensor.size)) for tensor in tensors]
        sizes = [len(range(tensor.size)[part]) for tensor, part in self._slices]
        self._records = _records(dict(zip(alike, facts, strict=True)), sizes)

    def state(self) -> dict[str, Any] | None:
        """Return the "weight_samples", or None if all shapes differ. The host never waits for a GPU."""
        if not self._slices:
            return None
        try:
            values = _joined([tensor.array.reshape(-1)[part] for tensor, part in self._slices])
        except MemoryError:  # a full GPU must not stop a save
            values = _joined([to_host(each.array).flat[part] for each, part in self._slices])
        return {"values": values, "parameters": self._records}


def repacked(fingerprints: Mapping[str, Fingerprint]) -> dict[str, Any] | None:
    """Undo `read_fingerprints`."""
    if not fingerprints:
        return None
    parts = [fingerprint.values for fingerprint in fingerprints.values()]
    records = _records({name: each[1:] for name, each in fingerprints.items()}, [part.size for part in parts])
    return {"values": _joined(parts), "parameters": records}


def read_fingerprints(state: Any) -> dict[str, Fingerprint]:
    """Return the fingerprints in a state's "weight_samples", by name."""
    if state is None:
        return {}
    match state:
        case {"values": Tensor() | np.ndarray() as packed, "parameters": str() as text} if packed.ndim == 1:
            records = None
            with contextlib.suppress(ValueError, RecursionError):
                records = json.loads(text)
            if isinstance(records, dict) and all(map(_is_record, records.values())):
                values = to_host(array_of(packed)).astype(np.float64)
                return {name: Fingerprint(values[a:b], *rest) for name, (a, b, *rest) in records.items()}
    raise ValueError("the state's 'weight_samples' are not as trainref writes them")


def _is_record(record: object) -> bool:
    return isinstance(record, list) and [type(number) for number in record] == [int] * 5


def creation_ranks(tensors: Sequence[Tensor]) -> list[int]:
    """Return each one's place in the order in which they were made. Plain tensors keep the order given."""
    serials = [tensor.serial if isinstance(tensor, Parameter) else -1 for tensor in tensors]
    ranks: list[int] = np.argsort(np.argsort(serials, kind="stable")).tolist()
    return ranks


def _numbered(places: Sequence[Location]) -> list[int]:
    numbers: dict[Location, int] = {}
    return [numbers.setdefault(place, len(numbers)) for place in places]


def _strided(size: int) -> slice:
    stride = size // _MAX_VALUES | 1  # an odd one seldom stays in one column
    return slice(0, stride * _MAX_VALUES, stride)


def _records(facts: Mapping[str, Sequence[int]], sizes: Sequence[int]) -> str:
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return json.dumps({name: [*span, *own] for (name, own), span in zip(facts.items(), spans, strict=True)})


def _joined(parts: Sequence[Array]) -> Tensor:
    if len({type(part) for part in parts}) > 1:
        parts = [to_host(part) for part in parts]
    dtypes = {part.dtype for part in parts}
    dtype = np.float64 if any(each.itemsize > 4 for each in dtypes) else np.float32
    if len(dtypes) > 1:
        parts = [part.astype(dtype, copy=False) for part in parts]
    return Tensor(device_of(parts[0]).xp.concatenate(parts).astype(dtype, copy=False))
