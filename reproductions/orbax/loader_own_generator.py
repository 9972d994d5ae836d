"""Grain 0.2.19: draws from a source's own generator repeat across workers."""

import sys

import grain
import numpy as np


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.rng.random(1)


def draws(workers):
    samples = grain.MapDataset.source(Noise()).seed(0).repeat(3).to_iter_dataset()
    return [sample.item() for sample in samples.mp_prefetch(grain.MultiprocessingOptions(workers))]


if __name__ == "__main__":
    alone, by_two = (len(set(draws(workers))) for workers in (0, 2))
    print(f"different draws of 24: {alone} with no workers, {by_two} with 2")
    shown = by_two < alone == 24
    print("reproduced" if shown else "not reproduced")
    sys.exit(not shown)
