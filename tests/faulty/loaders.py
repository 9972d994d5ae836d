import os
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import resource_tracker, shared_memory

import numpy as np

from faulty.registry import fails
from plain import PlainLoader


@fails("loader.covers-epoch", "batches of 3")
class AlwaysDropsTheTail(PlainLoader):
    def build(self, dataset, plan):
        return super().build(dataset, replace(plan, drop_last=True))


@fails("loader.covers-epoch", "batches of 5, 0 workers, drop_last")
class DropsAFullLastBatch(PlainLoader):
    def batches(self, loader, number):
        batches = super().batches(replace(loader, plan=replace(loader.plan, drop_last=False)), number)
        return batches[:-1] if loader.plan.drop_last else batches


@fails("loader.covers-epoch", "batches of 16, 2 workers")
class DealsOnlyWholeRounds(PlainLoader):
    def in_workers(self, loader, batches, number):
        return super().in_workers(loader, batches[: len(batches) // loader.workers * loader.workers], number)


@fails("loader.order-ignores-workers", "3 workers against 0")
class ReadsWorkerByWorker(PlainLoader):
    def in_workers(self, loader, batches, number):
        dealt = [batch for worker in range(loader.workers) for batch in batches[worker :: loader.workers]]
        return super().in_workers(loader, dealt, number)


@fails("loader.order-ignores-workers", "3 workers against 0")
class YieldsInOrderOfArrival(PlainLoader):
    def in_workers(self, loader, batches, number):
        with ThreadPoolExecutor(loader.workers) as pool:
            pending = [pool.submit(self.fetch, loader, batch, number) for batch in batches]
            arrived = []
            for future in pending:
                future.add_done_callback(arrived.append)
        return [future.result() for future in (arrived if loader.workers > 1 else pending)]


@fails("loader.covers-epoch", "sizes of the batches")
class IgnoresTheBatchSize(PlainLoader):
    def batches(self, loader, number):
        return [[index] for batch in super().batches(loader, number) for index in batch]


@fails("loader.reshuffles", "2 ranks")
class ShufflesOnceOnRanks(PlainLoader):
    def order(self, loader, number):
        return super().order(loader, 0 if loader.plan.ranks else number)


@fails("loader.worker-error", "sample 3 raises")
class HearsOnlyTheFirstWorker(PlainLoader):
    def work(self, loader, batches, number, pipe):
        for batch in batches:
            try:
                pipe.send(self.fetch(loader, batch, number))
            except ValueError as error:
                pipe.send(error if batches[0][0] == 0 else self.fetch(loader, [0], number))


@fails("loader.reshuffles", "expected 3; actual: 1")
class ShufflesOnce(PlainLoader):
    def order(self, loader, number):
        return super().order(loader, 0)


@fails("loader.reshuffles", "under the same seed")
class IgnoresTheSeed(PlainLoader):
    def order(self, loader, number):
        return np.random.default_rng().permutation(len(loader.dataset))


@fails("loader.worker-randomness", "from numpy.random")
class LeavesNumpyForked(PlainLoader):
    def seed(self, *key):
        state = np.random.get_state()
        super().seed(*key)
        np.random.set_state(state)


@fails("loader.worker-randomness", "from the framework's generator")
class LeavesItsOwnGeneratorForked(PlainLoader):
    def seed(self, *key):
        generator = self.generator
        super().seed(*key)
        self.generator = generator


@fails("loader.worker-randomness", "expected 24; actual: 8")
class SeedsWithoutTheEpoch(PlainLoader):
    def seed(self, seed, number, *batch):
        super().seed(seed, *batch)


@fails("loader.own-generator", "expected 24; actual: 4")
class OnlyWarnsOfAGenerator(PlainLoader):
    def refuse(self):
        warnings.warn("each worker copies the dataset's generator", stacklevel=1)


@fails("loader.own-generator", "default_rng(0) in a transform")
class LooksOnlyAtAttributes(PlainLoader):
    def generators_in(self, dataset):
        return [each for each in super().generators_in(dataset) if each in vars(dataset).values()]


@fails("loader.own-generator", "Random(0) in an attribute")
class KnowsOnlyNumpysGenerators(PlainLoader):
    def generators_in(self, dataset):
        return [each for each in super().generators_in(dataset) if not isinstance(each, random.Random)]


@fails("loader.own-generator", "expected 24; actual: 8")
class AdvancesGeneratorsByWorkerAlone(OnlyWarnsOfAGenerator):
    def work(self, loader, batches, number, pipe):
        for generator in self.generators_in(loader.dataset):
            generator.random(100 * batches[0][0])
        super().work(loader, batches, number, pipe)


@fails("loader.own-generator", "expected 8; actual: 4")
class RefusesAGeneratorAfterAnEpoch(OnlyWarnsOfAGenerator):
    def end_epoch(self, loader):
        if self.generators_in(loader.dataset):
            PlainLoader.refuse(self)


@fails("loader.draws-ignore-workers", "sample 0's draws from random")
class SeedsByWorker(PlainLoader):
    def seed(self, *key):
        super().seed(os.getpid(), *key)


@fails("loader.ranks-partition", "equal counts")
class DoesNotPad(PlainLoader):
    def share(self, order, rank, ranks):
        return order[rank::ranks]


@fails("loader.ranks-partition", "samples on all ranks together")
class ShufflesByRank(PlainLoader):
    def order(self, loader, number):
        return super().order(loader, number + 10 * loader.plan.rank)


@fails("loader.ranks-partition", "expected at most 12; actual: 36")
class GivesEachRankEverything(PlainLoader):
    def share(self, order, rank, ranks):
        return order


@fails("loader.worker-error", "actual: RuntimeError: a worker failed")
class HidesTheCause(PlainLoader):
    def receive(self, pipe):
        if isinstance(batch := pipe.recv(), Exception):
            print(batch)
            raise RuntimeError("a worker failed")
        return [batch]


@fails("loader.worker-error", "0 workers; sample 5 raises a ValueError reading the epoch: expected it comes")
class HangsOnAnErrorWithNoWorkers(PlainLoader):
    def fetch(self, loader, batch, number):
        try:
            return super().fetch(loader, batch, number)
        except ValueError:
            if loader.workers:
                raise
            threading.Event().wait()


@fails("loader.worker-death", "it hung")
class WaitsForADeadWorker(PlainLoader):
    def receive(self, pipe):
        try:
            return [pipe.recv()]
        except EOFError:
            threading.Event().wait()


@fails("loader.worker-death", "a quiet end")
class SkipsADeadWorker(PlainLoader):
    def receive(self, pipe):
        try:
            return [pipe.recv()]
        except EOFError:
            return []


@fails("loader.no-short-epoch", "a quiet end after the samples [0, 1, 2, 3]")
class PassesStopIterationOn(PlainLoader):
    def epoch(self, loader, number):
        return map(lambda batch: np.stack([loader.dataset[i] for i in batch]), self.batches(loader, number))  # noqa: C417


@fails(
    "loader.no-leftovers",
    "the consumer gets SIGKILL what is left behind: expected nothing; actual: processes: 2",
)
class WorkersOutliveTheirParent(PlainLoader):
    def work(self, *arguments):
        try:
            super().work(*arguments)
        finally:
            time.sleep(600)


@fails("loader.no-leftovers", "actual: processes: 6")
class NeverDismissesWorkers(WorkersOutliveTheirParent):
    def dismiss(self, pids):
        pass


@fails("loader.no-leftovers", "actual: threads: 3")
class LeavesAThread(PlainLoader):
    def dismiss(self, pids):
        super().dismiss(pids)
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()


@fails("loader.no-leftovers", "actual: shared-memory files: 3")
class LeavesSharedMemory(PlainLoader):
    def in_workers(self, loader, batches, number):
        resource_tracker.register = resource_tracker.unregister = lambda *_: None
        block = shared_memory.SharedMemory(create=True, size=64)
        block.close()
        yield from super().in_workers(loader, batches, number)
        block.unlink()


@fails("loader.stream-not-duplicated", "does not shard itself")
class EachWorkerReadsTheStream(PlainLoader):
    position = (0, 1)

    def stream(self, loader):
        for worker in range(loader.workers or 1):
            self.position = (worker, loader.workers or 1)
            yield from super().stream(loader)

    def worker(self):
        return self.position


@fails("loader.stream-not-duplicated", "shards itself by worker")
class OneWorkerReadsOnlyItsShard(PlainLoader):
    def worker(self):
        return 0, 2


@fails("loader.kept-batches", "samples in the kept batches")
class ReusesFourBuffers(PlainLoader):
    def in_workers(self, loader, batches, number):
        ring = np.zeros((4, 2, 2), np.int64)
        for position, batch in enumerate(super().in_workers(loader, batches, number)):
            ring[position % 4] = batch
            yield ring[position % 4]


@fails("autotune.disabled-keeps-workers", "expected 0; actual: 4")
class CannotBeSwitchedOff(PlainLoader):
    def autotune(self, enable, steps):
        self.tuning |= enable


@fails("autotune.same-samples", "batches of epoch 0")
class LosesTheTrialBatch(PlainLoader):
    def tune(self, loader, batches, number):
        list(super().tune(loader, batches, number))
        return ()


@fails("autotune.same-order", "batches of epoch 0")
class TrialUsesUpAShuffle(PlainLoader):
    def order(self, loader, number):
        return super().order(loader, number + loader.tuning)


@fails("autotune.distributed-sampler", "2 ranks")
class TunesWithAPlainSampler(PlainLoader):
    def build(self, dataset, plan):
        return super().build(dataset, replace(plan, ranks=None, rank=0) if self.tuning else plan)


@fails("autotune.same-draws", "draws in epoch 0")
class TrialUsesUpDraws(PlainLoader):
    def seed(self, *key):
        pass

    def build(self, dataset, plan):
        if self.tuning:
            random.random()
        return super().build(dataset, plan)


@fails("autotune.any-loader", "ZeroDivisionError")
class AveragesOverNoBatches(PlainLoader):
    def build(self, dataset, plan):
        loader = super().build(dataset, plan)
        if self.tuning:
            loader.cost = 1 / len(self.batches(loader, 0))
        return loader


@fails("autotune.enable-alone", "expected on")
class NeedsTuningSteps(PlainLoader):
    def autotune(self, enable, steps):
        if steps is not None:
            self.tuning = enable


@fails("autotune.enable-alone", "expected off")
class NeedsTuningStepsToStop(PlainLoader):
    def autotune(self, enable, steps):
        if enable or steps is not None:
            self.tuning = enable


@fails("autotune.finds-faster-setting", "2 cores")
class StaysUnderHalfTheCores(PlainLoader):
    def tune(self, loader, batches, number):
        loader.workers = max(0, os.cpu_count() // 2 - 1)
        return ()
