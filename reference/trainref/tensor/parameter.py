"""A tensor that a layer owns and an optimizer trains."""

import itertools

from trainref.device import Array
from trainref.tensor.core import Tensor

_serial_numbers = itertools.count()


class Parameter(Tensor):
    """A trainable tensor.

    `name` is unique in the process, which `apply_decay_param_fun` relies on; no state is matched by it.
    `path` is its place in its model, such as "encoder.fc.weight", which is the same in every process.
    """

    def __init__(self, array: Array, stop_gradient: bool = False) -> None:
        if isinstance(array, Tensor):
            array = array.array.copy()
        super().__init__(array, stop_gradient)
        self.name = f"parameter_{next(_serial_numbers)}"
        self.path = ""

    @property
    def trainable(self) -> bool:
        """Whether it gets gradients and updates: the opposite of `stop_gradient`."""
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable

    def __reduce__(self) -> tuple[object, ...]:
        # A copy keeps its path but gets a name of its own.
        return type(self), (self.array, self.stop_gradient), vars(self)
