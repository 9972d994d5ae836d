"""The models and the data that a backend and its floors are given."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from trainconform.backend import Array, Arrays, Net, Plan

NEVER = 10**7
"""A limit of steps that no benchmark reaches."""
STEP_PLAN = Plan(steps=NEVER, samples=4096, learning_rate=1e-4)
WINDOW = 0.25
"""The seconds for which steps or batches are counted in one round."""
ROWS_PER_BATCH = 32
# float32, for the value and for each of Adam's moments.
_BYTES_PER_WEIGHT = 3 * 4


@dataclass(frozen=True)
class WideNet(Net):
    blank: bool = False
    """Start from zeros, which cost nothing to make. For a restart, which loads other values."""

    @classmethod
    def of_size(cls, size: int) -> "WideNet":
        """Two square layers, since an adapter need not build more."""
        width = round(math.sqrt(size / _BYTES_PER_WEIGHT / 2) - 0.5)
        return cls((width,) * 3)

    @property
    def size(self) -> int:
        return _BYTES_PER_WEIGHT * sum((rows + 1) * columns for rows, columns in pairwise(self.sizes))

    def weights(self) -> Arrays:
        """Small enough not to saturate the tanh, which would leave moments of 0 for a format to compress."""
        random = np.random.default_rng(self.seed)
        weights: Arrays = {}
        for layer, shape in enumerate(pairwise(self.sizes)):
            for name, own in ((f"w{layer}", shape), (f"b{layer}", shape[1:])):
                values = weights[name] = np.zeros(own, np.float32)
                if not self.blank:
                    random.random(dtype=np.float32, out=values)
                    values -= 0.5
                    values /= math.sqrt(shape[0])
        return weights


class CostlyRows:
    """Rows of 8 KiB that take some CPU time to make, as decoding or tokenizing does."""

    def __len__(self) -> int:
        return 1024 * ROWS_PER_BATCH

    def __getitem__(self, index: int) -> Array:
        return np.sort(np.random.default_rng(int(index)).integers(50_000, size=8192))[::8].copy()


def seconds_for_each(items: Iterator[object], window: float = WINDOW) -> float:
    """Take items for `window` seconds. There must be no end to them."""
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < window or not count:
        next(items)
        count += 1
    return seconds / count
