"""Datasets, samplers and the data loader."""

from trainref.io.dataset import Dataset, IterableDataset, Subset, TensorDataset
from trainref.io.loader import DataLoader
from trainref.io.sampler import BatchSampler, DistributedBatchSampler
from trainref.io.sharded_stream import ShardedStream
from trainref.io.worker_info import get_worker_info

__all__ = [
    "BatchSampler",
    "DataLoader",
    "Dataset",
    "DistributedBatchSampler",
    "IterableDataset",
    "ShardedStream",
    "Subset",
    "TensorDataset",
    "get_worker_info",
]
