"""Makes an error on one rank an error on all, so that they take the same branch."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from trainref.distributed.group import ProcessGroup


@contextmanager
def failing_together(group: ProcessGroup, operation: str) -> Iterator[None]:
    """Wait at the block's end for all ranks. If it raised on any, it raises on all.

    A rank that fails leaves the block early, so the block must hold no collective after anything that can.
    """
    try:
        yield
    except Exception as error:
        group.all_gather_object(operation, sendable(error))
        raise
    no_error: Exception | None = None
    for rank, failure in enumerate(group.all_gather_object(operation, no_error)):
        if failure is not None:
            failure.add_note(f"It happened on rank {rank}, during {operation}.")
            raise failure


def sendable(error: Exception) -> Exception:
    """Return a copy of the error that another rank can unpickle."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy
