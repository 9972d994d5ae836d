"""datasets 5.2.0's strict deviations, by clause: `python strict.py loader.no-short-epoch [CLAUSE ...]`.

It exits with 0 if each shows.
"""

import sys

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import DataLoader


def values(read, workers=0, epochs=1):
    torch.manual_seed(0)
    dataset = Dataset.from_dict({"x": range(8)}).with_transform(lambda rows: {"x": [read(*rows["x"])]})
    loader = DataLoader(dataset, num_workers=workers, multiprocessing_context="fork" if workers else None)
    return [batch["x"].item() for _ in range(epochs) for batch in loader]


def own_generator():
    rng = np.random.default_rng(0)
    alone, by_two = (len(set(values(lambda _: rng.random(), workers, 3))) for workers in (0, 2))
    return by_two < alone == 24


def draws_ignore_workers():
    none, one, again, two = (values(lambda _: torch.rand(()), workers) for workers in (0, 1, 1, 2))
    return none != one == again != two


def no_short_epoch():
    return values(lambda index: next(iter([])) if index == 5 else index) == [0, 1, 2, 3, 4]


def shows(clause):
    shown = globals()[clause.partition(".")[2].replace("-", "_")]()
    print(f"{clause}: {'reproduced' if shown else 'not reproduced'}", flush=True)
    return shown


if __name__ == "__main__":
    results = [shows(clause) for clause in sys.argv[1:]]
    sys.exit(not all(results) if results else __doc__)
