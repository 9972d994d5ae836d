"""Loaders whose workers come from multiprocessing, as `<Class>_<start method>`."""

import multiprocessing
import os
import time

from plain.loader import PlainLoader
from unusual import having


class _Correct(PlainLoader):
    start_method = None

    def in_workers(self, loader, batches, number):
        context, pipes, workers = multiprocessing.get_context(self.start_method), [], []
        try:
            for index in range(loader.workers):
                reader, writer = context.Pipe(duplex=False)
                arguments = (self.until_orphaned, loader, batches[index :: loader.workers], number, writer)
                workers.append(context.Process(target=_work, args=arguments, daemon=True))
                workers[-1].start()
                pipes.append(reader)
                writer.close()
            for position in range(len(batches)):
                yield from self.receive(pipes[position % len(pipes)])
        finally:
            self.stop(workers)

    @staticmethod
    def until_orphaned(first_parent):
        multiprocessing.parent_process().join()

    def stop(self, workers):
        for worker in workers:
            worker.kill()
            worker.join()


def _work(until_orphaned, loader, batches, number, pipe):
    first_parent = os.getppid()
    try:
        PlainLoader().work(loader, batches, number, pipe)
    finally:
        until_orphaned(first_parent)


class _StartsHelpersLate(_Correct):
    """The clause's control has a small dataset, so the helpers are new in the epoch that ends early."""

    def in_workers(self, loader, batches, number):
        owner = PlainLoader if len(loader.dataset) < 100 else _Correct
        return owner.in_workers(self, loader, batches, number)


class _WatchesItsParentPid(_Correct):
    """As torch's workers do. Under forkserver the parent is the server, which lives as long as they do."""

    @staticmethod
    def until_orphaned(first_parent):
        while os.getppid() == first_parent:
            time.sleep(0.05)


class _NeverStopsWorkers(_Correct):
    def stop(self, workers):
        pass


def __getattr__(name):
    part, _, start_method = name.partition("_")
    if f"_{part}" not in globals():
        raise AttributeError(name)
    return having("loader", type(name, (globals()[f"_{part}"],), {"start_method": start_method}))
