"""The machine: what it is, whether a benchmark fits on it, and what else it is doing."""

import contextlib
import os
import platform
import re
import shutil
import time
from pathlib import Path

import psutil

from trainconform.bench import tree
from trainconform.errors import UsageError
from trainconform.report.figures import amount

# The state, a step's gradients and temporaries, two copies for a save, and the floors' two buffers.
_STATES_IN_MEMORY = 6
_BUSY_SHARE = 0.15
_CGROUPS = Path("/sys/fs/cgroup")


def describe() -> str:
    name = re.search(r"model name\s*: (.+)", tree.read("cpuinfo"))
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} {'core' if cores == 1 else 'cores'} of {name[1] if name else platform.machine()}, "
        f"Python {platform.python_version()}"
    )


def check_room(size: int, rounds: int, folder: Path) -> None:
    # A framework may delete no checkpoint, or write each twice. The warm-up and the floor write too.
    needs = {
        "memory": (_STATES_IN_MEMORY * size, available_memory(), "a smaller --size"),
        f"space in {folder}": (
            (rounds + 4) * size,
            shutil.disk_usage(folder).free,
            "a smaller --size or another --dir",
        ),
    }
    for what, (needed, free, cure) in needs.items():
        if needed > free:
            raise UsageError(
                f"a state of {amount(size)} needs {amount(needed)} of {what}, and {amount(free)} is free. "
                f"Use {cure}"
            )


def available_memory() -> int:
    """Within the limits of our control groups, as in a container or a Slurm job."""
    limits = [psutil.virtual_memory().available]
    own = re.search(r"^0::/(.*)", tree.read("self/cgroup"), re.MULTILINE)
    group = Path(own[1] if own else "")
    for folder in (_CGROUPS / each for each in (group, *group.parents)):
        # No such files, or "max", is no limit.
        with contextlib.suppress(OSError, ValueError, IndexError):
            used = re.findall(r"^anon (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)[0]
            limits.append(int((folder / "memory.max").read_text()) - int(used))
    return max(0, min(limits))


class OtherWork:
    """The CPU time of other programs, on our cores. Ask once our own children have been reaped."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0)
        self._began, self._before = time.monotonic(), self._seconds()

    def _seconds(self) -> float:
        """In user mode only, since the kernel's threads write our files."""
        ticks = re.findall(r"^cpu(\d+) (\d+) (\d+)", tree.read("stat"), re.MULTILINE)
        everyone = sum(int(user) + int(nice) for core, user, nice in ticks if int(core) in self._cores)
        own = os.times()
        return everyone / os.sysconf("SC_CLK_TCK") - own.user - own.children_user

    def warnings(self) -> list[str]:
        share = (self._seconds() - self._before) / (time.monotonic() - self._began) / len(self._cores)
        if share < _BUSY_SHARE:
            return []
        return [f"Other programs used {share:.0%} of the CPU meanwhile, so the times are unreliable."]
