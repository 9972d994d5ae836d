"""Half-precision arithmetic and a loss scale for the hand-written loops."""

import ml_dtypes
import numpy as np

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, None: np.float32}


def rounded(array, dtype):
    with np.errstate(over="ignore"):
        return array.astype(DTYPES[dtype])


def are_finite(gradients):
    return all(np.isfinite(each).all() for each in gradients.values())


class Scaler:
    """Unlike most, it lowers the scale only at every second overflow."""

    def __init__(self, settings):
        self.interval = settings.growth_interval
        self.state = {"scale": settings.initial, "good": 0, "bad": 0}

    @property
    def scale(self):
        return float(self.state["scale"])

    def through_float16(self, gradients):
        return {
            name: rounded(each * self.scale, "float16").astype(np.float32) / self.scale
            for name, each in gradients.items()
        }

    def update(self, overflowed):
        scale, good, bad = self.state.values()
        good, bad = (0, bad + 1) if overflowed else (good + 1, 0)
        if good == self.interval or bad == 2:
            scale, good, bad = scale * (2 if good else 0.5), 0, 0
        self.state = {"scale": scale, "good": good, "bad": bad}
