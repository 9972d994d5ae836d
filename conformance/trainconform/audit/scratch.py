"""The one folder in which an audit works, and the workers in it."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from trainconform.audit.request import Request
from trainconform.audit.running import SCRATCH_PREFIX
from trainconform.audit.runs import CommandRun
from trainconform.audit.workers import Worker
from trainconform.faults.state import restore

# Each worker costs an uninterrupted run, and a save has few kill points.
_MOST_WORKERS = 12


class Scratch:
    def __init__(self, request: Request) -> None:
        self.root = Path(os.path.realpath(tempfile.mkdtemp(prefix=SCRATCH_PREFIX)))
        count = min(max(request.workers, 1), _MOST_WORKERS)
        self.workers = [Worker(request, self.root / f"{number:02}", number) for number in range(count)]
        self.threads = ThreadPoolExecutor(count)

    def keep(self, name: str, run: CommandRun) -> Path:
        folder = self.root / "kept" / name
        restore(run.history.start, folder / "before")
        restore(run.history.end, folder / "after")
        (folder / "output.txt").write_text(run.output, encoding="utf-8")
        return folder

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            worker.wait()
        self.threads.shutdown()
        with suppress(OSError):
            self.root.rmdir()
