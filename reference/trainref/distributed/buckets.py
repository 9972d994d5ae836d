"""Parameters concatenated in flat buckets, each divided into one equal chunk per rank.

A rank's shard of a parameter is the part that lies in that rank's chunk. A shard has one axis more than its
parameter, so a gradient's shape shows whether it is a shard or the full gradient.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from trainref.device import Array, DType, device_of
from trainref.distributed.group import ProcessGroup
from trainref.tensor import Tensor


class Shard(NamedTuple):
    in_parameter: slice  # of its flat elements
    in_chunk: slice
    shape: tuple[int, ...]


class Bucket:
    def __init__(self, parameters: list[Tensor], group: ProcessGroup) -> None:
        self.parameters = parameters
        self._ranks = group.size
        *self._starts, self._total = itertools.accumulate((each.size for each in parameters), initial=0)
        self._chunk_size = -(-self._total // group.size)
        first = group.rank * self._chunk_size
        self.shards: dict[Tensor, Shard] = {}
        for parameter, start in zip(parameters, self._starts, strict=True):
            low, high = (
                min(max(edge - start, 0), parameter.size) for edge in (first, first + self._chunk_size)
            )
            offset = max(start + low - first, 0)
            shape = (1,) * parameter.ndim + (high - low,)
            self.shards[parameter] = Shard(slice(low, high), slice(offset, offset + high - low), shape)

    def rows_of(self, full: Mapping[Tensor, Array], dtype: DType) -> Array:
        """Return the bucket with a chunk to each row. A parameter that has no array here is zeros."""
        xp = device_of(self.parameters[0].array).xp
        parts = [
            full[each].astype(dtype, copy=False).reshape(-1) if each in full else xp.zeros(each.size, dtype)
            for each in self.parameters
        ]
        if padding := self._ranks * self._chunk_size - self._total:
            parts.append(xp.zeros(padding, dtype))
        return xp.concatenate(parts).reshape(self._ranks, self._chunk_size)

    def unflatten(self, rows: Array) -> Iterator[tuple[Tensor, Array]]:
        """Undo `rows_of`, by views."""
        flat = rows.reshape(-1)
        for parameter, start in zip(self.parameters, self._starts, strict=True):
            yield parameter, flat[start : start + parameter.size].reshape(parameter.array.shape)

    def chunk_of(self, shards: Mapping[Tensor, Array], dtype: DType) -> Array:
        """Return this rank's chunk. A parameter that has no array here is zeros."""
        chunk = device_of(self.parameters[0].array).xp.zeros(self._chunk_size, dtype)
        for parameter, shard in self.shards.items():
            if parameter in shards:
                chunk[shard.in_chunk] = shards[parameter].reshape(-1)
        return chunk

    def shards_in(self, chunk: Array) -> Iterator[tuple[Tensor, Array]]:
        """Undo `chunk_of`, by views."""
        for parameter, shard in self.shards.items():
            yield parameter, chunk[shard.in_chunk].reshape(shard.shape)


def make_buckets(parameters: Iterable[Tensor], group: ProcessGroup, max_bytes: float) -> list[Bucket]:
    """Fill buckets in order. Frozen parameters get their own, so that all ranks have equal work."""
    filled: list[list[Tensor]] = []
    unfilled: dict[tuple[object, ...], tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        kind = parameter.dtype, device_of(parameter.array).name, parameter.stop_gradient
        members, size = unfilled.get(kind, ([], 0))
        if not members or size + parameter.array.nbytes > max_bytes:
            members, size = [], 0
            filled.append(members)
        members.append(parameter)
        unfilled[kind] = members, size + parameter.array.nbytes
    return [Bucket(members, group) for members in filled]
