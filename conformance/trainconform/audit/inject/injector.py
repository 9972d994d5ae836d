"""Runs the command with a write fault, or restarts it from the state that a fault would leave."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.plan import AuditPlan
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.record.workers import WorkerPool
from trainconform.audit.runs import CommandRun, RunSpec
from trainconform.backend import Missing, NotRun
from trainconform.faults.kills import KillPoint
from trainconform.faults.recorders.history_writer import Watcher
from trainconform.faults.state import FolderState, key_of
from trainconform.faults.write_faults import WriteFault


class Injector:
    """Each clause gets this. Restarts are cached, so clauses that need the same one share it."""

    def __init__(self, plan: AuditPlan, pool: WorkerPool, baseline: Baseline) -> None:
        self.plan, self.baseline, self._pool = plan, baseline, pool
        self._restarts: dict[tuple[Hashable, bool], CommandRun] = {}
        self._repeatable: dict[CommandRun, bool] = {}
        self._probe: tuple[Save, CommandRun] | None = None

    def run_with(self, fault: WriteFault) -> CommandRun:
        """Run the command from an empty folder."""
        return self._pool.run({0: replace(self.baseline.spec, fault=fault)})[0]

    def run_watched(self, spec: RunSpec, watcher: Watcher) -> CommandRun:
        """The run's own spec has the watcher, with what it saw."""
        return self._pool.run({0: replace(spec, watcher=watcher)})[0]

    def restart(self, state: FolderState, resume: bool = True) -> CommandRun:
        key = key_of(state), resume and bool(self.plan.resume_args)
        if key not in self._restarts:
            [self._restarts[key]] = self._pool.run(
                {0: replace(self.baseline.spec, start=state, resume=key[1])}
            )
        return self._restarts[key]

    def restart_after(self, save: Save) -> CommandRun:
        """The restart after a kill between this save and the next."""
        return self.restart(self.baseline.history.state_after(save.last))

    def restart_before(self, save: Save) -> CommandRun:
        baseline = self.baseline
        return self.restart_after(baseline.saves[save.number - 2]) if save.number > 1 else baseline.first

    def prefetch(self, points: Sequence[KillPoint]) -> None:
        """Run the first few restarts in parallel. One that fails is not cached, so it is retried alone."""
        recordings, resume = self.baseline.recordings, bool(self.plan.resume_args)
        batch: dict[tuple[Hashable, bool], KillPoint] = {}
        for point in points[: len(recordings)] if len(recordings) > 1 else ():
            if (key := (key_of(point.state_in(self.baseline.history)), resume)) not in self._restarts:
                batch[key] = point
            elif not batch:
                return
        if len(batch) > 1:
            specs = {
                run.worker: replace(self.baseline.spec, start=point.state_in(run.history), resume=resume)
                for point, run in zip(batch.values(), recordings, strict=False)
            }
            runs = zip(batch, self._pool.run(specs), strict=True)
            self._restarts |= {key: run for key, run in runs if run.status == 0}

    def is_repeatable(self, restart: CommandRun) -> bool:
        """Whether it gives the same result twice. A command may set its seed only on a fresh start."""
        baseline = self.baseline
        if baseline.why_incomparable():
            return False
        if not baseline.compare(baseline.recorded, restart).differences:
            return True
        if restart not in self._repeatable:
            [again] = self._pool.run({restart.worker: restart.spec})
            self._repeatable[restart] = not baseline.compare(restart, again).differences
        return self._repeatable[restart]

    def probe(self) -> tuple[Save, CommandRun]:
        """A late save and the restart after it. The files that it reads show which are the checkpoint."""
        baseline = self.baseline
        if not baseline.recorded.pids:
            raise Missing(f"the command's file operations cannot be seen: {baseline.history.partial}")
        if baseline.history.blind_spots:
            raise NotRun(f"not every write can be seen: {baseline.history.blind_spots[0]}")
        if self._probe is None:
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

    def resumes(self) -> bool:
        restart = self.probe()[1]
        return restart.status == 0 and self.baseline.resume_point(restart).save > 0
