"""A stream over shards that a loader shuffles, divides among ranks and resumes."""

import numbers
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

from trainref.arguments import integer
from trainref.distributed import get_rank, get_world_size
from trainref.io.dataset import IterableDataset
from trainref.io.lines import locate_line, read_lines
from trainref.storage import local_path


class Address(NamedTuple):
    shard: int  # its index in the stream's list
    offset: int


class Row(NamedTuple):
    address: Address
    value: Any


class ShardedStream(IterableDataset[Any]):
    """A DataLoader's rows from `shards`: text files with a row on each line, or names for `read`.

    `read(shard, start)` yields `(offset, row)` for each row from offset `start` on, and the same each time.
    Offsets are increasing integers, such as row numbers or byte positions; a whole shard is read from 0.
    `transform(row)` makes the sample, in a worker if there are any.

    With a `shuffle_buffer`, each epoch takes the shards in a new order and mixes that many rows at a time.
    The order depends on `seed` and the epoch, and not on workers, ranks or the batch size.
    """

    def __init__(
        self,
        shards: Iterable[str | int | os.PathLike[str]],
        *,
        read: Callable[[Any, int], Iterable[tuple[int, Any]]] | None = None,
        transform: Callable[[Any], Any] | None = None,
        shuffle_buffer: int = 0,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        for name, function in (("read", read), ("transform", transform)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable, found {function!r}")
        if isinstance(shards, str | bytes | Set | Mapping) or not isinstance(shards, Iterable):
            raise TypeError(
                f"shards must be a list, such as sorted(glob(...)); found {type(shards).__name__}"
            )
        self.shards: tuple[Any, ...] = tuple(map(_absolute, shards) if read is None else shards)
        if not self.shards:
            raise ValueError("shards is empty")
        self._names = tuple(map(_file_name if read is None else _name, self.shards))
        self._read = read or read_lines
        self.transform = transform
        self.shuffle_buffer = integer("shuffle_buffer", shuffle_buffer, low=0)
        self.seed = integer("seed", seed, low=0)
        self.nranks = integer("num_replicas", get_world_size() if num_replicas is None else num_replicas)
        own_rank = get_rank() if self.nranks > 1 else 0
        self.local_rank = integer("rank", own_rank if rank is None else rank, 0, self.nranks - 1)

    def __iter__(self) -> Iterator[Any]:
        # Another dataset that wrapped this one would get the first epoch's order each time.
        raise TypeError(
            "only a DataLoader can read a ShardedStream, since it keeps the epoch and the position. "
            "For single samples, use DataLoader(stream, batch_size=None)"
        )

    def _settings(self) -> dict[str, Any]:
        """All that the order depends on, besides the epoch."""
        return {"shard_names": list(self._names), "shuffle_buffer": self.shuffle_buffer, "seed": self.seed}

    def _rows(self, shard: int, start: int | None = None) -> Iterator[Row]:
        """Yield a shard's rows. A `start` is the offset of a row that it is known to have."""
        lowest, name = start or 0, self.shards[shard]
        for pair in self._read(name, lowest):
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise TypeError(
                    f"read must yield (offset, row) pairs, found a {type(pair).__name__} in {name}"
                )
            offset = pair[0]
            if type(offset) is not int:
                offset = integer(f"the offset of a row in {name}", offset, low=0)
            if offset < lowest:
                raise ValueError(
                    f"read must begin at `start` and yield increasing offsets; in {name} it gave {offset} "
                    f"where at least {lowest} was due"
                )
            if start not in (None, offset):
                break
            lowest, start = offset + 1, None
            yield Row(Address(shard, offset), pair[1])
        if start is not None:
            raise ValueError(f"{name} has changed since the state was taken: it has no row at offset {start}")

    def _sample(self, row: Row) -> Any:
        if self.transform is None:
            return row.value
        try:
            return self.transform(row.value)
        except Exception as error:
            shard, offset = self.shards[row.address.shard], row.address.offset
            where = locate_line(shard, offset) if self._read is read_lines else f"{shard}, offset {offset}"
            raise ValueError(f"{where}: transform raised {type(error).__name__}: {error}") from error


def _absolute(shard: Any) -> Path:
    if not isinstance(shard, str | os.PathLike):
        raise TypeError(f"without `read`, a shard must be a file's path; found {type(shard).__name__}")
    return local_path(shard, "without `read`, a shard").absolute()


def _file_name(path: Path) -> str:
    """It leaves out the folder, so that the data can be moved."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"a shard must be a regular file, and {path} is not")
    return f"{path.name} ({status.st_size} bytes)"


def _name(shard: Any) -> str:
    if isinstance(shard, os.PathLike):
        return Path(shard).name
    if not isinstance(shard, str | numbers.Integral):
        raise TypeError(
            f"a shard must be a path, a string or a number for `read`; found {type(shard).__name__}"
        )
    return str(shard)
