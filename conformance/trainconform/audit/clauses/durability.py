"""Would a user's own command still have a checkpoint after a power cut?"""

from itertools import chain

from trainconform.audit.clauses.resume import SOURCE
from trainconform.audit.findings import Finding, timeline
from trainconform.audit.saves import Save
from trainconform.audit.subject import Audit
from trainconform.backend import Missing, NotRun
from trainconform.clause import Level, clause
from trainconform.faults.durability import Checkpoint, Durability, Exposure
from trainconform.harness.verdict import note, scenario


@clause(
    "audit.synced",
    Level.STRICT,
    source=SOURCE,
    cost="After a power cut or a kernel crash, the old checkpoint is gone and the new one is empty.",
    cure="Call fsync on the new file before the rename, and on its folder before the old checkpoint is "
    "deleted.",
)
def synced(audit: Audit) -> None:
    """The new checkpoint is on disk before the old one goes.

    The uninterrupted run's system calls are replayed. Whenever a file that a restart needs is deleted,
    replaced or overwritten, a newer checkpoint must have been synced, and so must the folders that lead to
    it. A folder that is reached through a lasting symbolic link stands for a mounted volume, and is taken to
    be there.
    """
    history = audit.history
    if history.partial:
        raise Missing(f"syncs cannot be seen: {history.partial}")
    resumes = audit.resumes()
    audit.require_two_saves()
    durability = Durability(history, [_checkpoint_of(audit, save) for save in audit.saves])
    excused: set[str] = set()
    for exposure in durability.exposures():
        if history.has_a_ring:
            raise NotRun("the command uses io_uring or Linux AIO, through which it may sync unseen")
        if (pattern := audit.layout.names.pattern(exposure.old)) not in excused:
            if not (resumes and _has_a_substitute(audit, exposure)):
                _raise_finding(audit, durability, exposure)
            note(f"{exposure.old} is exposed, but a restart goes on from the synced files alone")
            excused.add(pattern)
    if not durability.drops_a_checkpoint():
        *_, risks = durability.risks_to(len(audit.saves)).values()
        if risks:
            raise NotRun(f"the command removes no checkpoint; at its end, {_flaws(risks)}")
    audit.require_whole_sight()


def _checkpoint_of(audit: Audit, save: Save) -> Checkpoint:
    """With each other name and link through which a restart reaches its files."""
    state, needed = audit.history.state_after(save.last), save.needed(audit.layout)
    nodes = {each.version.node for each in needed}
    names = {each.name for each in needed}
    links = {name for name, entry in state.items() if entry.kind == "link" or entry.node in nodes}
    return Checkpoint(save.last, sorted(names | set(filter(audit.layout.is_read, links))))


def _has_a_substitute(audit: Audit, exposure: Exposure) -> bool:
    """A command may keep a synced copy under another name, in a journal or in another part of the file. Or
    it may do without a pointer that is lost."""
    half = audit.saves[exposure.number - 1].main.size / 2
    if not any(entry.kind == "file" and entry.size > half for entry in exposure.after_power_cut.values()):
        return False
    restart = audit.trials.restart(exposure.after_power_cut)
    if restart.status != 0 or audit.progress(restart).number < exposure.number:
        return False
    beside = map(audit.restart_after, audit.saves[exposure.number - 1 :][:2])
    return any(not audit.compare(each, restart).differences for each in chain([audit.recorded], beside))


def _flaws(risks: dict[str, str]) -> str:
    return "; ".join(f"{name} {risk}" for name, risk in sorted(risks.items())[:3])


def _raise_finding(audit: Audit, durability: Durability, exposure: Exposure) -> None:
    history = audit.history
    save = next(each for each in audit.saves if exposure.index <= each.last or each is audit.saves[-1])
    with scenario(f"a power cut in save {save.number}, after `{history.operations[exposure.index]}`"):
        subject = f"when the old {exposure.old} goes"
        finding = Finding(subject, "a newer one is on disk", _flaws(exposure.risks), audit.recorded)
        unsafe = {
            at: bool(at >= exposure.index and risks) for at, risks in durability.risks_to(save.number).items()
        }
        finding.timeline = timeline(save, history, unsafe | {exposure.index: True})
        raise finding
