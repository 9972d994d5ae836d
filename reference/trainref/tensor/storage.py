"""Paddle's low-level handle on a tensor's memory: `tensor.value().get_tensor()`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainref.device import Place, device_at
from trainref.tensor import creation

if TYPE_CHECKING:
    from trainref.tensor.core import Tensor


class ArraySlot:
    """A place for one array: a tensor's, or else its own, which starts empty and takes any shape."""

    def __init__(self, tensor: Tensor | None = None) -> None:
        self.tensor = tensor
        self._is_fixed = tensor is not None

    def set(self, array: Tensor | NDArray[Any], place: Place | str | None = None) -> None:
        """Store a copy of `array`. A tensor's slot keeps that tensor's shape, dtype and place."""
        device_at(place)
        if self._is_fixed and self.tensor is not None:
            self.tensor.set_value(array)
        else:
            self.tensor = creation.to_tensor(array, place=place)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.tensor is None:
            raise ValueError("the slot is empty; call set() first")
        return np.asarray(self.tensor, dtype, copy=copy)
