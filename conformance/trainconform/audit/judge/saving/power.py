"""The cause and the fix of a violation after a power cut or a failed sync."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.power_cuts import Harm, Trial
from trainconform.audit.inject.stacks import occurrences_in
from trainconform.audit.judge.saving import origins
from trainconform.audit.judge.saving.causes import explain
from trainconform.audit.judge.saving.defects import Defect, Flaw
from trainconform.audit.judge.violations import AuditViolation
from trainconform.audit.record.usage_errors import short_list
from trainconform.audit.runs import CommandRun
from trainconform.faults.history import History, Kind
from trainconform.faults.power_cuts import PowerCut

_WRITES = (Kind.WRITE, Kind.RESIZE)


@dataclass(frozen=True)
class Loss:
    """What a power cut has done, beyond what a kill would."""

    damaged: tuple[str, ...]
    missing: tuple[str, ...]
    """The names that are gone, or lead to an older file."""
    revived: tuple[str, ...]

    @classmethod
    def of(cls, history: History, cut: PowerCut) -> "Loss":
        killed, left = history.state_after(cut.index), cut.state
        kept = {name for name in killed.keys() & left.keys() if killed[name].node == left[name].node}
        damaged = [name for name in kept if killed[name] != left[name]]
        groups = damaged, killed.keys() - kept, left.keys() - killed.keys()
        return cls(*(tuple(sorted(names)) for names in groups))

    @property
    def count(self) -> int:
        return len(self.damaged) + len(self.missing) + len(self.revived)


def explain_power_cut(violation: AuditViolation, injector: Injector, trial: Trial) -> None:
    baseline = injector.baseline
    history, layout, loss = baseline.history, baseline.layout, Loss.of(baseline.history, trial.cut)
    pattern = layout.names.pattern
    saved = {each for save in baseline.saves for each in save.patterns(layout)}
    saved |= {str(folder) for each in saved for folder in PurePosixPath(each).parents}
    lost = [*loss.damaged, *loss.missing, *loss.revived]
    own = [name for name in lost if pattern(name) in saved]
    if own and own != lost and trial.harm != Harm.NO_CHECKPOINT:
        return  # either may be to blame
    name = (own or lost)[0]
    operations = enumerate(history.operations[: trial.cut.index + 1])
    naming = (at for at, each in operations if name in each.changes and each.kind not in _WRITES)
    index = max(naming, default=trial.cut.index)
    if not own:
        text = f"the restart depends on {short_list(lost)}, which the saves do not sync"
        defect = Defect(Flaw.SIDE_FILE_UNSYNCED, text)
    elif damaged := [name for name in own if name in loss.damaged]:
        text = f"the restart depends on {short_list(damaged)}, whose data is not synced by then"
        defect = Defect(Flaw.FILE_UNSYNCED, text)
    else:
        text = f"`{history.operations[index]}` can be undone, since its folder is not synced by then"
        defect = Defect(Flaw.FOLDER_UNSYNCED, text)
    explain(violation, defect, origins.of_operation(injector, index))


def explain_failed_sync(
    violation: AuditViolation,
    injector: Injector,
    control: CommandRun,
    run: CommandRun,
    failed: int,
    unsafe: int | None = None,
) -> None:
    """`control` is `run` without the fault. After the operation `unsafe`, a restart no longer recovers."""
    history, hit = run.history, run.history.operations[failed]
    later = history.operations[failed + 1 :]
    again = next(
        (each for each in later if each.node == hit.node and (each.changes or each.kind == Kind.SYNC)), None
    )
    is_file = hit.name in history.state_after(failed) and history.state_after(failed)[hit.name].kind == "file"
    if unsafe == failed:
        text = f"by the time `{hit}` fails, a restart no longer finds the old checkpoint"
        defect = Defect(Flaw.SYNCED_LATE, text)
    elif is_file and again and again.kind == Kind.SYNC:
        defect = Defect(Flaw.SYNC_RETRIED, f"`{hit}` failed, and is called again on the same data")
    elif unsafe is not None:
        defect = Defect(Flaw.GOES_ON, f"`{history.operations[unsafe]}` still runs after `{hit}` has failed")
    else:
        defect = Defect(Flaw.SYNC_SWALLOWED, f"`{hit}` failed, and the error is ignored")
    occurrence = occurrences_in(history, injector.baseline.layout.names.pattern)[failed]
    explain(violation, defect, origins.in_run(injector, control.spec, occurrence))
