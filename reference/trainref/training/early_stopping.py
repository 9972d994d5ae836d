"""The extension that ends training when a reported value stops improving."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from trainref import arguments
from trainref.distributed.environment import current_group
from trainref.training.extension import Extension
from trainref.training.reporter import as_number, numbers_in
from trainref.training.trainer import Trainer

logger = logging.getLogger(__name__)


class EarlyStopping(Extension):
    """Ends the run after `patience` checks in a row, and at least one, at which `monitor` has not improved.

    mode: "min" or "max". "auto" is "max" if the name contains "acc", as in Paddle.
    min_delta: a value improves only if it beats the best by more than this. NaN never does.
    baseline: the value to beat until there is a better one.

    The step's other extensions still run, and the step is saved. On several ranks the value is the mean of
    those that report it. `best_value`, `best_iteration` and `wait`, the checks since then, are for reading.
    """

    trigger = (1, "epoch")
    name = "early_stopping"
    _leaves_updater_alone = True
    _fires_on_all_ranks = True

    def __init__(
        self,
        monitor: str = "eval/loss",
        mode: str = "auto",
        patience: int = 0,
        *,
        min_delta: float = 0.0,
        baseline: float | None = None,
    ) -> None:
        arguments.check_name("monitor", monitor)
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode must be 'auto', 'min' or 'max', found {mode!r}")
        self.monitor = monitor
        self.mode = mode if mode != "auto" else "max" if "acc" in monitor else "min"
        self.patience = arguments.integer("patience", patience, 0)
        self.min_delta = arguments.number("min_delta", min_delta)
        self.baseline = None if baseline is None else arguments.number("baseline", baseline, -math.inf)
        self._reset()

    def _reset(self) -> None:
        self.best_value: float | None = None
        self.best_iteration: int | None = None
        self.wait = 0

    @property
    def stopped(self) -> bool:
        """Whether the patience has run out. A restart with more patience trains on."""
        return self.wait >= max(self.patience, 1)

    def initialize(self, trainer: Trainer) -> None:
        self._reset()

    def __call__(self, trainer: Trainer) -> None:
        value = self._value(trainer)
        if self._improves(value):
            self.best_value, self.best_iteration, self.wait = value, trainer.updater.state.iteration, 0
        else:
            self.wait += 1

    def _ends_run(self, trainer: Trainer) -> bool:
        if self.stopped and current_group().rank == 0:
            best = f"{self.best_value} at iteration {self.best_iteration}"
            logger.warning(
                "Stopped early at iteration %d: %s has not improved for %d checks. The best was %s",
                *(trainer.updater.state.iteration, self.monitor, self.wait),
                best if self.best_value is not None else f"the baseline, {self.baseline}",
            )
        return self.stopped

    def _value(self, trainer: Trainer) -> float:
        own = as_number(trainer.observation.get(self.monitor))
        by_rank = current_group().all_gather_object("an early stopping check", own)
        values = [float(value) for value in by_rank if value is not None]
        if not values:
            raise ValueError(
                f"EarlyStopping monitors {self.monitor!r}, but iteration {trainer.updater.state.iteration} "
                f"has reported only the numbers {sorted(numbers_in(trainer.observation))}. Check the name. "
                "If an extension reports it, that one needs the same trigger and a higher priority."
            )
        # The mean of equal values could differ in its last bit from one number of ranks to another.
        return values[0] if len(set(values)) == 1 else sum(values) / len(values)

    def _improves(self, value: float) -> bool:
        sign = 1 if self.mode == "min" else -1
        to_beat = [sign * each for each in (self.best_value, self.baseline) if each is not None]
        return sign * value + self.min_delta < min(to_beat, default=math.inf)

    def state_dict(self) -> dict[str, Any]:
        names = ("monitor", "mode", "best_value", "best_iteration", "wait")
        return {name: getattr(self, name) for name in names}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        if (state["mode"], state["monitor"]) != (self.mode, self.monitor):
            logger.warning(
                "Early stopping starts afresh: the snapshot watched the %s of %r, and this run the %s of %r",
                *(state["mode"], state["monitor"], self.mode, self.monitor),
            )
            self._reset()
            return
        self.best_value, self.best_iteration = state["best_value"], state["best_iteration"]
        self.wait = state["wait"]
