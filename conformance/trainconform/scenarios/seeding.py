"""Each run seeds the global RNGs once, as a training script does."""

import random

import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
