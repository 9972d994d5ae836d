"""Learning-rate schedules. Give one to an optimizer as its rate, and call its `step()` to move on.

An "epoch" here is one call of `step()`. A schedule's state travels in its optimizer's.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainref.arguments import check_type, integer, number, positive_number
from trainref.tensor import capturing

__all__ = [
    "CosineAnnealingDecay",
    "ExponentialDecay",
    "LRScheduler",
    "LambdaDecay",
    "LinearWarmup",
    "MultiStepDecay",
    "NoamDecay",
    "StepDecay",
]


class LRScheduler:
    """The base of all schedules. A subclass computes `get_lr()` from `base_lr` and `last_epoch`."""

    def __init__(self, learning_rate: float = 0.1, last_epoch: int = -1) -> None:
        self.base_lr = number("learning_rate", learning_rate)
        self.last_lr = self.base_lr
        self.last_epoch = integer("last_epoch", last_epoch, low=-1)
        self.step()

    def __call__(self) -> float:
        """Return the current rate."""
        return self.last_lr

    def get_lr(self) -> float:
        """Compute the rate for `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_lr()")

    def step(self, epoch: int | None = None) -> None:
        """Move to the next epoch, or to the given one."""
        if capturing.defer(LRScheduler.step, self, epoch, changes=_POSITION):
            return
        self.last_epoch = self.last_epoch + 1 if epoch is None else integer("epoch", epoch, low=0)
        self.last_lr = float(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """Return the position, in Paddle's form. A subclass with more state extends this and the load."""
        return {"last_epoch": self.last_epoch, "last_lr": self.last_lr}

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raise what `set_state_dict` would raise, and change nothing."""
        check_type("a schedule's state", state_dict, Mapping)
        expected = list(self.state_dict())
        if set(state_dict) != set(expected):
            name = type(self).__name__
            raise ValueError(f"the schedule's state has the keys {list(state_dict)}; {name} has {expected}")
        integer("the state's last_epoch", state_dict["last_epoch"], low=0)
        number("the state's last_lr", state_dict["last_lr"], low=-math.inf)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position."""
        self.check_state_dict(state_dict)
        self.last_epoch = int(state_dict["last_epoch"])
        self.last_lr = float(state_dict["last_lr"])


_POSITION = ((LRScheduler, "last_epoch"), (LRScheduler, "last_lr"))


class StepDecay(LRScheduler):
    """Multiply the rate by `gamma` every `step_size` epochs."""

    def __init__(
        self, learning_rate: float, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = integer("step_size", step_size)
        self.gamma = positive_number("gamma", gamma)
        super().__init__(learning_rate, last_epoch)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** (self.last_epoch // self.step_size)


class MultiStepDecay(LRScheduler):
    """Multiply the rate by `gamma` at each milestone."""

    def __init__(
        self, learning_rate: float, milestones: Sequence[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = [integer("a milestone", milestone, low=0) for milestone in milestones]
        if any(earlier >= later for earlier, later in itertools.pairwise(self.milestones)):
            raise ValueError(f"milestones must increase, found {self.milestones}")
        self.gamma = positive_number("gamma", gamma)
        super().__init__(learning_rate, last_epoch)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** bisect.bisect_right(self.milestones, self.last_epoch)


class ExponentialDecay(LRScheduler):
    """Multiply the rate by `gamma` every epoch."""

    def __init__(self, learning_rate: float, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = positive_number("gamma", gamma)
        super().__init__(learning_rate, last_epoch)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma**self.last_epoch


class CosineAnnealingDecay(LRScheduler):
    """Follow a cosine down to `eta_min` at epoch `T_max`, and then up again."""

    def __init__(
        self,
        learning_rate: float,
        T_max: int,  # noqa: N803 - Paddle's name
        eta_min: float = 0,
        last_epoch: int = -1,
    ) -> None:
        self.T_max = integer("T_max", T_max)
        self.eta_min = number("eta_min", eta_min)
        super().__init__(learning_rate, last_epoch)

    def get_lr(self) -> float:
        height = (1 + math.cos(math.pi * self.last_epoch / self.T_max)) / 2
        return self.eta_min + (self.base_lr - self.eta_min) * height


class LambdaDecay(LRScheduler):
    """Multiply the first rate by `lr_lambda(epoch)`."""

    def __init__(self, learning_rate: float, lr_lambda: Callable[[int], float], last_epoch: int = -1) -> None:
        if not callable(lr_lambda):
            raise TypeError(f"lr_lambda must be a function of the epoch, found {lr_lambda!r}")
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate, last_epoch)

    def get_lr(self) -> float:
        return self.base_lr * self.lr_lambda(self.last_epoch)


class NoamDecay(LRScheduler):
    """Rise linearly for `warmup_steps` epochs, then fall with the inverse square root of the epoch."""

    def __init__(
        self, d_model: int, warmup_steps: int, learning_rate: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.d_model = positive_number("d_model", d_model)
        self.warmup_steps = integer("warmup_steps", warmup_steps)
        super().__init__(learning_rate, last_epoch)

    def get_lr(self) -> float:
        peak = self.base_lr / math.sqrt(self.d_model * self.warmup_steps)
        progress = self.last_epoch / self.warmup_steps
        return peak * progress if progress <= 1 else peak / math.sqrt(progress)


class LinearWarmup(LRScheduler):
    """Go from `start_lr` toward `end_lr` for `warmup_steps` epochs, then use a rate or another schedule."""

    _INNER = "LinearWarmup_LR"

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
    ) -> None:
        is_schedule = isinstance(learning_rate, LRScheduler)
        self.learning_rate = learning_rate if is_schedule else number("learning_rate", learning_rate)
        self.warmup_steps = integer("warmup_steps", warmup_steps, low=0)
        self.start_lr = number("start_lr", start_lr)
        self.end_lr = number("end_lr", end_lr)
        super().__init__(start_lr, last_epoch)

    def get_lr(self) -> float:
        if self.last_epoch < self.warmup_steps:
            return self.start_lr + (self.end_lr - self.start_lr) * self.last_epoch / self.warmup_steps
        if not isinstance(self.learning_rate, LRScheduler):
            return self.learning_rate
        self.learning_rate.step(self.last_epoch - self.warmup_steps)
        return self.learning_rate()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if isinstance(self.learning_rate, LRScheduler):
            state[self._INNER] = self.learning_rate.state_dict()
        return state

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().check_state_dict(state_dict)
        if isinstance(self.learning_rate, LRScheduler):
            self.learning_rate.check_state_dict(state_dict[self._INNER])

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().set_state_dict(state_dict)
        if isinstance(self.learning_rate, LRScheduler):
            self.learning_rate.set_state_dict(state_dict[self._INNER])
