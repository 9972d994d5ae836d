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


def reading_epoch(loader):
    """A batch in shared memory costs page faults only when it is read."""
    return max(np.asarray(batch).max() for batch in loader)


@pytest.mark.parametrize(
    ("name", "count", "shape", "batch_size", "epoch", "target"),
    [
        ("images", 1024, (3, 224, 224), 32, epoch, 3),
        ("images that are read", 1024, (3, 224, 224), 32, reading_epoch, None),
        ("small rows", 32768, (10,), 64, epoch, 1.5),
    ],
    ids=["images", "images that are read", "small rows"],
)
def test_two_workers(race, name, count, shape, batch_size, epoch, target):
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


class Run:
    """A loader that is timed in turns, from its making on. With no worker count, it is tuned."""

    def __init__(self, dataset, workers=None):
        trainref.autotune.set_config({"dataloader": {"enable": workers is None}})
        started = time.perf_counter()
        self.loader = DataLoader(dataset, batch_size=16, num_workers=workers or 0)
        self.seconds, self.count = time.perf_counter() - started, 0
        trainref.autotune.set_config({"dataloader": {"enable": False}})
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.loader))

    def skip_ahead(self):
        """Past the workers' start, or what they read during the others' turns: both grow with their count."""
        for _ in range(4 * self.loader.num_workers + 1):
            next(self.batches)

    def take_turn(self, seconds):
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            assert len(next(self.batches)) == 16
            self.count += 1
        self.seconds += elapsed
        time.sleep(0.3)  # the workers read ahead, on cores that the next side needs

    def seconds_for_a_batch(self):
        return Seconds(self.seconds / self.count)


def in_turns(runs, turns, from_the_start):
    for number, seconds in enumerate(turns):
        for run in runs:
            if number or not from_the_start:
                run.skip_ahead()
            run.take_turn(seconds)
    for run in runs:
        run.loader.close()


WORK = {
    "waiting": partial(time.sleep, 0.005),
    "CPU-bound": lambda: sum(range(50_000)),
    "trivial": lambda: None,
}


@pytest.mark.parametrize("kind", WORK)
def test_tuned(race, kind):
    dataset = Filled(16 * 20_000, (10,), WORK[kind])
    waits = kind == "waiting"
    counts = (0, 1, 2, 4, 8, 16, 32, *[64] * waits)
    trials = {workers: Run(dataset, workers) for workers in counts}
    in_turns(trials.values(), [0.5] * 4, from_the_start=False)
    best = min(trials, key=lambda workers: trials[workers].seconds_for_a_batch())
    tuned, fixed = Run(dataset), Run(dataset, best)
    beyond = {"num_workers=128, past the default tuning_steps": Run(dataset, 128)} if best == 64 else {}
    # 30 s each. The first turn is long enough for all of the tuning.
    in_turns([tuned, fixed, *beyond.values()], [6] + [1] * 24, from_the_start=True)
    peer = {f"num_workers={best}": fixed.seconds_for_a_batch}
    beside = {name: run.seconds_for_a_batch for name, run in beyond.items()}
    title = f"Tuned loader, {kind} data"
    race(
        title,
        tuned.seconds_for_a_batch,
        peer,
        beside,
        target=0.9 if waits else 1 / 1.15,
        rounds=1,
        warm=False,
    )
