"""Does a user's own command survive a kill in the middle of a save?"""

from trainconform.audit import causes
from trainconform.audit.clauses.resume import SOURCE
from trainconform.audit.findings import Finding, Recovery, timeline
from trainconform.audit.points import SavePoints, saves_to_sweep
from trainconform.audit.runs import CommandRun
from trainconform.audit.saves import Save
from trainconform.audit.subject import Audit
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults.kills import KillPoint
from trainconform.faults.state import key_of
from trainconform.faults.write_faults import FullDisk, Trigger
from trainconform.harness.verdict import note, partial, scenario

USUAL_POINTS = 10
"""A save is tried at this many points, or at all that are required if those are more."""
_LEAST_OTHERS = 3
_REQUIRED_OF_THE_FIRST = 3


@clause(
    "audit.kill-during-save",
    Level.CORE,
    source=SOURCE,
    cost="A kill at the wrong moment leaves a job that cannot start, starts over, or goes on from a mixed "
    "state.",
    cure="Write the whole state to one temporary file or folder that a restart ignores, rename it into "
    "place, and only then delete the old one.",
)
def kill_during_save(audit: Audit) -> None:
    """Killed at any file operation of a save, or mid-write, the command restarts unaided, loses no finished
    save, and ends as it would after a kill between saves.

    It is restarted from the states that a save passes through, with its temporary folder on another
    filesystem. By default that is one save of each shape, and a few points of the first. Each file that a
    restart reads is tried empty and half written, and so is each change to the names that it finds.
    """
    audit.require_resuming()
    saves, recovery = audit.saves, Recovery(audit)
    sweeps = {save.number: _Sweep(audit, save, recovery) for save in saves}
    chosen = saves[1:] if audit.request.thorough else saves_to_sweep(saves, audit.history, audit.layout)
    for order, save in enumerate([*chosen, saves[0]]):
        sweeps[save.number].run(fill=not order)
    if audit.history.partial:
        _kill_native_write(audit, chosen[0], recovery)
    if doubt := next((each.doubt for each in sweeps.values() if each.doubt), ""):
        raise NotRun(doubt)
    if recovery.why_not_compared:
        raise NotRun(f"each restart went on, but its end cannot be judged: {recovery.why_not_compared}")
    audit.require_whole_sight()
    tried = sum(len(each.outcomes) for each in sweeps.values())
    every = sum(len(each.points.every) for each in sweeps.values())
    if tried < every:
        partial(f"{tried} of {every} kill points")
        note("--thorough tries the other kill points")
    else:
        note(f"kill points tried: {tried} of {every}")


class _Sweep:
    def __init__(self, audit: Audit, save: Save, recovery: Recovery) -> None:
        self._audit, self._save, self._recovery, self._history = audit, save, recovery, audit.history
        self.points = SavePoints(save, audit.history, audit.layout)
        self.outcomes: dict[KillPoint, Finding | None] = {}
        self.doubt = ""
        self._read = set(audit.layout.read) | {audit.layout.main}
        self._restarts: dict[KillPoint, CommandRun] = {}

    def run(self, fill: bool) -> None:
        """It goes on for a while after a failure, to find the whole unsafe window."""
        while due := self._due(fill):
            self._audit.trials.prepare(due)
            self._visit(due[0])
            *earlier, latest = self.outcomes.values()
            is_enough = (
                any(earlier) and len(self.outcomes) >= USUAL_POINTS and not self._audit.request.thorough
            )
            if is_enough or (latest and latest.run.status is None):
                break
        if failed := [point for point, finding in self.outcomes.items() if finding]:
            raise self._explained(min(failed, key=lambda point: point.order))

    def _due(self, fill: bool) -> list[KillPoint]:
        """A restart may read what the probe did not, such as a draft. Its points then become required."""
        if self._audit.request.thorough:
            return [point for point in self.points.every if point not in self.outcomes]
        required = self.points.required(self._read)
        if self._save.number == 1:
            first = [*self.points.every[:1], *filter(None, [self.points.middle])]
            return [
                each
                for each in dict.fromkeys(first + required[-_REQUIRED_OF_THE_FIRST:])
                if each not in self.outcomes
            ]
        required = [point for point in required if not self._is_moot(point)]
        others = [point for point in self.points.others() if point not in required]
        others = others[: max(USUAL_POINTS - len(required), _LEAST_OTHERS) if fill else _LEAST_OTHERS]
        return [point for point in required + others if point not in self.outcomes]

    def _is_moot(self, point: KillPoint) -> bool:
        if point in self.outcomes or point == self.points.every[-1] or self._history.partial:
            return False
        return any(
            self.points.is_as_good_as(point, other, restart.history.reads)
            for other, restart in self._restarts.items()
        )

    def _visit(self, point: KillPoint) -> None:
        self.outcomes[point] = finding = self._outcome(point)
        if (twin := point.twin_in(self._history)) and bool(self._outcome(twin)) != bool(finding):
            self.outcomes[point] = None
            where = point.where_in(self._history)
            self.doubt = (
                f"a kill {where} is safe only if the bytes are stored in one order, which cannot be seen"
            )

    def _outcome(self, point: KillPoint) -> Finding | None:
        audit, save, state = self._audit, self._save, point.state_in(self._history)
        restart = audit.trials.restart(state)
        if save.number == 1 and restart.status != 0 and point != self.points.every[-1]:
            # Nobody would ask to resume before the first checkpoint.
            restart = audit.trials.restart(state, resume=False)
        self._restarts[point] = restart
        self._read |= set(map(audit.layout.names.family, restart.history.reads)) - audit.layout.logs
        try:
            with scenario(
                f"killed in save {save.number} of {len(audit.saves)}, {point.where_in(self._history)}"
            ):
                self._recovery.check(save, restart)
                if point == self.points.every[-1]:
                    _require_use_of(audit, save, restart)
        except Finding as finding:
            return finding
        return None

    def _explained(self, point: KillPoint) -> Finding:
        finding, save, history = self.outcomes[point], self._save, self._history
        assert finding is not None
        by_state = {key_of(each.state_in(history)): bool(failure) for each, failure in self.outcomes.items()}
        unsafe = {each.index: False for each in self.outcomes}
        for index in range(save.first, save.last + 1):
            if index in unsafe or not history.operations[index].changes:
                known = by_state.get(key_of(history.state_after(index)))
                unsafe |= {} if known is None else {index: known}
        unsafe |= {each.index: True for each, failure in self.outcomes.items() if failure}
        finding.timeline = timeline(save, history, unsafe)
        finding.cause = finding.cause or causes.of_unsafe_point(self._audit, save, point)
        return finding


def _require_use_of(audit: Audit, save: Save, restart: CommandRun) -> None:
    """The save is whole. A restart that reads it may still go back a little, as to the start of its epoch."""
    progress = audit.progress(restart)
    if audit.saves_vary or save.number == 1 or progress.number >= save.number:
        return
    earlier = audit.progress(audit.restart_before(save))
    taken = [name for name in progress.loaded if audit.layout.names.family(name) == audit.layout.main]
    if progress.number <= earlier.number and taken != [save.main.name]:
        cause = f"it took {', '.join(taken) or 'nothing'} for the newest checkpoint"
        expected = f"from save {save.number}, which was whole"
        raise Finding("where the restart went on", expected, str(progress), restart, cause)


def _kill_native_write(audit: Audit, save: Save, recovery: Recovery) -> None:
    """Without strace, a native writer's states are not seen. A limit on file size stops it half way."""
    partial("operations inside native code were not reached")
    largest = save.needed(audit.layout)[0]
    if any(audit.history.operations[at].span for at in largest.version.writes):
        return
    trigger = Trigger.at(audit.history, audit.saves[save.number - 2].last, audit.layout.names.pattern)
    killed = audit.trials.run(FullDisk(trigger, largest.size // 2, fatal=True))
    if killed.status == 0:
        raise NotRun(f"no kill could be landed inside the write of {largest.name}: {audit.history.partial}")
    with scenario(
        f"killed in save {save.number}, inside `write {largest.name}`, at byte {largest.size // 2:,}"
    ):
        recovery.check(save, audit.trials.restart(killed.history.end))
