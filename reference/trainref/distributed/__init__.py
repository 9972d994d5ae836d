"""Data-parallel training. This version serves one process."""

from trainref.distributed.environment import get_rank, get_world_size, init_parallel_env
from trainref.distributed.parallel import DataParallel

__all__ = ["DataParallel", "get_rank", "get_world_size", "init_parallel_env"]
