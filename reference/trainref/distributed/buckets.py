"""Parameters laid end to end in flat buckets, each cut into one equal chunk for every rank.

A rank's share of a parameter is the part of it that lies in that rank's chunk. A share has one axis more than
its parameter, so that the shape of a gradient alone tells a share from a whole.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from trainref.device import Array, DType, device_of
from trainref.distributed.group import Group
from trainref.tensor import Tensor


class Share(NamedTuple):
    in_parameter: slice  # of its flat elements
    in_chunk: slice
    shape: tuple[int, ...]


class Bucket:
    def __init__(self, parameters: list[Tensor], group: Group) -> None:
        self.parameters = parameters
        self._ranks = group.size
        *self._starts, self._total = itertools.accumulate((each.size for each in parameters), initial=0)
        self._chunk_size = -(-self._total // group.size)
        first = group.rank * self._chunk_size
        self.shares: dict[Tensor, Share] = {}
        for parameter, start in zip(parameters, self._starts, strict=True):
            low, high = (
                min(max(edge - start, 0), parameter.size) for edge in (first, first + self._chunk_size)
            )
            offset = max(start + low - first, 0)
            shape = (1,) * parameter.ndim + (high - low,)
            self.shares[parameter] = Share(slice(low, high), slice(offset, offset + high - low), shape)

    def rows_of(self, wholes: Mapping[Tensor, Array], dtype: DType) -> Array:
        """Return the bucket with a chunk to each row. A parameter that has no array here is zeros."""
        xp = device_of(self.parameters[0].array).xp
        parts = [
            wholes[each].astype(dtype, copy=False).reshape(-1)
            if each in wholes
            else xp.zeros(each.size, dtype)
            for each in self.parameters
        ]
        if padding := self._ranks * self._chunk_size - self._total:
            parts.append(xp.zeros(padding, dtype))
        return xp.concatenate(parts).reshape(self._ranks, self._chunk_size)

    def wholes_in(self, rows: Array) -> Iterator[tuple[Tensor, Array]]:
        """Undo `rows_of`, by views."""
        flat = rows.reshape(-1)
        for parameter, start in zip(self.parameters, self._starts, strict=True):
            yield parameter, flat[start : start + parameter.size].reshape(parameter.array.shape)

    def chunk_of(self, shares: Mapping[Tensor, Array], dtype: DType) -> Array:
        """Return this rank's chunk. A parameter that has no array here is zeros."""
        chunk = device_of(self.parameters[0].array).xp.zeros(self._chunk_size, dtype)
        for parameter, share in self.shares.items():
            if parameter in shares:
                chunk[share.in_chunk] = shares[parameter].reshape(-1)
        return chunk

    def shares_in(self, chunk: Array) -> Iterator[tuple[Tensor, Array]]:
        """Undo `chunk_of`, by views."""
        for parameter, share in self.shares.items():
            yield parameter, chunk[share.in_chunk].reshape(share.shape)


def make_buckets(parameters: Iterable[Tensor], group: Group, most_bytes: float) -> list[Bucket]:
    """Fill buckets in order. Frozen parameters go apart, or the ranks that own them would have less to do."""
    filled: list[list[Tensor]] = []
    unfilled: dict[tuple[object, ...], tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        kind = parameter.dtype, device_of(parameter.array).name, parameter.stop_gradient
        members, size = unfilled.get(kind, ([], 0))
        if not members or size + parameter.array.nbytes > most_bytes:
            members, size = [], 0
            filled.append(members)
        members.append(parameter)
        unfilled[kind] = members, size + parameter.array.nbytes
    return [Bucket(members, group) for members in filled]
