"""Named shared memory outlives its owner. Frameworks put the owner's pid in the name, which tells us ours."""

import contextlib
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

FOLDER = Path("/dev/shm")


def present() -> set[Path]:
    return set(FOLDER.glob("*"))


def is_named_after(path: Path, pids: Collection[str]) -> bool:
    numbers = [word for word in re.split(r"[_.-]", path.name) if word.isdecimal()]
    return bool(numbers) and numbers[0] in pids


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
