"""Reads a file that the user names, without trusting its size or its kind."""

import os
import select
import stat
from pathlib import Path

from trainconform.errors import UsageError

MIB = 1 << 20
_SECONDS_FOR_A_WRITER = 1


def read_limited(path: Path, limit: int, what: str) -> bytes:
    """`what` is as in "cannot read the report". A pipe, such as `<(git show ...)`, is read to its end."""
    try:
        # A plain open waits for ever on a named pipe that has no writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if is_pipe := stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                select.select([file], [], [], _SECONDS_FOR_A_WRITER)
            os.set_blocking(file.fileno(), True)
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}") from None
    if len(data) > limit:
        raise UsageError(f"cannot read {what} {path}: it is larger than the limit of {limit // MIB} MiB")
    if is_pipe and not data:
        raise UsageError(f"cannot read {what} {path}: it is a pipe, and nothing was written to it")
    return data
