"""When the job has moved on from each save, so that the save should be on disk.

A script does not say that. So a save gets the benefit of every sync that could still belong to it.
"""

from collections.abc import Sequence
from itertools import accumulate

from trainconform.audit.checkpoints.saves import Save
from trainconform.faults.history import History, Kind, Operation


def completions(history: History, saves: Sequence[Save]) -> list[int]:
    """For each save, the index of its last operation, counting the syncs that overlap a later save."""
    entries = [*history.start.values(), *(x for each in history.operations for x in each.changes.values())]
    files = {entry.node for entry in entries if entry and entry.kind == "file"}
    ends = (_completion(history, save, saves[at + 1 :], files) for at, save in enumerate(saves))
    return list(accumulate(ends, max))


def _completion(history: History, save: Save, later: Sequence[Save], files: set[int]) -> int:
    """A thread that worked on the save may sync it until that thread turns to a later one.

    Any other may sync a folder until the next save is over.
    """
    own = {each.version.node for each in save.files}
    begun = {file.version.first_op: file.version.node for each in later for file in each.files}
    limit = later[0].last if later else len(history.operations)
    newer: set[int] = set()
    working, moved_on, last = set[int](), set[int](), save.last
    for index in range(save.first, len(history.operations)):
        operation = history.operations[index]
        thread, nodes = operation.call.thread if operation.call else 0, _nodes_of(operation)
        if index in begun:
            newer.add(begun[index])
        if not newer.isdisjoint(nodes):
            moved_on.add(thread)
        elif not own.isdisjoint(nodes):
            working.add(thread)
        is_useful = operation.kind == Kind.SYNC and (operation.node in own or operation.node not in files)
        if is_useful and thread not in moved_on and (thread in working or index < limit):
            last = max(last, index)
    return last


def _nodes_of(operation: Operation) -> set[int | None]:
    return {operation.node, *(entry.node for entry in operation.changes.values() if entry)}
