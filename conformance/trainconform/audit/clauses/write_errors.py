"""Does a user's own command cope with a write that fails?"""

from collections.abc import Iterable, Iterator

from trainconform.audit.clauses.resume import SOURCE
from trainconform.audit.failures import calls_to_fail, failed_save_in, whole_save_faults
from trainconform.audit.findings import Finding, Recovery
from trainconform.audit.output import Listener
from trainconform.audit.points import saves_to_sweep
from trainconform.audit.runs import CommandRun
from trainconform.audit.saves import Save
from trainconform.audit.subject import Audit
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults.write_faults import FailedCall, WriteFault, can_fail, ways_to_fail
from trainconform.harness.verdict import note, partial, scenario

USUAL_CALLS = 12


@clause(
    "audit.write-error",
    Level.CORE,
    source=SOURCE,
    cost="The job seems well for days while it has no new checkpoint, or a full disk destroys the last one.",
    cure="Let the error of a save end the job, or log it, also from a thread or a child process. Write to "
    "a temporary name, and rename only after the write has succeeded.",
)
def write_error(audit: Audit) -> None:
    """A failed write is not silent, and a restart recovers.

    The disk is full half way through the checkpoint's largest file; the folder is read-only for one save; and
    each call of a save fails in turn, by default the last write to each file and up to 12 calls in all. The
    command must fail, say something new in its output or a log, or finish that save after all.
    """
    audit.require_resuming()
    history, thorough = audit.history, audit.request.thorough
    chosen = saves_to_sweep(audit.saves, history, audit.layout)
    trial = _Trial(audit)
    every = 0
    for save in chosen if thorough else chosen[:1]:
        faults = list(whole_save_faults(history, audit.layout, audit.saves, save))
        calls = calls_to_fail(history, audit.layout, save, thorough)
        every += len(faults) + sum(map(can_fail, history.operations[save.first : save.last + 1]))
        for fault in faults:
            trial.make(save, [fault])
        for index in calls if thorough else calls[:USUAL_CALLS]:
            trial.make(save, trial.ways_to_fail(index))
    if not trial.landed:
        raise NotRun("no write could be made to fail")
    if trial.doubt:
        raise NotRun(trial.doubt)
    audit.require_whole_sight()
    if trial.landed < every:
        missed = f", and {trial.missed} could not be brought about" if trial.missed else ""
        partial(f"{trial.landed} of {every} failures{missed}")
    if history.partial:
        partial("no single call was failed")
    if trial.recovery.why_not_compared:
        partial("the restarts' results were not compared")
        note(trial.recovery.why_not_compared)


class _Trial:
    def __init__(self, audit: Audit) -> None:
        self._audit, self.recovery = audit, Recovery(audit)
        self.landed, self.missed, self.doubt = 0, 0, ""
        self._has_noted = False
        self._can_aim = True
        pattern = audit.layout.names.pattern
        saved = {
            pattern(name) for save in audit.saves for each in save.files for _, name in each.version.names
        }
        self._listener = Listener(audit.plain_runs, pattern, saved)

    def ways_to_fail(self, index: int) -> Iterator[WriteFault]:
        """strace aims by a call's number. If that varies, it could hit a file of the user's."""
        audit = self._audit
        for fault in ways_to_fail(audit.history, index, audit.layout.names.pattern, alone=False):
            if not isinstance(fault, FailedCall) or (self._can_aim and self._is_steady(index)):
                yield fault

    def _is_steady(self, index: int) -> bool:
        def ordinal_in(run: CommandRun) -> tuple[str, int] | None:
            call = run.history.operations[index].call if index < len(run.history.operations) else None
            return (call.name, call.ordinal) if call else None

        audit = self._audit
        if len(audit.plain_runs) == 2 and ordinal_in(audit.first) != ordinal_in(audit.recorded):
            audit.run_plain_again()  # the first may have filled caches
        return ordinal_in(audit.recorded) in [
            ordinal_in(run) for run in audit.plain_runs if run is not audit.recorded
        ]

    def make(self, save: Save, ways: Iterable[WriteFault]) -> None:
        for way in ways:
            run = self._audit.trials.run(way)
            if (fault := run.spec.fault) and fault.struck:
                self.landed += 1
                with scenario(f"{fault}, in save {save.number} of {len(self._audit.saves)}"):
                    self._judge(save, run, fault)
                return
            self._can_aim &= not isinstance(way, FailedCall)
        self.missed += 1

    def _judge(self, save: Save, run: CommandRun, fault: WriteFault) -> None:
        audit = self._audit
        if run.status is None:
            raise Finding("the command", "it fails or goes on", f"it {run.ending}", run)
        restart = audit.trials.restart(failed_save_in(run, audit.history, audit.layout, audit.saves, save))
        if run.status == 0 and not self._is_finished(save, restart):
            said = self._listener.notice_in(run, (fault.hit and fault.hit.error) or "EFBIG")
            if said is None:
                self.doubt = f"after {fault} it went on, and its output varies too much to tell if it said so"
            elif not said:
                actual = "it exited with status 0, and said nothing that an uninterrupted run does not say"
                cause = "the error is caught and dropped, or is raised where nobody waits for it"
                raise Finding("the failed save", "an error or a warning", actual, run, cause)
            elif not self._has_noted:
                self._has_noted = True
                note(f"after {fault} it said: {said}")
        self.recovery.check(save, restart)

    def _is_finished(self, save: Save, restart: CommandRun) -> bool:
        """By a retry, or since the call that failed was not needed."""
        audit = self._audit
        reached = audit.progress(restart).number
        return restart.status == 0 and reached > audit.progress(audit.restart_before(save)).number
