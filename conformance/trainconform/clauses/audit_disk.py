"""Does a user's own command cope with a disk that is full, damages a file, or loses power?"""

from collections.abc import Iterator
from itertools import takewhile

from trainconform.audit import damage, syncing
from trainconform.audit.findings import Finding, Recovery
from trainconform.audit.mishaps import Cue, FullDisk, Mishap, ReadOnlyFolder
from trainconform.audit.points import saves_to_sweep, timeline
from trainconform.audit.running import Order
from trainconform.audit.runs import MEMORY_MAP, Kind, Run
from trainconform.audit.saves import Save, Written
from trainconform.audit.states import State
from trainconform.audit.subject import ALARM, Audit
from trainconform.backend import NotRun
from trainconform.clauses.audit import SOURCE
from trainconform.clauses.definition import Level, clause
from trainconform.faults import strace
from trainconform.harness.verdict import note, scenario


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

    In one run the disk is full half way through a checkpoint's file, and in another the folder is read-only
    for one save. The command must fail, say something new in its output or a log, or save again with
    success.
    """
    resumes = audit.resumes
    save = saves_to_sweep(audit.saves, audit.recorded, audit.layout.names)[0]
    recovery, landed = Recovery(audit), 0
    for text, written, mishap in _write_faults(audit, save):
        run = audit.trials.run(Order({}, audit.trials.seconds, record=True, mishap=mishap))
        if run.struck_at is None:
            note(f"could not bring about {text}")
            continue
        landed += 1
        with scenario(f"{text}, in save {save.number} of {len(audit.saves)}"):
            _require_notice(audit, run, written, mishap, text)
            if resumes:
                recovery.check(save, audit.trials.restart(_left_by_failed_save(run)))
    if not landed:
        raise NotRun("no write could be made to fail")
    audit.require_resuming()
    if recovery.why_not_compared:
        note(f"the restarts' results were not compared: {recovery.why_not_compared}")


def _write_faults(audit: Audit, save: Save) -> Iterator[tuple[str, Written, Mishap]]:
    operations, names = audit.recorded.operations, audit.layout.names
    files = [each for each in audit.essential(save) if each.size > 1]
    for written in files if audit.request.thorough else files[:2]:
        at = written.version.born
        if strace.why_unavailable():
            at = audit.saves[save.number - 2].last
        elif operations[at].kind == Kind.WRITE:
            at -= 1
        yield (
            f"a full disk under {written.name}",
            written,
            FullDisk(Cue.at(at, operations, names), written.size // 2),
        )
        if strace.why_unavailable():
            return
    families = frozenset(each.family for each in save.files)
    yield "a read-only folder", save.main, ReadOnlyFolder(Cue.at(save.first - 1, operations, names), families)


def _require_notice(audit: Audit, run: Run, written: Written, mishap: Mishap, text: str) -> None:
    def whole_saves(of: Run) -> int:
        least = mishap.size if isinstance(mishap, FullDisk) else -1
        return sum(each.family == written.family and each.size > least for each in audit.layout.written(of))

    if run.status is None:
        raise Finding("the command", "it fails or goes on", f"it {run.ending}", run)
    if run.status != 0:
        return
    if said := audit.news_in(run):
        note(f"after {text} it said: {said}")
    elif whole_saves(run) < whole_saves(audit.recorded) or audit.saves_vary:
        actual = "it exited with status 0, and said nothing that a plain run does not say"
        finding = Finding("the failed save", "an error or a warning", actual, run)
        finding.cause = "the error is caught and dropped, or is raised where nobody waits for it"
        raise finding


def _left_by_failed_save(run: Run) -> State:
    """If the command went on, it is killed before its next save can mend anything."""
    assert run.struck_at is not None
    if run.status != 0:
        return run.end
    aftermath = takewhile(
        lambda each: each.kind not in (Kind.CREATE, Kind.MKDIR), run.operations[run.struck_at :]
    )
    return run.state_after(run.struck_at - 1 + len(list(aftermath)))


@clause(
    "audit.damaged-newest",
    Level.STRICT,
    source=SOURCE,
    cost="Training goes on from wrong numbers, and nothing says so.",
    cure="Store a checksum in the checkpoint and verify it on loading. On a mismatch, stop, or warn and "
    "take the one before.",
)
def damaged_newest(audit: Audit) -> None:
    """A cut or bit-flipped newest checkpoint is never used silently.

    The largest file that a restart reads is cut in half, and then has one bit of a tensor flipped. The
    restart must fail, warn, or go back to an earlier save.
    """
    audit.require_resuming()
    save, sound = audit.probe
    state = audit.recorded.state_after(save.last)
    names = [name for each in audit.essential(save) if (name := each.version.name_at(save.last)) in state]
    names = [name for name in names if state[name].kind == "file" and state[name].size > 1]
    if not names:
        raise NotRun("the newest checkpoint has no file that could be damaged")
    unproven = []
    for name in names if audit.request.thorough else names[:1]:
        for harm in (damage.cut, damage.flipped):
            data, how = harm(state[name].read())
            restart = audit.trials.restart(state | {name: state[name].holding(data)})
            with scenario(f"restarted from {name} {how}"):
                # A lesser file may hold nothing that the result depends on.
                if (doubt := _require_no_silent_use(audit, restart, sound)) and name == names[0]:
                    unproven.append(f"restarted from {name} {how}, it {doubt}")
    if unproven:
        raise NotRun(unproven[0])


def _require_no_silent_use(audit: Audit, restart: Run, sound: Run) -> str:
    """Why that cannot be told, if so."""
    if restart.status is None:
        return restart.ending
    said = audit.news_in(restart, sound)
    if restart.status or ALARM.search(said) or audit.progress(restart) < audit.progress(sound):
        return ""
    if said:
        # Other numbers may lead to other messages, such as one on a new best loss.
        return f"went on, and said what may or may not be a warning: {said}"
    comparison = audit.compared(sound, restart)
    if not comparison.differences or not audit.repeats(sound):
        return "went on, but the result does not show that it used that part"
    actual = f"it went on in silence, to another result: {comparison}"
    raise Finding("the restart", "an error, a warning or an earlier save", actual, restart)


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

    The plain run's system calls are replayed. Whenever a file that a restart needs is deleted or replaced, a
    newer one must have been synced, and so must the folders that name it.
    """
    if why := strace.why_unavailable():
        raise NotRun(f"syncs cannot be seen: {why}")
    run, resumes = audit.recorded, audit.resumes
    files = [each for save in audit.saves for each in reversed(audit.essential(save))]
    exposure = next(syncing.exposures(run, files), None)
    if exposure is None:
        newest = audit.saves[-1].main
        if all(each.version.destroyed is None for each in files) and (
            risk := syncing.risk_after(run, newest, len(run.operations))
        ):
            raise NotRun(f"the command removes no checkpoint; at its end, {newest.name} {risk}")
        return
    if any(each.name == MEMORY_MAP for each in run.operations):
        raise NotRun("the command syncs memory maps, and it cannot be seen of which files")
    if resumes and _has_a_substitute(audit, exposure):
        note(f"{exposure.old.name} is exposed, but a restart goes on from the synced files alone")
        return
    save = next(each for each in audit.saves if exposure.index <= each.last or each is audit.saves[-1])
    with scenario(f"a power cut in save {save.number}, after `{run.operations[exposure.index]}`"):
        actual = f"{exposure.new.name} {exposure.risk}"
        finding = Finding(f"when the old {exposure.old.name} goes", "a newer one is on disk", actual, run)
        unsafe = {
            at: bool(at >= exposure.index and syncing.risk_after(run, exposure.new, at))
            for at in range(save.first, save.last + 1)
        }
        finding.timeline = timeline(save, run, unsafe)
        raise finding


def _has_a_substitute(audit: Audit, exposure: syncing.Exposure) -> bool:
    """A command may keep a synced copy under another kind of name, and fall back on it."""
    names = audit.layout.names
    if not any(
        entry.size > exposure.old.size / 2 and names.family(name) != exposure.old.family
        for name, entry in exposure.durable.items()
    ):
        return False
    restart = audit.trials.restart(exposure.durable)
    return restart.status == 0 and audit.progress(restart) > 0
