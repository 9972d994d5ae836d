"""PaddleSpeech 1.5.0's Trainer and Snapshot."""

import importlib.util
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
from cases import error_of, main

# Skip the packages' __init__ files, which need audio libraries.
for suffix in ("", ".t2s", ".t2s.training", ".t2s.utils", ".t2s.datasets"):
    name = f"paddlespeech{suffix}"
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))

from paddlespeech.t2s.training.extensions.snapshot import Snapshot  # noqa: E402
from paddlespeech.t2s.training.trainer import Trainer  # noqa: E402
from paddlespeech.t2s.training.updaters.standard_updater import StandardUpdater  # noqa: E402


def train(steps, keep=2, out="run", fail_at=None, error=RuntimeError, hook=None):
    """Trains to `steps` with a snapshot every 2, resuming if `out` has one."""

    def update_core(batch):
        if updater.state.iteration == fail_at:
            raise error
        model(batch[0]).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    with paddle.utils.unique_name.guard():
        model = paddle.nn.Linear(1, 1)
        optimizer = paddle.optimizer.Adam(parameters=model.parameters())
        rows = [[row] for row in np.arange(8, dtype="float32").reshape(8, 1)]
        updater = StandardUpdater(model, optimizer, paddle.io.DataLoader(rows, batch_size=2))
        updater.update_core, updater.msg = update_core, ""
        updater.logger, updater.filehandler = logging.Logger("quiet", logging.ERROR), None
        trainer = Trainer(updater, (steps, "iteration"), out)
        trainer.extend(Snapshot(keep, snapshot_on_error=True), trigger=(2, "iteration"))
        if hook:
            trainer.extend(hook, trigger=(1, "iteration"))
        trainer.run()


def left():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path("run/checkpoints").glob("*.pdz"))


def spares_other_files():
    train(4)
    shutil.copytree("run", "copy")
    train(8, out="copy")
    return left() == []


def on_error():
    error_of(lambda: train(12, fail_at=4))
    return isinstance(error_of(lambda: train(12)), FileNotFoundError)


def on_interrupt():
    error_of(lambda: train(12, fail_at=5, error=KeyboardInterrupt))
    return left() == [2, 4]


def limit_lowered():
    train(10, keep=5)
    train(16, keep=2)
    return len(left()) == 5


def zero_limit():
    train(4, keep=0)
    return isinstance(error_of(lambda: train(8, keep=0)), IndexError)


def moved_folder():
    train(4)
    shutil.move("run", "moved")
    return isinstance(error_of(lambda: train(8, out="moved")), ValueError)


def old_file_removed():
    train(4)
    Path("run/checkpoints/snapshot_iter_2.pdz").unlink()
    return isinstance(error_of(lambda: train(8)), FileNotFoundError)


def trigger_interval():
    fired = []
    train(3, hook=lambda trainer: fired.append(trainer.updater.state.iteration))
    return fired == [2, 3]


main(globals())
