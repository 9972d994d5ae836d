"""A hand-written loop that keeps each snapshot in a folder, `step-N`. Its draws are keyed by the batch."""

import fcntl
import io
import logging
import os
import random
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from plain.model import Adam, Mlp, Traced
from plain.precision import Scaler, are_finite, rounded
from trainconform.backend import LogRow, Snapshot, TrainerPart

PARTS = ("weights", "progress", "adam")


class PlainTrainer(TrainerPart):
    supports = (
        *("epochs", "endless", "hooks", "cleanup", "log"),
        *("save_every", "keep", "resume", "keep_best", "save_on_error", "background"),
        *("shuffle", "dropout", "halve_every", "accumulate", "graph"),
        *("precision", "loss_scale", "average", "patience"),
    )
    failures = (BaseException,)
    scaler_class = Scaler

    def train(self, plan, probe):
        self.check(plan)
        self.plan, self.probe, self.folder = plan, probe, Path(plan.directory)
        self.model = Mlp(plan.net)
        if plan.graph:
            self.model = self.capture(self.model)
            self.model.outputs(plan.example_inputs(), training=True)
        self.adam = Adam(self.model, plan.learning_rate)
        self.done, self.batches, self.score = 0, 0, np.inf
        self.began = self.batches_at_first = 0
        self.scaler = plan.loss_scale and self.scaler_class(plan.loss_scale)
        self.average = plan.net.weights() if plan.average else {}
        self.best_score, self.waited = np.inf, 0
        self.per_epoch = -(-plan.samples // plan.batch_size)
        self.writer, self.writing, self.told_to_end = ThreadPoolExecutor(1), None, False
        self.folder.mkdir(exist_ok=True)
        self.lock()
        self.heed_sigterm()
        self.heed_ctrl_c()
        if plan.resume and self.snapshots(self.folder):
            self.resume()
            self.began, self.batches_at_first = self.done, self.batches
        if plan.log:
            self.open_log()
        try:
            self.loop()
        except self.failures as error:
            self.on_failure(error)
        finally:
            self.finalize()
        return self.model.values

    def capture(self, model):
        return Traced(model)

    def check(self, plan):
        if plan.keep == 0:
            raise ValueError("keep must be 1 or more")

    def lock(self):
        fcntl.flock(os.open(self.folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)

    def heed_sigterm(self):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "told_to_end", True))

    def heed_ctrl_c(self):
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "told_to_end", True))

    # The log: one file for each job

    def log_path(self):
        count = len(list(self.folder.glob("log-*.txt")))
        return self.folder / f"log-{max(count - self.plan.resume, 0)}.txt"

    def open_log(self):
        path = self.log_path()
        rows = self.rows_to_keep(path.read_text().splitlines(keepends=True) if path.exists() else [])
        self.log = path.open("w", buffering=1)
        self.log.writelines(rows)

    def rows_to_keep(self, rows):
        return rows[: self.done]

    def logs(self, directory):
        logs = [map(str.split, path.read_text().splitlines()) for path in directory.glob("log-*.txt")]
        return [[LogRow(int(step), float(score)) for step, score in log] for log in logs]

    # The loop

    def limit(self):
        return self.plan.epochs * self.per_epoch if self.plan.epochs else self.plan.steps

    def loop(self):
        stream = self.plan.endless_batches() if self.plan.endless else None
        while self.done < self.limit() and not self.told_to_end and not self.is_out_of_patience():
            self.adam.rate = self.rate(self.done)
            each = [
                self.gradients(next(stream) if stream else self.batch()) for _ in range(self.plan.accumulate)
            ]
            self.step(each)
            self.done, self.score = self.done + 1, self.probe.score
            self.update_average()
            self.check_patience()
            if self.plan.log:
                self.log.write(f"{self.done} {self.score}\n")
            self.call_hooks()
            if self.plan.save_every and (self.is_save_due() or self.told_to_end):
                self.save()
        if self.plan.save_every and self.done % self.plan.save_every and self.done > self.began:
            self.save_at_the_end()

    def is_save_due(self):
        return self.done % self.plan.save_every == 0

    def step(self, by_batch):
        mean = {name: np.mean([gradients[name] for gradients in by_batch], 0) for name in by_batch[0]}
        overflowed = self.scaler and self.overflowed(by_batch)
        (self.skip if overflowed else self.adam.step)(mean)
        if self.scaler:
            self.scaler.update(overflowed)

    def overflowed(self, by_batch):
        return not all(map(are_finite, by_batch))

    def skip(self, gradients):
        pass

    def dtype(self):
        return self.plan.precision

    def decay(self):
        return self.plan.average

    def update_average(self):
        for name, value in self.average.items():
            value += (1 - self.decay()) * (self.model.values[name] - value)

    def check_patience(self):
        if self.plan.patience and self.done % self.per_epoch == 0:
            self.waited = 0 if self.score < self.best_score else self.waited + 1
            self.best_score = min(self.best_score, self.score)

    def is_out_of_patience(self):
        return self.plan.patience and self.waited >= self.plan.patience

    def save_at_the_end(self):
        self.save()

    def rate(self, done):
        return self.plan.learning_rate / 2 ** (done // (self.plan.halve_every or np.inf))

    def gradients(self, batch):
        ids, inputs, targets = batch
        kept = self.dropout_generator(self.batches).random(32) >= self.plan.dropout
        extras = {"loss_scale": self.scaler and self.scaler.scale, "average": self.average or None}
        self.probe.update(self.done, ids, self.adam.rate, self.model.values, kept, **extras)
        if self.plan.precision:
            self.probe.computed(rounded(self.model.outputs(inputs, training=True), self.dtype()))
        self.batches += 1
        gradients = self.model.gradients(
            inputs, targets, kept[: targets.shape[1]] | (np.arange(targets.shape[1]) == 0)
        )
        return self.scaler.through_float16(gradients) if self.scaler else gradients

    def dropout_generator(self, batches):
        return np.random.default_rng([self.plan.seed, batches])

    def order(self, epoch):
        ids = np.arange(self.plan.samples)
        return (
            np.random.default_rng([self.plan.seed, epoch, 1]).permutation(ids) if self.plan.shuffle else ids
        )

    def seed_dataset(self, batches):
        random.seed(batches)
        np.random.seed(batches)

    def batch(self):
        epoch, position = divmod(self.batches, self.per_epoch)
        dataset, size = self.plan.dataset(), self.plan.batch_size
        self.seed_dataset(self.batches)
        rows = [dataset[index] for index in self.order(epoch)[position * size :][:size]]
        return [np.stack(column) for column in zip(*rows, strict=True)]

    def call_hooks(self):
        for hook in self.plan.hooks:
            if self.is_due(hook.period * (self.per_epoch if hook.unit == "epoch" else 1)):
                self.probe.fired(hook)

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

    # Saving

    def wait(self):
        if self.writing:
            self.writing.result()

    def state(self):
        weights = {name: value.copy() for name, value in self.model.values.items()}
        return {"weights": weights, "progress": self.progress(), "adam": dict(self.adam.state)}

    def progress(self):
        progress = {"done": self.done, "batches": self.batches, "score": self.score}
        progress |= {f"average/{name}": value.copy() for name, value in self.average.items()}
        progress |= {"best": self.best_score, "waited": self.waited} if self.plan.patience else {}
        return progress | (self.scaler.state if self.scaler else {})

    def refuse_divergence(self):
        if not all(np.isfinite(value).all() for value in self.model.values.values()):
            raise FloatingPointError(f"the weights of step {self.done} are not finite")

    def save(self):
        self.wait()
        self.refuse_divergence()
        if self.plan.background:
            self.writing = self.writer.submit(self.write, self.done, self.state())
        else:
            self.write(self.done, self.state())

    def write(self, step, state):
        path = self.folder / f"step-{step}"
        if not path.exists():
            draft = self.draft_for(path)
            draft.mkdir(exist_ok=True)
            for name, arrays in state.items():
                self.write_part(draft / f"{name}.npz", arrays)
                self.sync(draft / f"{name}.npz")
            self.sync(draft)
            self.commit(draft, path)
            self.sync(self.folder)
        self.rotate()

    def draft_for(self, path):
        return self.folder / "draft"

    def write_part(self, path, arrays):
        # In one piece, which keeps the sweeps short.
        np.savez(buffer := io.BytesIO(), **arrays)
        path.write_bytes(buffer.getvalue())

    def commit(self, draft, path):
        draft.rename(path)

    def sync(self, path):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    def rotate(self):
        for snapshot in self.doomed(self.oldest_first()):
            shutil.rmtree(snapshot.path)

    def doomed(self, snapshots):
        best = self.best(snapshots) if self.plan.keep_best else None
        return [each for each in snapshots[: -self.plan.keep] if each != best] if self.plan.keep else []

    def best(self, snapshots):
        return min(snapshots, key=lambda snapshot: self.read(snapshot, "progress")["score"])

    # Resuming

    def oldest_first(self):
        return sorted(self.snapshots(self.folder), key=lambda snapshot: snapshot.step)

    def newest(self):
        return self.oldest_first()[-1]

    def resume(self):
        while not self.is_sound(snapshot := self.newest()):
            self.warn(f"{snapshot.path} is damaged")
            snapshot.path.rename(snapshot.path.with_suffix(".bad"))
        self.restore(snapshot)

    def is_sound(self, snapshot):
        try:
            return all(self.read(snapshot, name) for name in PARTS)
        except Exception:
            return False

    def warn(self, text):
        logging.warning(text)

    def read(self, snapshot, name):
        # A zip file has a checksum for each array.
        return dict(np.load(snapshot.path / f"{name}.npz"))

    def restore(self, snapshot):
        self.model.values = self.read(snapshot, "weights")
        self.adam.state = self.read(snapshot, "adam")
        self.restore_progress(self.read(snapshot, "progress"))

    def restore_progress(self, progress):
        self.done, self.batches = int(progress["done"]), int(progress["batches"])
        self.average = {name: progress[f"average/{name}"] for name in self.average}
        if self.plan.patience:
            self.best_score, self.waited = progress["best"], progress["waited"]
        if self.scaler:
            self.scaler.state = {name: progress[name] for name in self.scaler.state}

    def snapshots(self, directory):
        paths = [path for path in directory.glob("*") if re.fullmatch(r"step-\d+", path.name)]
        return [Snapshot(int(path.name[5:]), path) for path in paths]

    def weights(self, snapshot):
        return self.read(snapshot, "weights")
