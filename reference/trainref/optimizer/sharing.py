"""Which part of each parameter an optimizer updates. Here it is all of it; sharding overrides that."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from trainref.device import Array
from trainref.tensor import Tensor

# What the optimizer remembers of one parameter. It is empty until that parameter's first update.
Slots: TypeAlias = dict[str, Any]
# The slot of a half-precision parameter's float32 copy.
MASTER = "master_weight"
# Parameters with their gradients.
Pairs: TypeAlias = Sequence[tuple[Tensor, Tensor]]


class Sharing:
    def __init__(self, is_sharded: bool = False) -> None:
        self.is_sharded = is_sharded

    def own_part(self, parameter: Tensor, whole: Array) -> Array:
        """Return a view of the part that is ours, of an array in the parameter's shape."""
        return whole

    def before_step(self) -> None:
        """Make each gradient that of our part."""

    def clipped(self, clip: Any, pairs: Pairs) -> Pairs:
        """Clip our gradients as `clip` would the whole ones."""
        clipped: Pairs = clip(pairs)
        return clipped

    def after_step(self, changed: Collection[Tensor]) -> None:
        """Bring the other parts of these parameters up to date."""

    def whole_slots(self, slots: Mapping[Tensor, Slots], names: Sequence[str]) -> Mapping[Tensor, Slots]:
        """Return the slots with whole tensors under these names, where they have them."""
        return slots
