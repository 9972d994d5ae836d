"""What a dataset may learn about the worker that reads it."""

from typing import Any, NamedTuple


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    dataset: Any
    seed: int
    """The same in every worker and new each epoch, so that shards can agree on one shuffle."""


_current: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker, return its `id`, `num_workers`, `dataset` and `seed`. Elsewhere, return None."""
    return _current


def set_worker_info(info: WorkerInfo) -> None:
    global _current
    _current = info
