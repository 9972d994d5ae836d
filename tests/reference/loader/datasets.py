"""Datasets and readers that the loader's tests share."""

import os
import random
import threading

import numpy as np
import psutil

import trainref
from trainref.io import Dataset, IterableDataset, get_worker_info


class Calling(Dataset):
    def __init__(self, length, getitem):
        self.length = length
        self.getitem = getitem

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.getitem(index)


class Stream(IterableDataset):
    def __init__(self, generate, shards_itself=False):
        self.generate = generate
        self.shards_itself = shards_itself

    def __iter__(self):
        return iter(self.generate())


def with_draws(index):
    return [index, random.random(), np.random.standard_normal(), trainref.rand([1]).numpy()[0]]


def noisy(length):
    return Calling(length, lambda index: np.array(with_draws(index)))


def noisy_stream(length):
    return Stream(lambda: (np.array(with_draws(index)) for index in range(length)))


def own_share(length):
    info = get_worker_info()
    return range(length) if info is None else range(info.id, length, info.num_workers)


def pids(length):
    return Calling(length, lambda index: os.getpid())


def hang():
    threading.Event().wait()


def epoch(batches):
    return [batch.numpy().tolist() for batch in batches]


def flat(batches):
    return [sample for batch in epoch(batches) for sample in batch]


def holdings():
    """The child processes, threads and descriptors of this process."""
    me = psutil.Process()
    return {child.pid for child in me.children()}, threading.active_count(), me.num_fds()
