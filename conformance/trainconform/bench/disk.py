"""The measured folder: its life, its files, and their place in the page cache."""

import contextlib
import ctypes
import errno
import mmap
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from trainconform.errors import UsageError

IN_MEMORY = ("tmpfs", "ramfs")
# `read` returns when we die. The pause is for the harness, which then ends the job that writes there.
_REMOVE_IF_ORPHANED = 'read _; sleep 1; rm -rf -- "$0"'


class Version(NamedTuple):
    """It changes with a write, and not with a rename or a link. A folder's has only its inode."""

    inode: int
    size: int = 0
    written: int = 0


Listing = dict[Path, Version]


@contextlib.contextmanager
def own_folder(parent: Path) -> Iterator[Path]:
    """A new folder that is removed afterwards, even if this process is killed."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="trainconform-bench-", dir=parent))
    except OSError as error:
        raise UsageError(f"cannot write in {parent}: {error.strerror}. Name another with --dir") from None
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_IF_ORPHANED, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        janitor.kill()
        janitor.communicate()


def filesystem_of(folder: Path) -> str:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    # Of two on one point, the later hides the earlier.
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return nearest.fstype if nearest else "an unknown filesystem"


def listing(folder: Path) -> Listing:
    """The files and folders below it, which may come and go meanwhile."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                info = path.lstat()
                is_file = stat.S_ISREG(info.st_mode)
                found[path] = Version(info.st_ino, *((info.st_size, info.st_mtime_ns) if is_file else ()))
    return found


def bytes_written(before: Listing, after: Listing) -> int:
    return sum(version.size for version in set(after.values()) - set(before.values()))


def sync(path: Path) -> None:
    """A file or a folder, if it is still there."""
    try:
        with _opened(path) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        # Some filesystems have no fsync for a folder.
        if error.errno != errno.ENOENT and not (error.errno == errno.EINVAL and path.is_dir()):
            raise


def evict(path: Path) -> int:
    """Drop a file from the page cache, and return how many of its bytes stay there."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)  # dirty pages would stay
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    return cached_bytes(path)


def cached_bytes(path: Path) -> int:
    mapped = np.memmap(path, np.uint8, "r")
    pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    start, flags = ctypes.c_void_p(mapped.ctypes.data), ctypes.c_void_p(pages.ctypes.data)
    if ctypes.CDLL(None, use_errno=True).mincore(start, ctypes.c_size_t(mapped.size), flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return min(mapped.size, int((pages & 1).sum()) * mmap.PAGESIZE)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
