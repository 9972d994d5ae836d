"""Data-parallel training and stage-2 sharding, on MPI. With no launcher it is one process, with no MPI."""

from trainref.distributed.collectives import all_reduce, barrier
from trainref.distributed.environment import get_rank, get_world_size, init_parallel_env
from trainref.distributed.parallel import DataParallel
from trainref.distributed.sharding import group_sharded_parallel

__all__ = [
    "DataParallel",
    "all_reduce",
    "barrier",
    "get_rank",
    "get_world_size",
    "group_sharded_parallel",
    "init_parallel_env",
]
