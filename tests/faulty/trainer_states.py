from faulty.registry import fails
from plain import PlainTrainer


def forgetting(*names):
    """A trainer whose snapshots lack these entries of its progress."""

    class Forgets(PlainTrainer):
        def restore_progress(self, progress):
            fresh = {name: value for name, value in super().progress().items() if name in names}
            super().restore_progress(progress | fresh)

    return Forgets


@fails("resume.loss-scale", "step 5, the loss scale: expected 32.0; actual: 16.0")
class ForgetsTheScale(forgetting("scale")):
    pass


@fails("resume.loss-scale", "step 7, the loss scale: expected 64.0; actual: 32.0")
class ForgetsItsGoodSteps(forgetting("good")):
    pass


@fails("resume.loss-scale", "overflows; SIGKILL after step 6")
class ForgetsItsBadSteps(forgetting("bad")):
    pass


@fails("resume.loss-scale", "step 5, the update: expected 'made'; actual: 'skipped'")
class RestoresAStaleOverflow(PlainTrainer):
    def overflowed(self, by_batch):
        return (self.plan.loss_scale and self.done == self.began > 0) or super().overflowed(by_batch)


@fails("resume.weight-average", "step 4, averaged weights")
class StartsTheAverageAgain(PlainTrainer):
    def restore(self, snapshot):
        super().restore(snapshot)
        self.average = {name: self.model.values[name].copy() for name in self.average}


@fails("resume.weight-average", "step 5, averaged weights")
class WarmsTheAverageUpAgain(PlainTrainer):
    def decay(self):
        count = self.done - self.began
        return min(self.plan.average, count / (1 + count))


@fails("resume.weight-average", "weights that the restart begins with")
class ResumesFromTheAverage(PlainTrainer):
    def restore(self, snapshot):
        super().restore(snapshot)
        if self.plan.average:
            self.model.values = {name: each.copy() for name, each in self.average.items()}


@fails("resume.early-stopping", "the last step: expected 20; actual: 28")
class ForgetsTheBestScore(forgetting("best")):
    pass


@fails("resume.early-stopping", "the last step: expected 20; actual: 24")
class ForgetsHowLongItWaited(forgetting("waited")):
    pass


@fails("resume.early-stopping", "SIGKILL after step 12")
class SavesBeforeTheCheck(PlainTrainer):
    def check_patience(self):
        self.before_the_check = super().progress()
        super().check_patience()

    def progress(self):
        return getattr(self, "before_the_check", None) or super().progress()


@fails("resume.stays-stopped", "the last step: expected 20; actual: 24")
class StopsOnlyAfterACheck(PlainTrainer):
    def is_out_of_patience(self):
        return self.done > self.began and self.done % self.per_epoch == 0 and super().is_out_of_patience()


@fails("resume.same-snapshots", "snapshots left: expected [10, 14, 16]; actual: [6, 10, 14, 16]")
class LeavesTheOldBest(PlainTrainer):
    """It passes snapshot.keeps-best, where no restart finds a better score."""

    def resume(self):
        super().resume()
        self.old_best = self.best(self.oldest_first())

    def doomed(self, snapshots):
        return [each for each in super().doomed(snapshots) if each != getattr(self, "old_best", None)]


@fails("resume.same-snapshots", "expected [10, 14, 16]; actual: [14, 16]")
class ForgetsWhichWasBest(PlainTrainer):
    def best(self, snapshots):
        return super().best([each for each in snapshots if each.step > self.began])


@fails("resume.same-snapshots", "keep all and the best")
class MissesTheFirstSaveAfterARestart(PlainTrainer):
    """It does so early in the job, so that rotation hides it."""

    def write(self, step, state):
        if not (self.began and step == self.began + 2 and step < 8):
            super().write(step, state)


@fails("resume.same-snapshots", "SIGTERM after step 4")
class CountsItsPeriodFromTheLastSave(PlainTrainer):
    def is_save_due(self):
        return (self.done - self.began) % self.plan.save_every == 0
