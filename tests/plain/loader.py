"""A loader that forks its workers for each epoch, and reads their pipes in turn."""

import io
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import time
from dataclasses import dataclass

import numpy as np

from trainconform.backend import LoaderPart, LoaderPlan


@dataclass
class Loader:
    dataset: object
    plan: LoaderPlan
    workers: int
    tuning: bool
    position: int = 0
    skip: int = 0
    shards: list | None = None  # of a sharded stream: each one's indices


class PlainLoader(LoaderPart):
    supports = ("workers", "shuffle", "drop_last", "ranks", "batches", "buffer_size", "saved_workers")

    def __init__(self):
        self.generator = np.random.default_rng(0)
        self.tuning = False

    def build(self, dataset, plan):
        if plan.workers and self.generators_in(dataset):
            self.refuse()
        return Loader(dataset, plan, plan.workers, self.tuning)

    build_stream = build

    def write_shards(self, shards, folder):
        np.savez(folder / "shards.npz", *shards)

    def build_sharded(self, shards, folder, plan):
        with np.load(folder / "shards.npz") as stored:
            shards = list(stored.values())
        rows, ends = np.concatenate(shards), np.cumsum([len(shard) for shard in shards])
        return Loader(rows, plan, plan.workers, False, shards=np.split(np.arange(len(rows)), ends[:-1]))

    def generators_in(self, dataset):
        found = []

        class Finder(pickle.Pickler):
            def persistent_id(self, thing):
                if isinstance(thing, np.random.Generator | np.random.RandomState | random.Random):
                    found.append(thing)
                return "not looked into" if isinstance(thing, LoaderPart) else None

        Finder(io.BytesIO()).dump(dataset)
        return found

    def refuse(self):
        raise ValueError("each worker would copy the dataset's generator")

    def epoch(self, loader, number):
        if not hasattr(loader.dataset, "__len__"):
            yield from self.stream(loader)
            return
        loader.position, loader.skip = loader.skip, 0
        for batch in self.read(loader, self.batches(loader, number)[loader.position :], number):
            loader.position += 1
            yield batch
        self.end_epoch(loader)

    def end_epoch(self, loader):
        loader.position = 0

    def get_state(self, loader):
        return loader.position

    def set_state(self, loader, state):
        loader.skip = state

    def read(self, loader, batches, number):
        if loader.tuning and not loader.workers and batches:
            yield from self.tune(loader, batches, number)
        if loader.workers:
            yield from self.in_workers(loader, batches, number)
        else:
            yield from (self.fetch(loader, batch, number) for batch in batches)

    def stream(self, loader):
        rows = iter(loader.dataset)
        while batch := list(itertools.islice(rows, loader.plan.batch_size)):
            yield np.stack(batch)

    def order(self, loader, number):
        count = len(loader.dataset)
        shuffler = np.random.default_rng([loader.plan.seed, number])
        if loader.shards and loader.plan.shuffle:
            return self.through_buffer(loader, shuffler)
        return shuffler.permutation(count) if loader.plan.shuffle else np.arange(count)

    def through_buffer(self, loader, shuffler):
        order, buffer = [], []
        for shard in shuffler.permutation(len(loader.shards)):
            for index in loader.shards[shard]:
                buffer.append(index)
                if len(buffer) == loader.plan.buffer_size:
                    order.append(buffer.pop(shuffler.integers(len(buffer))))
        return np.array([*order, *shuffler.permutation(buffer)])

    def share(self, order, rank, ranks):
        return np.resize(order, -(-len(order) // ranks) * ranks)[rank::ranks]

    def batches(self, loader, number):
        plan, size = loader.plan, loader.plan.batch_size
        if plan.batches is not None:
            return list(plan.batches)
        order = self.share(self.order(loader, number), plan.rank, plan.ranks or 1).tolist()
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        return [batch for batch in batches if len(batch) == size or not plan.drop_last]

    def seed(self, *key):
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        self.generator = np.random.default_rng(seed)

    def fetch(self, loader, batch, number):
        self.seed(loader.plan.seed, number, *batch)
        try:
            return np.stack([loader.dataset[index] for index in batch])
        except StopIteration as error:
            raise RuntimeError("the dataset raised StopIteration") from error

    def tune(self, loader, batches, number):
        wall, cpu = time.monotonic(), time.thread_time()
        first = self.fetch(loader, batches.pop(0), number)
        if time.monotonic() - wall > time.thread_time() - cpu + 0.002:
            loader.workers = 4
        yield first

    def in_workers(self, loader, batches, number):
        pipes, pids = [], []
        try:
            for worker in range(loader.workers):
                reader, writer = multiprocessing.Pipe(duplex=False)
                pipes.append(reader)
                if (pid := os.fork()) == 0:
                    try:
                        for pipe in pipes:
                            pipe.close()
                        self.work(loader, batches[worker :: loader.workers], number, writer)
                    finally:
                        os._exit(0)
                pids.append(pid)
                writer.close()
            for position in range(len(batches)):
                yield from self.receive(pipes[position % len(pipes)])
        finally:
            self.dismiss(pids)

    def work(self, loader, batches, number, pipe):
        for batch in batches:
            try:
                pipe.send(self.fetch(loader, batch, number))
            except Exception as error:
                pipe.send(error)

    def receive(self, pipe):
        try:
            batch = pipe.recv()
        except EOFError:
            raise RuntimeError("a worker died") from None
        if isinstance(batch, Exception):
            raise RuntimeError("a worker failed") from batch
        return [batch]

    def dismiss(self, pids):
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def draw(self):
        return self.generator.random()

    def worker(self):
        return 0, 1

    def autotune(self, enable, steps):
        self.tuning = enable

    def workers(self, loader):
        return loader.workers
