import copy
import json
import mmap
import shutil
from pathlib import Path

import numpy as np

from faulty.registry import fails
from plain import PlainTrainer
from plain.forking import ForkingTrainer
from trainconform.backend import Snapshot


@fails("snapshot.keeps-newest", "actual: [10, 20, 30, 40, 50]")
class KeepsOldest(PlainTrainer):
    def doomed(self, snapshots):
        return snapshots[self.plan.keep :]


@fails("snapshot.keeps-newest", "actual: [950, 960, 970, 980, 990]")
class SortsNamesAsText(PlainTrainer):
    def oldest_first(self):
        return sorted(self.snapshots(self.folder), key=lambda snapshot: snapshot.path.name)


@fails("snapshot.keeps-newest", "expected [6]; actual: [2, 4, 6]")
class KeepsAllWhenTheLimitIsOne(PlainTrainer):
    def doomed(self, snapshots):
        return snapshots[:-1][: -(self.plan.keep - 1)]


@fails("snapshot.keeps-all", "actual: [6, 8,")
class KeepsTenByDefault(PlainTrainer):
    def doomed(self, snapshots):
        return snapshots[: -(self.plan.keep or 10)]


@fails("snapshot.keeps-all", "actual: []")
class TakesNoLimitForZero(PlainTrainer):
    def doomed(self, snapshots):
        return super().doomed(snapshots) if self.plan.keep else snapshots


@fails("snapshot.keeps-best", "expected step 4 among them")
class KeepsWorst(PlainTrainer):
    def best(self, snapshots):
        return max(snapshots, key=lambda snapshot: self.read(snapshot, "progress")["score"])


@fails("snapshot.keeps-best", "a restart to 20")
class ForgetsBestOnRestart(PlainTrainer):
    def best(self, snapshots):
        return super().best([snapshot for snapshot in snapshots if snapshot.step > self.began])


@fails("snapshot.keeps-best", "in ./run")
class ComparesPathsBySpelling(PlainTrainer):
    def best(self, snapshots):
        best = super().best(snapshots)
        return best if str(best.path) == f"{self.plan.directory}/{best.path.name}" else None


@fails("snapshot.keeps-best", "expected those of step 4; actual: those of step 12")
class OverwritesTheBest(PlainTrainer):
    def rotate(self):
        super().rotate()
        self.write_part(self.best(self.oldest_first()).path / "weights.npz", self.model.values)


@fails("snapshot.keeps-best", "expected at most 3")
class StopsRotatingToKeepTheBest(PlainTrainer):
    def doomed(self, snapshots):
        return [] if self.plan.keep_best else super().doomed(snapshots)


@fails("snapshot.async-isolated", "step 6, weights")
class WritesLiveMoments(PlainTrainer):
    def state(self):
        return super().state() | {"adam": self.adam.state}


@fails("snapshot.ignores-mtime", "a failure after 5 steps")
class PrefersARescueOnlyIfItIsNewer(PlainTrainer):
    def newest(self):
        *_, regular, last = self.oldest_first()
        stale = last.step % 2 and last.path.stat().st_mtime < regular.path.stat().st_mtime
        return regular if stale else last


@fails("snapshot.holds-its-step", "expected those of step 2; actual: those of step 1")
class SavesWeightsOfTheStepBefore(PlainTrainer):
    def batch(self):
        self.before = super().state()["weights"]
        return super().batch()

    def state(self):
        return super().state() | {"weights": self.before}


@fails("snapshot.holds-its-step", "where the restart begins: expected step 10; actual: step 0")
class NeverResumes(PlainTrainer):
    def restore(self, snapshot):
        pass


@fails("snapshot.holds-its-step", "weights that the restart begins with")
class RestoresOnlyTheCounter(PlainTrainer):
    def restore(self, snapshot):
        self.done = snapshot.step


@fails("snapshot.async-isolated", "expected those of step 5")
class WritesLiveWeights(PlainTrainer):
    def state(self):
        return super().state() | {"weights": self.model.values}


@fails("snapshot.rotates-after-restart", "expected [4, 6, 8]; actual: [2, 4, 6, 8]")
class RotatesOnlyItsOwn(PlainTrainer):
    def doomed(self, snapshots):
        return super().doomed([snapshot for snapshot in snapshots if snapshot.step > self.began])


@fails("snapshot.spares-other-files", "step-2.bak/adam.npz was deleted")
class DeletesByLoosePattern(PlainTrainer):
    def rotate(self):
        for snapshot in self.doomed(self.oldest_first()):
            for path in self.folder.glob(f"{snapshot.path.name}*"):
                shutil.rmtree(path)


@fails("snapshot.spares-other-files", "notes.tmp was deleted")
class SweepsTemporaryFiles(PlainTrainer):
    def rotate(self):
        super().rotate()
        for path in self.folder.glob("*.tmp"):
            path.unlink()


class TrustsItsIndex(PlainTrainer):
    """Keeps a list of absolute paths, and believes it."""

    def oldest_first(self):
        index = self.folder / "index.json"
        return (
            [Snapshot(step, Path(path)) for step, path in json.loads(index.read_text())]
            if index.exists()
            else []
        )

    def is_sound(self, snapshot):
        return True

    def rotate(self):
        listed = [*self.oldest_first(), Snapshot(self.done, self.folder.absolute() / f"step-{self.done}")]
        for snapshot in self.doomed(listed):
            shutil.rmtree(snapshot.path)
            listed.remove(snapshot)
        (self.folder / "index.json").write_text(json.dumps([[each.step, str(each.path)] for each in listed]))


@fails("snapshot.spares-other-files", "the original's files")
class RotatesTheOriginal(TrustsItsIndex):
    pass


@fails("snapshot.moved-folder", "FileNotFoundError")
class LooksInTheOldPlace(TrustsItsIndex):
    pass


@fails("snapshot.old-file-removed", "FileNotFoundError")
class MissesADeletedSnapshot(TrustsItsIndex):
    pass


@fails("snapshot.on-error", "RuntimeError after 4 steps")
class ListsAStepTwice(TrustsItsIndex):
    pass


@fails("snapshot.on-error", "expected step 5 among them")
class SavesNothingOnError(PlainTrainer):
    failures = ()


@fails("snapshot.on-interrupt", "expected step 5 among them")
class CatchesOnlyException(PlainTrainer):
    failures = (Exception,)


@fails("snapshot.limit-lowered", "actual: [8, 10, 12, 14, 16]")
class DeletesOneAtATime(PlainTrainer):
    def doomed(self, snapshots):
        return super().doomed(snapshots)[:1]


@fails("snapshot.zero-limit", "IndexError")
class KeepsNothing(PlainTrainer):
    def check(self, plan):
        pass

    def doomed(self, snapshots):
        return snapshots[: max(0, len(snapshots) - self.plan.keep)]

    def loop(self):
        if self.plan.resume:
            self.newest()
        super().loop()


@fails("snapshot.ignores-mtime", "expected step 12; actual: step 8")
class SortsByTime(PlainTrainer):
    def oldest_first(self):
        return sorted(self.snapshots(self.folder), key=lambda each: (each.path.stat().st_mtime, each.step))


@fails("trainer.stops-at-limit", "expected 1; actual: 2")
class TakesOneStepMore(PlainTrainer):
    def limit(self):
        return super().limit() + 1


@fails("trainer.stops-at-limit", "expected 9; actual: 6")
class RoundsEpochsDown(PlainTrainer):
    def limit(self):
        return (
            self.plan.epochs * (self.plan.samples // self.plan.batch_size)
            if self.plan.epochs
            else self.plan.steps
        )


@fails("trainer.stops-at-limit", "it went on until the suite stopped it")
class CountsItsBatchesFirst(PlainTrainer):
    def limit(self):
        return (
            min(super().limit(), len(list(self.plan.endless_batches())))
            if self.plan.endless
            else super().limit()
        )


@fails("trainer.trigger-interval", "every iteration")
class SkipsTheFirstCheck(PlainTrainer):
    def is_due(self, period):
        return self.done > 1 and super().is_due(period)


@fails("trainer.trigger-interval", "actual: [1, 6, 11, 16, 21]")
class CountsFromZero(PlainTrainer):
    def is_due(self, period):
        return (self.done - 1) % period == 0


@fails("trainer.cleans-up-on-error", "actual: no exception")
class SwallowsTheError(PlainTrainer):
    def on_failure(self, error):
        self.probe.on_error()


@fails("trainer.cleans-up-on-error", "actual: ['error hook']")
class FinalizesOnlyOnSuccess(PlainTrainer):
    def finalize(self):
        if self.done == self.limit():
            super().finalize()


# Right in eager mode, and wrong in graph mode.


@fails("snapshot.holds-its-step", "graph mode; 10 steps, a save every 2, keep 5 weights in the snapshot of")
class SavesTheModelThatItCapturedFrom(PlainTrainer):
    def capture(self, model):
        self.original = copy.deepcopy(model)
        return super().capture(model)

    def state(self):
        return super().state() | ({"weights": self.original.values} if self.plan.graph else {})


@fails("snapshot.async-isolated", "graph mode; a background save at step 5")
class WritesTheGraphsOwnBuffers(PlainTrainer):
    def state(self):
        return super().state() | ({"weights": self.model.values} if self.plan.graph else {})


@fails("snapshot.on-error", "graph mode; a save every 2, keep 2; RuntimeError after 5 steps")
class CannotSaveAFailedGraph(PlainTrainer):
    def on_failure(self, error):
        if self.plan.graph:
            raise error
        super().on_failure(error)


@fails("snapshot.async-isolated", "expected those of step 5")
class ForksOverSharedWeights(ForkingTrainer):
    """A fork has its own copy of all memory but that which is shared."""

    def gradients(self, batch):
        if self.done == 0:
            self.shared = {
                name: np.ndarray(value.shape, value.dtype, mmap.mmap(-1, value.nbytes))
                for name, value in self.model.values.items()
            }
        self.publish()
        return super().gradients(batch)

    def publish(self):
        for name, value in getattr(self, "shared", {}).items():
            value[...] = self.model.values[name]

    def save(self):
        self.publish()
        super().save()

    def state(self):
        return super().state() | {"weights": getattr(self, "shared", self.model.values)}
