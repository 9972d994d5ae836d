"""Correct trainers that batch, count and evaluate in other ways than the plain one, and faulty twins."""

import warnings

import numpy as np

from plain import PlainBackend, PlainTrainer
from trainconform.backend import Unsupported


def backend(trainer):
    return type(trainer.__name__, (PlainBackend,), {"trainer": lambda _: trainer()})


class _WholeBatches(PlainTrainer):
    def rows(self, epoch):
        return self.order(epoch)

    def position(self):
        return self.batches * self.plan.batch_size

    def batch(self):
        start, dataset = self.position(), self.plan.dataset()
        rows = np.concatenate([self.rows(epoch) for epoch in range(self.batches + 1)])
        samples = [dataset[index] for index in rows[start : start + self.plan.batch_size]]
        return [np.stack(column) for column in zip(*samples, strict=True)]


@backend
class CarriesRowsOver(_WholeBatches):
    pass


@backend
class DropsTheLastRows(_WholeBatches):
    def rows(self, epoch):
        return self.order(epoch)[: self.plan.samples // self.plan.batch_size * self.plan.batch_size]

    def limit(self):
        whole = self.plan.samples // self.plan.batch_size
        return self.plan.epochs * whole if self.plan.epochs else self.plan.steps


@backend
class PadsTheLastBatch(_WholeBatches):
    def rows(self, epoch):
        return np.resize(self.order(epoch), self.per_epoch * self.plan.batch_size)


@backend
class CarriesOverAndRestartsTheEpoch(_WholeBatches):
    def position(self):
        return super().position() - self.batches_at_first * self.plan.batch_size % self.plan.samples


@backend
class SamplesWithReplacement(PlainTrainer):
    def order(self, epoch):
        return np.random.default_rng(epoch).integers(self.plan.samples, size=self.plan.samples)


class _NoEpochs(PlainTrainer):
    supports = tuple(name for name in PlainTrainer.supports if name != "epochs")

    def check(self, plan):
        if any(hook.unit == "epoch" for hook in plan.hooks):
            raise Unsupported("the loop has no epochs")


RefusesEpochHooks = backend(_NoEpochs)


class _SkipsEpochHooks(PlainTrainer):
    def call_hooks(self):
        for hook in self.plan.hooks:
            if hook.unit == "iteration" and self.is_due(hook.period):
                self.probe.fired(hook)


@backend
class IgnoresEpochHooks(_SkipsEpochHooks):
    supports = _NoEpochs.supports


HasEpochsAndNoEpochHooks = backend(_SkipsEpochHooks)


@backend
class NoEpochsAndLateHooks(_NoEpochs):
    def is_due(self, period):
        return self.done > self.began + 1 and super().is_due(period)


@backend
class WarnsOfFloat32(PlainTrainer):
    def dtype(self):
        if self.plan.precision == "float16":
            warnings.warn("this device has no such type", stacklevel=1)
            return None
        return self.plan.precision


@backend
class RefusesHalves(PlainTrainer):
    def check(self, plan):
        if plan.precision:
            raise ValueError("it needs a GPU")


@backend
class PrintsAndStaysInFloat32(PlainTrainer):
    def dtype(self):
        if self.plan.precision:
            print("mixed precision: on")


@backend
class LeavesSkippedStepsUncounted(PlainTrainer):
    def skip(self, gradients):
        self.done -= 1

    def write(self, step, state):
        if (path := self.folder / f"step-{step}").exists():
            path.rename(self.folder / f"replaced-{self.batches}")
        super().write(step, state)


@backend
class ChecksPatienceBeforeTheNextStep(PlainTrainer):
    """Its snapshot is from before the check, which a restart makes first."""

    def check_patience(self):
        pass

    def is_out_of_patience(self):
        if self.done:
            self.score = self.probe.score
            super().check_patience()
        return super().is_out_of_patience()


@backend
class ForgetsTheMomentsAndHasAnAverage(PlainTrainer):
    def restore(self, snapshot):
        fresh = self.adam.state
        super().restore(snapshot)
        self.adam.state = fresh


@backend
class CannotKeepTheBest(PlainTrainer):
    def best(self, snapshots):
        if len(snapshots) > 2:
            raise ValueError("no score")


@backend
class FromTheLastRelease(PlainTrainer):
    supports = PlainTrainer.supports[: PlainTrainer.supports.index("precision")]
