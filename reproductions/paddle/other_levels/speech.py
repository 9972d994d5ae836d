"""A small job on PaddleSpeech 1.5.0's own Trainer and Snapshot."""

import importlib.util
import logging
import sys
from pathlib import Path

import numpy as np
import paddle

# Skip the packages' __init__ files, which need audio libraries.
for suffix in ("", ".t2s", ".t2s.training", ".t2s.utils", ".t2s.datasets"):
    name = f"paddlespeech{suffix}"
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))

from paddlespeech.t2s.training.extensions.snapshot import Snapshot  # noqa: E402
from paddlespeech.t2s.training.trainer import Trainer  # noqa: E402
from paddlespeech.t2s.training.updaters.standard_updater import StandardUpdater  # noqa: E402


def train(steps, keep=2, out="run", shuffle=False, before_step=None, ranks=1, samples=8, bad_step=None):
    """Trains to `steps`, 4 to an epoch, with a snapshot every 2. Resumes if `out` has one.

    Returns what each step began with, by the number of steps done. With `ranks`, it reads rank 0's share.
    """
    seen = {}

    def update_core(batch):
        done = updater.state.iteration
        if before_step:
            before_step(done)
        seen[done] = {
            "batch": batch[0].tolist(),
            "draw": paddle.rand([1]).item(),
            "weight": model.weight.numpy(),
        }
        model(batch[0] * (np.nan if done + 1 == bad_step else 1)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    np.random.seed(0)
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model = paddle.nn.Linear(1, 1)
        optimizer = paddle.optimizer.Adam(parameters=model.parameters())
        rows = [[row] for row in np.arange(samples, dtype="float32").reshape(-1, 1)]
        if ranks > 1:
            sampler = paddle.io.DistributedBatchSampler(rows, 2, ranks, rank=0, shuffle=shuffle)
            loader = paddle.io.DataLoader(rows, batch_sampler=sampler)
        else:
            loader = paddle.io.DataLoader(rows, batch_size=2, shuffle=shuffle)
        updater = StandardUpdater(model, optimizer, loader)
        updater.update_core, updater.msg = update_core, ""
        updater.logger, updater.filehandler = logging.Logger("quiet", logging.ERROR), None
        trainer = Trainer(updater, (steps, "iteration"), out)
        trainer.extend(Snapshot(keep, snapshot_on_error=True), trigger=(2, "iteration"))
        trainer.run()
    return seen


def left():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path("run/checkpoints").glob("*.pdz"))
