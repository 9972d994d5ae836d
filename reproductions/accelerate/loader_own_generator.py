"""Accelerate 1.16.0: draws from a dataset's own generator repeat across workers and epochs."""

import sys

import numpy as np
from accelerate import Accelerator
from torch.utils.data import DataLoader


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.rng.random(1)


def draws(workers):
    loader = Accelerator(cpu=True).prepare(DataLoader(Noise(), num_workers=workers))
    return [batch.item() for _ in range(3) for batch in loader]


if __name__ == "__main__":
    alone, by_two = (len(set(draws(workers))) for workers in (0, 2))
    print(f"different draws of 24: {alone} with no workers, {by_two} with 2")
    shown = by_two < alone == 24
    print("reproduced" if shown else "not reproduced")
    sys.exit(not shown)
