"""The peer of a job ten times the size is the small job, ten times over."""

import itertools
import tempfile
from functools import partial

import numpy as np
import psutil
import pytest
from racing import Side

import trainref
import trainref.nn.functional as F
from trainref import nn
from trainref.io import DataLoader, TensorDataset
from trainref.static import FetchHandler, FetchHandlerMonitor, Scope
from trainref.training import JsonLog, Publisher, Snapshot, StandardUpdater, Trainer


def round_trip(tensors, elements, folder):
    model = nn.ParameterList([nn.Parameter(np.ones(elements, np.float32)) for _ in range(tensors)])
    optimizer = trainref.optimizer.Adam(parameters=model.parameters())
    updater = StandardUpdater(model, optimizer, [None])
    for parameter in model.parameters():
        parameter.grad = trainref.ones_like(parameter)

    def run():
        optimizer.step()
        updater.save(folder / "state")
        updater.load(folder / "state")

    return run


def shuffled_epoch(samples, folder):
    loader = DataLoader(TensorDataset([np.arange(samples)]), batch_size=64, shuffle=True)
    return lambda: sum(1 for _ in loader)


class Regression(nn.Linear):
    def forward(self, x):
        return F.mse_loss(super().forward(x), x)


def train(steps, folder, save_every=1000, keep=2, more=()):
    model, scope = Regression(4, 4), Scope()
    loader = DataLoader(TensorDataset([trainref.randn([400, 4])]), batch_size=4, shuffle=True)
    updater = StandardUpdater(model, trainref.optimizer.Adam(parameters=model.parameters()), loader)
    trainer = Trainer(updater, (steps, "iteration"), folder, [Publisher(scope), *more])
    trainer.extend(JsonLog(), trigger=(10, "iteration"))
    trainer.extend(Snapshot(max_size=keep), trigger=(save_every, "iteration"))
    handler = FetchHandler({"loss": "loss"}, period_secs=0.1)
    handler.handler = lambda values: None
    with FetchHandlerMonitor(scope, handler):
        trainer.run()


def more_saves(kept, folder):
    """A restart, and 20 saves that each rotate."""
    train(kept, folder, 1, kept)
    ends = itertools.count(kept + 20, 20)
    return lambda: train(next(ends), folder, 1, kept)


JOBS = {
    "state": (partial(round_trip, 16), 250_000),
    "tensors": (lambda count, folder: round_trip(count, 16, folder), 1000),
    "samples": (shuffled_epoch, 100_000),
    "steps": (lambda steps, folder: lambda: train(steps, tempfile.mkdtemp(dir=folder)), 2000),
    "kept snapshots": (more_saves, 50),
}


@pytest.mark.parametrize("name", JOBS)
def test_growth(race, tmp_path, name):
    make, size = JOBS[name]
    small, large = make(size, tmp_path / "small"), make(10 * size, tmp_path / "large")
    for folder in ("small", "large"):
        (tmp_path / folder).mkdir(exist_ok=True)
    # A virtual machine must first get free pages back from its host.
    side = partial(Side, before=partial(np.ones, 1 << 31, np.uint8))
    peer = {"ten small jobs": side(lambda: [small() for _ in range(10)])}
    race(f"Ten times the {name}", side(large), peer, target=1 / 1.25, rounds=5)


def test_memory_over_100000_steps(tmp_path, capsys):
    sizes = []
    measure = trainref.training.make_extension(trigger=(10_000, "iteration"))(
        lambda _: sizes.append(psutil.Process().memory_info().rss)
    )
    train(100_000, tmp_path, more=[measure])
    with capsys.disabled():
        print(f"\nResident memory from step 10,000 to 100,000: {(sizes[-1] - sizes[0]) / 1024:+.0f} KiB")
    assert sizes[-1] - sizes[0] < 2 << 20
