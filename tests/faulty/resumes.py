import random
import signal

import numpy as np

from faulty.registry import fails
from plain import PlainLoader, PlainTrainer
from plain.model import Traced


@fails("resume.step-count", "where the restart begins: expected step 5; actual: step 0")
class TrainsAgainFromTheStart(PlainTrainer):
    """It ends on the right weights, and has lost its work all the same."""

    def resume(self):
        pass


@fails("resume.step-count", "the last step: expected step 12; actual: step 17")
class CountsTheLimitFromEachStart(PlainTrainer):
    def limit(self):
        return super().limit() + self.began


@fails("resume.step-count", "3 epochs, 4 batches to an epoch; SIGKILL after step 8")
class LosesAnEpochAfterItsLastStep(PlainTrainer):
    def limit(self):
        lost = self.plan.epochs and self.began and self.began % self.per_epoch == 0
        return super().limit() - (self.per_epoch if lost else 0)


@fails("resume.step-count", "finished its 6 steps")
class ChecksTheLimitOnlyAfterAStep(PlainTrainer):
    def limit(self):
        return max(super().limit(), self.began + bool(self.began % self.per_epoch))


@fails("resume.learning-rate", "step 6, learning rate: expected 0.005; actual: 0.01")
class RestartsTheSchedule(PlainTrainer):
    def rate(self, done):
        return super().rate(done - self.began)


@fails("resume.optimizer", "step 5, weights")
class ForgetsTheMoments(PlainTrainer):
    def restore(self, snapshot):
        fresh = self.adam.state
        super().restore(snapshot)
        self.adam.state = fresh


@fails("resume.triggers-once", "actual: [2, 4, 8, 10, 12]")
class SkipsTheFirstCheckAfterARestart(PlainTrainer):
    def is_due(self, period):
        return self.done > self.began + 1 and super().is_due(period)


@fails("resume.triggers-once", "actual: [2, 4, 6, 6, 8, 10, 12]")
class FiresAgainAtARestart(PlainTrainer):
    def loop(self):
        if self.began:
            self.call_hooks()
        super().loop()


@fails("resume.epoch-order", "step 5, samples")
class ReplaysTheFirstOrder(PlainTrainer):
    def order(self, epoch):
        return super().order(epoch - self.began // self.per_epoch)


@fails("resume.data-order", "step 6, samples")
class RestartsTheEpoch(PlainTrainer):
    def restore(self, snapshot):
        super().restore(snapshot)
        self.batches -= self.batches % self.per_epoch


@fails("resume.data-order", "shuffled; SIGKILL after step 5")
class SkipsIntoANewShuffle(ReplaysTheFirstOrder):
    pass


@fails("resume.random-state", "step 9, dropout's random draws")
class RestartsDropout(PlainTrainer):
    def dropout_generator(self, batches):
        return super().dropout_generator(batches - self.batches_at_first)


@fails("resume.random-state", "step 9, the dataset's random draws")
class ForgetsPythonsGenerator(PlainTrainer):
    def seed_dataset(self, batches):
        random.seed(batches - self.batches_at_first)
        np.random.seed(batches)


@fails("resume.accumulation", "step 3, samples")
class TakesUpdatesForBatches(PlainTrainer):
    def restore(self, snapshot):
        super().restore(snapshot)
        self.batches = self.done * 2 if self.plan.accumulate > 1 else self.done


@fails("resume.exact-mid-epoch", "step 6, dropout's random draws")
class RestartsDropoutAtTheEpoch(PlainTrainer):
    def dropout_generator(self, batches):
        return super().dropout_generator(batches - self.batches_at_first % self.per_epoch)


@fails("resume.exact", "restart 2 step 5, learning rate")
class SavesWhatItCountedSinceItsStart(PlainTrainer):
    """Right after one restart, and wrong after two."""

    scheduled = 0

    def state(self):
        state = super().state()
        state["progress"]["scheduled"] = self.done - self.began
        return state

    def restore(self, snapshot):
        super().restore(snapshot)
        self.scheduled = int(self.read(snapshot, "progress")["scheduled"])

    def rate(self, done):
        return super().rate(done - self.began + self.scheduled)


@fails("resume.sigterm", "expected one of step 5; actual: []")
class DiesOfSigterm(PlainTrainer):
    def heed_sigterm(self):
        pass


@fails("resume.sigterm", "actual: step 12")
class IgnoresSigterm(PlainTrainer):
    def heed_sigterm(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


@fails("resume.sigterm", "step 5, samples")
class SavesInTheSignalHandler(PlainTrainer):
    def heed_sigterm(self):
        def save_and_exit(*_):
            self.batches += 1
            self.save()
            raise SystemExit(1)

        signal.signal(signal.SIGTERM, save_and_exit)


@fails("resume.loader-state", "after the loop samples of the next epoch: expected")
class RestoresAFinishedEpoch(PlainLoader):
    def end_epoch(self, loader):
        pass


@fails("resume.loader-state", "a second restore")
class CountsFromItsRestore(PlainLoader):
    def set_state(self, loader, state):
        super().set_state(loader, state)
        loader.restored = state

    def get_state(self, loader):
        return loader.position - getattr(loader, "restored", 0)


@fails("resume.loader-state", "2 workers, shuffle; the state is taken after batch 1")
class CountsPrefetchedBatches(PlainLoader):
    def get_state(self, loader):
        return loader.position and loader.position + loader.workers


# Right in eager mode, and wrong in graph mode.

_GRAPH = "graph mode; 12 steps, 4 batches to an epoch"


class BindsArrays(Traced):
    """It follows updates in place, and misses a restore that rebinds."""

    def source(self, name, training):
        array = self.values[name]
        return lambda: array


@fails("resume.optimizer", f"{_GRAPH}; SIGKILL after step 4, which was saved; a restart step 5, weights")
class GraphKeepsTheArraysFromBeforeTheRestore(PlainTrainer):
    def capture(self, model):
        return BindsArrays(model)


@fails("resume.exact", f"{_GRAPH}, shuffled")
class StaleGraphInAChain(GraphKeepsTheArraysFromBeforeTheRestore):
    pass


@fails("resume.sigterm", f"{_GRAPH}, shuffled")
class GraphBlocksSigterm(PlainTrainer):
    def heed_sigterm(self):
        (IgnoresSigterm if self.plan.graph else PlainTrainer).heed_sigterm(self)


@fails("resume.learning-rate", f"{_GRAPH}, the rate halves every 3")
class GraphCountsItsOwnSchedule(PlainTrainer):
    def rate(self, done):
        return super().rate(done - (self.began if self.plan.graph else 0))


@fails("resume.random-state", f"{_GRAPH}, dropout")
class GraphHasAnUnsavedGenerator(PlainTrainer):
    def dropout_generator(self, batches):
        return super().dropout_generator(batches - (self.batches_at_first if self.plan.graph else 0))


@fails("resume.accumulation", "graph mode; 7 steps, 4 batches to an epoch, 3 batches to an update")
class GraphCountsOnlyUpdates(PlainTrainer):
    def restore(self, snapshot):
        super().restore(snapshot)
        self.batches = self.done if self.plan.graph else self.batches
