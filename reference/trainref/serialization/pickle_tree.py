"""Turn what a pickle built into the caller's state, within limits on its depth and its size."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from trainref.device import current_device
from trainref.device.base import HostArray
from trainref.serialization.errors import DamagedFileError
from trainref.serialization.pickle_calls import CopyBudget, Payload, StoredArray, StoredTensor
from trainref.serialization.pickle_machine import too_deep
from trainref.serialization.values import DICT_TYPES, MAX_DEPTH, PLAIN_TYPES, SEQUENCE_TYPES
from trainref.tensor import Tensor

_SPARE_VALUES = 2**20


def filled(stored: StoredArray) -> HostArray:
    if stored.array is None:
        raise DamagedFileError("it is damaged: an array has no data")
    return stored.array


class TreeWalk(ABC):
    """Rebuilds containers, and passes everything else but plain values to `leaf`."""

    def __init__(self, file_size: int) -> None:
        # Every value takes a byte of the file, unless it is in a container that the file repeats.
        self._values_left = file_size + _SPARE_VALUES
        self._done: dict[tuple[int, int], tuple[object, int]] = {}  # a repeat is counted, not walked again

    @abstractmethod
    def leaf(self, value: Any) -> object: ...

    def is_leaf(self, container: Any) -> bool:
        return False

    def rebuild(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in PLAIN_TYPES:
            return value
        if (kind not in DICT_TYPES and kind not in SEQUENCE_TYPES) or self.is_leaf(value):
            return self.leaf(value)
        if depth >= MAX_DEPTH:
            raise too_deep()
        if (id(value), depth) in self._done:
            rebuilt, value_count = self._done[id(value), depth]
            self._count(value_count)
            return rebuilt
        left_before = self._values_left
        self._count(len(value))
        if kind in DICT_TYPES:
            rebuilt = kind({key: self.rebuild(item, depth + 1) for key, item in value.items()})
        else:
            rebuilt = kind([self.rebuild(item, depth + 1) for item in value])
        self._done[id(value), depth] = rebuilt, left_before - self._values_left
        return rebuilt

    def _count(self, value_count: int) -> None:
        self._values_left -= value_count
        if self._values_left < 0:
            raise DamagedFileError("it repeats its own containers until they hold far more than it does")


class StateBuilder(TreeWalk):
    """Replaces each stand-in by its tensor, array or bytes. What was tied in the file is tied again."""

    def __init__(self, file_size: int, budget: CopyBudget, *, return_numpy: bool) -> None:
        super().__init__(file_size)
        self._budget = budget
        self._return_numpy = return_numpy
        self._tensors: dict[tuple[str, StoredArray], Tensor] = {}

    def leaf(self, value: Any) -> object:
        if type(value) is StoredTensor:
            return filled(value.stored) if self._return_numpy else self._tensor(value.name, value.stored)
        if type(value) is StoredArray:
            return filled(value)
        if type(value) is Payload:
            self._budget.spend(len(value.buffer))
            return value.buffer.tobytes()
        if isinstance(value, np.generic):
            return value
        raise DamagedFileError("it holds a function or a dtype, expected only tensors and plain values")

    def _tensor(self, name: str, stored: StoredArray) -> Tensor:
        if (name, stored) not in self._tensors:
            tensor = self._tensors[name, stored] = Tensor(current_device().upload(filled(stored)))
            if name:
                tensor.name = name
        return self._tensors[name, stored]
