"""Gives each kind of violation its cause and its fix, if the trials bear one out."""

from bisect import bisect_left
from dataclasses import replace

from trainconform.audit.checkpoints.links import StaleLink
from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.checkpoints.shards import on_rank
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.stacks import occurrences_in
from trainconform.audit.judge.saving import origins
from trainconform.audit.judge.saving.defects import Defect, Flaw, UnsafeStep
from trainconform.audit.judge.saving.fixes import fix_for
from trainconform.audit.judge.saving.origins import Origin
from trainconform.audit.judge.violations import AuditViolation, RecoveryCheck
from trainconform.audit.runs import CommandRun
from trainconform.faults.durability import Exposure
from trainconform.faults.history import History, Kind
from trainconform.faults.kills import KillPoint
from trainconform.faults.write_faults import WriteFault


def explain(violation: AuditViolation, defect: Defect, origin: Origin) -> None:
    violation.cause = defect.text + (f"\nat {origin}" if str(origin) else "")
    violation.flaw, violation.fix = defect.flaw, fix_for(defect.flaw, origin)


def explain_kill(
    violation: AuditViolation, injector: Injector, save: Save, safe: int, point: KillPoint
) -> None:
    """A kill at `point` is unsafe. One at the point before, in or after the operation `safe`, is not."""
    baseline = injector.baseline
    # Without strace, several operations may lie between two points.
    between = baseline.history.operations[safe + 1 : point.index + 1]
    if len({each.name for each in between if each.changes}) > 1:
        return
    if defect := UnsafeStep(baseline.history, baseline.layout, save, point, violation.run).defect():
        explain(violation, defect, origins.of_operation(injector, point.index))


def explain_wrong_newest(violation: AuditViolation, loaded: list[str]) -> None:
    if loaded:
        explain(violation, Defect(Flaw.WRONG_NEWEST, f"it chose {', '.join(loaded)} as the newest"), Origin())


def explain_stale_link(violation: AuditViolation, injector: Injector, link: StaleLink) -> None:
    explain(violation, Defect(Flaw.STALE_LINK, violation.cause), origins.of_operation(injector, link.index))


def explain_exposure(violation: AuditViolation, injector: Injector, exposure: Exposure) -> None:
    operation, risks = injector.baseline.history.operations[exposure.index], set(exposure.risks.values())
    if risks == {"was in a folder that was not synced"}:
        flaw, lack = Flaw.FOLDER_UNSYNCED, "the new checkpoint's name is synced"
    elif risks <= {"was in a folder that was not synced", "was not synced"}:
        flaw, lack = Flaw.FILE_UNSYNCED, "the new checkpoint is synced"
    else:
        is_in_place = operation.kind in (Kind.CREATE, Kind.WRITE, Kind.RESIZE)
        flaw, lack = Flaw.FINAL_NAME if is_in_place else Flaw.DELETED_EARLY, "the new checkpoint is complete"
    defect = Defect(flaw, f"`{operation}` destroys the old {exposure.old} before {lack}")
    explain(violation, defect, origins.of_operation(injector, exposure.index))


def explain_unverified(violation: AuditViolation, injector: Injector, name: str) -> None:
    restart = violation.run
    if name not in restart.history.reads:
        return
    origin = origins.of_read(injector, restart.spec, name)
    is_torch_load = any(each.file.endswith("/torch/serialization.py") for each in origin.libraries)
    # torch.save's older format has no checksums.
    is_zip = is_torch_load and restart.history.start[name].content.read(4) == b"PK\3\4"
    flaw = Flaw.UNVERIFIED_ZIP if is_zip and not origin.framework else Flaw.UNVERIFIED
    explain(violation, Defect(flaw, f"the restart reads the damaged {name}, and no check stops it"), origin)


def explain_silence(violation: AuditViolation, injector: Injector, fault: WriteFault) -> None:
    history, hit = violation.run.history, fault.hit
    failed = index_of_hit(history, fault)
    if hit is None or failed is None:
        return
    text = f"`{hit}` failed, and the error is caught and ignored"
    if hit.call and hit.call.thread != history.main_thread:
        text += ", or stays in the thread or process that saves"
    index = in_baseline(injector, history, failed)
    origin = Origin() if index is None else origins.of_operation(injector, index)
    explain(violation, Defect(Flaw.SWALLOWED, text), origin)
    # Lightning drops a PermissionError and no other, so any other was dropped by the script.
    if hit.error != "EACCES":
        violation.fix = fix_for(Flaw.SWALLOWED, Origin(origin.script))


def explain_failed_save(
    violation: AuditViolation, injector: Injector, save: Save, run: CommandRun, last: int, fault: WriteFault
) -> None:
    """The restart from after `run`'s operation `last` did not recover. `fault` has not been used yet."""
    history, layout = run.history, injector.baseline.layout
    failed = index_of_hit(history, run.spec.fault)
    index = _first_unsafe(injector, save, run, last) if violation.run.status is not None else None
    if failed is None or index is None:
        return
    operation, end = history.operations[index], history.state_after(last)
    if any(
        getattr(entry, "node", None) != getattr(end.get(name), "node", None)
        for name, entry in operation.changes.items()
    ):
        return  # that was mended, and something else broke later
    if index > failed:
        hit = history.operations[failed]
        defect = Defect(Flaw.GOES_ON, f"`{operation}` still runs after `{hit}` has failed{on_rank(hit)}")
        if (
            hit.kind == Kind.RENAME
            and operation.kind in (Kind.CREATE, Kind.WRITE)
            and operation.name == hit.name
        ):
            defect = Defect(
                Flaw.COPIED, f"when `{hit}` fails, the file is copied instead, which is not atomic"
            )
        occurrence = occurrences_in(history, layout.names.pattern)[index]
        explain(violation, defect, origins.in_run(injector, replace(run.spec, fault=fault), occurrence))
    elif (at := in_baseline(injector, history, index)) is not None:
        # A write that the fault cut short is like a kill inside it.
        point = KillPoint(at, operation.span[1] if operation.span and index == failed else None)
        if found := UnsafeStep(injector.baseline.history, layout, save, point, violation.run).defect():
            text = f"{'the job stops with an error, but ' if run.status else ''}{found.text}"
            explain(violation, replace(found, text=text), origins.of_operation(injector, at))


def _first_unsafe(injector: Injector, save: Save, run: CommandRun, last: int) -> int | None:
    """Bisect for an operation before which a restart recovers, and after which it does not."""
    baseline, history = injector.baseline, run.history
    occurrences = occurrences_in(history, baseline.layout.names.pattern)
    earlier = set(occurrences_in(baseline.history, baseline.layout.names.pattern)[: save.first])
    changes = [
        at for at in range(last + 1) if history.operations[at].changes and occurrences[at] not in earlier
    ]
    if not changes or injector.restart_before(save).status != 0:
        return None

    def is_unsafe(index: int) -> bool:
        try:
            what = "a restart that looks for the cause"
            restart = injector.restart(history.state_after(index), what=what, worker=run.worker)
            RecoveryCheck(injector).check(save, restart)
        except AuditViolation:
            return True
        return False

    # It is usually the first, whose restart the kills have cached.
    if is_unsafe(changes[0]):
        return changes[0]
    return changes[bisect_left(changes, True, 1, len(changes) - 1, key=is_unsafe)] if changes[1:] else None


def index_of_hit(history: History, fault: WriteFault | None) -> int | None:
    return next((at for at, each in enumerate(history.operations) if fault and each is fault.hit), None)


def in_baseline(injector: Injector, history: History, index: int) -> int | None:
    """The same operation in the uninterrupted run."""
    pattern = injector.baseline.layout.names.pattern
    occurrences = occurrences_in(injector.baseline.history, pattern)
    occurrence = occurrences_in(history, pattern)[index]
    return occurrences.index(occurrence) if occurrence in occurrences else None
