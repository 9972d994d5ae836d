"""Makes the runs of an audit: on all workers, and no restart twice."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import wait
from dataclasses import replace

from trainconform.audit.request import DEFAULT_TIMEOUT, Request
from trainconform.audit.runs import CommandRun, Placement, RunSpec
from trainconform.audit.scratch import Scratch
from trainconform.faults.kills import KillPoint
from trainconform.faults.state import FolderState, key_of
from trainconform.faults.write_faults import WriteFault

_LEAST_SECONDS = 30.0
_SLOWDOWN = 10


class Trials:
    def __init__(self, request: Request, scratch: Scratch, on_run: Callable[[int], None]) -> None:
        self.count = 0
        self.plain = RunSpec({}, request.timeout or DEFAULT_TIMEOUT, Placement.TEMPORARY)
        """What every run is made from."""
        self.recordings: list[CommandRun] = []
        """A checkpoint may hold its own path, so a worker restarts only from what it has saved itself."""
        self._request = request
        self._scratch = scratch
        self._on_run = on_run
        self._restarts: dict[tuple[Hashable, bool], CommandRun] = {}

    def run(self, fault: WriteFault | None = None) -> CommandRun:
        """From an empty folder."""
        return self._at_once({0: replace(self.plain, fault=fault)})[0]

    def record(self) -> CommandRun:
        """An uninterrupted run on each worker at once. If any fails, the command cannot run beside itself."""
        self.recordings = self._at_once(
            dict.fromkeys(range(len(self._scratch.workers)), self.plain), counted=1
        )
        if len(self.recordings) > 1 and any(run.status != 0 for run in self.recordings):
            self.recordings = [self.run()]
        home = self.recordings[0]
        seconds = self._request.timeout or max(_LEAST_SECONDS, _SLOWDOWN * home.seconds)
        self.plain = replace(self.plain, seconds=seconds, maps=home.history.has_a_map)
        return home

    def restart(self, state: FolderState, resume: bool = True) -> CommandRun:
        key = key_of(state), resume and bool(self._request.resume_args)
        if key not in self._restarts:
            self._restarts[key] = self._at_once({0: replace(self.plain, start=state, resume=key[1])})[0]
        return self._restarts[key]

    def again(self, restart: CommandRun) -> CommandRun:
        return self._at_once({restart.worker: restart.spec})[0]

    def prepare(self, points: Sequence[KillPoint]) -> None:
        """Make the first of those restarts, and the next beside it. One that fails is made again alone."""
        resume = bool(self._request.resume_args)
        batch: dict[tuple[Hashable, bool], KillPoint] = {}
        for point in points[: len(self.recordings)] if len(self.recordings) > 1 else ():
            if (key := (key_of(point.state_in(self.recordings[0].history)), resume)) not in self._restarts:
                batch[key] = point
            elif not batch:
                return
        if len(batch) > 1:
            specs = {
                recording.worker: replace(self.plain, start=point.state_in(recording.history), resume=resume)
                for point, recording in zip(batch.values(), self.recordings, strict=False)
            }
            runs = zip(batch, self._at_once(specs), strict=True)
            self._restarts |= {key: run for key, run in runs if run.status == 0}

    def _at_once(self, specs: dict[int, RunSpec], counted: int = 0) -> list[CommandRun]:
        """By worker."""
        self.count += counted or len(specs)
        self._on_run(self.count)
        workers, threads = self._scratch.workers, self._scratch.threads
        futures = [threads.submit(workers[worker].run, spec) for worker, spec in specs.items()]
        wait(futures)
        return [future.result() for future in futures]
