"""Finds the saves among a plain run's file operations. Timing plays no part, so load changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from trainconform.audit.names import Names
from trainconform.audit.runs import TEMPORARY, Kind, Run
from trainconform.audit.states import files_under
from trainconform.audit.versions import Version, versions_of


@dataclass(frozen=True, eq=False)
class Written:
    """A version of a file, under the name that it rests at."""

    version: Version
    name: str
    family: str
    finished: int
    """The operation after which it is whole, and has that name."""
    size: int
    """0 unless the run was recorded."""


@dataclass(frozen=True)
class Save:
    number: int
    """From 1."""
    main: Written
    files: list[Written]
    first: int
    last: int


@dataclass(frozen=True)
class Layout:
    """How a command names what it writes."""

    names: Names
    lasting: frozenset[str]
    """The families that a run leaves behind. The others are temporary."""
    main: str = ""
    """The family that has one version in each save."""

    def written(self, run: Run) -> list[Written]:
        found = []
        for version in versions_of(run.operations):
            resting = (each for each in version.names if self.names.family(each[1]) in self.lasting)
            since, name = next(resting, version.names[-1])
            finished = max([since, *version.writes])
            held = files_under(run.state_after(finished), version.name_at(finished))
            size = sum(entry.size for entry in held.values())
            if not name.startswith(TEMPORARY):
                found.append(Written(version, name, self.names.family(name), finished, size))
        return found

    def count_saves(self, run: Run) -> int:
        return sum(each.family == self.main for each in self.written(run))


def learn_layout(recorded: Run, other: Run, read: Collection[str] = ()) -> Layout | None:
    """From two plain runs, and the files that a restart has read. None if nothing is saved twice."""
    histories = [
        [name for version in versions_of(run.operations) for _, name in version.names]
        for run in (recorded, other)
    ]
    names = Names.shared_by(*histories).with_parts(histories[0], read)
    for naming in (names, replace(names, parts={}, by_suffix=True)):
        layout = Layout(naming, frozenset(map(naming.family, recorded.end)))
        families = defaultdict(list)
        for each in layout.written(recorded):
            once_only = naming.by_suffix and (each.name in recorded.results or not each.size)
            if not once_only and not _is_log(each, recorded):
                families[each.family].append(each)
        repeated = {family: files for family, files in families.items() if len(files) > 1}
        if naming.by_suffix:
            repeated = {family: files for family, files in repeated.items() if _are_alike(files)}
        if repeated:
            return replace(layout, main=_main_family(layout, repeated, set(map(naming.family, read))))
    return None


def _main_family(layout: Layout, repeated: dict[str, list[Written]], read: set[str]) -> str:
    # Files that are saved together are saved equally often, and a store's data files need not be.
    companions = Counter(len(files) for family, files in repeated.items() if family in read)

    def rank(family: str) -> tuple[int, ...]:
        files = repeated[family]
        is_read, is_whole = family in read, not files[-1].version.appended
        total = sum(each.size for each in files)
        return is_read, is_whole, is_read * companions[len(files)], family in layout.lasting, total

    return max(repeated, key=rank)


def _are_alike(files: list[Written]) -> bool:
    return min(each.size for each in files) > 0.8 * max(each.size for each in files)


def _is_log(written: Written, run: Run) -> bool:
    entry = run.end.get(written.name)
    return bool(written.version.appended and entry and entry.kind == "file" and is_text(entry.read(4096)))


def is_text(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="replace").count("\ufffd") <= 1


def find_saves(run: Run, layout: Layout) -> list[Save]:
    families = defaultdict(list)
    for each in layout.written(run):
        if not _is_log(each, run):
            families[each.family].append(each)
    mains = families[layout.main]
    together = [files for files in families.values() if len(files) == len(mains)]
    saves: list[Save] = []
    for index, main in enumerate(mains):
        files = sorted((each[index] for each in together), key=lambda each: each.version.born)
        first, last = files[0].version.born, max(each.finished for each in files)
        if saves:
            first = _start_of_next(run, layout, saves[-1], first)
            saves[-1] = _with_tail(run, saves[-1], first)
        else:
            first = _with_folders(run, first, 0)
        saves.append(Save(index + 1, main, files, first, last))
    if saves:
        end = _start_of_next(run, layout, saves[-1], len(run.operations))
        saves[-1] = _with_tail(run, saves[-1], end, until_a_write=True)
    odd = [each for files in families.values() if len(files) != len(mains) for each in files]
    return [
        replace(save, files=save.files + [each for each in odd if _is_inside(each, save)]) for save in saves
    ]


def _is_inside(written: Written, save: Save) -> bool:
    return save.first <= written.version.born and written.finished <= save.last


def _start_of_next(run: Run, layout: Layout, previous: Save, first_birth: int) -> int:
    """What harms the previous save belongs to the next. What removes an older one may as well not."""
    kept = [each for each in previous.files if each.family in layout.lasting or each is previous.main]
    harms = [each.version.destroyed for each in kept]
    harms += [since for each in kept for since, _ in each.version.names]
    start = min([first_birth, *(at for at in harms if at is not None and at > previous.last)])
    return _with_folders(run, start, previous.last + 1)


def _with_folders(run: Run, start: int, earliest: int) -> int:
    while start > earliest and run.operations[start - 1].kind in (Kind.MKDIR, Kind.APPEND, Kind.UPDATE):
        start -= 1
    return start


def _with_tail(run: Run, save: Save, next_start: int, until_a_write: bool = False) -> Save:
    """Rotation and syncs follow a save's last file, with perhaps a log's line in between."""
    last, new = save.last, set()
    for index in range(save.last + 1, next_start):
        operation = run.operations[index]
        if operation.kind == Kind.CREATE:
            if until_a_write:
                break
            new.add(operation.name)
        is_tidying = operation.kind in (Kind.REMOVE, Kind.RENAME, Kind.SYNC) and not operation.error
        if is_tidying and not new & {operation.name, operation.source}:
            last = index
    return replace(save, last=last)
