"""An exclusive lock on a folder or file, which the kernel drops when its owner dies."""

from __future__ import annotations

import fcntl
import os
import warnings
from pathlib import Path

_finder: set[PathLock] = set()


class PathLock:
    def __init__(self, path: Path) -> None:
        # NFS locks a file only for a writer.
        self._descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        _finder.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._close()
            raise RuntimeError(
                f"another job is using {path}. Wait for it to end, or give this job another `out` folder."
            ) from None
        except OSError as error:
            self._close()
            warnings.warn(
                f"{path} cannot be locked ({error.strerror}), so a second job on it would not be noticed",
                stacklevel=2,
            )

    def release(self) -> None:
        if self in _finder:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._close()

    def _close(self) -> None:
        _finder.remove(self)
        os.close(self._descriptor)


def _close_inherited() -> None:
    # A forked loader worker shares the lock through its copy of the descriptor, and may outlive the job.
    for lock in list(_finder):
        lock._close()


os.register_at_fork(after_in_child=_close_inherited)
