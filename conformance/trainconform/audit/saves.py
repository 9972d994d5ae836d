"""Finds the saves among a recorded run's file operations. Timing plays no part, so load changes nothing."""

from collections import defaultdict
from dataclasses import dataclass, replace

from trainconform.audit.layout import Layout, Written
from trainconform.faults.history import TEMPORARY, History, Kind, Operation

_LONGEST_POINTER = 256
_TIDYING = (Kind.REMOVE, Kind.RENAME, Kind.EXCHANGE, Kind.LINK, Kind.SYNC)


@dataclass(frozen=True)
class Save:
    number: int
    """From 1."""
    main: Written
    files: list[Written]
    first: int
    last: int

    def needed(self, layout: Layout) -> list[Written]:
        """The files and links that a restart reads, largest first."""
        needed = [each for each in self.files if each.family in layout.read or each is self.main]
        return sorted(needed, key=lambda each: (-each.size, -each.finished))


def find_saves(history: History, layout: Layout) -> list[Save]:
    families = defaultdict(list)
    for each in layout.written(history):
        families[each.family].append(each)
    mains = families[layout.main]
    together = [files for files in families.values() if len(files) == len(mains) > 1] or [mains]
    odd = [files for files in families.values() if not any(files is each for each in together)]
    # A restart needs these too. They go with the save before them, unless they come ahead of each.
    read = [files for files in odd if files[0].family in layout.read]
    heads = [each for files in read if _comes_ahead(files, mains) for each in files]
    tails = [each for files in read if not _comes_ahead(files, mains) for each in files]
    saves: list[Save] = []
    for index, main in enumerate(mains):
        files = sorted((each[index] for each in together), key=lambda each: each.version.born)
        earliest = saves[-1].last + 1 if saves else 0
        first = min(
            each.version.born for each in files + heads if each in files or each.version.born >= earliest
        )
        if saves:
            first = _first_harm(history, layout, saves[-1], first)
        first = _with_preparations(history, layout, first, earliest, files)
        if saves:
            saves[-1] = _with_tail(history, saves[-1], first, tails)
        saves.append(Save(index + 1, main, files, first, max(each.finished for each in files)))
    if saves:
        end = _first_harm(history, layout, saves[-1], len(history.operations))
        saves[-1] = _with_tail(history, saves[-1], end, tails, is_last=True)
    return [
        replace(save, files=save.files + [each for files in odd for each in files if _is_inside(each, save)])
        for save in saves
    ]


def _comes_ahead(files: list[Written], mains: list[Written]) -> bool:
    """A link or a pointer comes after what it names, even if the run also makes one as it starts."""
    return bool(mains) and files[0].version.born < mains[0].version.born and files[-1].size > _LONGEST_POINTER


def _is_inside(written: Written, save: Save) -> bool:
    return save.first <= written.version.born and written.finished <= save.last


def _first_harm(history: History, layout: Layout, previous: Save, limit: int) -> int:
    """What harms the previous save belongs to the next. What removes an older one may as well not."""
    kept = [each for each in previous.files if each.family in layout.lasting or each is previous.main]
    nodes = {each.name: each.version.node for each in kept if not each.version.is_link}
    for index in range(previous.last + 1, limit):
        if any(nodes.get(name) == entry.node for name, entry in history.operations[index].replaced.items()):
            return index
    return limit


def _with_preparations(
    history: History, layout: Layout, start: int, earliest: int, files: list[Written]
) -> int:
    """Folders, opens, a journal, and drafts that have no name or are in the temporary folder."""
    nodes = {each.version.node for each in files}
    temporary = {
        entry.node
        for name, entry in history.state_after(start - 1).items()
        if entry.kind == "file" and layout.names.family(name) not in layout.lasting | {layout.main}
    }

    def prepares(operation: Operation) -> bool:
        is_draft = operation.node in temporary or (operation.node in nodes and not operation.changes)
        is_opening = operation.kind in (Kind.MKDIR, Kind.APPEND, Kind.UPDATE)
        return is_opening or is_draft or bool(operation.error) or operation.name.startswith(TEMPORARY)

    for index in range(start - 1, earliest - 1, -1):
        if history.operations[index].kind != Kind.SYNC:
            if not prepares(history.operations[index]):
                break
            start = index
    return start


def _with_tail(
    history: History, save: Save, next_start: int, tails: list[Written], is_last: bool = False
) -> Save:
    """Rotation and syncs follow a save's last file, with perhaps a log's line in between."""
    last = max([save.last, *(each.finished for each in tails if each.finished < next_start)])
    new = set()
    for index in range(last + 1, next_start):
        operation = history.operations[index]
        if operation.kind == Kind.CREATE:
            if is_last:
                break
            new.add(operation.name)
        if (
            operation.kind in _TIDYING
            and not operation.error
            and not new & {operation.name, operation.source}
        ):
            last = index
    return replace(save, last=last)
