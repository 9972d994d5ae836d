"""Makes the runs of an audit: within its budget, on all lanes, and no restart twice."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import wait

from trainconform.audit.lanes import Lane
from trainconform.audit.points import Point
from trainconform.audit.request import DEFAULT_TIMEOUT, Request
from trainconform.audit.running import Order
from trainconform.audit.runs import Run
from trainconform.audit.scratch import Scratch
from trainconform.audit.states import State, key_of
from trainconform.backend import NotRun

MOST_RUNS = 30
_LEAST_SECONDS = 30.0
_SLOWDOWN = 10


class Trials:
    def __init__(self, request: Request, scratch: Scratch, on_run: Callable[[int], None]) -> None:
        self.count = 0
        self.seconds = request.timeout or DEFAULT_TIMEOUT
        """After which a run counts as hung."""
        self.recordings: dict[Lane, Run] = {}
        """A checkpoint may hold its own path, so a lane restarts only from what it has saved itself."""
        self._request = request
        self._scratch = scratch
        self._on_run = on_run
        self._home = scratch.lanes[0]
        self._restarts: dict[tuple[Hashable, bool], Run] = {}

    def run(self, order: Order) -> Run:
        self._spend(1)
        return self._home.run(order)

    def record(self) -> Run:
        """A plain run on each lane at once. If any fails, the command cannot run beside itself."""
        self._spend(1)
        lanes, order = self._scratch.lanes, Order({}, self.seconds, record=True)
        self.recordings = dict(zip(lanes, self._at_once([(lane, order) for lane in lanes]), strict=True))
        if len(lanes) > 1 and any(run.status != 0 for run in self.recordings.values()):
            self.record_alone()
        if not self._request.timeout:
            self.seconds = max(_LEAST_SECONDS, _SLOWDOWN * self.recordings[self._home].seconds)
        return self.recordings[self._home]

    def record_alone(self) -> Run:
        self.recordings = {self._home: self.run(Order({}, self.seconds, record=True))}
        return self.recordings[self._home]

    def restart(self, state: State, resume: bool = True) -> Run:
        key = key_of(state), resume and bool(self._request.resume_args)
        if key not in self._restarts:
            self._restarts[key] = self.run(Order(state, self.seconds, resume))
        return self._restarts[key]

    def again(self, restart: Run) -> Run:
        self._spend(1)
        lane = next(lane for lane in self._scratch.lanes if lane.root == restart.root)
        return lane.run(Order(restart.start, self.seconds, resume=True))

    def prepare(self, points: Sequence[Point]) -> None:
        """Make those restarts side by side. One that fails is left to be made alone."""
        home, resume = self.recordings[self._home], bool(self._request.resume_args)
        by_key = {(key_of(point.state_in(home)), resume): point for point in points}
        due = [key for key in by_key if key not in self._restarts]
        while len(batch := due[: len(self.recordings)]) > 1:
            del due[: len(batch)]
            self._spend(len(batch))
            jobs = [
                (lane, Order(by_key[key].state_in(recording), self.seconds, resume))
                for key, (lane, recording) in zip(batch, self.recordings.items(), strict=False)
            ]
            runs = zip(batch, self._at_once(jobs), strict=True)
            self._restarts |= {key: run for key, run in runs if run.status == 0}
            if any(key not in self._restarts for key in batch):
                return

    def _at_once(self, jobs: list[tuple[Lane, Order]]) -> list[Run]:
        futures = [self._scratch.threads.submit(lane.run, order) for lane, order in jobs]
        wait(futures)
        return [future.result() for future in futures]

    def _spend(self, runs: int) -> None:
        if self.count + runs > MOST_RUNS and not self._request.thorough:
            raise NotRun(f"a default audit makes at most {MOST_RUNS} runs; use --select, or --thorough")
        self.count += runs
        self._on_run(self.count)
