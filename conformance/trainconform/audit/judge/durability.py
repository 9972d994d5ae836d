"""Would the command still have a checkpoint after a power cut?"""

from itertools import chain
from pathlib import PurePath

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.inject.injector import Injector
from trainconform.audit.judge.preconditions import require_full_coverage, require_two_saves
from trainconform.audit.judge.saving import causes
from trainconform.audit.judge.violations import SOURCE, AuditViolation, timeline
from trainconform.audit.record.baseline import Baseline
from trainconform.backend import Missing, NotRun, Unsupported
from trainconform.clause import Level, clause
from trainconform.faults.durability import Checkpoint, Durability, Exposure
from trainconform.harness.verdict import note, scenario


@clause(
    "audit.synced",
    Level.STRICT,
    source=SOURCE,
    cost="After a power cut or a kernel crash, the old checkpoint is gone and the new one is empty.",
    cure="Call fsync on the new checkpoint's files and on their folders before the old checkpoint is "
    "replaced or deleted.",
)
def synced(injector: Injector) -> None:
    """The new checkpoint is on disk before the old one is removed.

    The uninterrupted run's system calls are replayed. Whenever a file that a restart needs is deleted,
    replaced or overwritten, a newer checkpoint and its parent folders must already be synced. A folder that
    is always reached through the same symlink is treated as a mounted volume, which needs no sync. Nor
    does the job's output folder: `{out}`, or without that, the folder that holds every save.
    """
    require_seen_syncs(injector)
    baseline, resumes = injector.baseline, injector.resumes()
    require_two_saves(baseline)
    durability = durability_of(injector)
    harmless: set[str] = set()
    for exposure in durability.exposures():
        require_no_async_io(baseline)
        if (pattern := baseline.layout.names.pattern(exposure.old)) not in harmless:
            if not (resumes and _survives(injector, exposure)):
                _raise_violation(injector, durability, exposure)
            note(f"a power cut could lose {exposure.old}, but a restart resumes from the synced files alone")
            harmless.add(pattern)
    if not durability.drops_a_checkpoint():
        *_, risks = durability.risks_to(len(baseline.saves)).values()
        if risks:
            raise NotRun(f"the command removes no checkpoint; at its end, {_describe(risks)}")
    require_full_coverage(baseline)


def require_seen_syncs(injector: Injector) -> None:
    if injector.plan.store:
        raise Unsupported(
            "a store has no fsync: what it has acknowledged is durable, so a power cut is a kill"
        )
    if why := injector.baseline.history.partial:
        raise Missing(f"syncs cannot be seen: {why}")


def require_no_async_io(baseline: Baseline) -> None:
    """Call it before a verdict that rests on a missing sync."""
    if baseline.history.uses_async_io:
        raise NotRun("the command uses io_uring or Linux AIO, so it may make syncs that cannot be seen")


def durability_of(injector: Injector) -> Durability:
    baseline = injector.baseline
    given = [] if injector.plan.has_out else _output_folders(baseline)
    if made := [name for name in given if name not in baseline.history.start]:
        note(f"the output folder {max(made, key=len)}, which the command makes, is taken to be on disk")
    return Durability(baseline.history, [_checkpoint_of(baseline, save) for save in baseline.saves], given)


def _output_folders(baseline: Baseline) -> list[str]:
    """Those that hold every save. They stand for `{out}`, which the audit makes itself."""
    saves, history = baseline.saves, baseline.history
    first, last = (history.state_after(save.last) for save in (saves[0], saves[-1]))
    shared = set.intersection(*({str(each) for each in PurePath(save.main.name).parents} for save in saves))
    return [name for name in shared if name in first and name in last and first[name].node == last[name].node]


def _checkpoint_of(baseline: Baseline, save: Save) -> Checkpoint:
    """The save's files, with the hard links and symlinks through which a restart reaches them."""
    state, needed = baseline.history.state_after(save.last), save.needed(baseline.layout)
    nodes = {each.version.node for each in needed}
    names = {each.name for each in needed}
    links = {name for name, entry in state.items() if entry.kind == "link" or entry.node in nodes}
    return Checkpoint(save.last, sorted(names | set(filter(baseline.layout.is_read, links))))


def _survives(injector: Injector, exposure: Exposure) -> bool:
    """A command may have a synced backup, journal or second slot, or may not need a lost pointer file."""
    baseline = injector.baseline
    half = baseline.saves[exposure.number - 1].main.size / 2
    if not any(entry.kind == "file" and entry.size > half for entry in exposure.after_power_cut.values()):
        return False
    restart = injector.restart(exposure.after_power_cut, what="a restart from the synced files alone")
    if restart.status != 0 or baseline.resume_point(restart).save < exposure.number:
        return False
    controls = chain(
        [baseline.recorded], map(injector.restart_after, baseline.saves[exposure.number - 1 :][:2])
    )
    return any(not baseline.compare(each, restart).differences for each in controls)


def _describe(risks: dict[str, str]) -> str:
    return "; ".join(f"{name} {risk}" for name, risk in sorted(risks.items())[:3])


def _raise_violation(injector: Injector, durability: Durability, exposure: Exposure) -> None:
    baseline = injector.baseline
    history, index = baseline.history, exposure.index
    save = next((each for each in baseline.saves if index <= each.last), baseline.saves[-1])
    subject, actual = f"when the old {exposure.old} is removed", _describe(exposure.risks)
    violation = AuditViolation(subject, "a newer one is on disk", actual, baseline.recorded)
    unsafe = {at: bool(at >= index and risks) for at, risks in durability.risks_to(save.number).items()}
    violation.timeline = timeline(save, history, unsafe | {index: True})
    causes.explain_exposure(violation, injector, exposure)
    with scenario(f"a power cut in save {save.number}, after `{history.operations[index]}`"):
        raise violation
