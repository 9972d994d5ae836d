"""A small job that uses everything a resume has to get right. As a script: toy_job.py OUT STEPS [OPTIONS]."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import trainref
import trainref.nn.functional as F
from trainref import nn
from trainref.io import DataLoader, Dataset, IterableDataset
from trainref.optimizer import Adam
from trainref.optimizer.lr import StepDecay
from trainref.training import Snapshot, StandardUpdater, Trainer, report

ROWS = np.random.RandomState(0).randn(10, 4).astype("float32")


def noisy_row(index):
    return ROWS[index] + np.float32(random.random() + np.random.rand()), np.int64(index)


class Rows(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return noisy_row(index)


class RowStream(IterableDataset):
    def __iter__(self):
        return map(noisy_row, np.random.permutation(len(ROWS)))


def fixed_batches():
    return [(trainref.to_tensor(ROWS[i : i + 2]), trainref.to_tensor([i, i + 1])) for i in range(0, 10, 2)]


# Each has five batches to an epoch.
LOADERS = {
    "shuffled": lambda: DataLoader(Rows(), batch_size=2, shuffle=True),
    "workers": lambda: DataLoader(Rows(), batch_size=2, shuffle=True, num_workers=2),
    "stream": lambda: DataLoader(RowStream(), batch_size=2),
    "list": fixed_batches,
}


class Updater(StandardUpdater):
    """`style` is who steps: "own" at each batch, "own-accumulating" at every third, or "updater"."""

    def __init__(self, loader, style="own", width=6):
        model = nn.Sequential(
            nn.Linear(4, width), nn.BatchNorm1D(width), nn.Dropout(0.3), nn.Linear(width, 10)
        )
        self.schedule = StepDecay(0.05, step_size=3, gamma=0.7)
        optimizer = Adam(self.schedule, parameters=model.parameters())
        super().__init__(model, optimizer, loader, accumulate=3 if style == "updater" else None)
        self.style = style
        self.seen = []
        self.fault = lambda place: None

    def update_core(self, batch):
        inputs, labels = batch
        self.fault("after-read")
        loss = F.cross_entropy(self.model(inputs) * (1 + random.random() + np.random.rand()), labels)
        loss.backward()
        self.fault("after-backward")
        report("loss", loss)
        self.seen.append((self.state.iteration, self.state.epoch, labels.tolist(), float(loss)))
        if self.style == "own" or (self.style == "own-accumulating" and self.state.iteration % 3 == 2):
            self.optimizer.step()
            self.fault("after-step")
            self.optimizer.clear_grad()
        self.schedule.step()


def make_trainer(out, stop, loader="shuffled", style="own", every=1, width=6, seed=0, **snapshot_options):
    trainref.seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    updater = Updater(LOADERS[loader]() if isinstance(loader, str) else loader, style, width)
    trainer = Trainer(updater, (stop, "iteration") if isinstance(stop, int) else stop, out)
    trigger = (every, "iteration") if isinstance(every, int) else every
    trainer.extend(Snapshot(**snapshot_options), trigger=trigger)
    return trainer


def train(out, stop, **options):
    trainer = make_trainer(out, stop, **options)
    trainer.run()
    return trainer


def bits(trainer):
    """The counters and every byte of the model."""
    weights = {key: value.numpy().tobytes() for key, value in trainer.updater.model.state_dict().items()}
    return trainer.updater.state, weights


def saved(out):
    return sorted(int(path.stem.split("_")[-1]) for path in Path(out).glob("checkpoints/snapshot_iter_*.pdz"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(out, steps, **options):
    return [sys.executable, __file__, str(out), str(steps), json.dumps(options)]


def run_script(out, steps, **options):
    return subprocess.run(command(out, steps, **options), capture_output=True, text=True, timeout=120)


def main(out, steps, kill_at_file_operation=None, signal_group_at=None, number=signal.SIGTERM, **options):
    trainer = make_trainer(out, steps, **options)
    operations = 0

    def count_file_operation(event, arguments):
        nonlocal operations
        if event in ("open", "os.rename", "os.remove") and str(arguments[0]).startswith(out):
            operations += 1
            if operations == kill_at_file_operation:
                os.kill(os.getpid(), signal.SIGKILL)

    def terminate(place):
        if place == "after-read" and trainer.updater.state.iteration == signal_group_at:
            os.killpg(os.getpid(), number)

    os.setpgid(0, 0)
    sys.addaudithook(count_file_operation)
    trainer.updater.fault = terminate
    trainer.extend(lambda _: print(trainer.updater.state.iteration, flush=True))
    trainer.run()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), **json.loads(sys.argv[3] if len(sys.argv) > 3 else "{}"))
