"""Does the command cope with a write that fails?"""

from collections import deque
from collections.abc import Iterator

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.checkpoints.shards import SaveCounter, on_rank
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.kill_points import saves_to_sweep
from trainconform.audit.inject.store_errors import failed_requests
from trainconform.audit.inject.write_errors import (
    calls_to_fail,
    end_of_failed_save,
    has_stable_ordinal,
    spare_previous_save,
    whole_save_faults,
)
from trainconform.audit.judge.error_output import ErrorOutput
from trainconform.audit.judge.preconditions import require_full_coverage, require_resuming
from trainconform.audit.judge.saving import causes, rank_causes
from trainconform.audit.judge.violations import SOURCE, AuditViolation, RecoveryCheck
from trainconform.audit.runs import CommandRun
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults.write_faults import FailedCall, WriteFault, can_fail, ways_to_fail
from trainconform.harness.verdict import note, partial, scenario
from trainconform.stores import FailedRequest

_DEFAULT_CALLS = 12


@clause(
    "audit.write-error",
    Level.CORE,
    source=SOURCE,
    cost="The job looks fine for days while it saves nothing, or a full disk destroys its last checkpoint.",
    cure="A failed save must be reported, and must leave the last checkpoint as the one that a restart "
    "finds. docs/audit-fixes.md shows how, for each framework.",
)
def write_error(injector: Injector) -> None:
    """A failed write is not silent, and a restart recovers.

    The disk fills halfway through the checkpoint's largest file; the folder is read-only for one save; and
    each system call of a save fails in turn (by default up to 12, and only the last write to each file). The
    command must fail, print or log a new line, or still complete that save.

    On several ranks, the disk fills for each rank in turn, and the others must not be left waiting.

    With `--store`, the requests of a save fail instead: with 403, 500 or 503, a dropped connection, or a
    reply that is lost after the request took effect.
    """
    require_resuming(injector)
    baseline, thorough = injector.baseline, injector.plan.thorough
    saves, sweep, total = saves_to_sweep(baseline), _WriteErrorSweep(injector), 0
    for save in saves if thorough else saves[:1]:
        if injector.plan.store:
            requests, count = failed_requests(baseline, save, thorough)
            sweep.inject(save, [iter([fault]) for fault in requests])
            total += count
            continue
        faults, calls = (
            list(whole_save_faults(baseline, save, thorough)),
            calls_to_fail(baseline, save, thorough),
        )
        total += len(faults) + sum(map(can_fail, save.operations_in(baseline.history)))
        chosen = calls if thorough else calls[:_DEFAULT_CALLS]
        sweep.inject(save, [*(iter([fault]) for fault in faults), *map(sweep.ways_to_fail, chosen)])
    if not sweep.injected:
        raise NotRun("no write could be made to fail")
    if sweep.inconclusive:
        raise NotRun(sweep.inconclusive)
    require_full_coverage(baseline)
    if sweep.injected < total:
        missed = f", and {sweep.missed} could not be injected" if sweep.missed else ""
        partial(f"{sweep.injected} of {total} failures{missed}")
    if baseline.history.partial:
        partial("individual system calls were not failed")
    if sweep.recovery.why_not_compared:
        partial("the restarts' results were not compared")
        note(sweep.recovery.why_not_compared)


class _WriteErrorSweep:
    def __init__(self, injector: Injector) -> None:
        self._injector, self._baseline, self.recovery = injector, injector.baseline, RecoveryCheck(injector)
        self._output = ErrorOutput(injector.baseline)
        self.injected, self.missed, self.inconclusive = 0, 0, ""
        self._has_noted = self._strace_missed = False

    def ways_to_fail(self, index: int) -> Iterator[WriteFault]:
        """strace picks the call to fail by its ordinal. If that varies, it could hit the user's files."""
        baseline = self._baseline
        for fault in ways_to_fail(baseline.history, index, baseline.layout.names.pattern, alone=False):
            if not isinstance(fault, FailedCall) or (
                not self._strace_missed and has_stable_ordinal(baseline, index)
            ):
                yield fault

    def inject(self, save: Save, failures: list[Iterator[WriteFault]]) -> None:
        """Try each failure's alternatives until one hits its target, and check that run."""
        pending = deque(failures)
        while pending:
            batch: list[tuple[WriteFault, Iterator[WriteFault]]] = []
            while pending and len(batch) < len(self._baseline.recordings):
                if fault := next(alternatives := pending.popleft(), None):
                    spare_previous_save(self._baseline, save, fault)
                    batch.append((fault, alternatives))
                else:
                    self.missed += 1
            runs = self._injector.run_with_each([fault for fault, _ in batch]) if batch else []
            struck = []
            for (fault, alternatives), run in zip(batch, runs, strict=True):
                if run.spec.fault and run.spec.fault.struck:
                    struck.append((run, fault))
                else:
                    self._strace_missed |= isinstance(fault, FailedCall)
                    pending.appendleft(alternatives)
            self._check_all(save, struck)

    def _check_all(self, save: Save, struck: list[tuple[CommandRun, WriteFault]]) -> None:
        ends = {run: end_of_failed_save(self._baseline, save, run, self._baseline.first) for run, _ in struck}
        states = {run.worker: run.history.state_after(last) for run, last in ends.items()}
        restarts = self._injector.restart_each(states, "a restart after a failed write")
        for (run, unused), restart in zip(struck, restarts, strict=True):
            self.injected += 1
            fault = f"{run.spec.fault}{on_rank(run.spec.fault.hit if run.spec.fault else None)}"
            with scenario(f"{fault}, in save {save.number} of {len(self._baseline.saves)}"):
                self._check(self._oldest_unfinished(save, run), run, ends[run], restart, unused)

    def _oldest_unfinished(self, save: Save, run: CommandRun) -> Save:
        """When one rank fails in this save, another may still be in the one before."""
        baseline = self._baseline
        if not baseline.ranks or (failed := causes.index_of_hit(run.history, run.spec.fault)) is None:
            return save
        counter = SaveCounter(baseline.history, baseline.layout, baseline.saves)
        return baseline.saves[min(counter.finished(run.history, failed), save.number - 1)]

    def _check(self, save: Save, run: CommandRun, last: int, restart: CommandRun, unused: WriteFault) -> None:
        """`restart` followed the run's operation `last`. `unused` is the run's fault as it was sent."""
        fault = run.spec.fault
        assert fault is not None
        if run.status is None and isinstance(fault, FailedRequest) and fault.times > 1:
            partial("it was still retrying a lasting error when its time ran out")
            return
        if run.status is None:
            violation = AuditViolation("the command", "it fails or continues", f"it {run.ending}", run)
            rank_causes.explain_hang(violation, fault.hit)
            raise violation
        if run.status == 0 and not self._was_completed(save, restart):
            line = self._output.find(run, (fault.hit and fault.hit.error) or "EFBIG")
            if line is None:
                self.inconclusive = (
                    f"after {fault} it continued, and its output varies too much to tell if it reported that"
                )
            elif not line:
                actual = "it exited with status 0, and printed and logged nothing about the error"
                violation = AuditViolation("the failed save", "an error or a warning", actual, run)
                causes.explain_silence(violation, self._injector, fault)
                raise violation
            elif not self._has_noted:
                self._has_noted = True
                note(f"after {fault} it said: {line}")
        try:
            self.recovery.check(save, restart)
        except AuditViolation as violation:
            if not rank_causes.explain_mixture(violation, self._injector):
                causes.explain_failed_save(violation, self._injector, save, run, last, unused)
            raise

    def _was_completed(self, save: Save, restart: CommandRun) -> bool:
        """The command may have retried, or not have needed the call that failed."""
        resume_point = self._baseline.resume_point
        return restart.status == 0 and (
            resume_point(restart).save > resume_point(self._injector.restart_before(save)).save
        )
