"""Storage in a file system. atomic.py has the fault model."""

import errno
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainref.storage import atomic
from trainref.storage.base import Listing, Lock, NotRegularFileError, Opened, Storage
from trainref.storage.path_lock import PathLock


class Disk(Storage[Path]):
    has_late_writes = False

    @contextmanager
    def open(self, path: Path) -> Iterator[tuple[io.RawIOBase, int]]:
        with io.FileIO(os.fspath(path)) as file:
            yield file, os.fstat(file.fileno()).st_size

    def opener(self) -> Callable[[Path], Opened]:
        return _open_regular  # a descriptor for each of a thousand shards would be over the usual limit

    def read(self, path: Path) -> bytes:
        return path.read_bytes()

    def replace(self, path: Path) -> AbstractContextManager[BinaryIO]:
        return atomic.atomic_write(path)

    @contextmanager
    def create(self, path: Path) -> Iterator[BinaryIO]:
        with path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def append(self, path: Path, data: bytes) -> None:
        with path.open("ab") as file:
            file.write(data)

    def rename(self, path: Path, target: Path) -> None:
        path.rename(target)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def remove_folder(self, path: Path, names: re.Pattern[str]) -> None:
        if path.is_dir() and not path.is_symlink():  # a link to a folder is not ours
            for name in filter(names.fullmatch, os.listdir(path)):  # noqa: PTH208
                self.remove(path / name)
            with suppress(OSError):
                path.rmdir()

    def remove_partials(self, folder: Path, name_pattern: str) -> None:
        atomic.remove_partials(folder, name_pattern)

    def list(self, folder: Path) -> Listing:
        return Listing(set(os.listdir(folder)), lambda name: self.is_file(folder / name))  # noqa: PTH208

    def exists(self, path: Path) -> bool:
        return bool(_mode(path))

    def is_file(self, path: Path) -> bool:
        return stat.S_ISREG(_mode(path))

    def is_folder(self, path: Path) -> bool:
        return stat.S_ISDIR(_mode(path))

    def can_write_in(self, folder: Path) -> bool:
        return os.access(folder, os.W_OK | os.X_OK)

    def size(self, path: Path) -> int:
        return path.stat().st_size

    def modified(self, path: Path) -> float:
        return path.stat().st_mtime

    def link_target(self, path: Path) -> Path | None:
        return path.resolve() if path.is_symlink() else None

    def make_folders(self, path: Path) -> None:
        atomic.make_folders(path)

    def sync_folder(self, path: Path) -> None:
        atomic.sync_folder(path)

    def lock_folder(self, path: Path, names: re.Pattern[str]) -> Lock:
        return PathLock(path)


def _mode(path: Path) -> int:
    """It is 0 if nothing is there. Since Python 3.14, `Path.is_file` takes any error for that, even EIO."""
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return 0
        raise


@contextmanager
def _open_regular(path: Path) -> Iterator[tuple[io.RawIOBase, int]]:
    with io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())  # NFS may answer a bare stat from its cache
        if not stat.S_ISREG(status.st_mode):
            raise NotRegularFileError
        yield file, status.st_size
