"""Finds the moment at which a save is on the disk, whether or not the framework syncs it.

It syncs the save's files itself, as soon as no process of the job has a large one open for writing, and again
after each later change. The moment is the end of the last such sync.
"""

import time
from collections.abc import Callable
from pathlib import Path

from trainconform.bench import disk, tree
from trainconform.bench.job import POLL, Failed, Job
from trainconform.harness.waiting import Deadline
from trainconform.report.figures import amount

# The weights alone, in half precision, are a sixth of the state.
LEAST_SHARE = 1 / 8
# Of the state. Smaller files may be logs, which stay open and keep changing.
_LARGE_SHARE = 1 / 100
# A save has ended if the folder has not changed for so long, and the job has been idle.
_QUIET = 0.1
# The same, for a job that has a thread that spins or a large file that it never closes.
_QUIET_THOUGH_BUSY, _QUIET_THOUGH_BUSY_IN_BACKGROUND = 0.5, 5.0


class Durability:
    def __init__(self, job: Job, folder: Path, size: int, before: disk.Listing) -> None:
        """Make it when the save has ceased to block training. `before` is the folder before the save."""
        self._job, self._folder, self._size = job, folder, size
        self._before = self._seen = self._synced = before
        self._began = self._changed = self._durable = time.perf_counter()
        self.syncing = 0.0
        """The seconds spent in our own syncs."""

    @property
    def seconds(self) -> float:
        """From the end of the block until the save was durable."""
        return self._durable - self._began

    @property
    def written(self) -> int:
        return disk.bytes_written(self._before, self._seen)

    def poll(self) -> None:
        earlier, self._seen = self._seen, disk.listing(self._folder)
        # That an old checkpoint is deleted adds nothing to this one's safety.
        if self._seen.items() - earlier.items():
            self._changed = time.perf_counter()
        if self._unsynced() and self.written >= LEAST_SHARE * self._size and not self._is_being_written():
            self._sync()
            self._durable = time.perf_counter()

    def wait(self, patience: float, is_complete: Callable[[], bool], background: bool = False) -> None:
        """Until the save has ended. `is_complete` may be slow, so it is asked only when all is quiet."""
        longest = _QUIET_THOUGH_BUSY_IN_BACKGROUND if background else _QUIET_THOUGH_BUSY
        deadline, change, active = Deadline(patience), self._changed, time.perf_counter()
        while True:
            self._job.check()
            self.poll()
            now = time.perf_counter()
            if change != self._changed:
                deadline, change, active = Deadline(patience), self._changed, now
            elif self._unsynced() or not tree.is_idle(self._job.pid):
                active = now
            is_quiet = now - active >= _QUIET or now - change >= longest
            if is_quiet and self.written >= LEAST_SHARE * self._size:
                if is_complete() and not disk.listing(self._folder).items() - self._seen.items():
                    break
                active = time.perf_counter()
            if deadline.expired():
                raise Failed(
                    f"a save of {amount(self._size)} had written {amount(self.written)}, and was still "
                    f"incomplete after {patience:g} s with no progress"
                )
            time.sleep(POLL)
        if self._unsynced():
            self._durable = self._changed + self._sync()

    def check_ended(self) -> None:
        """Call before the next save."""
        late = disk.listing(self._folder).items() - self._seen.items()
        if sum(version.size for _, version in late) >= _LARGE_SHARE * self._size:
            raise Failed("the framework wrote a checkpoint's files in a step that has no save")

    def _unsynced(self) -> list[Path]:
        return [path for path, version in self._seen.items() if self._synced.get(path) != version]

    def _is_being_written(self) -> bool:
        large = {path for path in self._unsynced() if self._seen[path].size >= _LARGE_SHARE * self._size}
        return bool(large and large & tree.open_for_writing(self._job.pid))

    def _sync(self) -> float:
        began, changed = time.perf_counter(), self._unsynced()
        files = [path for path in changed if self._seen[path].written]
        for path in (*files, *{path.parent for path in changed}):
            disk.sync(path)
        self._synced = self._seen
        self.syncing += (seconds := time.perf_counter() - began)
        return seconds
