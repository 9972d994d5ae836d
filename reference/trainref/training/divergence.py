"""Detects weights that are no longer finite, so that they never replace a good snapshot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from trainref.device import Array, device_of, is_gpu_array, to_host
from trainref.device.dtypes import is_floating
from trainref.optimizer.sharding import LocalShard
from trainref.serialization.streams import blocks_of
from trainref.serialization.values import is_array
from trainref.tensor import Tensor
from trainref.tensor.core import tick
from trainref.training.reporter import as_number
from trainref.training.updater import StandardUpdater

KeyPath = tuple[Any, ...]  # the keys that lead to a tensor in a snapshot


class NonFiniteCounts(NamedTuple):
    nan: int = 0
    plus_infinity: int = 0
    minus_infinity: int = 0

    @classmethod
    def read(cls, counts: Array | None) -> NonFiniteCounts:
        return cls() if counts is None else cls(*to_host(counts).tolist())


Counts = dict[KeyPath, NonFiniteCounts]


class DivergenceCheck:
    """Masks and the like are infinite on purpose, so a tensor may keep the infinities that it began with.

    Beyond those, only a tensor that is not trained may gain -inf. One that is trained may never hold NaN.
    """

    def __init__(self, updater: StandardUpdater) -> None:
        self._updater = updater
        self._keys = [*self._weights(), *(f"{name}_optimizer" for name in updater.optimizers)]
        self._trained = {path for path, tensor in _tensors(self._weights()) if not tensor.stop_gradient}
        self._at_start: dict[KeyPath, Array | None] = {}
        self._finite_at: int | None = None

    def trust_resumed(self) -> None:
        """The state just loaded is known to be finite, which spares `record_start` a pass over it."""
        self._finite_at = tick()

    def record_start(self, resumed: Mapping[str, Any]) -> None:
        """Count the non-finite values in the live weights and in the resumed optimizer state."""
        if self._finite_at is None:
            tensors = dict(_tensors({key: resumed.get(key) for key in self._keys} | self._weights()))
        else:
            tensors = {
                path: each for path, each in _tensors(self._weights()) if each.last_write[0] > self._finite_at
            }
        self._at_start = {path: _count_on_device(each) for path, each in tensors.items()}

    def nan_weights(self, state: Mapping[str, Any]) -> str:
        """Say which weight of a stored snapshot holds NaN, or return an empty string."""
        for path, tensor in _tensors({key: state.get(key) for key in self._keys}):
            if path in self._trained and _count(tensor).nan:
                return f"{_name(path)} holds NaN"
        return ""

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise FloatingPointError if the snapshot's state has diverged."""
        self.check_counts(
            state["iteration"], self.count(dict(_tensors({key: state.get(key) for key in self._keys})))
        )

    def count(self, tensors: Mapping[KeyPath, Any]) -> Counts:
        """Return the counts of those weights and moments, or parts of them, that are not all finite."""
        checked = ((path, tensor) for path, tensor in tensors.items() if path[0] in self._keys)
        return {path: counts for path, tensor in checked if any(counts := _count(tensor))}

    def check_counts(self, iteration: int, found: Counts, rank: int = 0) -> None:
        for path, counts in found.items():
            if self._has_diverged(path, counts):
                of_rank = f" of rank {rank}" if rank else ""
                raise FloatingPointError(
                    f"training has diverged: after step {iteration}, {_name(path)}{of_rank} "
                    f"holds {sum(counts)} values that are NaN or infinite. This state is not saved, and "
                    "earlier snapshots are kept."
                )

    def check_after_bad_loss(self, loss: object) -> None:
        """Fail at the step itself, not at the next save. A loss on a GPU is not read: the host would wait."""
        array = loss.array if isinstance(loss, Tensor) else loss
        if not is_gpu_array(array) and not math.isfinite(as_number(array) or 0):
            self.check({"iteration": self._updater.state.iteration, **self._weights()})

    def _weights(self) -> dict[str, Any]:
        return {f"{name}_params": model.state_dict() for name, model in self._updater.models.items()}

    def _has_diverged(self, path: KeyPath, found: NonFiniteCounts) -> bool:
        allowed = NonFiniteCounts.read(self._at_start.get(path))
        if path in self._trained:
            allowed = allowed._replace(nan=0)
        else:
            allowed = allowed._replace(minus_infinity=found.minus_infinity)
        return any(count > limit for count, limit in zip(found, allowed, strict=True))


def _tensors(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, (*path, key))
    elif isinstance(value, Tensor) or is_array(value):
        yield path, value


def _count(tensor: Any) -> NonFiniteCounts:
    return NonFiniteCounts.read(_count_on_device(tensor))


def _count_on_device(tensor: Any) -> Array | None:
    """Return the counts on the tensor's device, so that the host does not wait. None means all zero."""
    if isinstance(tensor, LocalShard):
        tensor = tensor.values
    array: Array = tensor.array if isinstance(tensor, Tensor) else tensor
    if not (is_floating(array.dtype) or array.dtype.kind == "c"):
        return None
    xp = device_of(array).xp
    # Small blocks spare the CPU a large temporary.
    if not is_gpu_array(array) and all(xp.isfinite(block).all() for block in blocks_of(array)):
        return None
    return xp.stack([xp.isnan(array).sum(), (array == math.inf).sum(), (array == -math.inf).sum()])


def _name(path: KeyPath) -> str:
    owner, _, kind = path[0].rpartition("_")
    return f"{'.'.join(map(str, path[1:]))} of {'model' if kind == 'params' else 'optimizer'} {owner!r}"
