"""Which part of each parameter an optimizer updates. By default that is all of it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from trainref.device import Array
from trainref.nn.clip import ClipGradByGlobalNorm
from trainref.tensor import Tensor

# The optimizer's state for one parameter. It is empty until that parameter's first update.
Slots: TypeAlias = dict[str, Any]
# The slot of a half-precision parameter's float32 copy.
MASTER = "master_weight"
# Parameters with their gradients.
Pairs: TypeAlias = Sequence[tuple[Tensor, Tensor]]


class LocalShard(Tensor):
    """Stands in a state for a whole slot, of which this rank has `values`: the flat elements from `start` on.

    `array` has only the whole slot's shape and dtype, and takes no memory. It is NaN, so that it cannot be
    mistaken for the values silently.
    """

    __slots__ = ("start", "values")

    def __init__(self, shape: Sequence[int], start: int, values: Array) -> None:
        super().__init__(np.broadcast_to(np.full((), np.nan, values.dtype), tuple(shape)))
        self.start, self.values = start, values

    def __deepcopy__(self, memo: dict[int, Any]) -> "LocalShard":
        return LocalShard(self.shape, self.start, self.values.copy())


class Sharding:
    def __init__(self, is_sharded: bool = False) -> None:
        self.is_sharded = is_sharded

    def local_shard(self, parameter: Tensor, full: Array) -> Array:
        """Return a view of this rank's part of an array that has the parameter's shape."""
        return full

    def local_span(self, parameter: Tensor) -> slice:
        """Return which of the parameter's flat elements are this rank's."""
        return slice(0, parameter.size)

    def before_step(self) -> None:
        """Reduce each gradient to this rank's part."""

    def clipped(self, clip: Any, pairs: Pairs) -> Pairs:
        """Clip this rank's gradients as `clip` would clip the full ones."""
        clipped: Pairs = clip._clipped(pairs) if type(clip) is ClipGradByGlobalNorm else clip(pairs)
        return clipped

    def after_step(self, changed: Collection[Tensor]) -> None:
        """Fetch the other ranks' parts of these parameters."""

    def full_slots(self, slots: Mapping[Tensor, Slots], names: Sequence[str]) -> Mapping[Tensor, Slots]:
        """Return the slots, with full tensors in place of the shards under these names."""
        return slots
