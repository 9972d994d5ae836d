"""A sharded stream's order in one epoch, and how its rows are divided among ranks.

Every rank runs the same buffer over all shards, and keeps its own batch of each round. So all ranks have the
same position and the same number of batches, with no communication, and any number of them can go on from it.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from trainref.arguments import integer
from trainref.generators.seeding import derive_key
from trainref.io.partition import local_order
from trainref.io.sharded_stream import Address, Row, ShardedStream

_DRAWS_PER_BLOCK = 1024


@dataclass(frozen=True)
class StreamPosition:
    """Between two rounds. The buffer's rows are given by address, and read again on a resume."""

    rows: int  # that all ranks together have taken
    buffer: tuple[Address, ...]
    unread: Address | None  # the next row to enter the buffer, if any is left

    def to_state(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "buffer_shards": [address.shard for address in self.buffer],
            "buffer_offsets": [address.offset for address in self.buffer],
            "unread": self.unread and list(self.unread),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], shard_count: int) -> "StreamPosition":
        def address(shard: object, offset: object) -> Address:
            return Address(integer("a shard", shard, 0, shard_count - 1), integer("an offset", offset, 0))

        try:
            pairs = zip(state["buffer_shards"], state["buffer_offsets"], strict=True)
            buffer = tuple(address(*pair) for pair in pairs)
            unread = None if state["unread"] is None else address(*state["unread"])
            return cls(integer("rows", state["rows"], low=0), buffer, unread)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"not a loader state: its place in the stream is damaged ({error!r})") from None


class ShuffleBuffer:
    """Each draw takes a random row out of the buffer, and puts the next row of the shards in its slot."""

    def __init__(self, stream: ShardedStream, epoch: int, start: StreamPosition | None) -> None:
        key = derive_key(stream.seed, epoch)
        order = local_order(len(stream.shards), key if stream.shuffle_buffer else None).tolist()
        self._source: Iterator[Row]
        if start is None:
            self._source = (row for shard in order for row in stream._rows(shard))
            rows = list(islice(self._source, max(1, stream.shuffle_buffer)))
        else:
            self._source = _rows_from(stream, order, start.unread)
            found = {address: next(stream._rows(*address)) for address in sorted(start.buffer)}
            rows = [found[address] for address in start.buffer]
        self._addresses = [row.address for row in rows]
        self._values = [row.value for row in rows]
        self._ahead: deque[Row] = deque()
        self._taken = start.rows if start else 0
        self._draws = _draws(key, self._taken)

    def rows_left(self, most: int) -> int:
        """Count them, as far as `most`. It reads enough ahead for that many draws."""
        self._ahead.extend(islice(self._source, max(0, most - len(self._ahead))))
        return min(most, len(self._values) + len(self._ahead))

    def draw(self) -> Row:
        addresses, values = self._addresses, self._values
        slot = next(self._draws) % len(values)
        row = Row(addresses[slot], values[slot])
        if self._ahead:
            addresses[slot], values[slot] = self._ahead.popleft()
        else:
            addresses[slot], values[slot] = addresses[-1], values[-1]
            del addresses[-1], values[-1]
        self._taken += 1
        return row

    def position(self) -> StreamPosition:
        """Call it after fewer draws than `rows_left` was asked for, so that it knows the next row."""
        return StreamPosition(
            self._taken, tuple(self._addresses), self._ahead[0].address if self._ahead else None
        )


def batches_of_rank(
    stream: ShardedStream, epoch: int, start: StreamPosition | None, batch_size: int, drop_last: bool
) -> Iterator[tuple[list[Row], StreamPosition]]:
    """Yield this rank's batch of each round, and the position after that round."""
    buffer, ranks, rank = ShuffleBuffer(stream, epoch, start), stream.nranks, stream.local_rank
    full = ranks * batch_size
    while (left := buffer.rows_left(full + ranks)) >= (full if drop_last else 1):
        size = min(left, full)
        if 0 < left - size < ranks and batch_size > 1 and not drop_last:
            size = left - ranks  # leave a row for each rank in the last round
        rows = [buffer.draw() for _ in range(size)]
        # A rank with no batch would leave the others waiting, so it repeats a row if there is no other way.
        share = rows[size * rank // ranks : size * (rank + 1) // ranks] or [rows[rank % size]]
        yield share, buffer.position()


def _rows_from(stream: ShardedStream, order: list[int], first: Address | None) -> Iterator[Row]:
    if first is not None:
        yield from stream._rows(*first)
        for shard in order[order.index(first.shard) + 1 :]:
            yield from stream._rows(shard)


def _draws(key: int, first: int) -> Iterator[int]:
    """Random numbers that can begin anywhere. A bit generator's raw output is the same in every NumPy."""
    first_block, skipped = divmod(first, _DRAWS_PER_BLOCK)
    blocks = (np.random.Philox(derive_key(key, n)).random_raw(_DRAWS_PER_BLOCK) for n in count(first_block))
    return islice((draw for block in blocks for draw in block.tolist()), skipped, None)
