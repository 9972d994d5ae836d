"""Runs the command with a write fault, or restarts it from the state that a fault would leave."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from trainconform.audit.checkpoints import latest
from trainconform.audit.checkpoints.saves import Save, find_saves
from trainconform.audit.inject.restart_cache import RestartCache
from trainconform.audit.plan import AuditPlan
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.record.workers import WorkerPool
from trainconform.audit.runs import CommandRun, RunSpec
from trainconform.backend import Missing, NotRun
from trainconform.faults.kills import KillPoint
from trainconform.faults.recorders.history_writer import Watcher
from trainconform.faults.state import FolderState, key_of
from trainconform.faults.write_faults import WriteFault
from trainconform.result import Result

_COLD_RESTARTS = 2


class Injector:
    """Each clause gets this. Restarts are cached, so clauses that need the same one share it."""

    def __init__(self, plan: AuditPlan, pool: WorkerPool, baseline: Baseline) -> None:
        self.plan, self.baseline, self._pool = plan, baseline, pool
        self.latest: latest.Latest | None = None
        self.results: dict[str, Result] = {}
        """Of the clauses that have run."""
        self._restarts = RestartCache()
        pool.space.releases = self._restarts.releases
        pool.space.keep_present_blocks()
        self._repeatable: dict[tuple[int, float], bool] = {}
        self._probe: tuple[Save, CommandRun] | None = None

    def run(self, spec: RunSpec) -> CommandRun:
        return self._pool.run({spec.worker: spec})[0]

    def run_with(self, fault: WriteFault) -> CommandRun:
        """Run the command from an empty folder."""
        return self.run_with_each([fault])[0]

    def run_with_each(self, faults: Sequence[WriteFault]) -> list[CommandRun]:
        """In parallel, so there must be no more faults than workers."""
        workers = (run.worker for run in self.baseline.recordings)
        spec = replace(self.baseline.spec, what="a run in which a write fails")
        return self._pool.run({next(workers): replace(spec, fault=fault) for fault in faults})

    def restart_each(self, states: dict[int, FolderState], what: str) -> list[CommandRun]:
        """Restart in parallel, each from a state that the worker with that number has made."""
        specs = {worker: self.restart_spec(state, True, what) for worker, state in states.items()}
        new = {_key(spec): worker for worker, spec in specs.items() if _key(spec) not in self._restarts}
        if len(new) > 1:
            runs = self._pool.run({worker: specs[worker] for worker in new.values()})
            self._restarts.update(zip(new, runs, strict=True))
        return [self.restart(state, what=what, worker=worker) for worker, state in states.items()]

    def run_watched(self, spec: RunSpec, watcher: Watcher) -> CommandRun:
        """The run's own spec has the watcher, with what it saw."""
        return self.run(replace(spec, watcher=watcher, what="a run that looks for the source line"))

    def restart(
        self, state: FolderState, resume: bool = True, what: str = "a restart", worker: int = 0
    ) -> CommandRun:
        """`what` names it in the progress."""
        spec = self.restart_spec(state, resume, what)
        if (key := _key(spec)) not in self._restarts:
            [self._restarts[key]] = self._pool.run({worker: spec})
        return self._restarts[key]

    def restart_spec(self, state: FolderState, resume: bool, what: str) -> RunSpec:
        newest = self.latest.pick(state) if self.latest else ""
        # With no checkpoint to name, a user would start the job afresh.
        resume = resume and bool(self.plan.resume_args) and bool(newest or not self.latest)
        return replace(self.baseline.spec, start=state, resume=resume, latest=newest, what=what)

    def restart_after(self, save: Save) -> CommandRun:
        """The restart after a kill between this save and the next."""
        state = self.baseline.history.state_after(save.last)
        return self.restart(state, what=f"a restart after save {save.number}")

    def restart_before(self, save: Save) -> CommandRun:
        baseline = self.baseline
        return self.restart_after(baseline.saves[save.number - 2]) if save.number > 1 else baseline.first

    def prefetch(self, points: Sequence[KillPoint]) -> None:
        """Run the next few restarts in parallel. `holds_alone` confirms one that leads to a violation."""
        recordings, history = self.baseline.recordings, self.baseline.history
        batch: dict[Hashable, KillPoint] = {}
        for point in points if len(recordings) > 1 else ():
            if (key := _key(self.restart_spec(point.state_in(history), True, ""))) not in self._restarts:
                batch[key] = point
            if not batch or len(batch) == len(recordings):
                break
        if len(batch) > 1:
            specs = {
                run.worker: self.restart_spec(point.state_in(run.history), True, self.describe(point))
                for point, run in zip(batch.values(), recordings, strict=False)
            }
            self._restarts.update(zip(batch, self._pool.run(specs), strict=True))

    def describe(self, point: KillPoint) -> str:
        """Names the restart from that point in the progress."""
        saves = self.baseline.saves
        if number := next((save.number for save in saves if point == KillPoint(save.last)), 0):
            return f"a restart after save {number}"
        return f"a restart from a kill {point.where_in(self.baseline.history)}"

    def holds_alone(self, restart: CommandRun) -> bool:
        """Whether a restart that ran beside others ends the same alone. If not, parallel runs stop."""
        if not (restart.spec.parallel and restart.spec.start):
            return True
        [again] = self._pool.run({restart.worker: replace(restart.spec, warm=self.baseline.spec.warm)})
        if self._are_alike(restart, again):
            return True
        del self.baseline.recordings[1:]
        for key in self._restarts:
            if self._restarts[key].spec.parallel:
                del self._restarts[key]
        self._probe = None
        return False

    def _are_alike(self, one: CommandRun, other: CommandRun) -> bool:
        pattern = self.baseline.layout.names.pattern
        reads = [set(map(pattern, run.history.reads)) for run in (one, other)]
        is_same_way = one.status == other.status and reads[0] == reads[1]
        # Starting over ends on the same result too.
        is_same_way &= len({self.baseline.resume_point(run).save > 0 for run in (one, other)}) == 1
        return is_same_way and not self.baseline.compare(one, other).differences

    def is_repeatable(self, restart: CommandRun) -> bool:
        """Whether it gives the same result twice. A command may set its seed only on a fresh start."""
        baseline = self.baseline
        if baseline.why_incomparable():
            return False
        if not baseline.compare(baseline.recorded, restart).differences:
            return True
        if (key := (restart.worker, restart.began)) not in self._repeatable:
            [again] = self._pool.run({restart.worker: restart.spec})
            self._repeatable[key] = not baseline.compare(restart, again).differences
        return self._repeatable[key]

    def probe(self) -> tuple[Save, CommandRun]:
        """A late save and the restart after it. The files that it reads show which are the checkpoint."""
        baseline = self.baseline
        if not baseline.recorded.pids:
            raise Missing(f"the command's file operations cannot be seen: {baseline.history.partial}")
        if baseline.history.blind_spots:
            raise NotRun(f"not every write can be seen: {baseline.history.blind_spots[0]}")
        if self._probe is None:
            if self.plan.names_latest and not self.latest:
                self._choose_latest()
            baseline.update_layout(self.restart_after(baseline.saves[-2:][0]).history.reads)
            if baseline.spec.warm and not (baseline.ranks and self._resumes_the_first_run()):
                self._check_warm_restarts()
            read = list(self.restart_after(baseline.saves[-2:][0]).history.reads)
            baseline.update_layout(read)
            self._probe = (save := baseline.saves[-2:][0]), (restart := self.restart_after(save))
            # A correct command may ignore a checkpoint that is very early, so try the last one too.
            if restart.status == 0 and not baseline.resume_point(restart).save:
                last = self.restart_after(baseline.saves[-1])
                baseline.update_layout([*read, *last.history.reads])
                if len(baseline.saves) == 2 and last.status == 0 and baseline.resume_point(last).save:
                    self._probe = baseline.saves[-1], last
        return self._probe

    def _choose_latest(self) -> None:
        """A script may want a file, or the folder that holds it."""
        candidates = latest.candidates(self.baseline.layout, self.baseline.saves)
        for self.latest in candidates:
            restart = self.restart_after(self.baseline.saves[-2:][0])
            if restart.status == 0 and restart.history.reads:
                return
        self.latest = candidates[0]

    def _resumes_the_first_run(self) -> bool:
        """New processes made its checkpoints, so an exact warm restart saves starting every rank anew."""
        baseline, history = self.baseline, self.baseline.first.history
        saves = find_saves(history, baseline.layout)
        if len(saves) < 2 or history.root != baseline.history.root or baseline.why_incomparable():
            return False
        what = "a restart from a checkpoint of the first run"
        restarts = (
            self.restart(history.state_after(saves[-2].last), what=what),
            self.restart_after(baseline.saves[-2:][0]),
        )
        return all(
            run.status == 0
            and baseline.resume_point(run).save
            and not baseline.compare(baseline.recorded, run).differences
            for run in restarts
        )

    def _check_warm_restarts(self) -> None:
        """Forks share their hash seed, so only a new process shows that a checkpoint depends on it."""
        baseline, recordings = self.baseline, self.baseline.recordings
        saves = (baseline.saves[:-1] or baseline.saves)[::-1][: max(_COLD_RESTARTS, len(recordings))]
        cold: list[CommandRun] = []
        for at in range(0, len(saves), len(recordings)):
            specs = {
                run.worker: self.restart_spec(
                    run.history.state_after(save.last),
                    True,
                    f"a restart after save {save.number}, in a new process",
                )
                for save, run in zip(saves[at:], recordings, strict=False)
            }
            cold += self._pool.run({worker: replace(spec, warm=None) for worker, spec in specs.items()})
        self.prefetch([KillPoint(save.last) for save in saves[1:]])
        if not all(
            self._are_alike(self.restart_after(save), run) for save, run in zip(saves, cold, strict=True)
        ):
            baseline.spec = replace(baseline.spec, warm=None)
            self._restarts.clear()
            self._restarts.update(
                (_key(self.restart_spec(baseline.history.state_after(save.last), True, "")), run)
                for save, run in zip(saves, cold, strict=True)
                if run.status == 0
            )

    def resumes(self) -> bool:
        restart = self.probe()[1]
        return restart.status == 0 and self.baseline.resume_point(restart).save > 0


def _key(spec: RunSpec) -> Hashable:
    return key_of(spec.start), spec.resume, spec.resume and spec.latest
