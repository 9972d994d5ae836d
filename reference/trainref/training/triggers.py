"""A trigger takes the trainer and says whether something is due.

Any callable will do. One that has `state_dict` and `set_state_dict` is kept in snapshots.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from trainref.arguments import integer, positive_number
from trainref.training.updater import StandardUpdater

_Trainer = TypeVar("_Trainer")


class TrainerProgress(Protocol):
    """What the built-in triggers read from a trainer."""

    updater: StandardUpdater

    @property
    def elapsed_time(self) -> float: ...


def _checked_unit(unit: str) -> str:
    if unit not in ("iteration", "epoch"):
        raise ValueError(f"a trigger's unit must be 'iteration' or 'epoch', found {unit!r}")
    return unit


class IntervalTrigger:
    """Fires when the count of iterations or epochs becomes period, 2 * period, ...

    It keeps no state of its own, so extensions may share one, and a restart may change its period.
    """

    def __init__(self, period: int, unit: str) -> None:
        self.period = integer("a trigger's period", period)
        self.unit = _checked_unit(unit)

    def __call__(self, trainer: TrainerProgress) -> bool:
        updater = trainer.updater
        if self.unit == "iteration":
            return updater.state.iteration % self.period == 0
        return updater.is_new_epoch and updater.state.epoch % self.period == 0


class LimitTrigger:
    """Fires once `limit` iterations or epochs are done."""

    def __init__(self, limit: int, unit: str) -> None:
        self.limit = integer("a trigger's limit", limit)
        self.unit = _checked_unit(unit)

    def __call__(self, trainer: TrainerProgress) -> bool:
        state = trainer.updater.state
        return (state.iteration if self.unit == "iteration" else state.epoch) >= self.limit


class TimeTrigger:
    """Fires after `period` seconds of training since it last fired. Time between runs does not count."""

    def __init__(self, period: float) -> None:
        self.period = positive_number("a trigger's period", period)
        self._fired_at = 0.0

    def __call__(self, trainer: TrainerProgress) -> bool:
        now = trainer.elapsed_time
        if now - self._fired_at < self.period:
            return False
        self._fired_at = now
        return True

    def state_dict(self) -> dict[str, float]:
        return {"fired_at": self._fired_at}

    def set_state_dict(self, state: dict[str, float]) -> None:
        self._fired_at = state["fired_at"]


def as_trigger(
    spec: Callable[[_Trainer], bool] | tuple[int, str],
    from_pair: Callable[[int, str], Callable[[_Trainer], bool]],
) -> Callable[[_Trainer], bool]:
    """`spec` itself if it is callable, or `from_pair(count, unit)`."""
    if callable(spec) and not isinstance(spec, type):
        return spec
    if isinstance(spec, tuple | list) and len(spec) == 2:
        return from_pair(*spec)
    raise TypeError(f"a trigger must be a pair such as (10, 'iteration') or a callable, found {spec!r}")
