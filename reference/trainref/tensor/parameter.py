"""A tensor that a layer owns and an optimizer trains."""

import itertools
from dataclasses import dataclass
from typing import Any

from trainref.tensor.core import Operand, Tensor
from trainref.tensor.creation import to_tensor

_serial_numbers = itertools.count()


@dataclass(eq=False)
class Location:
    """Where a parameter or layer was first put in its model. It keeps no layer alive."""

    name: str = ""
    parent: "Location | None" = None

    def attach(self, parent: "Location", name: str) -> None:
        """Make `parent` the parent, unless this has one already or is an ancestor of it."""
        if self.parent is None and self not in parent._lineage():
            self.parent, self.name = parent, name

    def path(self) -> list[str]:
        """Return the attribute names that lead here from the outermost layer."""
        return [location.name for location in reversed(self._lineage()) if location.parent]

    def root(self) -> "Location":
        """Return the outermost layer's location."""
        location = self
        while location.parent is not None:
            location = location.parent
        return location

    def _lineage(self) -> list["Location"]:
        return [self, *self.parent._lineage()] if self.parent else [self]


class Parameter(Tensor):
    """A trainable tensor that starts as a copy of `data`.

    `name` is unique in the process, which `apply_decay_param_fun` relies on; no state is matched by it.
    Optimizer state is matched by `location`, which is the same in every process.
    """

    loaded_from = ""
    """The name of the tensor that was last loaded into it, by which Paddle keys an optimizer's state."""

    def __init__(self, data: Any, stop_gradient: bool = False) -> None:
        super().__init__(to_tensor(data, stop_gradient=stop_gradient).array, stop_gradient)
        self.serial = next(_serial_numbers)
        self.name = f"parameter_{self.serial}"
        self.location = Location()

    @property
    def trainable(self) -> bool:
        """Whether it gets gradients and updates: the opposite of `stop_gradient`."""
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable

    def __reduce__(self) -> tuple[object, ...]:
        # A copy keeps its location, but gets a name of its own.
        state = {name: value for name, value in vars(self).items() if name != "serial"}
        return type(self), (self.detach(), self.stop_gradient), state

    def __iadd__(self, other: Operand) -> Tensor:
        self._refuse_update("+", other)
        return self + other

    def __isub__(self, other: Operand) -> Tensor:
        self._refuse_update("-", other)
        return self - other

    def _refuse_update(self, sign: str, other: object) -> None:
        """A hand-written step such as `p -= rate * p.grad` would train nothing."""
        is_step = isinstance(other, Tensor) and other.stop_gradient and other.shape == self.shape
        if is_step and self.grad is not None:
            raise TypeError(
                f"p {sign}= x would make a new tensor and leave the parameter as it is; write "
                f"p.set_value(p {sign} x) to change it, or y = p {sign} x for a new tensor"
            )
