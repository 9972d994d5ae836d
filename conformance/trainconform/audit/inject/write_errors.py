"""Chooses which writes of a save to fail, and finds where a failed save ends."""

from collections.abc import Iterator

from trainconform.audit.checkpoints.layout import SavedFile
from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.checkpoints.shards import shards_of
from trainconform.audit.inject.rank_faults import some_of
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.record.usage_errors import ADVICE_ON_THE_STEP
from trainconform.audit.runs import CommandRun
from trainconform.backend import NotRun
from trainconform.faults.history import Kind
from trainconform.faults.kills import inside_writes
from trainconform.faults.write_faults import (
    FullDisk,
    ReadOnlyOnce,
    ReadOnlyUntilRetry,
    Trigger,
    WriteFault,
    can_fail,
)

_OPENS = (Kind.CREATE, Kind.APPEND, Kind.UPDATE)


def whole_save_faults(baseline: Baseline, save: Save, thorough: bool) -> Iterator[WriteFault]:
    """A disk that fills halfway through the largest file, for one rank at a time; and a read-only folder."""
    history, layout, pattern = baseline.history, baseline.layout, baseline.layout.names.pattern
    if history.partial:
        yield full_disk_after_previous_save(baseline, save)
        return
    shards = shards_of(save, history, layout)
    for file in dict.fromkeys(
        [save.needed(layout)[0], *map(shards.__getitem__, some_of([*shards], thorough))]
    ):
        middle = inside_writes(history, file.version).get("middle")
        if middle and (write := history.operations[middle.index]).call and write.span:
            earlier = [at for at in range(middle.index) if history.operations[at].node == write.node]
            yield FullDisk(Trigger.at(history, earlier[-1], pattern), middle.cut or sum(write.span) // 2)
    if any(can_fail(each) and each.kind != Kind.WRITE for each in save.operations_in(history)):
        yield ReadOnlyUntilRetry(Trigger.at(history, save.first - 1, pattern), save.patterns(layout))


def full_disk_after_previous_save(baseline: Baseline, save: Save, fatal: bool = False) -> FullDisk:
    """Without strace, the size limit must be set before the save begins."""
    trigger = Trigger.at(
        baseline.history, baseline.saves[save.number - 2].last, baseline.layout.names.pattern
    )
    return FullDisk(trigger, save.needed(baseline.layout)[0].size // 2, fatal=fatal)


def spare_previous_save(baseline: Baseline, save: Save, fault: WriteFault) -> None:
    """The trigger may be a log line, which can come while a background thread is still on the save before."""
    previous = baseline.saves[save.number - 2]
    if isinstance(fault, ReadOnlyOnce) and previous.last < save.first:
        fault.trigger.after = Trigger.at(baseline.history, previous.last, baseline.layout.names.pattern)


def calls_to_fail(baseline: Baseline, save: Save, thorough: bool) -> list[int]:
    """Most useful first. By default, only the last of each kind on each file: its error is easily lost."""
    operations, layout = baseline.history.operations, baseline.layout
    calls = [at for at in range(save.first, save.last + 1) if can_fail(operations[at])]
    if thorough:
        return calls
    needed = {None, *(each.version.node for each in save.needed(layout))}
    last = {
        (operations[at].kind, family): at
        for at in calls
        if (family := layout.names.family(operations[at].name)) not in layout.logs
    }
    return sorted(
        last.values(), key=lambda at: (operations[at].node not in needed, operations[at].kind in _OPENS, -at)
    )


def has_stable_ordinal(baseline: Baseline, index: int) -> bool:
    """Whether the operation's system call has the same ordinal in another uninterrupted run."""

    def ordinal_in(run: CommandRun) -> tuple[str, int] | None:
        call = run.history.operations[index].call if index < len(run.history.operations) else None
        return (call.name, call.ordinal) if call else None

    ordinal = ordinal_in(baseline.recorded)
    if len(baseline.runs) == 2 and ordinal_in(baseline.first) != ordinal:
        baseline.run_again()  # the first run may have filled caches
    return any(ordinal_in(run) == ordinal for run in baseline.runs if run is not baseline.recorded)


def end_of_failed_save(baseline: Baseline, save: Save, run: CommandRun, control: CommandRun) -> int:
    """The run's last operation, or the last before its next save, which would hide the damage.

    `control` makes that save with no fault.
    """
    history, hit = run.history, run.spec.fault and run.spec.fault.hit
    operations, pattern = history.operations, baseline.layout.names.pattern
    failed = next((at for at, each in enumerate(operations) if each is hit), len(operations))
    mains = [each for each in baseline.layout.main_files(history) if each.version.first_write > failed]
    later, retries = [each.version.first_write for each in mains], _retries(baseline, save, mains, control)
    if (run.status != 0 and not baseline.recorded.is_cut) or not later[retries:]:
        return len(operations) - 1
    # Walk back from the next save's first write, over the operations that precede it in the baseline.
    following = baseline.saves[min(save.number, len(baseline.saves) - 1)]
    opening = [
        (each.kind, pattern(each.name))
        for each in baseline.history.operations[following.first : following.main.version.first_write + 1]
        if each.changes
    ]
    start = later[retries]
    for index in range(start, max([failed, *later[:retries]]), -1):
        if opening and (like := (operations[index].kind, pattern(operations[index].name))) in opening:
            start, opening = index, opening[: len(opening) - 1 - opening[::-1].index(like)]
    return start - 1


def _retries(baseline: Baseline, save: Save, later: list[SavedFile], control: CommandRun) -> int:
    """How many of the main files that follow a failure are the failed save again."""
    surplus = max(0, len(later) - (len(baseline.saves) - save.number))

    def is_the_save(main: SavedFile) -> bool:
        return save.number in baseline.saves_like(main)

    if not surplus or not baseline.recorded.is_cut or baseline.saves_vary:
        return surplus
    # `--saves` counts the saves that were made, so a run that skips one goes on to saves past the last.
    if not any(map(is_the_save, baseline.layout.main_files(control.history))):
        raise NotRun(f"a retry of the failed save cannot be told from the next save; {ADVICE_ON_THE_STEP}")
    return max((at + 1 for at, main in enumerate(later[:surplus]) if is_the_save(main)), default=0)
