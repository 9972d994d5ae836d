"""Loaders whose workers are spawned, and may be forks instead. Each worker tells `WORKER_LOG` what it is."""

import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np

from plain import PlainLoader
from unusual import having

_was_used = False


class _Spawns(PlainLoader):
    forks_for_spawn = True

    def in_workers(self, loader, batches, number):
        global _was_used
        _was_used = True
        context, pipes, workers = multiprocessing.get_context("spawn"), [], []
        for index in range(loader.workers):
            reader, writer = context.Pipe(duplex=False)
            arguments = (loader, batches[index :: loader.workers], number, writer)
            workers.append(context.Process(target=type(self).begin, args=arguments, daemon=True))
            workers[-1].start()
            pipes.append(reader)
            writer.close()
        for position in range(len(batches)):
            yield from self.receive(pipes[position % len(pipes)])
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0

    @classmethod
    def begin(cls, loader, batches, number, pipe):
        kind = "fork" if "trainconform.harness.spawns" in sys.modules else "new"
        with Path(os.environ["WORKER_LOG"]).open("a") as log:
            print("a copy of the job" if _was_used else kind, file=log)
        places = cls.permutation(len(loader.dataset))
        PlainLoader().work(loader, [places[batch].tolist() for batch in batches], number, pipe)

    @staticmethod
    def permutation(count):
        return np.arange(count)


class _ShufflesByAHash(_Spawns):
    """One worker reads all rows, in an order that each new Python picks anew."""

    def in_workers(self, loader, batches, number):
        loader.workers = 1
        return super().in_workers(loader, batches, number)

    @staticmethod
    def permutation(count):
        return np.random.default_rng(abs(hash("rows"))).permutation(count)


class _ShufflesUnseeded(_ShufflesByAHash):
    permutation = staticmethod(lambda count: np.random.permutation(count))


Correct = having("loader", _Spawns)
ShufflesByAHash = having("loader", _ShufflesByAHash)
ShufflesUnseeded = having("loader", _ShufflesUnseeded)
