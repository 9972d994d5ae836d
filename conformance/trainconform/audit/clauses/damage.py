"""Does a user's own command notice a checkpoint that was damaged after it was saved?"""

from itertools import islice

from trainconform.audit.clauses.resume import SOURCE
from trainconform.audit.damage import bits_to_flip
from trainconform.audit.findings import Finding
from trainconform.audit.runs import CommandRun
from trainconform.audit.subject import Audit
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults import damage
from trainconform.faults.state import FolderState
from trainconform.harness.verdict import note, partial, scenario

_USUAL_FILES = 3
_MOST_FLIPS = 3


@clause(
    "audit.damaged-newest",
    Level.STRICT,
    source=SOURCE,
    cost="Training goes on from wrong numbers, and nothing says so.",
    cure="Store a checksum in the checkpoint and verify it on loading. On a mismatch, stop, or warn and "
    "take the one before.",
)
def damaged_newest(audit: Audit) -> None:
    """Training never goes on from a cut or bit-flipped newest checkpoint.

    Each of the three largest files that a restart reads is cut in half, and then has one bit of a tensor
    flipped. The restart must refuse, or fall back on a sound copy, an earlier save or the start. What it
    prints does not count.
    """
    audit.require_resuming()
    save, sound = audit.probe()
    state = audit.history.state_after(save.last)
    names = [each.name for each in save.needed(audit.layout) if each.name in state]
    names = [name for name in names if state[name].kind == "file" and state[name].size > 1]
    if not names:
        raise NotRun("the newest checkpoint has no file that could be damaged")
    chosen = names if audit.request.thorough else names[:_USUAL_FILES]
    doubts = {name: _damage(audit, state, name, sound) for name in chosen}
    if doubts[names[0]]:
        raise NotRun(doubts[names[0]])
    # A lesser file may hold nothing that the result depends on.
    for doubt in filter(None, doubts.values()):
        note(doubt)
    if (shown := sum(not doubt for doubt in doubts.values())) < len(names):
        partial(f"{shown} of {len(names)} files")


def _damage(audit: Audit, state: FolderState, name: str, sound: CommandRun) -> str:
    """Why what the restart does about damage to that file cannot be told, if so."""
    size = state[name].size
    how = f"{name} cut to {size // 2:,} of its {size:,} bytes"
    doubts = [_restart_from(audit, damage.cut(state, name, size // 2), how, sound)]
    for offset, mask, tensor in islice(bits_to_flip(state[name].content.read()), _MOST_FLIPS):
        how = f"{name} with one bit flipped at byte {offset:,}" + (f", in {tensor}" if tensor else "")
        doubts[1:] = [_restart_from(audit, damage.flipped(state, name, offset, mask), how, sound)]
        if not doubts[1]:
            break
    return next(filter(None, doubts), "")


def _restart_from(audit: Audit, damaged: FolderState, how: str, sound: CommandRun) -> str:
    restart = audit.trials.restart(damaged)
    if restart.status is None:
        return f"restarted from {how}, it {restart.ending}"
    written = audit.layout.written(restart.history)
    has_saved = any(each.family == audit.layout.main for each in written)
    has_refused = not has_saved and (
        restart.status != 0 or not any(each.name in restart.results for each in written)
    )
    if has_refused:
        return ""
    if (progress := audit.progress(restart)).number < audit.progress(sound).number:
        if not progress.number:
            note("from a damaged checkpoint it begins again at the start, and so loses all its work")
        return ""
    comparison = audit.compare(sound, restart)
    if not comparison.differences:
        has_a_copy = audit.progress(restart).loaded != audit.progress(sound).loaded
        has_a_copy |= bool(restart.history.reads.keys() - sound.history.reads.keys())
        return (
            ""
            if has_a_copy
            else f"restarted from {how}, it went on, but the result does not show that it used that part"
        )
    if not audit.repeats(sound):
        return f"restarted from {how}, it went on, and two restarts from sound files differ too"
    with scenario(f"restarted from {how}"):
        actual = f"it went on, and saved again before it {restart.ending}" if restart.status else ""
        actual = actual or f"it went on with the damaged values, to another result: {comparison}"
        raise Finding("the restart", "it refuses, or falls back on an earlier save", actual, restart)
