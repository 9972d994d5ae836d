"""How many workers the tuner can afford, from what one of them takes and what is free."""

import math
import time
from collections.abc import Sequence

from trainref.io import limits
from trainref.io.loans import SPARE_BATCHES
from trainref.launcher import read_launch

_MEMORY_TO_GROW = 1 / 4  # of what would be free with no workers
_MEMORY_TO_KEEP = 1 / 2
_OTHER_SHARE = 1 / 2  # of the descriptors and threads
_DESCRIPTORS = 4  # that the loader holds for each worker
_LEAST_BYTES = 4 << 20
_BLIND_LIMIT = 32  # where the free memory is unknown
_RANKS_ON_A_MACHINE = 8  # launchers do not all tell the number
_WATCH_SECONDS = 1.0
_SHRUNK = 0.8


class WorkerBudget:
    def __init__(self, prefetch: int) -> None:
        launch = read_launch()
        self._ranks = max(launch.local_rank + 1, min(launch.size, _RANKS_ON_A_MACHINE))
        self._batches = prefetch + SPARE_BATCHES
        self._pids: Sequence[int] = ()
        self._batch_bytes = 0
        self._free_before = 0.0
        self._watched_at = -math.inf

    def note(self, pids: Sequence[int], batch_bytes: int) -> None:
        """Take in the workers that run now, and the size of a batch."""
        self._pids, self._batch_bytes = pids, max(self._batch_bytes, batch_bytes)

    def most_workers(self) -> int:
        free, running = limits.free_memory(), len(self._pids)
        self._free_before = free
        size, threads = self._one_worker()
        most = min(
            _BLIND_LIMIT if free == math.inf else (free / size / self._ranks + running) * _MEMORY_TO_GROW,
            (limits.free_descriptors() / _DESCRIPTORS + running) * _OTHER_SHARE,
            (limits.free_threads() / threads / self._ranks + running) * _OTHER_SHARE,
        )
        return max(0, int(most))

    def is_short_of_memory(self) -> bool:
        """Whether free memory has fallen by a fifth. It is cheap enough to ask for every batch."""
        if (now := time.monotonic()) < self._watched_at + _WATCH_SECONDS:
            return False
        self._watched_at, free = now, limits.free_memory()
        is_short = free < _SHRUNK * self._free_before
        self._free_before = free if is_short else max(free, self._free_before)
        return is_short

    def workers_to_keep(self) -> int:
        """A fork grows as it touches the dataset's objects, so what was affordable may not stay so."""
        size, _ = self._one_worker()
        return int((self._free_before / size / self._ranks + len(self._pids)) * _MEMORY_TO_KEEP)

    def _one_worker(self) -> tuple[int, int]:
        """Return the bytes and the threads that the oldest worker takes."""
        facts: dict[str, int] = {}
        for pid in self._pids[:1]:
            facts = limits.table(limits.PROC / f"{pid}/status")
            facts |= limits.table(limits.PROC / f"{pid}/smaps_rollup")
        own = facts.get("Private_Dirty", facts.get("RssAnon", 0)) + facts.get("VmPTE", 0)
        return max(own, _LEAST_BYTES) + self._batches * self._batch_bytes, facts.get("Threads") or 1
