"""Named shared memory outlives its owner. Ours has one of our pids in its name, or was mapped by one."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

FOLDER = Path("/dev/shm")

ledger = Path(os.devnull)
"""Where a job's processes list what they have mapped. The server sets it."""


def names() -> set[str]:
    try:
        return set(os.listdir(FOLDER))  # noqa: PTH208
    except OSError:
        return set()


def present(besides: Collection[str] = ()) -> set[Path]:
    return {FOLDER / name for name in names().difference(besides)}


def is_named_after(path: Path, pids: Collection[str]) -> bool:
    numbers = [word for word in re.split(r"[_.-]", path.name) if word.isdecimal()]
    return bool(numbers) and numbers[0] in pids


def mapped_by(pid: int) -> set[Path]:
    """For names that tell nothing, such as MPICH's."""
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_bytes()
        return {Path(os.fsdecode(each)) for each in re.findall(rb" (%b/[^/\n]+)\n" % bytes(FOLDER), maps)}
    return set()


def record_mapped(pid: int, into: Path) -> None:
    with contextlib.suppress(OSError), into.open("ab") as file:
        file.write(b"".join(bytes(path) + b"\n" for path in mapped_by(pid)))


def recorded() -> set[Path]:
    return {Path(os.fsdecode(line)) for line in ledger.read_bytes().splitlines()}


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
