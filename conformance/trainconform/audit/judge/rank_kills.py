"""Does a job of several ranks survive a kill while one rank lags, and the death of one rank alone?"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.checkpoints.shards import SaveCounter, shards_of
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.rank_faults import StateKeys, rank_faults
from trainconform.audit.judge.saving import rank_causes
from trainconform.audit.judge.violations import AuditViolation, RecoveryCheck
from trainconform.audit.runs import CommandRun, SlowRank
from trainconform.faults.state import FolderState
from trainconform.harness.verdict import note, partial, scenario

_SECONDS_FOR_HOLDS = 20
# audit.sigterm may ask for the same sweep, and these runs are not cached as restarts are.
_passed: WeakKeyDictionary[Injector, dict[str, bool]] = WeakKeyDictionary()


class RankSweep:
    """Runs the command with each rank fault, and restarts it from the states that are new."""

    def __init__(self, injector: Injector, recovery: RecoveryCheck, tried: Iterable[FolderState]) -> None:
        self._injector, self._baseline, self._recovery = injector, injector.baseline, recovery
        self._counter = SaveCounter(self._baseline.history, self._baseline.layout, self._baseline.saves)
        self._keys = StateKeys(self._baseline)
        self._tried = set(map(self._keys.of, tried))

    def run(self, saves: list[Save]) -> None:
        if self._injector not in _passed:
            _passed[self._injector] = self._try_all(saves)
        faults = _passed[self._injector]
        if done := [what for what, has_struck in faults.items() if has_struck]:
            note(f"also tried: {', '.join(done)}")
        if (missed := [what for what in faults if what not in done]) or not done:
            partial(f"not tried: {', '.join(missed) or 'a slow or a dead rank'}")

    def _try_all(self, saves: list[Save]) -> dict[str, bool]:
        """Each fault in words, and whether it struck in every save."""
        faults: dict[str, bool] = {}
        for save in saves:
            for fault in rank_faults(self._baseline, save, self._injector.plan.thorough):
                what, run = _described(fault), self._run_with(fault)
                has_struck = bool(run.holds) and (fault.victim is None or run.rank_was_killed)
                faults[what] = has_struck and faults.get(what, True)
                if has_struck:
                    (self._check_slow if fault.victim is None else self._check_killed)(save, fault, run)
        return faults

    def prefer_a_mixture(self, save: Save, found: AuditViolation) -> None:
        """Shards that are overwritten in place break many restarts. A silent one is the worse news."""
        baseline, injector = self._baseline, self._injector
        shards = shards_of(save, baseline.history, baseline.layout)
        earlier = {each.name for each in baseline.saves[save.number - 2].files}
        is_reused = len(shards) > 1 and all(each.name in earlier for each in shards.values())
        if not (is_reused and found.run.status) or not (
            fault := next(rank_faults(baseline, save, False), None)
        ):
            return
        run = self._run_with(fault)
        for hold in run.holds:
            with scenario(f"killed in {self._name(save)}, while rank {fault.rank} is held back {hold.where}"):
                violation = self._violation_at(run, hold.operations - 1, hold.operations - 1)
                if (
                    violation
                    and violation.run.status == 0
                    and rank_causes.explain_mixture(violation, injector)
                ):
                    note(f"after other kills in that save, the restart {found.run.ending}")
                    raise violation

    def _run_with(self, fault: SlowRank) -> CommandRun:
        spec, what = self._baseline.spec, f"a run with {_described(fault)}"
        return self._injector.run(
            replace(spec, slow=fault, timeout=spec.timeout + _SECONDS_FOR_HOLDS, what=what)
        )

    def _check_slow(self, save: Save, fault: SlowRank, run: CommandRun) -> None:
        history, last = run.history, len(run.history.operations) - 1
        points = {hold.operations - 1: f"is held back {hold.where}" for hold in run.holds}
        # Training may have gone on, and changed what a background save then wrote.
        end = bisect_left(range(last), save.number, key=lambda at: self._counter.finished(history, at))
        for index in range(min(points), end + 1) if self._injector.plan.thorough else [end]:
            points.setdefault(index, f"is slow, after `{history.operations[index]}`")
        for index, where in sorted(points.items()):
            with scenario(f"killed in {self._name(save)}, while rank {fault.rank} {where}"):
                self._check(run, index, index - (index == end))

    def _check_killed(self, save: Save, fault: SlowRank, run: CommandRun) -> None:
        hold = run.holds[-1]
        where = hold.where if fault.victim == fault.rank else f"{hold.where} on rank {fault.rank}"
        with scenario(f"rank {fault.victim} alone killed in {self._name(save)}, {where}"):
            self._check(run, len(run.history.operations) - 1, hold.operations - 1)

    def _name(self, save: Save) -> str:
        return f"save {save.number} of {len(self._baseline.saves)}"

    def _check(self, run: CommandRun, index: int, counted: int) -> None:
        """Restart from after the operation `index`. The saves finished by `counted` must not be lost."""
        if (key := self._keys.of(run.history.state_after(index))) in self._tried:
            return
        self._tried.add(key)
        if violation := self._violation_at(run, index, counted):
            cause = self._first_unsafe(run, index, counted) if violation.run.status is not None else None
            rank_causes.explain_rank_fault(violation, self._injector, run, cause)
            if not violation.cause and not run.rank_was_killed:
                rank_causes.explain_late_copy(violation, self._injector, self._keys.varies)
            raise violation

    def _violation_at(self, run: CommandRun, index: int, counted: int) -> AuditViolation | None:
        saves, finished = self._baseline.saves, self._counter.finished(run.history, min(index, counted))
        index = min(index, len(run.history.operations) - 1)  # --saves may have cut the history
        what = f"a restart after that, from `{run.history.operations[index]}`"
        restart = self._injector.restart(run.history.state_after(index), what=what)
        try:
            self._recovery.check(saves[min(finished, len(saves) - 1)], restart)
        except AuditViolation as violation:
            # On a timer, this run saved at other steps, so an inexact resume has nothing to be compared with.
            if (
                self._baseline.saves_vary
                and restart.status == 0
                and self._baseline.resume_point(restart).save
            ):
                control = self._injector.probe()[1]
                if self._baseline.compare(self._baseline.recorded, control).differences:
                    return None
            return violation
        return None

    def _first_unsafe(self, run: CommandRun, index: int, counted: int) -> int | None:
        """Bisect for an operation before which a restart recovers, and after which it does not."""
        history, finished = run.history, self._counter.finished
        count = finished(history, min(index, counted, run.holds[0].operations - 1))
        start = bisect_left(range(index), count, key=lambda at: finished(history, at))
        changes = [start, *(at for at in range(start + 1, index + 1) if history.operations[at].changes)]
        at = bisect_left(changes[:-1], True, key=lambda at: bool(self._violation_at(run, at, counted)))
        return changes[at] if at else None


def _described(fault: SlowRank) -> str:
    return f"rank {fault.rank} held back" if fault.victim is None else f"rank {fault.victim} killed alone"
