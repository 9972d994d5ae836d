"""Which writes of a save an audit fails, and what a failed save leaves."""

from collections.abc import Iterator

from trainconform.audit.layout import Layout
from trainconform.audit.runs import CommandRun
from trainconform.audit.saves import Save
from trainconform.faults.history import History, Kind
from trainconform.faults.kills import inside_writes
from trainconform.faults.state import FolderState
from trainconform.faults.write_faults import FullDisk, ReadOnlyFolder, Trigger, WriteFault, can_fail


def whole_save_faults(
    history: History, layout: Layout, saves: list[Save], save: Save
) -> Iterator[WriteFault]:
    """A disk that fills half way through the largest file, and a folder that is read-only."""
    largest, pattern = save.needed(layout)[0], layout.names.pattern
    if history.partial:
        yield FullDisk(Trigger.at(history, saves[save.number - 2].last, pattern), largest.size // 2)
        return
    middle = inside_writes(history, largest.version).get("middle")
    if middle and (write := history.operations[middle.index]).call and write.span:
        earlier = [at for at in range(middle.index) if history.operations[at].node == write.node]
        yield FullDisk(
            Trigger.at(history, earlier[-1], pattern), middle.cut or (write.span[0] + write.span[1]) // 2
        )
    files = frozenset(pattern(name) for each in save.files for _, name in each.version.names)
    if any(
        can_fail(each) and each.kind != Kind.WRITE for each in history.operations[save.first : save.last + 1]
    ):
        yield ReadOnlyFolder(Trigger.at(history, save.first - 1, pattern), files)


def calls_to_fail(history: History, layout: Layout, save: Save, every: bool) -> list[int]:
    """Best first. By default only the last of each kind on each file, whose error is the easiest to lose."""
    operations, names = history.operations, layout.names
    calls = [at for at in range(save.first, save.last + 1) if can_fail(operations[at])]
    if every:
        return calls
    needed = {each.version.node for each in save.needed(layout)}
    last = {
        (operations[at].kind, names.family(operations[at].name)): at
        for at in calls
        if names.family(operations[at].name) not in layout.logs
    }

    def rank(at: int) -> tuple[bool, bool]:
        operation = operations[at]
        return operation.node not in (None, *needed), operation.kind in (
            Kind.CREATE,
            Kind.APPEND,
            Kind.UPDATE,
        )

    return sorted(sorted(last.values(), reverse=True), key=rank)


def failed_save_in(
    run: CommandRun, plain: History, layout: Layout, saves: list[Save], save: Save
) -> FolderState:
    """What the save left. If the command went on, it is killed before its next save can mend anything."""
    history, hit = run.history, run.spec.fault and run.spec.fault.hit
    operations, pattern = history.operations, layout.names.pattern
    struck = next((at for at, each in enumerate(operations) if each is hit), len(operations))
    begun = (min(each.version.writes, default=each.version.born) for each in layout.mains(history))
    later = [at for at in begun if at > struck]
    # Any more than are still due are tries at the failed save.
    retries = max(0, len(later) - (len(saves) - save.number))
    if run.status != 0 or not later[retries:]:
        return history.end
    following = saves[save.number]
    opening = [
        (each.kind, pattern(each.name))
        for each in plain.operations[
            following.first : min(following.main.version.writes, default=following.main.version.born) + 1
        ]
        if each.changes
    ]
    start = later[retries]
    for index in range(start, max([struck, *later[:retries]]), -1):
        if opening and (like := (operations[index].kind, pattern(operations[index].name))) in opening:
            start, opening = index, opening[: len(opening) - 1 - opening[::-1].index(like)]
    return history.state_after(start - 1)
