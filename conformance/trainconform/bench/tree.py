"""A job's process and its descendants, as /proc shows them. Any of them may end at any moment."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_HAS_CHILD_LISTS = Path(f"/proc/self/task/{os.getpid()}/children").exists()


def read(path: str) -> str:
    """A file of /proc; empty if its process has ended."""
    try:
        return Path("/proc", path).read_text(errors="replace")
    except OSError:
        return ""


def _threads(pid: int) -> list[str]:
    try:
        return [f"{pid}/task/{name}" for name in os.listdir(f"/proc/{pid}/task")]  # noqa: PTH208
    except OSError:
        return []


def descendants(pid: int) -> list[tuple[int, int]]:
    """Pairs of a parent and its child."""
    if _HAS_CHILD_LISTS:
        children = [int(word) for thread in _threads(pid) for word in read(f"{thread}/children").split()]
    else:
        children = []
        with contextlib.suppress(psutil.Error):  # it reads all of /proc, which is far slower
            children = [child.pid for child in psutil.Process(pid).children()]
    return [pair for child in children for pair in ((pid, child), *descendants(child))]


def members(pid: int) -> list[int]:
    return [pid, *(child for _, child in descendants(pid))]


def is_idle(pid: int) -> bool:
    """Whether no thread runs, waits for a core or waits for the disk."""
    lines = (read(f"{thread}/stat") for member in members(pid) for thread in _threads(member))
    return not any(line.rpartition(") ")[2].startswith(("R", "D")) for line in lines)


def open_for_writing(pid: int) -> set[Path]:
    found = set()
    for member in members(pid):
        with contextlib.suppress(psutil.Error):
            found |= {Path(each.path) for each in psutil.Process(member).open_files() if each.mode != "r"}
    return found


@contextlib.contextmanager
def suspended(pid: int) -> Iterator[None]:
    stopped = []
    try:
        for member in members(pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                stopped.append(psutil.Process(member))
                stopped[-1].suspend()
        yield
    finally:
        for process in stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
