"""Does the command notice a checkpoint that was corrupted after it was saved?"""

from itertools import chain

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.checkpoints.shards import rank_of, shards_of
from trainconform.audit.inject.corruption import bits_to_flip
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.rank_faults import some_of
from trainconform.audit.judge.preconditions import require_resuming
from trainconform.audit.judge.saving import causes, rank_causes
from trainconform.audit.judge.violations import SOURCE, AuditViolation
from trainconform.audit.runs import CommandRun
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults import damage
from trainconform.faults.shards import earlier_twin
from trainconform.faults.state import FolderState, with_content
from trainconform.harness.verdict import note, partial, scenario

_DEFAULT_FILES = 3
_MAX_FLIPS = 3


@clause(
    "audit.damaged-newest",
    Level.STRICT,
    source=SOURCE,
    cost="Training silently continues from wrong numbers.",
    cure="Store a checksum in the checkpoint and verify it on loading. On a mismatch, stop, or warn and "
    "load the previous checkpoint.",
)
def damaged_newest(injector: Injector) -> None:
    """Training never continues from a truncated or bit-flipped newest checkpoint.

    Each of the three largest files that a restart reads is truncated to half, and then has one bit of a
    tensor flipped. The restart must stop, or fall back to an intact copy, an earlier save or the start.
    Printing a warning is not enough.

    If several ranks write shards, each rank's largest is among those files. It is also removed, and swapped
    for the same shard of the save before. All ranks must then act alike, and none may be left waiting.
    """
    require_resuming(injector)
    save, control = injector.probe()
    baseline, thorough = injector.baseline, injector.plan.thorough
    state = baseline.history.state_after(save.last)
    names = [each.name for each in save.needed(baseline.layout) if each.name in state]
    names = [name for name in names if state[name].kind == "file" and state[name].size > 1]
    if not names:
        raise NotRun("the newest checkpoint has no file to corrupt")
    by_rank = shards_of(save, baseline.history, baseline.layout)
    shards = [by_rank[rank].name for rank in some_of([*by_rank], thorough) if by_rank[rank].name in names]
    shards = shards if len(by_rank) > 1 else []
    chosen = names if thorough else names[:_DEFAULT_FILES] + shards
    for name in shards:
        _lose_shard(injector, state, save, name, control)
    inconclusive = [
        _corrupt(injector, state, name, _owned(injector, save, name), control)
        for name in dict.fromkeys(chosen)
    ]
    # Only the largest file must give an answer: the result may not depend on a smaller one.
    if inconclusive[0]:
        raise NotRun(inconclusive[0])
    for reason in filter(None, inconclusive):
        note(reason)
    if inconclusive.count("") < len(names):
        partial(f"{inconclusive.count('')} of {len(names)} files")


def _owned(injector: Injector, save: Save, name: str) -> str:
    """The name, with the rank that wrote the file."""
    rank = next(rank_of(each, injector.baseline.history) for each in save.files if each.name == name)
    return name if rank is None else f"rank {rank}'s {name}"


def _lose_shard(injector: Injector, state: FolderState, save: Save, name: str, control: CommandRun) -> None:
    """Remove it, and then put that of the save before in its place."""
    baseline, shown = injector.baseline, _owned(injector, save, name)
    states = {f"{shown} removed": damage.removed(state, name)}
    earlier = baseline.saves[save.number - 2].files if save.number > 1 else []
    family = baseline.layout.names.family
    alike = {each.name: each.version.content for each in earlier if each.family == family(name)}
    if (twin := earlier_twin(name, alike)) is None:
        partial(f"{shown} was not swapped for an earlier one")
    elif alike[twin] != state[name].content:
        states[f"{shown} swapped for that of save {save.number - 1}"] = with_content(state, name, alike[twin])
    for how, damaged in states.items():
        if reason := _check_restart(injector, damaged, name, how, control):
            note(reason)


def _corrupt(injector: Injector, state: FolderState, name: str, shown: str, control: CommandRun) -> str:
    """Truncate the file, then flip a bit in it. Return why that was inconclusive, or "" for a pass."""
    size = state[name].size
    how = f"{shown} truncated to {size // 2:,} of its {size:,} bytes"
    truncated, flipped = _check_restart(injector, damage.cut(state, name, size // 2), name, how, control), ""
    for offset, mask, tensor in bits_to_flip(state[name].content, _MAX_FLIPS):
        how = f"{shown} with one bit flipped at byte {offset:,}" + (f", in {tensor}" if tensor else "")
        corrupted = damage.flipped(state, name, offset, mask)
        if not (flipped := _check_restart(injector, corrupted, name, how, control)):
            break
    return truncated or flipped


def _check_restart(
    injector: Injector, corrupted: FolderState, name: str, how: str, control: CommandRun
) -> str:
    baseline, restart = injector.baseline, injector.restart(corrupted, what=f"a restart from {how}")
    if len(baseline.ranks) > 1:
        with scenario(f"restarted from {how}"):
            _require_ranks_agree(injector, restart, name, control)
    if restart.status is None:
        return f"restarted from {how}, it {restart.ending}"
    written = baseline.layout.saved_files(restart.history)
    has_saved = any(each.family == baseline.layout.main for each in written)
    if not has_saved and (restart.status != 0 or not any(each.name in restart.results for each in written)):
        return ""  # it refused the checkpoint
    resumed, usual = baseline.resume_point(restart), baseline.resume_point(control)
    if not resumed.save and usual.save:
        note("with a corrupted checkpoint it starts over, and so loses all its work")
        return ""
    read_another = (
        resumed.loaded != usual.loaded or restart.history.reads.keys() - control.history.reads.keys()
    )
    if resumed.save < usual.save:
        # One that saves again what it has loaded also looks so. But one file may hold several saves.
        earlier = baseline.saves[resumed.save - 1]
        if read_another or not baseline.compare(injector.restart_after(earlier), restart).differences:
            return ""
    comparison = baseline.compare(control, restart)
    if not comparison.differences:
        if read_another:
            return ""  # it used another copy
        return f"restarted from {how}, it continued, but the result does not show that it used that part"
    if not injector.is_repeatable(control):
        return f"restarted from {how}, it continued, but two restarts from intact files differ too"
    with scenario(f"restarted from {how}"):
        actual = f"it continued with the corrupted values, and gave a different result: {comparison}"
        if restart.status:
            actual = f"it continued, and saved again before it {restart.ending}"
        violation = AuditViolation(
            "the restart", "it stops, or falls back to an earlier save", actual, restart
        )
        causes.explain_unverified(violation, injector, name)
        raise violation


def _require_ranks_agree(injector: Injector, restart: CommandRun, name: str, control: CommandRun) -> None:
    """One rank may fall back or stop while the others go on, and its files alone would not show that."""
    baseline = injector.baseline
    expected = "all ranks stop, or all fall back to one earlier save"
    if restart.status is None:
        violation = AuditViolation("the restart", expected, f"it {restart.ending}", restart)
        rank_causes.explain_disagreement(violation, injector, name)
        raise violation
    if restart.status != 0 or not restart.results or baseline.why_incomparable():
        return
    if not (comparison := baseline.compare(control, restart)).differences:
        return
    earlier = baseline.saves[: baseline.resume_point(control).save - 1][::-1]
    sound = chain([baseline.recorded], map(injector.restart_after, earlier))
    if all(baseline.compare(each, restart).differences for each in sound) and injector.is_repeatable(control):
        actual = f"it continued, and gave a result that no save leads to: {comparison}"
        violation = AuditViolation("the restart", expected, actual, restart)
        rank_causes.explain_disagreement(violation, injector, name)
        raise violation
