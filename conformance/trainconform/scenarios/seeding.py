"""The seeding rule: each start seeds the global generators once, as a user's script does."""

import random

import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
