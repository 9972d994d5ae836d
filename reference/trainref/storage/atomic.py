"""Replace a file so that a crash at any moment leaves the old one or the new one, whole.

The fault model: the process may die between any two system calls, any call may fail, and after a power cut
only what was synced is sure to be there. A rename within one folder is atomic.
"""

import ctypes
import errno
import fcntl
import fnmatch
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PARTIAL_NAME = re.compile(r"\.(?P<target>.+)\.[0-9a-f]{12}\.partial", re.DOTALL)
_TARGET_NAME_BYTES = 230  # leaves room for the rest of a partial's name in the usual 255
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)


@contextmanager
def atomic_write(path: str | os.PathLike[str], mode: int | None = None) -> Iterator[BinaryIO]:
    """Give a binary file that becomes `path`, synced, when the block ends without an error.

    Missing folders are created. An existing file keeps its permissions, and a new one gets `mode`, if given.
    A symbolic link is replaced, not followed. On an error the temporary file is removed, and an `OSError` of
    the write names `path`.
    """
    target = Path(path)
    mode = _mode_to_keep(target, mode)
    partial = _partial_path(target)
    with _errors_naming(target, partial):
        make_folders(target.parent)
        try:
            # It is never open to more users than the old file, even for a moment.
            with open(partial, "xb", opener=_opener(0o666 if mode is None else mode)) as file:
                # The lock dies with its owner, which tells `remove_partials` a live writer from a killed one.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if mode is not None:
                    with suppress(OSError):  # gives back what the umask took, where the filesystem can
                        os.fchmod(file.fileno(), mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(target)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise
        sync_folder(target.parent)


def start_writeback(file: BinaryIO) -> None:
    """On Linux, let the disk begin on what is written so far. Only the sync promises anything, or fails."""
    if _sync_file_range is not None:
        whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
        with suppress(io.UnsupportedOperation):  # a file in memory
            _sync_file_range(file.fileno(), *whole_file, _SYNC_FILE_RANGE_WRITE)


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Make the folder's entries (new, renamed and removed names) survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some filesystems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def make_folders(path: str | os.PathLike[str]) -> None:
    """Create a folder and its missing parents, so that they survive a power cut."""
    folder = Path(path)
    if not folder.is_dir():
        if folder.parent != folder:
            make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def remove_partials(folder: str | os.PathLike[str], name_pattern: str) -> None:
    """Remove what killed writers left of files whose names match the glob `name_pattern`.

    Other files, and those that a live writer is still writing, are left alone.
    """
    for partial in Path(folder).glob(".*.partial"):
        match = _PARTIAL_NAME.fullmatch(partial.name)
        if match and fnmatch.fnmatchcase(match["target"], name_pattern) and _is_abandoned(partial):
            partial.unlink(missing_ok=True)


def _is_abandoned(partial: Path) -> bool:
    if not partial.is_file():
        return False
    try:
        with partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS)  # a filesystem without locks
    return True


def _partial_path(target: Path) -> Path:
    name = os.fsdecode(os.fsencode(target.name)[:_TARGET_NAME_BYTES])
    return target.with_name(f".{name}.{os.urandom(6).hex()}.partial")


def _opener(mode: int) -> Callable[[str, int], int]:
    return lambda path, flags: os.open(path, flags, mode)


def _mode_to_keep(target: Path, if_new: int | None) -> int | None:
    """The permissions of the file about to be replaced. Folders, devices and pipes are never replaced."""
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return if_new
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(target))
    return mode & 0o777


@contextmanager
def _errors_naming(target: Path, partial: Path) -> Iterator[None]:
    """Report a failure under the name that the caller knows, unless it is about some other file."""
    try:
        yield
    except OSError as error:
        about_this_write = error.filename is None or error.filename in map(str, [partial, *target.parents])
        if error.errno is None or not about_this_write:
            raise
        raise OSError(error.errno, error.strerror, str(target)) from error
