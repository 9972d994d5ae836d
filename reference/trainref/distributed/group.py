"""What the ranks of a job do together. This base is the job of one process.

Every joint operation opens with `meet`, which names it. So ranks that are out of step, or one that has left,
cause an error that says where each one is, never a hang or a mix-up of unrelated data.
"""

from typing import TypeVar

from trainref.device import Array

T = TypeVar("T")


class Group:
    rank = 0
    size = 1

    def meet(self, operation: str, value: T) -> list[T]:
        """Wait for all ranks to reach `operation`, and return their small values in rank order."""
        return [value]

    def any(self, operation: str, vote: object) -> bool:
        """Whether `vote` is true on any rank, so that all ranks take the same branch."""
        return any(self.meet(operation, bool(vote)))

    def gather(self, operation: str, value: T) -> list[T]:
        """Meet, and return all ranks' values to rank 0 and none to the others. Arrays are on the host."""
        return [value]

    def spread(self, operation: str, value: T) -> T:
        """Meet, and return rank 0's value. Arrays are on the host."""
        return value

    # These take contiguous arrays of any device, and follow a `meet` with nothing between that could raise.

    def all_to_all(self, rows: Array) -> Array:
        """Send row r to rank r. Row r of the result came from rank r."""
        return rows

    def all_gather(self, row: Array) -> Array:
        """Return a matrix whose row r is rank r's `row`."""
        return row[None]

    def broadcast(self, array: Array) -> None:
        """Overwrite the array with rank 0's."""

    def sum_rows(self, rows: Array) -> Array:
        """Add the rows in rank order. MPI's own sums take an order that depends on the size and the call."""
        total = rows[0].copy() if self.size == 1 else rows[0] + rows[1]
        for rank in range(2, self.size):
            total += rows[rank]
        return total
