"""Does the command recover from what a power cut leaves?"""

from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.kill_points import saves_to_sweep
from trainconform.audit.inject.power_cuts import Harm, PowerCuts, Trial
from trainconform.audit.judge.durability import durability_of, require_no_async_io, require_seen_syncs
from trainconform.audit.judge.kills import kill_during_save
from trainconform.audit.judge.preconditions import require_full_coverage, require_resuming
from trainconform.audit.judge.saving import power
from trainconform.audit.judge.violations import SOURCE, AuditViolation, RecoveryCheck, require_finished
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.harness.verdict import note, partial, scenario, take_remarks
from trainconform.result import Outcome

# How many states to try that hurt the checkpoint, and how many others.
_IN_A_TYPICAL_SAVE = (8, 4)
_IN_OTHER_SAVES = (3, 0)
_MAX_TO_FIND_THE_CAUSE = 6


@clause(
    "audit.power-cut",
    Level.STRICT,
    source=SOURCE,
    cost="After a power cut or a kernel crash, the job cannot start, or has lost saves that it had finished.",
    cure="In each save, fsync the new files, rename them into place, and fsync their folder. Only then "
    "delete the old checkpoint, or train on.",
)
def power_cut(injector: Injector) -> None:
    """From each state that a power cut can leave, the command restarts with no manual repair, resumes from no
    earlier than the last save that it had finished and moved on from, and gives the same result as after a
    kill between saves.

    The states come from the uninterrupted run's system calls: unsynced data is empty, old, zeros or torn, and
    unsynced changes of names are undone. A cut that loses nothing is a kill, so those count too. The job has
    moved on from a save once it has ended, or each thread that worked on that save has turned to a later one.
    The folders that audit.synced takes to be on disk need no sync. By default the worst states are tried, in
    one save of each kind, in the first save, and after the last.
    """
    require_seen_syncs(injector)
    require_resuming(injector)
    undecided = _check_kills(injector)
    baseline, sweep = injector.baseline, _PowerCutSweep(injector)
    saves, cuts = baseline.saves, sweep.cuts
    chosen = saves[1:] if injector.plan.thorough else saves_to_sweep(baseline)
    swept = [*chosen, saves[0]]
    for save in swept:
        sweep.run(cuts.during(save), *(_IN_A_TYPICAL_SAVE if save is chosen[0] else _IN_OTHER_SAVES))
    if not baseline.recorded.is_cut and all(save is not saves[-1] for save in swept):
        sweep.run(cuts.at_the_end_of(saves[-1]), *_IN_OTHER_SAVES)
    if undecided:
        raise NotRun(undecided)
    if why := sweep.recovery.why_not_compared:
        raise NotRun(f"every restart resumed, but the results cannot be compared: {why}")
    require_full_coverage(baseline)
    if injector.plan.thorough:
        note(f"power cuts tried: {sweep.tried}")
    else:
        partial(f"{sweep.tried} of at least {sweep.total} power cuts")
        note("--thorough tries the other power cuts")


def _check_kills(injector: Injector) -> str:
    """Why the power cuts that lose nothing have no verdict, or "" if they have passed."""
    earlier = injector.results.get("audit.kill-during-save")
    if earlier and earlier.outcome in (Outcome.PASS, Outcome.NOT_RUN):
        return earlier.message
    try:
        kill_during_save(injector)
    except AuditViolation as violation:
        violation.scenario = f"a power cut that loses nothing, as when {violation.scenario}"
        raise
    except NotRun as reason:
        return str(reason)
    take_remarks()  # they are about the other clause
    return ""


class _PowerCutSweep:
    def __init__(self, injector: Injector) -> None:
        self._injector, self._baseline, self.recovery = injector, injector.baseline, RecoveryCheck(injector)
        self.cuts = PowerCuts(self._baseline, durability_of(injector).volumes, injector.plan.thorough)
        self.tried = self.total = 0

    def run(self, trials: list[Trial], harmful: int, others: int) -> None:
        self.total += len(trials)
        for trial in self.cuts.choose(trials, harmful, others):
            self.tried += 1
            if violation := self._violation_in(trial):
                require_no_async_io(self._baseline)
                trial, violation = self._simplest(trial, violation)
                power.explain_power_cut(violation, self._injector, trial)
                raise violation

    def _violation_in(self, trial: Trial) -> AuditViolation | None:
        injector, baseline, state = self._injector, self._baseline, trial.cut.state
        saves, where = baseline.saves, trial.cut.where_in(baseline.history)
        if trial.finished == len(saves) and injector.restart_after(saves[-1]).status != 0:
            return None  # it cannot be restarted once its training is over, whatever was synced
        restart = injector.restart(state, what=f"a restart from a power cut {where}")
        if not trial.finished and restart.status != 0:
            # A user would not pass --resume-args before there is a checkpoint.
            restart = injector.restart(state, resume=False, what="the same, without --resume-args")
        current = next((save for save in reversed(saves) if save.first <= trial.cut.index), saves[0])
        when = "at the end of" if trial.finished == current.number else "in"
        try:
            with scenario(f"a power cut {when} save {current.number} of {len(saves)}, {where}"):
                require_finished(restart)
                resumed = baseline.resume_point(restart)
                if resumed.save < self._earliest(trial.finished):
                    expected = f"no earlier than save {trial.finished}, which the job had finished"
                    raise AuditViolation("where the restart resumed", expected, str(resumed), restart)
                self.recovery.check_from(saves[min(trial.finished, len(saves) - 1)], restart)
        except AuditViolation as violation:
            return violation
        return None

    def _earliest(self, finished: int) -> int:
        """Where it resumes after a kill that follows that save. It may go back, as to the epoch's start."""
        if not finished:
            return 0
        control = self._injector.restart_after(self._baseline.saves[finished - 1])
        number = min(self._baseline.resume_point(control).save, finished)
        return min(number, 1) if self._baseline.saves_vary else number

    def _simplest(self, trial: Trial, violation: AuditViolation) -> tuple[Trial, AuditViolation]:
        """A state that loses one thing shows the cause. Data comes first, since its fix covers names too."""
        history = self._baseline.history

        def order(each: Trial) -> tuple[bool, bool, int]:
            loss = power.Loss.of(history, each.cut)
            return each.harm > max(trial.harm, Harm.LOST), bool(loss.missing or loss.revived), loss.count

        simpler = [each for each in self.cuts.after([trial.cut.index]) if order(each) < order(trial)]
        distinct = {power.Loss.of(history, each.cut): each for each in simpler}
        # Each further hang would take the full timeout.
        count = 0 if violation.run.status is None else _MAX_TO_FIND_THE_CAUSE
        for each in sorted(distinct.values(), key=order)[:count]:
            if found := self._violation_in(each):
                return each, found
        return trial, violation
