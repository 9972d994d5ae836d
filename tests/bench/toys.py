"""Backends whose costs are known.

Most of their time is made up: they put their process's clock forward by hours. So no load on the machine
can move a figure by the `SLACK` that the tests allow.
"""

import errno
import os
import signal
import threading
import time
from itertools import count
from pathlib import Path

import numpy as np

from trainconform.backend import Backend, LoaderPart, TrainerPart, find_snapshots

SLACK = 500
BUILD, LOAD, COMPILE, SAVE, UPDATE, READ_WEIGHTS, BATCH = (3600 * hours for hours in (1, 2, 4, 8, 16, 32, 64))
PAUSE = 0.25
"""Real seconds."""


def spend(seconds):
    clock = time.perf_counter
    spent = getattr(clock, "spent", 0) + seconds
    real = getattr(clock, "real", clock)
    time.perf_counter = lambda: real() + spent
    time.perf_counter.spent, time.perf_counter.real = spent, real


class Trainer(TrainerPart):
    """It saves in place and never syncs. Its adapter reads the weights for the probe, as released ones do."""

    supports = ("save_every", "resume", "hooks")
    hook_comes_first = True

    def train(self, plan, probe):
        self.plan, self.folder = plan, Path(plan.directory)
        weights = plan.net.weights()
        self.state = np.ones(3 * sum(each.size for each in weights.values()), np.float32)
        spend(BUILD)
        first = self.restore() if plan.resume else 0
        for done in count(first):
            probe.update(done, [0], plan.learning_rate, self.read(weights, probe))
            self.begin_step()
            spend(UPDATE + (COMPILE if done == first else 0))
            self.state.copy()  # a step's temporaries
            self.end_step(probe, self.hook_comes_first)
            if plan.save_every and (done + 1) % plan.save_every == 0:
                spend(SAVE)
                self.save(self.folder / f"step-{done + 1}")
            self.end_step(probe, not self.hook_comes_first)

    def read(self, weights, probe):
        spend(READ_WEIGHTS)
        return {name: each.copy() for name, each in weights.items()}

    def begin_step(self):
        pass

    def end_step(self, probe, is_due):
        for hook in self.plan.hooks if is_due else ():
            probe.fired(hook)

    def save(self, path):
        self.state.tofile(path)

    def restore(self):
        spend(LOAD)
        return self.snapshots(self.folder)[-1].step

    def snapshots(self, directory):
        return find_snapshots(directory, r"step-(\d+)")


class HookAfterSave(Trainer):
    hook_comes_first = False


class NoHooks(Trainer):
    supports = ("save_every", "resume")


class Considerate(NoHooks):
    """Its adapter does all that the benchmark asks."""

    def read(self, weights, probe):
        return {} if probe.is_timed else super().read(weights, probe)

    def end_step(self, probe, is_due):
        if is_due:
            probe.stepped()


class CopiesTwice(Considerate):
    def save(self, path):
        first = self.state.copy()
        first.copy().tofile(path)


class KeepsItsBuffer(Considerate):
    def save(self, path):
        if not hasattr(self, "buffer"):
            self.buffer = self.state.copy()
        self.buffer.tofile(path)


class MapsItsFile(Considerate):
    def save(self, path):
        self.mapped = np.memmap(path, np.float32, "w+", shape=self.state.shape)
        self.mapped[:] = self.state

    def begin_step(self):
        self.mapped = None


class SavesInAFork(Considerate):
    """The fork lives until the next step, so that no sampler can miss it."""

    copies, child = 0, None

    def save(self, path):
        ready, says_ready = os.pipe()
        if not (child := os.fork()):
            held = [self.state.copy() for _ in range(self.copies)]
            self.state.tofile(path)
            os.write(says_ready, str(len(held)).encode())
            signal.pause()
        os.read(ready, 1)
        self.child = child

    def begin_step(self):
        if self.child:
            os.kill(self.child, signal.SIGKILL)
            os.waitpid(self.child, 0)
            self.child = None


class CopiesInAFork(SavesInAFork):
    copies = 1


class InBackground(Considerate):
    """The writer starts with the next step. It pauses before, amid and after its writes, and then renames."""

    supports = (*Considerate.supports, "background")
    writer = None

    def save(self, path):
        self.writer = threading.Thread(target=self.write, args=(self.state.copy(), path))

    def begin_step(self):
        if self.writer:
            self.writer.start()
            self.writer = None

    def write(self, state, path):
        time.sleep(PAUSE)
        with (draft := path.with_name("draft")).open("wb") as file:
            file.write(state[: len(state) // 2].data)
            time.sleep(PAUSE)
            file.write(state[len(state) // 2 :].data)
        time.sleep(PAUSE)
        draft.rename(path)


class SavesInEveryStep(Considerate):
    def begin_step(self):
        self.state.tofile(self.folder / f"extra-{time.time_ns()}")


class StartsAfresh(Considerate):
    def restore(self):
        return 0


class WritesNothing(Considerate):
    def save(self, path):
        pass


class Crashes(Considerate):
    def save(self, path):
        os.kill(os.getpid(), signal.SIGKILL)


class FindsTheDiskFull(Considerate):
    def save(self, path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Hangs(SavesInAFork):
    def save(self, path):
        super().save(path)
        if ledger := os.environ.get("HUNG_PIDS"):
            Path(f"{ledger}.draft").write_text(f"{os.getpid()} {self.child}")
            Path(f"{ledger}.draft").rename(ledger)
        signal.pause()


class Loader(LoaderPart):
    """Workers share a batch's time, and the tuner chooses four."""

    supports = ("workers",)
    tuned = 0

    def build(self, dataset, plan):
        spend(BUILD)
        return np.stack([dataset[index] for index in range(plan.batch_size)]), self.tuned or plan.workers

    def epoch(self, loader, number):
        for _ in range(10):
            spend(BATCH / max(1, loader[1]))
            yield loader[0]

    def array(self, batch):
        spend(READ_WEIGHTS)
        return batch

    def autotune(self, enable, steps):
        self.tuned = 4

    def workers(self, loader):
        return loader[1]


class ShortBatches(Loader):
    def array(self, batch):
        return batch[:1]


def __getattr__(name):
    """`bench.toys:CrashesBackend` is a backend whose one part is `Crashes`."""
    part = globals().get(name.removesuffix("Backend"))
    if part is None:
        raise AttributeError(name)
    method = "trainer" if issubclass(part, Trainer) else "loader"
    return type(name, (Backend,), {"name": "toy", "version": "1", method: lambda self: part()})
