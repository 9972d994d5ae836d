"""The causes that only a job of several ranks can have."""

from collections.abc import Callable

from trainconform.audit.checkpoints.shards import rank_of
from trainconform.audit.inject.injector import Injector
from trainconform.audit.judge.saving import origins
from trainconform.audit.judge.saving.causes import explain, explain_unverified, in_baseline
from trainconform.audit.judge.saving.defects import Defect, Flaw
from trainconform.audit.judge.saving.origins import Origin
from trainconform.audit.judge.violations import AuditViolation
from trainconform.audit.runs import CommandRun
from trainconform.faults.history import Operation


def mixed_shards(injector: Injector, restart: CommandRun) -> str:
    """The shards of different saves that the restart loaded, or "". Of each, the last one read counts."""
    baseline, history = injector.baseline, restart.history
    family, saves = baseline.layout.names.family, baseline.saves
    mains = baseline.layout.main_files(history)
    until = mains[0].version.first_op if mains else len(history.operations)
    read = {family(name): name for name, at in history.reads.items() if at <= until}
    shards: dict[int, tuple[int, str]] = {}
    for name in sorted(read.values(), key=lambda name: history.start[name].size):
        found = [
            (save.number, rank_of(file, baseline.history))
            for save in saves
            for file in save.files
            if file.family == family(name) and file.version.content == history.start[name].content
        ]
        if len(found) == 1 and (rank := found[0][1]) is not None:
            shards[rank] = found[0][0], name
    by_save = {number: (rank, name) for rank, (number, name) in sorted(shards.items(), reverse=True)}
    words = [f"rank {rank}'s {name} is of save {number}" for number, (rank, name) in sorted(by_save.items())]
    return ", and ".join(words) if len(words) > 1 else ""


def explain_mixture(violation: AuditViolation, injector: Injector, flaw: Flaw = Flaw.MIXED) -> bool:
    """Return whether the restart joined shards of different saves."""
    if not (shards := mixed_shards(injector, violation.run)):
        return False
    how = "silently joined" if violation.run.status == 0 else "loaded"
    violation.actual = f"it {how} shards of two steps; {violation.actual}"
    explain(violation, Defect(flaw, f"the restart joins shards of two steps: {shards}"), Origin())
    return True


def explain_rank_fault(
    violation: AuditViolation, injector: Injector, run: CommandRun, index: int | None
) -> None:
    """A restart from after `run`'s operation `index` does not recover, and one from just before it does."""
    slow = run.spec.slow
    assert slow is not None
    if explain_mixture(violation, injector) or index is None:
        return
    operation = run.history.operations[index]
    if run.rank_was_killed and index >= run.holds[-1].operations:
        text = f"rank {operation.rank} still runs `{operation}` after rank {slow.victim} has died"
        defect = Defect(Flaw.GOES_ON, text)
    elif operation.rank not in (None, slow.rank):
        text = f"rank {operation.rank} runs `{operation}` without waiting for rank {slow.rank}"
        defect = Defect(Flaw.NO_BARRIER, text)
    else:
        return
    at = in_baseline(injector, run.history, index)
    explain(violation, defect, Origin() if at is None else origins.of_operation(injector, at))


def explain_late_copy(violation: AuditViolation, injector: Injector, varies: Callable[[str], bool]) -> None:
    """For a restart after a rank was held back. `varies` says if a file differs between any two runs."""
    baseline, history = injector.baseline, violation.run.history
    saved = [file for save in baseline.saves for file in save.files]
    for name in sorted(history.reads, key=lambda name: -history.start[name].size):
        content, usual = history.start[name].content, [file for file in saved if file.name == name]
        is_changed = {file.size for file in usual} == {content.size} and not varies(name)
        if is_changed and all(file.version.content != content for file in usual):
            text = f"{name} holds other values when its writer is slow, so training changes what it saves"
            explain(violation, Defect(Flaw.LIVE_STATE, text), Origin())
            return


def explain_hang(violation: AuditViolation, hit: Operation | None) -> None:
    if hit and hit.rank is not None:
        text = f"`{hit}` failed on rank {hit.rank}, and nothing ended the job or told the other ranks"
        explain(violation, Defect(Flaw.LEFT_WAITING, text), Origin())


def explain_disagreement(violation: AuditViolation, injector: Injector, name: str) -> None:
    """The restart from the damaged file `name` hung, or gave a result that no save leads to."""
    history, family = violation.run.history, injector.baseline.layout.names.family
    fell_back = any(each != name and family(each) == family(name) for each in history.reads)
    if explain_mixture(violation, injector, Flaw.RANKS_DISAGREE if fell_back else Flaw.STALE_SHARD):
        return
    if violation.run.status is None:
        text = f"nothing ends the job or tells all ranks that {name} is damaged"
        explain(violation, Defect(Flaw.RANKS_DISAGREE, text), Origin())
    elif name in history.start:
        explain_unverified(violation, injector, name)
    else:
        text = f"the restart goes on without {name}, and the ranks do not fall back together"
        explain(violation, Defect(Flaw.RANKS_DISAGREE, text), Origin())
