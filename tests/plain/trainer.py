"""A hand-written loop that keeps each snapshot in a folder, `step-N`."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from plain.model import Adam, Mlp
from trainconform.backend import Snapshot, TrainerPart


class PlainTrainer(TrainerPart):
    supports = (
        *("epochs", "endless", "hooks", "cleanup"),
        *("save_every", "keep", "resume", "keep_best", "save_on_error", "background"),
    )
    failures = (BaseException,)

    def train(self, plan, probe):
        self.check(plan)
        self.plan, self.probe, self.folder = plan, probe, Path(plan.directory)
        self.model = Mlp(plan.net)
        self.adam = Adam(self.model, plan.learning_rate)
        self.done, self.score = 0, np.inf
        self.per_epoch = -(-plan.samples // plan.batch_size)
        self.writer = ThreadPoolExecutor(1)
        self.writing = None
        if plan.resume and self.snapshots(self.folder):
            self.restore(self.newest())
        try:
            self.loop()
        except self.failures as error:
            self.on_failure(error)
        finally:
            self.finalize()
        return self.model.values

    def check(self, plan):
        if plan.keep == 0:
            raise ValueError("keep must be 1 or more")

    def limit(self):
        return self.plan.epochs * self.per_epoch if self.plan.epochs else self.plan.steps

    def loop(self):
        stream = self.plan.endless_batches() if self.plan.endless else None
        while self.done < self.limit():
            ids, inputs, targets = next(stream) if stream else self.batch()
            self.probe.update(self.done, ids, self.adam.rate, self.model.values)
            self.adam.step(self.model.gradients(inputs, targets))
            self.done, self.score = self.done + 1, self.probe.score
            for hook in self.plan.hooks:
                if self.is_due(hook.period * (self.per_epoch if hook.unit == "epoch" else 1)):
                    self.probe.fired(hook)
            if self.plan.save_every and self.done % self.plan.save_every == 0:
                self.save()

    def batch(self):
        dataset, size = self.plan.dataset(), self.plan.batch_size
        ids = range(len(dataset))[self.done % self.per_epoch * size :][:size]
        return [np.stack(column) for column in zip(*(dataset[index] for index in ids), strict=True)]

    def is_due(self, period):
        return self.done % period == 0

    def on_failure(self, error):
        if self.plan.cleanup:
            self.probe.on_error()
        if self.plan.save_on_error:
            self.save()
        raise error

    def finalize(self):
        self.wait()
        if self.plan.cleanup:
            self.probe.on_finalize()

    def wait(self):
        if self.writing:
            self.writing.result()

    def state(self):
        weights = {name: value.copy() for name, value in self.model.values.items()}
        return {
            "weights": weights,
            "progress": {"done": self.done, "score": self.score},
            "adam": dict(self.adam.state),
        }

    def save(self):
        self.wait()
        if self.plan.background:
            self.writing = self.writer.submit(self.write, self.done, self.state())
        else:
            self.write(self.done, self.state())

    def write(self, step, state):
        path, draft = self.folder / f"step-{step}", self.folder / "draft"
        if not path.exists():
            draft.mkdir(parents=True, exist_ok=True)
            for name, arrays in state.items():
                np.savez(draft / name, **arrays)
            draft.rename(path)
        self.rotate()

    def rotate(self):
        for snapshot in self.doomed(self.oldest_first()):
            shutil.rmtree(snapshot.path)

    def doomed(self, snapshots):
        best = self.best(snapshots) if self.plan.keep_best else None
        return [each for each in snapshots[: -self.plan.keep] if each != best] if self.plan.keep else []

    def best(self, snapshots):
        return min(snapshots, key=lambda snapshot: self.read(snapshot, "progress")["score"])

    def oldest_first(self):
        return sorted(self.snapshots(self.folder), key=lambda snapshot: snapshot.step)

    def newest(self):
        return self.oldest_first()[-1]

    def read(self, snapshot, name):
        return dict(np.load(snapshot.path / f"{name}.npz"))

    def restore(self, snapshot):
        self.model.values = self.read(snapshot, "weights")
        self.adam.state = self.read(snapshot, "adam")
        self.done = int(self.read(snapshot, "progress")["done"])

    def snapshots(self, directory):
        paths = [path for path in directory.glob("*") if re.fullmatch(r"step-\d+", path.name)]
        return [Snapshot(int(path.name[5:]), path) for path in paths]

    def weights(self, snapshot):
        return self.read(snapshot, "weights")
