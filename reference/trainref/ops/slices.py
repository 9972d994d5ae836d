"""The gradient of an array from which slices were taken, without an array of zeros for each."""

from __future__ import annotations

import math
from typing import NamedTuple

from trainref.device import Array, xp
from trainref.ops.layout import Key


class Slices(NamedTuple):
    """An array that is zero but for these parts, which do not overlap. They lie within `bounds`."""

    shape: tuple[int, ...]
    parts: list[tuple[Key, Array]]
    bounds: list[tuple[int, int]]

    @classmethod
    def of(cls, part: Array, key: Key, shape: tuple[int, ...]) -> Slices:
        """`key` has no index arrays, and `part` is not empty."""
        given = [each for each in key if each is not None]
        at = given.index(...) if ... in given else len(given)
        others = given[:at], given[at + 1 :]
        by_axis = [*others[0], *[slice(None)] * (len(shape) - sum(map(len, others))), *others[1]]
        bounds = []
        for size, each in zip(shape, by_axis, strict=True):
            taken = range(size)[each] if isinstance(each, slice) else [range(size)[each]]
            bounds.append((min(taken[0], taken[-1]), max(taken[0], taken[-1])))
        return cls(shape, [(key if ... in key else (*key, ...), part)], bounds)

    def merged(self, other: Slices) -> Slices | None:
        """Their sum, if their bounds show that they do not overlap."""
        pairs = list(zip(self.bounds, other.bounds, strict=True))
        if not any(mine[1] < theirs[0] or theirs[1] < mine[0] for mine, theirs in pairs):
            return None
        bounds = [(min(mine[0], theirs[0]), max(mine[1], theirs[1])) for mine, theirs in pairs]
        return Slices(self.shape, self.parts + other.parts, bounds)

    @property
    def is_complete(self) -> bool:
        return bool(sum(part.size for _, part in self.parts) == math.prod(self.shape))

    def joined(self) -> Array:
        first = self.parts[0][1]
        whole = (xp(first).empty if self.is_complete else xp(first).zeros)(self.shape, first.dtype)
        for key, part in self.parts:
            whole[key] = part
        if len(self.parts) > 1:  # the bits of a sum of padded parts, in which -0.0 becomes 0.0
            whole += whole.dtype.type(0)
        return whole


def dense(gradient: Array | Slices) -> Array:
    return gradient.joined() if type(gradient) is Slices else gradient


def summed(first: Array | Slices, second: Array | Slices) -> Array | Slices:
    if type(first) is type(second) is Slices and (merged := first.merged(second)) is not None:
        return merged
    return dense(first) + dense(second)
