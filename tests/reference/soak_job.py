"""The soak itself. It forks each start of the job, so it runs in a process of its own."""

import os
import random
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

import trainref
from trainref import nn
from trainref.io import DataLoader
from trainref.optimizer import Adam, lr
from trainref.training import Snapshot, StandardUpdater, Trainer


class Augmented:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return (np.random.normal(index / 50, 0.1, 64) + random.random()).astype("float32"), index % 4


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 256), nn.BatchNorm1D(256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 4)
        )

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(self.layers(inputs), labels)


def train(out, steps, workers=0, background=False, save_every=2, on_start=None):
    warnings.simplefilter("error", UserWarning)
    trainref.seed(0)
    model, schedule = Classifier(), lr.ExponentialDecay(0.01, 0.999)
    loader = DataLoader(Augmented(), batch_size=8, shuffle=True, num_workers=workers)
    updater = StandardUpdater(model, Adam(schedule, parameters=model.parameters()), loader, accumulate=2)
    trainer = Trainer(updater, steps and (steps, "iteration"), out)
    trainer.extend(lambda _: schedule.step(), name="schedule")
    trainer.extend(Snapshot(max_size=1, background=background), trigger=(save_every, "iteration"))

    def announce(trainer):
        pass

    announce.initialize = lambda _: on_start and on_start(updater.state.iteration)
    trainer.extend(announce)
    trainer.run()
    return {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}


def newest_saved():
    return max(
        (int(path.stem.rpartition("_")[2]) for path in Path("killed").glob("*/snapshot_iter_*.pdz")),
        default=0,
    )


def start_and_kill(chance):
    """The step that it began at, or None if the kill came before that."""
    reader, writer = os.pipe()
    options = {"workers": chance.choice([0, 0, 2]), "background": chance.random() < 0.3}
    if (pid := os.fork()) == 0:
        try:
            train("killed", None, on_start=lambda step: os.write(writer, b"%d" % step), **options)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writer)
    # Most kills wait for training to begin. The rest land in start-up and in the resume itself.
    said = os.read(reader, 32) if chance.random() < 0.8 else b""
    time.sleep(chance.uniform(0, 0.08))
    os.kill(pid, signal.SIGKILL)
    assert os.WIFSIGNALED(os.waitpid(pid, 0)[1]), "the job ended by itself"
    said = said or os.read(reader, 32)
    os.close(reader)
    return int(said) if said else None


def soak(kills):
    chance = random.Random(0)
    mid_save = 0
    for number in range(kills):
        saved = newest_saved()
        began = start_and_kill(chance)
        assert began in (None, saved), f"start {number} began at step {began}, though {saved} was saved"
        assert newest_saved() >= saved, f"kill {number} lost the snapshot of step {saved}"
        mid_save += len(list(Path("killed").glob("checkpoints/*"))) > 2
    steps = newest_saved() + 10
    assert steps > 10, "no start lived to save"
    assert train("killed", steps) == train("straight", steps, save_every=steps), "the weights differ"
    left = sorted(path.name for path in Path("killed/checkpoints").iterdir())
    assert left == ["records.jsonl", f"snapshot_iter_{steps}.pdz"], left
    print(f"{kills} kills, {mid_save} of them inside a save; {steps} steps; the uninterrupted run's bits")


if __name__ == "__main__":
    soak(int(sys.argv[1]))
