"""What the machine, the container and `ulimit` leave for more processes. An unknown limit is infinite."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

with contextlib.suppress(ImportError):  # Windows has neither resource nor workers
    import resource

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
_PLENTY_OF_THREADS = 10_000


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                count = min(count, math.ceil(quota / period))
    return count


def free_memory() -> float:
    """In bytes. The page cache counts as free."""
    free = table(PROC / "meminfo").get("MemAvailable", math.inf)
    for group in _cgroups("memory"):
        if limits := _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            stat = table(group / "memory.stat")
            lists = "active_file", "inactive_file"
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in lists)
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - cache
            free = min(free, min(limits) - used)
    return max(free, 0)


def free_descriptors() -> float:
    try:
        return _soft_limit(resource.RLIMIT_NOFILE) - sum(1 for _ in (PROC / "self/fd").iterdir())
    except OSError:
        return math.inf


def free_threads() -> float:
    """Each process takes one or more of these."""
    limit = _soft_limit(resource.RLIMIT_NPROC)
    # It is a limit for the user, whose threads are slow to count, so first count those of all users.
    everyones = _text(PROC / "loadavg").partition("/")[2].partition(" ")[0]
    free = limit - int(everyones or 0)
    if free < _PLENTY_OF_THREADS:
        statuses = map(table, PROC.glob("[0-9]*/status"))
        free = limit - sum(each.get("Threads", 0) for each in statuses if each.get("Uid") == os.getuid())
    for group in _cgroups("pids"):
        match _numbers(group, "pids.max", "pids.current"):
            case [most, current]:
                free = min(free, most - current)
    return free


def table(path: Path) -> dict[str, int]:
    """Read the kernel's lines of a name and a number. Sizes are in bytes."""
    rows = (line.split() for line in _text(path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of those above it, in version 1 or 2."""
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container may be told its path on the host, and see its own cgroup at the top.
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Return the numbers in these files, without the "max" and -1 that mean no limit."""
    return [int(word) for name in names for word in _text(group / name).split() if word.isdecimal()]


def _soft_limit(kind: int) -> float:
    soft, _ = resource.getrlimit(kind)
    return math.inf if soft == resource.RLIM_INFINITY else soft


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
