"""Does the command cope with an fsync that fails?"""

from bisect import bisect_left
from dataclasses import replace

from trainconform.audit.checkpoints.completion import completions
from trainconform.audit.checkpoints.saves import Save, find_saves
from trainconform.audit.checkpoints.shards import on_rank
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.kill_points import saves_to_sweep
from trainconform.audit.inject.sync_errors import Failure, SyncFailures, sync_failures, syncs_in
from trainconform.audit.inject.write_errors import end_of_failed_save
from trainconform.audit.judge.durability import require_no_async_io, require_seen_syncs
from trainconform.audit.judge.error_output import ErrorOutput
from trainconform.audit.judge.preconditions import require_full_coverage, require_resuming
from trainconform.audit.judge.saving import power, rank_causes
from trainconform.audit.judge.violations import SOURCE, AuditViolation, RecoveryCheck
from trainconform.audit.runs import CommandRun
from trainconform.backend import NotRun, Unsupported
from trainconform.clause import Level, clause
from trainconform.faults.power_cuts import without_failed_syncs
from trainconform.faults.write_faults import InjectedError
from trainconform.harness.verdict import note, partial, scenario

_DEFAULT_CALLS = 6
_TRIES_TO_HIT = 2
# The fault hits a restart's first save or its second, and the next may overlap it.
_OWN_SAVES = 3


@clause(
    "audit.sync-error",
    Level.STRICT,
    source=SOURCE,
    cost="A failing disk loses the new checkpoint, while the job says nothing and deletes the old one.",
    cure="Treat a failed fsync as a failed save: report it, and leave the old checkpoint in place. Do not "
    "call fsync again and go on, since the data is lost by then.",
)
def sync_error(injector: Injector) -> None:
    """A failed fsync in a save is not silent, and the older checkpoint stays.

    In one save, each fsync, fdatasync, msync and syncfs in the job's folder fails in turn with EIO (by
    default up to 6). The command must not hang. It must fail, print or log a new line, or still get that save
    to the disk. It is then restarted with what the call should have synced lost, or torn if that overwrote
    old data; and again with only the data lost, and all changes of names kept. A second call does not bring a
    file's data back. The nth call fails in every thread and rank alike, so one that another thread's nth
    precedes is left out. If a restart's first save spares the old checkpoint and later saves do not, its
    second is tried. The clause does not apply if the saves make no such call.
    """
    require_seen_syncs(injector)
    require_resuming(injector)
    baseline, thorough = injector.baseline, injector.plan.thorough
    syncs = syncs_in(baseline.history, baseline.layout, baseline.saves)
    syncing = [save for save in baseline.saves[1:] if syncs[save.number - 1]]
    if not syncing:
        require_no_async_io(baseline)
        raise Unsupported("the command calls no fsync on its checkpoints, so there is none to fail")
    sweep = _SyncErrorSweep(injector)
    chosen = [save for save in saves_to_sweep(baseline) if syncs[save.number - 1]] or syncing[-1:]
    for save in chosen if thorough else chosen[:1]:
        if failures := sync_failures(injector, save):
            sweep.run(failures)
    if not sweep.injected:
        raise NotRun("no fsync of a save could be made to fail without failing an earlier one")
    if sweep.inconclusive:
        raise NotRun(sweep.inconclusive)
    if sweep.injected < sweep.total and not sweep.has_mattered:
        raise NotRun("only fsyncs that the save does not need could be made to fail")
    require_full_coverage(baseline)
    if sweep.injected < sweep.total:
        partial(f"{sweep.injected} of {sweep.total} failures")
    if sweep.has_overtaken:
        partial("the saves overlap, so a restart was allowed to lose two")
    if sweep.recovery.why_not_compared:
        partial("the restarts' results were not compared")
        note(sweep.recovery.why_not_compared)


class _SyncErrorSweep:
    def __init__(self, injector: Injector) -> None:
        self._injector, self._baseline, self.recovery = injector, injector.baseline, RecoveryCheck(injector)
        self.injected, self.total, self.inconclusive = 0, 0, ""
        self.has_mattered = False
        """Whether a failure cost a save or was reported. One that did neither shows nothing."""
        self.has_overtaken = False

    def run(self, chosen: SyncFailures) -> None:
        injector, save, pattern = self._injector, chosen.save, self._baseline.layout.names.pattern
        self.total += len(chosen.syncs)
        self.inconclusive = self.inconclusive or chosen.untried
        for failure in chosen.failures if injector.plan.thorough else chosen.failures[:_DEFAULT_CALLS]:
            if run := self._run_with(chosen, failure):
                fault = run.spec.fault
                assert isinstance(fault, InjectedError)
                with scenario(
                    f"{fault}{on_rank(fault.hit)}, in save {save.number} of {len(self._baseline.saves)}"
                ):
                    self._check(chosen, run, fault)
                # The report of a later failure may hide that this one was ignored.
                if all(pattern(each.name) in failure.patterns for each in fault.also):
                    self.injected += len(failure.patterns)

    def _run_with(self, chosen: SyncFailures, failure: Failure) -> CommandRun | None:
        """None if the fault does not hit the call that it is aimed at."""
        fault = chosen.fault_for(failure, self._baseline.layout)
        for _ in range(_TRIES_TO_HIT):
            spec = replace(chosen.control.spec, fault=fault, what="a run in which an fsync fails")
            if (run := self._injector.run(spec)).spec.fault and run.spec.fault.struck:
                return run
        return None

    def _check(self, chosen: SyncFailures, run: CommandRun, fault: InjectedError) -> None:
        save, control = chosen.save, chosen.control
        if run.status is None:
            hang = AuditViolation("the command", "it fails or continues", f"it {run.ending}", run)
            rank_causes.explain_hang(hang, fault.hit)
            raise hang
        history, last = run.history, end_of_failed_save(self._baseline, save, run, control)
        failed = next(at for at, each in enumerate(history.operations) if each is fault.hit)
        try:
            if run.status == 0 and not self._is_on_disk(save, run, last):
                self._require_report(control, run, fault)
                self.has_mattered = True
            self.has_mattered |= run.status != 0 or bool(
                ErrorOutput(self._baseline, control).find(run, "EIO")
            )
        except AuditViolation as silence:
            power.explain_failed_sync(silence, self._injector, control, run, failed)
            raise
        if chosen.overtakes(history.operations[:failed], self._baseline.layout):
            # The failure may have ended the job while it was still on the save before.
            save, self.has_overtaken = self._baseline.saves[save.number - 2], True
        if violation := self._violation_after(save, control, run, last):
            if violation.run.status is not None:
                steps = [
                    failed,
                    *(at for at in range(failed + 1, last + 1) if history.operations[at].changes),
                ]
                unsafe = bisect_left(
                    steps,
                    True,
                    0,
                    len(steps) - 1,
                    key=lambda at: bool(self._violation_after(save, control, run, at)),
                )
                power.explain_failed_sync(violation, self._injector, control, run, failed, steps[unsafe])
            raise violation

    def _restart(self, run: CommandRun, last: int, keep_names: bool = False) -> CommandRun:
        state = without_failed_syncs(run.history, last, keep_names)
        return self._injector.restart(state, what="a restart after a failed fsync", worker=run.worker)

    def _violation_after(
        self, save: Save, control: CommandRun, run: CommandRun, last: int
    ) -> AuditViolation | None:
        for keep_names in (False, True):
            try:
                self.recovery.check_from(save, self._restart(run, last, keep_names))
            except AuditViolation as violation:
                if not (
                    violation.subject == "the result" and self._resumes_a_save_of(control, violation.run)
                ):
                    return violation
        return None

    def _resumes_a_save_of(self, control: CommandRun, restart: CommandRun) -> bool:
        """The fault hit a restart. If a resume is inexact, its saves differ from the uninterrupted run's."""
        history = control.history
        for last in completions(history, find_saves(history, self._baseline.layout))[:_OWN_SAVES]:
            what = "a restart from a restart's save"
            intact = self._injector.restart(history.state_after(last), what=what, worker=control.worker)
            if not self._baseline.compare(intact, restart).differences:
                return True
        return False

    def _is_on_disk(self, save: Save, run: CommandRun, last: int) -> bool:
        """The command may have written the file again, or have synced the folder later."""
        baseline, left = self._baseline, without_failed_syncs(run.history, last)
        for name, entry in run.history.state_after(last).items():
            if left.get(name) != entry and baseline.layout.names.family(name) not in baseline.layout.logs:
                return False
        restart, control = self._restart(run, last), self._injector.restart_before(save)
        return (
            restart.status == 0 and baseline.resume_point(restart).save > baseline.resume_point(control).save
        )

    def _require_report(self, control: CommandRun, run: CommandRun, fault: InjectedError) -> None:
        line = ErrorOutput(self._baseline, control).find(run, "EIO")
        if line is None:
            self.inconclusive = (
                f"after {fault} it continued, and its output varies too much to tell if it reported that"
            )
        elif not line:
            actual = "it exited with status 0, and printed and logged nothing about the error"
            raise AuditViolation("the failed save", "an error or a warning", actual, run)
        elif not self.injected:
            note(f"after {fault} it said: {line}")
