"""Finds weights that are no longer finite, so that they never take the place of a good snapshot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from trainref.device import Array, device_of, is_gpu_array, to_host
from trainref.device.dtypes import is_floating
from trainref.serialization.streams import blocks_of
from trainref.serialization.values import is_array
from trainref.tensor import Tensor
from trainref.training.reporter import as_number
from trainref.training.updater import StandardUpdater

Place = tuple[Any, ...]  # the keys that lead to a tensor in a snapshot


class Counts(NamedTuple):
    nan: int = 0
    plus_infinity: int = 0
    minus_infinity: int = 0

    @classmethod
    def read(cls, counts: Array | None) -> Counts:
        return cls() if counts is None else cls(*to_host(counts).tolist())


class DivergenceCheck:
    """Masks and forbidden transitions are infinite on purpose, so a tensor may keep what the run began with.

    Beyond that, only a tensor that is not trained may take -inf. One that is trained may never hold NaN.
    """

    def __init__(self, updater: StandardUpdater) -> None:
        self._updater = updater
        self._keys = [*self._weights(), *(f"{name}_optimizer" for name in updater.optimizers)]
        self._trained = {place for place, tensor in _tensors(self._weights()) if not tensor.stop_gradient}
        self._at_start: dict[Place, Array | None] = {}

    def allow_present(self, resumed: Mapping[str, Any]) -> None:
        """Take the live weights, and the optimizer state that was resumed, as the run's beginning."""
        state = {key: resumed.get(key) for key in self._keys} | self._weights()
        self._at_start = {place: _count_in_place(each) for place, each in _tensors(state)}

    def nan_weights(self, state: Mapping[str, Any]) -> str:
        """What makes a stored snapshot useless to go on from, or an empty string."""
        for place, tensor in _tensors({key: state.get(key) for key in self._keys}):
            if place in self._trained and _count(tensor).nan:
                return f"{_name(place)} holds NaN"
        return ""

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise FloatingPointError if the snapshot's state has diverged, on any rank."""
        for rank, part in enumerate([state, *state.get("ranks", [])]):
            for place, tensor in _tensors({key: part.get(key) for key in self._keys}):
                if self._has_diverged(place, counts := _count(tensor)):
                    of_rank = f" of rank {rank}" if rank else ""
                    raise FloatingPointError(
                        f"training has diverged: after step {state['iteration']}, {_name(place)}{of_rank} "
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

    def _has_diverged(self, place: Place, found: Counts) -> bool:
        if not any(found):
            return False
        allowed = Counts.read(self._at_start.get(place))
        if place in self._trained:
            allowed = allowed._replace(nan=0)
        else:
            allowed = allowed._replace(minus_infinity=found.minus_infinity)
        return any(count > most for count, most in zip(found, allowed, strict=True))


def _tensors(value: object, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, (*place, key))
    elif isinstance(value, Tensor) or is_array(value):
        yield place, value


def _count(tensor: Any) -> Counts:
    return Counts.read(_count_in_place(tensor))


def _count_in_place(tensor: Any) -> Array | None:
    """The counts on the tensor's own device, so that the host does not wait. None stands for zeros."""
    array: Array = tensor.array if isinstance(tensor, Tensor) else tensor
    if not (is_floating(array.dtype) or array.dtype.kind == "c"):
        return None
    xp = device_of(array).xp
    # Small blocks spare the CPU a large temporary.
    if not is_gpu_array(array) and all(xp.isfinite(block).all() for block in blocks_of(array)):
        return None
    return xp.stack([xp.isnan(array).sum(), (array == math.inf).sum(), (array == -math.inf).sum()])


def _name(place: Place) -> str:
    owner, _, kind = place[0].rpartition("_")
    return f"{'.'.join(map(str, place[1:]))} of {'model' if kind == 'params' else 'optimizer'} {owner!r}"
