"""All that snapshots, logs and `save` need of a place that keeps files. Failures are `OSError`s."""

import io
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

P = TypeVar("P")

Opened = AbstractContextManager[tuple[io.RawIOBase, int]]  # a file to read, and its size


class NotRegularFileError(OSError):
    """The name is a pipe's or a device's."""


class Listing(NamedTuple):
    names: set[str]
    is_file: Callable[[str], bool]


class Lock(Protocol):
    def release(self) -> None: ...


class Storage(Protocol[P]):
    has_late_writes: bool
    """Whether one last write of a job that has lost its lock can still arrive."""

    def open(self, path: P) -> Opened: ...

    def opener(self) -> Callable[[P], Opened]:
        """Return an `open` for regular files that never change, and are opened again for each small read."""

    def read(self, path: P) -> bytes: ...

    def replace(self, path: P) -> AbstractContextManager[BinaryIO]:
        """Give a file that becomes `path`, whole and durable, if the block ends well. It may lack `seek`."""

    def create(self, path: P) -> AbstractContextManager[BinaryIO]:
        """Like `replace`, for a new name that counts for nothing until later. A kill may leave a part."""

    def append(self, path: P, data: bytes) -> None: ...

    def rename(self, path: P, target: P) -> None:
        """Move a file or a folder. A kill may leave it under both names."""

    def remove(self, path: P) -> None:
        """Remove a file, if it is there."""

    def remove_folder(self, path: P, names: re.Pattern[str]) -> None:
        """Remove the files with these names, and the folder unless it holds something else."""

    def remove_partials(self, folder: P, name_pattern: str) -> None:
        """Remove what killed writers left of files whose names match the glob."""

    def list(self, folder: P) -> Listing: ...

    def exists(self, path: P) -> bool: ...

    def is_file(self, path: P) -> bool: ...

    def is_folder(self, path: P) -> bool: ...

    def can_write_in(self, folder: P) -> bool: ...

    def size(self, path: P) -> int: ...

    def modified(self, path: P) -> float: ...

    def link_target(self, path: P) -> P | None: ...

    def make_folders(self, path: P) -> None:
        """Make sure that files can go there, or raise."""

    def sync_folder(self, path: P) -> None: ...

    def lock_folder(self, path: P, names: re.Pattern[str]) -> Lock:
        """Keep other jobs out, or raise RuntimeError. `names` matches the paths in it that a job writes."""
