"""The collectives of a job. This base class is the job with a single process.

Every collective starts with `all_gather_object`, which exchanges the operation's name. Ranks that are out of
step, or one that has exited, therefore cause an error that says where each rank is, instead of a hang or a
mix-up of unrelated data.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from trainref.device import Array
from trainref.device.base import HostArray

T = TypeVar("T")


class ProcessGroup:
    rank = 0
    size = 1

    def all_gather_object(self, operation: str, value: T) -> list[T]:
        """Wait for all ranks to reach `operation`, and return their small values in rank order."""
        return [value]

    def barrier(self, operation: str) -> None:
        self.all_gather_object(operation, None)

    def all_equal(self, operation: str, value: object) -> bool:
        return all(other == value for other in self.all_gather_object(operation, value))

    def any(self, operation: str, vote: object) -> bool:
        """Whether `vote` is true on any rank, so that all ranks take the same branch."""
        return any(self.all_gather_object(operation, bool(vote)))

    def send_object(self, operation: str, value: object, rank: int) -> None:
        """Send to one rank, which an earlier collective has told to call `receive_object`."""
        raise NotImplementedError

    def receive_object(self, operation: str, rank: int) -> Any:
        raise NotImplementedError

    def for_background(self) -> "ProcessGroup | None":
        """Return the ranks for one other thread, which can only pass objects, or None if MPI forbids it."""
        return self

    def waiting(self, operation: str) -> AbstractContextManager[None]:
        """Inside, this rank waits for others in some other way, under the job's timeout."""
        return nullcontext()

    def broadcast_object(self, operation: str, value: T) -> T:
        """Return rank 0's value. Arrays must be on the host."""
        return value

    # These take contiguous arrays on any device. Call them after `all_gather_object`, with nothing in between
    # that could raise.

    def all_to_all(self, rows: Array) -> Array:
        """Send row r to rank r. Row r of the result came from rank r."""
        return rows

    def all_gather(self, row: Array) -> Array:
        """Return a matrix whose row r is rank r's `row`."""
        return row[None]

    def broadcast(self, array: Array) -> None:
        """Overwrite the array with rank 0's."""

    def share(self, array: HostArray, root: int) -> None:
        """Overwrite an array on the host with that of rank `root`."""

    def sum_rows(self, rows: Array) -> Array:
        """Add the rows in rank order. The order of MPI's own sums depends on the size and the call."""
        total = rows[0].copy() if self.size == 1 else rows[0] + rows[1]
        for rank in range(2, self.size):
            total += rows[rank]
        return total
