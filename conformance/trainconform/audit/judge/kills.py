"""Does the command survive a kill in the middle of a save?"""

from bisect import bisect_left

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.checkpoints.shards import on_rank
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.kill_points import SaveKillPoints, saves_to_sweep
from trainconform.audit.inject.write_errors import full_disk_after_previous_save
from trainconform.audit.judge.preconditions import require_full_coverage, require_resuming
from trainconform.audit.judge.rank_kills import RankSweep
from trainconform.audit.judge.saving import causes, rank_causes
from trainconform.audit.judge.violations import SOURCE, AuditViolation, RecoveryCheck, timeline
from trainconform.audit.runs import CommandRun
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults.kills import KillPoint, in_order
from trainconform.faults.state import key_of
from trainconform.harness.verdict import note, partial, scenario

_DEFAULT_POINTS = 10
_MIN_OPTIONAL_POINTS = 3
_REQUIRED_IN_FIRST_SAVE = 3


@clause(
    "audit.kill-during-save",
    Level.CORE,
    source=SOURCE,
    cost="A kill at the wrong moment leaves a job that cannot start, starts over, or resumes from a mix of "
    "old and new state.",
    cure="Let a restart find only complete checkpoints, and delete the old one last. In your own code, "
    "write to a temporary name in the same folder and rename it. For a framework, see docs/audit-fixes.md.",
)
def kill_during_save(injector: Injector) -> None:
    """Killed anywhere in a save, even mid-write, the command restarts with no manual repair, loses no
    finished save, and gives the same result as after a kill between saves.

    It is restarted from the states that a save passes through, with TMPDIR on another filesystem. By default
    that covers one save of each kind, and a few points of the first save. Each file that a restart reads is
    tried empty and half written, and a kill also follows each rename, link or deletion that affects it.
    Of many like files, only the first, the middle and the last are tried.

    On several ranks, all are killed at once, also while each rank in turn is held back in the save. Then each
    rank is killed alone, and the others go on until they fail or are idle.
    """
    require_resuming(injector)
    baseline, recovery = injector.baseline, RecoveryCheck(injector)
    sweeps = {save.number: _KillSweep(injector, save, recovery) for save in baseline.saves}
    chosen = baseline.saves[1:] if injector.plan.thorough else saves_to_sweep(baseline)
    for save in [*chosen, baseline.saves[0]]:
        try:
            sweeps[save.number].run(_DEFAULT_POINTS if save is chosen[0] else 0)
        except AuditViolation as violation:
            if baseline.ranks and save.number > 1:
                RankSweep(injector, recovery, []).prefer_a_mixture(save, violation)
            raise
    if baseline.ranks and not baseline.history.partial:
        states = [point.state_in(baseline.history) for each in sweeps.values() for point in each.outcomes]
        states += [baseline.history.state_after(baseline.saves[chosen[0].number - 2].last)]
        RankSweep(injector, recovery, states).run(chosen if injector.plan.thorough else chosen[:1])
    if baseline.history.partial:
        _kill_native_write(injector, chosen[0], recovery)
    if reason := next((each.inconclusive for each in sweeps.values() if each.inconclusive), ""):
        raise NotRun(reason)
    if recovery.why_not_compared:
        raise NotRun(
            f"every restart resumed, but the results cannot be compared: {recovery.why_not_compared}"
        )
    require_full_coverage(baseline)
    tried = sum(len(each.outcomes) for each in sweeps.values())
    total = sum(len(each.points.all) for each in sweeps.values())
    if tried < total:
        partial(f"{tried} of {total} kill points")
        note("--thorough tries the other kill points")
    else:
        note(f"kill points tried: {tried} of {total}")


class _KillSweep:
    """Restarts the command from the kill points of one save."""

    def __init__(self, injector: Injector, save: Save, recovery: RecoveryCheck) -> None:
        self._injector, self._baseline, self._history = injector, injector.baseline, injector.baseline.history
        self._save, self._recovery = save, recovery
        self.points = SaveKillPoints(save, self._baseline)
        self.outcomes: dict[KillPoint, AuditViolation | None] = {}
        self.inconclusive = ""
        self._read = set(self._baseline.layout.read) | {self._baseline.layout.main}
        self._opened: dict[KillPoint, dict[str, int]] = {}

    def run(self, min_points: int) -> None:
        """Continue for a while after a violation, to find the whole unsafe window."""
        while pending := [point for point in self._wanted(min_points) if point not in self.outcomes]:
            self._injector.prefetch(pending)
            self._try(pending[0])
            *earlier, latest = self.outcomes.values()
            is_enough = any(earlier) and len(self.outcomes) >= _DEFAULT_POINTS
            if (is_enough and not self._injector.plan.thorough) or (latest and latest.run.status is None):
                break
        if failed := [point for point, violation in self.outcomes.items() if violation]:
            raise self._explained(self._narrowed(min(failed, key=lambda point: point.order)))

    def _wanted(self, min_points: int) -> list[KillPoint]:
        """The list can grow: if a restart reads a file that the probe did not, its points become required."""
        if self._injector.plan.thorough:
            return self.points.all
        required = self.points.required(self._read)
        if self._save.number == 1:
            first = [*self.points.all[:1], *filter(None, [self.points.middle])]
            return list(dict.fromkeys(first + required[-_REQUIRED_IN_FIRST_SAVE:]))
        required = [point for point in required if not self._is_redundant(point)]
        optional = [point for point in self.points.by_priority() if point not in required]
        return required + optional[: max(min_points - len(required), _MIN_OPTIONAL_POINTS)]

    def _is_redundant(self, point: KillPoint) -> bool:
        if point in self.outcomes or point == self.points.all[-1] or self._history.partial:
            return False
        return any(self.points.are_equivalent(point, tried, opened) for tried, opened in self._opened.items())

    def _try(self, point: KillPoint) -> None:
        # Only the earliest violation is reported, and each keeps its run's files.
        if failed := in_order(each for each, violation in self.outcomes.items() if violation):
            self.outcomes |= dict.fromkeys(failed, self.outcomes[failed[0]])
        self.outcomes[point] = violation = self._violation_at(point)
        if (other := point.reversed_in(self._history)) and bool(self._violation_at(other)) != bool(violation):
            self.outcomes[point] = None
            self.inconclusive = (
                f"a kill {point.where_in(self._history)} is safe only if the bytes are stored in one order, "
                "and the audit cannot see the order"
            )

    def _violation_at(self, point: KillPoint) -> AuditViolation | None:
        baseline, save, state = self._baseline, self._save, point.state_in(self._history)
        restart = self._injector.restart(state, what=self._injector.describe(point))
        if save.number == 1 and restart.status != 0 and point != self.points.all[-1]:
            # A user would not pass --resume-args before there is a checkpoint.
            restart = self._injector.restart(state, resume=False, what="the same, without --resume-args")
        self._opened[point] = restart.history.reads
        self._read |= set(map(baseline.layout.names.family, restart.history.reads)) - baseline.layout.logs
        where = point.where_in(self._history) + on_rank(self._history.operations[point.index])
        # A quick rank may begin this save before a slow one has finished the last.
        unfinished = next(each for each in baseline.saves if each.last >= point.index)
        try:
            with scenario(f"killed in save {save.number} of {len(baseline.saves)}, {where}"):
                self._recovery.check(unfinished if baseline.ranks else save, restart)
                if point == self.points.all[-1]:
                    _require_resume_from(self._injector, save, restart)
        except AuditViolation as violation:
            return violation
        return None

    def _narrowed(self, unsafe: KillPoint) -> KillPoint:
        """Bisect back to a point that follows a safe one, since its operation is the cause."""
        violation, points = self.outcomes[unsafe], self.points.all
        if violation is None or violation.run.status is None:
            return unsafe  # each further hang would take the full timeout
        end = points.index(unsafe)
        start = max((at + 1 for at in range(end) if points[at] in self.outcomes), default=0)

        def is_unsafe(point: KillPoint) -> bool:
            self._try(point)
            return bool(self.outcomes[point])

        return points[bisect_left(points, True, start, end, key=is_unsafe)]

    def _explained(self, point: KillPoint) -> AuditViolation:
        violation, save, history = self.outcomes[point], self._save, self._history
        assert violation is not None
        by_state = {key_of(each.state_in(history)): bool(failure) for each, failure in self.outcomes.items()}
        unsafe = {each.index: False for each in self.outcomes}
        for index, operation, state in history.replay():
            if save.first <= index <= save.last and (index in unsafe or not operation.changes):
                known = by_state.get(key_of(state))
                unsafe |= {} if known is None else {index: known}
        unsafe |= {each.index: True for each, failure in self.outcomes.items() if failure}
        violation.timeline = timeline(save, history, unsafe)
        if not violation.cause:
            rank_causes.explain_mixture(violation, self._injector)
        if not violation.cause and (safe := self._safe_before(point)) is not None:
            causes.explain_kill(violation, self._injector, save, safe, point)
        return violation

    def _safe_before(self, point: KillPoint) -> int | None:
        """The operation of the point just before, if a restart from there is known to recover."""
        if self.inconclusive:
            return None
        if at := self.points.all.index(point):
            previous = self.points.all[at - 1]
            return previous.index if previous in self.outcomes and not self.outcomes[previous] else None
        if self._injector.restart_before(self._save).status == 0:
            return self._save.first - 1
        note("a restart from just before this save fails too; see audit.exact-resume")
        return None


def _require_resume_from(injector: Injector, save: Save, restart: CommandRun) -> None:
    """A restart must load this complete save. It may still go back a little, as to the epoch's start."""
    baseline, layout = injector.baseline, injector.baseline.layout
    resumed = baseline.resume_point(restart)
    if baseline.saves_vary or save.number == 1 or resumed.save >= save.number:
        return
    before = baseline.resume_point(injector.restart_before(save))
    loaded = [name for name in resumed.loaded if layout.names.family(name) == layout.main]
    if resumed.save <= before.save and loaded != [save.main.name]:
        expected = f"from save {save.number}, which was complete"
        violation = AuditViolation("where the restart resumed", expected, str(resumed), restart)
        causes.explain_wrong_newest(violation, loaded)
        raise violation


def _kill_native_write(injector: Injector, save: Save, recovery: RecoveryCheck) -> None:
    """Without strace, writes in native code are not recorded. A file size limit can still interrupt one."""
    partial("file operations in native code were not tested")
    history, largest = injector.baseline.history, save.needed(injector.baseline.layout)[0]
    if any(history.operations[at].span for at in largest.version.writes):
        return
    fault = full_disk_after_previous_save(injector.baseline, save, fatal=True)
    killed = injector.run_with(fault)
    if killed.status == 0:
        raise NotRun(f"the command could not be killed while it wrote {largest.name}: {history.partial}")
    with scenario(f"killed in save {save.number}, inside `write {largest.name}`, at byte {fault.size:,}"):
        recovery.check(save, injector.restart(killed.history.end))
