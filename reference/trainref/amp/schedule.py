"""The loss scale, and how overflows move it. Its fields are the keys of Paddle's `GradScaler.state_dict`."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from trainref import arguments

# Below this, a gradient of 1 is zero in float16. A run that still overflows has another problem.
MIN_SCALE = 2.0**-24
# Zero gradients never overflow. Unchecked, they would grow a scale that takes a hundred steps to come down.
MAX_GROWN_SCALE = 2.0**32
MAX_SKIPS_AT_FIXED_SCALE = 100

_CAUSES = (
    "Look for NaN in the data, a diverged model, or activations beyond float16's 65504, "
    "for which bfloat16 has room."
)


@dataclass(frozen=True)
class ScaleSchedule:
    scale: float
    incr_ratio: float
    decr_ratio: float
    incr_every_n_steps: int
    decr_every_n_nan_or_inf: int
    use_dynamic_loss_scaling: bool
    # The steps in a row without and with an overflow, since either last reached its limit.
    incr_count: int = 0
    decr_count: int = 0

    def checked(self) -> "ScaleSchedule":
        """Return it in plain Python numbers, or raise for a field that is out of range."""
        scale = arguments.number("the loss scale (init_loss_scaling)", self.scale, MIN_SCALE, 2.0**127)
        if arguments.number("incr_ratio", self.incr_ratio) <= 1:
            raise ValueError(f"incr_ratio must be above 1, found {self.incr_ratio!r}")
        if not 0 < arguments.number("decr_ratio", self.decr_ratio) < 1:
            raise ValueError(f"decr_ratio must be above 0 and below 1, found {self.decr_ratio!r}")
        return ScaleSchedule(
            _rounded(scale),
            float(self.incr_ratio),
            float(self.decr_ratio),
            arguments.integer("incr_every_n_steps", self.incr_every_n_steps),
            arguments.integer("decr_every_n_nan_or_inf", self.decr_every_n_nan_or_inf),
            arguments.flag("use_dynamic_loss_scaling", self.use_dynamic_loss_scaling),
            arguments.integer("incr_count", self.incr_count, 0),
            arguments.integer("decr_count", self.decr_count, 0),
        )

    def after(self, overflowed: bool) -> "ScaleSchedule":
        """Return the schedule after one more step. Raise FloatingPointError if skipping cannot help."""
        return self._after_overflow() if overflowed else self._after_good_step()

    def _after_good_step(self) -> "ScaleSchedule":
        if not self.use_dynamic_loss_scaling:
            return replace(self, decr_count=0)
        if self.incr_count + 1 < self.incr_every_n_steps:
            return replace(self, incr_count=self.incr_count + 1, decr_count=0)
        grown = self.scale * self.incr_ratio
        scale = _rounded(grown) if grown <= MAX_GROWN_SCALE else self.scale
        return replace(self, scale=scale, incr_count=0, decr_count=0)

    def _after_overflow(self) -> "ScaleSchedule":
        count = self.decr_count + 1
        if not self.use_dynamic_loss_scaling and count >= MAX_SKIPS_AT_FIXED_SCALE:
            raise FloatingPointError(
                f"{count} steps in a row were skipped, because their gradients were not finite at the fixed "
                f"loss scale {self.scale:g}. Lower init_loss_scaling, or use dynamic loss scaling. {_CAUSES}"
            )
        if not self.use_dynamic_loss_scaling or count < self.decr_every_n_nan_or_inf:
            return replace(self, incr_count=0, decr_count=count)
        scale = _rounded(self.scale * self.decr_ratio)
        if scale < MIN_SCALE:
            raise FloatingPointError(
                f"the gradients are not finite even at a loss scale of {self.scale:g}, so a lower one cannot "
                f"help. {_CAUSES}"
            )
        if scale < 1 <= self.scale:
            message = f"the loss scale has fallen below 1, so small gradients become zero. {_CAUSES}"
            warnings.warn(message, stacklevel=2)
        return replace(self, scale=scale, incr_count=0, decr_count=0)


def _rounded(scale: float) -> float:
    """The scale is a float32, so that a saved one continues to the same bits."""
    return float(np.float32(scale))
