"""Finds the saves among a recorded run's file operations. It uses no timing, so load cannot affect it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from trainconform.audit.checkpoints.layout import Layout, SavedFile
from trainconform.faults.history import TEMPORARY, History, Kind, Operation

MAX_POINTER_BYTES = 256
_CLEANUP = (Kind.REMOVE, Kind.RENAME, Kind.EXCHANGE, Kind.LINK, Kind.SYNC)


@dataclass(frozen=True)
class Save:
    number: int
    """Counted from 1."""
    main: SavedFile
    files: list[SavedFile]
    first: int
    last: int
    """`first` and `last` are indices of operations, both inclusive."""

    def needed(self, layout: Layout) -> list[SavedFile]:
        """The files and links that a restart reads, largest first."""
        needed = [each for each in self.files if each.family in layout.read or each is self.main]
        return sorted(needed, key=lambda each: (-each.size, -each.finished))

    def patterns(self, layout: Layout) -> frozenset[str]:
        """The patterns of all names that its files have had, including temporary ones."""
        return frozenset(layout.names.pattern(name) for each in self.files for _, name in each.version.names)

    def operations_in(self, history: History) -> list[Operation]:
        return history.operations[self.first : self.last + 1]


def find_saves(history: History, layout: Layout) -> list[Save]:
    families = defaultdict(list)
    for each in layout.saved_files(history):
        families[each.family].append(each)
    mains = families[layout.main]
    together = [files for files in families.values() if len(files) == len(mains) > 1] or [mains]
    irregular = [
        files for files in families.values() if not len(files) == len(mains) > 1 and files is not mains
    ]
    # A restart needs these too. Each belongs to the previous save, unless its family precedes every save.
    read = [files for files in irregular if files[0].family in layout.read]
    heads = [each for files in read if _comes_ahead(files, mains) for each in files]
    tails = [each for files in read if not _comes_ahead(files, mains) for each in files]
    saves: list[Save] = []
    for index, main in enumerate(mains):
        files = sorted((each[index] for each in together), key=lambda each: each.version.first_op)
        earliest = saves[-1].last + 1 if saves else 0
        ahead = [each for each in heads if each.version.first_op >= earliest]
        first = min(each.version.first_op for each in files + ahead)
        if saves:
            first = _first_overwrite(history, layout, saves[-1], first)
        first = _with_preparations(history, layout, first, earliest, files)
        if saves:
            saves[-1] = _with_cleanup(history, saves[-1], first, tails)
        saves.append(Save(index + 1, main, files, first, max(each.finished for each in files)))
    if saves:
        end = _first_overwrite(history, layout, saves[-1], len(history.operations))
        saves[-1] = _with_cleanup(history, saves[-1], end, tails, is_last=True)
    others = [each for files in irregular for each in files]
    for save in saves:
        save.files.extend(x for x in others if save.first <= x.version.first_op and x.finished <= save.last)
    return saves


def _comes_ahead(files: list[SavedFile], mains: list[SavedFile]) -> bool:
    """A link or a small pointer file comes after its target, even if the run also writes one at startup."""
    return (
        bool(mains)
        and files[0].version.first_op < mains[0].version.first_op
        and files[-1].size > MAX_POINTER_BYTES
    )


def _first_overwrite(history: History, layout: Layout, previous: Save, limit: int) -> int:
    """The first operation that deletes or overwrites the previous save. It belongs to the next save."""
    kept = [each for each in previous.files if each.family in layout.permanent or each is previous.main]
    nodes = {each.name: each.version.node for each in kept if not each.version.is_link}
    for index in range(previous.last + 1, limit):
        if any(nodes.get(name) == entry.node for name, entry in history.operations[index].replaced.items()):
            return index
    return limit


def _with_preparations(
    history: History, layout: Layout, start: int, earliest: int, files: list[SavedFile]
) -> int:
    """Move the save's start back over its mkdirs, opens, journal and temporary files."""
    nodes = {each.version.node for each in files}
    temporary = {
        entry.node
        for name, entry in history.state_after(start - 1).items()
        if entry.kind == "file" and layout.names.family(name) not in layout.permanent | {layout.main}
    }

    def prepares(operation: Operation) -> bool:
        is_temporary = operation.node in temporary or (operation.node in nodes and not operation.changes)
        is_opening = operation.kind in (Kind.MKDIR, Kind.APPEND, Kind.UPDATE, Kind.UPLOAD)
        return is_opening or is_temporary or bool(operation.error) or operation.name.startswith(TEMPORARY)

    for index in range(start - 1, earliest - 1, -1):
        if history.operations[index].kind != Kind.SYNC:
            if not prepares(history.operations[index]):
                break
            start = index
    return start


def _with_cleanup(
    history: History, save: Save, next_start: int, tails: list[SavedFile], is_last: bool = False
) -> Save:
    """Extend the save over the rotation and syncs that follow it. A log line may come in between."""
    last = max([save.last, *(each.finished for each in tails if each.finished < next_start)])
    new = set()
    for index in range(last + 1, next_start):
        operation = history.operations[index]
        if operation.kind == Kind.CREATE:
            if is_last:
                break
            new.add(operation.name)
        if operation.kind in _CLEANUP and not (operation.error or new & {operation.name, operation.source}):
            last = index
    return replace(save, last=last)
