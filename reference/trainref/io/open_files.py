"""Gives a worker its own file offsets. A fork shares them, so workers would read each other's bytes."""

import contextlib
import os
import stat
from pathlib import Path

with contextlib.suppress(ImportError):  # Windows has neither fcntl nor workers
    import fcntl

_DESCRIPTORS = Path("/proc/self/fd")


def read_positions() -> dict[int, int]:
    """Return the offset of each read-only file, by descriptor. Writers rely on sharing theirs."""
    positions = {}
    for number in [int(link.name) for link in _DESCRIPTORS.iterdir()] if _DESCRIPTORS.is_dir() else ():
        with contextlib.suppress(OSError):  # it has been closed since
            if number and _is_read_only_file(number):
                positions[number] = os.lseek(number, 0, os.SEEK_CUR)
    return positions


def reopen(positions: dict[int, int]) -> None:
    """Reopen the files in a forked child, at their offsets from before the fork."""
    for number, position in positions.items():
        with contextlib.suppress(OSError):
            if not _is_read_only_file(number):
                continue  # another thread reused the descriptor before the fork
            own = os.open(_DESCRIPTORS / str(number), os.O_RDONLY)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, number, inheritable=os.get_inheritable(number))
            os.close(own)


def _is_read_only_file(number: int) -> bool:
    is_read_only = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return is_read_only and stat.S_ISREG(os.fstat(number).st_mode)
