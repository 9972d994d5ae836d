"""The small model that every adapter builds, with first weights that the suite owns."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]


@dataclass(frozen=True)
class Net:
    """Dense float32 layers with tanh between them, trained by Adam on the mean squared error.

    Layer `i` computes `x @ w{i} + b{i}`. Adapters report values under those names, in that layout.
    """

    sizes: tuple[int, ...] = (4, 5, 3)
    seed: int = 0
    batch_norm: bool = False
    """Batch normalization before the first tanh; its running statistics are `mean` and `variance`."""
    tied: bool = False
    """Layer 1 uses layer 0's weight: one parameter, reported as both `w0` and `w1`."""

    def weights(self) -> Arrays:
        """The values that the dense layers start from."""
        random = np.random.default_rng(self.seed)
        weights: Arrays = {}
        for layer, shape in enumerate(pairwise(self.sizes)):
            weights[f"w{layer}"] = random.uniform(-1, 1, shape).astype(np.float32)
            weights[f"b{layer}"] = random.uniform(-1, 1, shape[1]).astype(np.float32)
        if self.tied:
            weights["w1"] = weights["w0"].copy()
        return weights
