"""The one folder in which an audit works, and the lanes in it."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from trainconform.audit.lanes import Lane
from trainconform.audit.request import Request
from trainconform.audit.running import SCRATCH_PREFIX
from trainconform.audit.runs import Run
from trainconform.faults.state import restore

# Each lane costs a plain run, and a save has few kill points.
_MOST_LANES = 12


class Scratch:
    def __init__(self, request: Request) -> None:
        self.root = Path(os.path.realpath(tempfile.mkdtemp(prefix=SCRATCH_PREFIX)))
        count = min(max(request.lanes, 1), _MOST_LANES)
        self.lanes = [Lane(request, self.root / f"{number:02}", number) for number in range(count)]
        self.threads = ThreadPoolExecutor(count)

    def keep(self, name: str, run: Run) -> Path:
        folder = self.root / "kept" / name
        restore(run.history.start, folder / "before")
        restore(run.history.end, folder / "after")
        (folder / "output.txt").write_text(run.output, encoding="utf-8")
        return folder

    def close(self) -> None:
        for lane in self.lanes:
            lane.stop()
        for lane in self.lanes:
            lane.wait()
        self.threads.shutdown()
        with suppress(OSError):
            self.root.rmdir()
