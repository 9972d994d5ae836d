import itertools
import time
from functools import partial

import numpy as np
import paddle
import pytest
import torch
from racing import Seconds

import trainref
from trainref.io import DataLoader


class Filled:
    def __init__(self, count, shape, work=lambda: None):
        self.count, self.shape, self.work = count, shape, work

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.work()
        return np.full(self.shape, index, np.float32)


def epoch(loader):
    return sum(len(batch) for batch in loader)


@pytest.mark.parametrize(
    ("name", "count", "shape", "batch_size", "target"),
    [("images", 1024, (3, 224, 224), 32, 2), ("small rows", 32768, (10,), 64, 1.5)],
)
def test_two_workers(race, name, count, shape, batch_size, target):
    options = {"dataset": Filled(count, shape), "batch_size": batch_size, "num_workers": 2}
    kept = options | {"persistent_workers": True}
    loaders = {
        "trainref": DataLoader(**kept),
        "torch": torch.utils.data.DataLoader(**kept),
        "torch, NumPy batches": torch.utils.data.DataLoader(**kept, collate_fn=np.array),
        "Paddle": paddle.io.DataLoader(**options),
        "Paddle, no shared memory": paddle.io.DataLoader(**options, use_shared_memory=False),
    }
    for loader in loaders.values():
        assert [float(row.max()) for batch in loader for row in np.asarray(batch)] == list(range(count))
    sides = {label: partial(epoch, loader) for label, loader in loaders.items()}
    alone = {"trainref, no workers": partial(epoch, DataLoader(**options | {"num_workers": 0}))}
    race(f"Loader, 2 workers, {name}", sides.pop("trainref"), sides, alone, target=target, rounds=11)


def seconds_for_a_batch(dataset, seconds, workers=None):
    """The loader's making is included. With no worker count, it is tuned."""
    trainref.autotune.set_config({"dataloader": {"enable": workers is None}})
    started, batches = time.perf_counter(), 0
    loader = DataLoader(dataset, batch_size=16, num_workers=workers or 0)
    trainref.autotune.set_config({"dataloader": {"enable": False}})
    while True:
        for batch in loader:
            assert len(batch) == 16
            batches += 1
            if (elapsed := time.perf_counter() - started) > seconds:
                loader.close()
                return Seconds(elapsed / batches)


def steady_seconds_for_a_batch(dataset, workers):
    """The workers' start is left out: in a short trial it would count against the higher counts."""
    loader = DataLoader(dataset, batch_size=16, num_workers=workers)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(4 * workers + 1):
        next(batches)
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < 2:
        next(batches)
        count += 1
    loader.close()
    return elapsed / count


WORK = {
    "waiting": partial(time.sleep, 0.005),
    "CPU-bound": lambda: sum(range(50_000)),
    "trivial": lambda: None,
}


@pytest.mark.parametrize("kind", WORK)
def test_tuned(race, kind):
    dataset = Filled(16 * 20_000, (10,), WORK[kind])
    run = partial(seconds_for_a_batch, dataset)
    best = min([0, 1, 2, 4, 8, 16, 32], key=partial(steady_seconds_for_a_batch, dataset))
    peer = {f"num_workers={best}": partial(run, 30, best)}
    beyond = {"num_workers=64, past the tuner's limit": partial(run, 30, 64)} if best == 32 else {}
    race(f"Tuned loader, {kind} data", partial(run, 30), peer, beyond, target=1 / 1.15, rounds=1, warm=False)
