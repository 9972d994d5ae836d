from dataclasses import replace

from faulty.registry import fails
from plain import PlainLoader

STREAM, TWICE, WORKERS = "resume.shuffled-stream", "resume.stream-twice", "resume.other-worker-count"


@fails(
    STREAM,
    "after batch 1 of epoch 1 rows of the resumed epoch: expected none lost or repeated; actual: 8 lost",
)
class ForgetsItsBuffer(PlainLoader):
    def set_state(self, loader, state):
        loader.skip = state and state + loader.plan.buffer_size // loader.plan.batch_size


@fails(STREAM, "actual: 4 repeated")
class RestartsItsShard(PlainLoader):
    def set_state(self, loader, state):
        loader.skip = state - state % 3


@fails(STREAM, "after batch 3 of epoch 1 rows of the resumed epoch")
class SkipsAShardAtItsBoundary(PlainLoader):
    def set_state(self, loader, state):
        loader.skip = state + 3 if state == 3 else state


@fails(STREAM, "after batch 10 of epoch 1 rows of the resumed epoch")
class LosesADrainingBuffer(PlainLoader):
    def set_state(self, loader, state):
        left = len(loader.dataset) - state * loader.plan.batch_size
        loader.skip = state if left > loader.plan.buffer_size else len(loader.dataset)


@fails(STREAM, "after the last batch of epoch 1 rows of the resumed epoch")
class RepeatsItsLastBatch(PlainLoader):
    def set_state(self, loader, state):
        loader.skip = min(state, len(self.batches(loader, 0)) - 1)


@fails(STREAM, "after the loop of epoch 1 rows of the next epoch")
class RestoresADrainedStream(PlainLoader):
    def end_epoch(self, loader):
        pass


@fails(STREAM, "after batch 1 of epoch 1 rows of the next epoch")
class StartsEachEpochAtItsCut(PlainLoader):
    def set_state(self, loader, state):
        loader.skip = loader.restored = state

    def end_epoch(self, loader):
        loader.position, loader.skip = 0, getattr(loader, "restored", 0)


@fails(STREAM, "of epoch 2 rows of the resumed epoch")
class ResumesInTheFirstEpochsOrder(PlainLoader):
    def batches(self, loader, number):
        return super().batches(loader, 0 if loader.position else number)


@fails(TWICE, "of epoch 2, and again one batch after the resume")
class SavesTheFirstEpochOnceRestored(PlainLoader):
    def get_state(self, loader):
        return loader.position, hasattr(loader, "is_confused")

    def set_state(self, loader, state):
        loader.skip, loader.is_confused = state

    def batches(self, loader, number):
        return super().batches(loader, 0 if loader.position and loader.is_confused else number)


@fails(TWICE, "rows of the twice resumed epoch")
class CountsRowsFromItsRestore(PlainLoader):
    def set_state(self, loader, state):
        loader.skip = loader.restored = state

    def get_state(self, loader):
        return max(0, loader.position - getattr(loader, "restored", 0))


@fails(STREAM, "2 workers; the state is taken after batch 1 of epoch 1 going on: expected it succeeds")
class CannotRestoreItsWorkers(PlainLoader):
    def set_state(self, loader, state):
        loader.skip = [state][loader.workers]


@fails(STREAM, "3 workers; the state is taken after batch 1")
class CountsTheTurnsOfIdleWorkers(PlainLoader):
    def get_state(self, loader):
        return loader.position and loader.position + max(0, loader.workers - len(loader.shards))


@fails(STREAM, "2 ranks; the state is taken after batch 1")
class ResumesEachRankAsTheFirst(PlainLoader):
    def batches(self, loader, number):
        plan = replace(loader.plan, rank=0) if loader.position else loader.plan
        return super().batches(replace(loader, plan=plan), number)


class KnowsItsWorkers(PlainLoader):
    def get_state(self, loader):
        return loader.position, loader.workers

    def set_state(self, loader, state):
        loader.skip, saved = state
        if saved != loader.workers:
            self.change(loader, saved)


@fails(WORKERS, "actual: AssertionError, which has no message")
class AssertsItsWorkerCount(KnowsItsWorkers):
    def change(self, loader, saved):
        raise AssertionError


@fails(WORKERS, "actual: KeyError: 'worker_1', which no check of the state raised")
class LooksUpAMissingWorker(KnowsItsWorkers):
    def change(self, loader, saved):
        return {}[f"worker_{loader.workers}"]


@fails(WORKERS, "30 map-style samples, batches of 4, 2 workers")
class StartsOverWithOtherWorkers(KnowsItsWorkers):
    def change(self, loader, saved):
        loader.skip = 0


@fails(
    WORKERS, "20] rows, batches of 4, 2 workers; the state is taken after batch 3 of epoch 1; resumed with 1"
)
class DropsTheShardsOfALostWorker(KnowsItsWorkers):
    def change(self, loader, saved):
        loader.skip += bool(loader.shards) and loader.workers < saved


@fails(WORKERS, "rows of the next epoch")
class KeepsTheOldWorkersShares(KnowsItsWorkers):
    def change(self, loader, saved):
        loader.changed = True

    def end_epoch(self, loader):
        loader.position, loader.skip = 0, int(hasattr(loader, "changed"))


@fails(WORKERS, "rows before the refusal: expected none repeated")
class RefusesTooLate(KnowsItsWorkers):
    def change(self, loader, saved):
        loader.skip, loader.changed = 0, True

    def end_epoch(self, loader):
        if hasattr(loader, "changed"):
            raise ValueError("the number of workers has changed")
        super().end_epoch(loader)
