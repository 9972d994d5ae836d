"""The peak memory of a job with all its processes, watched from outside. Mapped files do not count."""

import contextlib
import re
import threading
import time
from pathlib import Path
from typing import Self

from trainconform.bench import tree

_LEAST_PAUSE = 0.005
# A pause is so many times a sample's CPU time. It is shorter if there are children, which only samples show.
_PAUSE_FACTOR, _PAUSE_FACTOR_WITH_CHILDREN = 20, 4


def _fields(path: str) -> dict[str, int]:
    return {name: int(value) * 1024 for name, value in re.findall(r"(\w+):\s+(\d+) kB", tree.read(path))}


def _own_bytes(parent: int, child: int) -> int:
    """What it shares with no other process. So a fork adds only the pages that have been copied since."""
    before, own, after = (tree.read(f"{pid}/statm") for pid in (parent, child, parent))
    # Between vfork and exec, a child shows its parent's memory as its own.
    return 0 if own in (before, after) else _fields(f"{child}/smaps_rollup").get("Private_Dirty", 0)


class PeakMemory:
    """The kernel keeps the first process's peak exactly. The sum with its descendants has to be sampled."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._peak = self._mapped = 0
        self._has_mark, self._pause_factor = False, _PAUSE_FACTOR
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)

    def __enter__(self) -> Self:
        self.take()
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._sampler.join()

    def take(self) -> int:
        """The peak in bytes since the last call."""
        with self._lock:
            mark = self._sample()
            peak = max(self._peak, mark - self._mapped if self._has_mark else 0)
            self._peak = self._mapped = 0
            with contextlib.suppress(OSError):
                Path(f"/proc/{self._pid}/clear_refs").write_text("5")  # lowers the mark to the present use
                self._has_mark = True
            self._sample()
        return peak

    def _sample(self) -> int:
        """Returns the high-water mark, which includes mapped files."""
        others = sum(_own_bytes(*pair) for pair in tree.descendants(self._pid))
        self._pause_factor = _PAUSE_FACTOR_WITH_CHILDREN if others else _PAUSE_FACTOR
        status = _fields(f"{self._pid}/status")
        self._peak = max(self._peak, status.get("RssAnon", 0) + status.get("RssShmem", 0) + others)
        self._mapped = max(self._mapped, status.get("RssFile", 0))
        return status.get("VmHWM", 0)

    def _keep_sampling(self) -> None:
        pause = _LEAST_PAUSE
        while not self._closed.wait(pause):
            began = time.thread_time()
            with self._lock:
                self._sample()
            pause = max(_LEAST_PAUSE, self._pause_factor * (time.thread_time() - began))
