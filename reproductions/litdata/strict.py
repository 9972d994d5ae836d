"""litdata 0.2.78's strict deviations, by clause: `python strict.py loader.own-generator [CLAUSE ...]`.

It exits with 0 if each shows.
"""

import copy
import sys
import tempfile
from itertools import islice

import numpy as np
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, item):
        return self.rng.random()


def different_draws(folder, workers):
    loader = StreamingDataLoader(StreamingDataset(folder, transform=Noise()), num_workers=workers)
    return len({batch.item() for _ in range(3) for batch in loader})


def write(folder, count):
    cache = Cache(folder, chunk_size=count // 4)
    for index in range(count):
        cache[index] = index
    cache.done()
    cache.merge()


def own_generator():
    with tempfile.TemporaryDirectory() as folder:
        write(folder, 8)
        return different_draws(folder, 2) < different_draws(folder, 0) == 24


def stream_twice():
    with tempfile.TemporaryDirectory() as folder:
        write(folder, 48)
        streams = (StreamingDataset(folder, shuffle=True) for _ in range(3))
        first, second, third = (StreamingDataLoader(each, batch_size=4, num_workers=2) for each in streams)
        list(first)
        batches = list(islice(first, 6))
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        batches += islice(second, 1)
        third.load_state_dict(copy.deepcopy(second.state_dict()))
        rows = [row for batch in [*batches, *third] for row in batch.tolist()]
        return len(set(rows)) < len(rows) == 48


def shows(clause):
    shown = globals()[clause.partition(".")[2].replace("-", "_")]()
    print(f"{clause}: {'reproduced' if shown else 'not reproduced'}", flush=True)
    return shown


if __name__ == "__main__":
    results = [shows(clause) for clause in sys.argv[1:]]
    sys.exit(not all(results) if results else __doc__)
