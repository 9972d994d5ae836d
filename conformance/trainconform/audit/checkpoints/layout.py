"""Learns how a command names its files, and which of them is the checkpoint."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from trainconform.audit.checkpoints.names import NamePatterns
from trainconform.audit.checkpoints.rewrites import rewrites_in
from trainconform.audit.runs import CommandRun
from trainconform.faults.history import History, Kind
from trainconform.faults.state import resolve
from trainconform.faults.versions import Version, versions_of


@dataclass(frozen=True, eq=False)
class SavedFile:
    """One version of a file, with the name under which a restart finds it."""

    version: Version
    name: str
    family: str
    finished: int
    """The index of the operation after which it is complete and has that name."""

    @property
    def size(self) -> int:
        return self.version.content.size


@dataclass(frozen=True)
class Layout:
    names: NamePatterns
    permanent: frozenset[str]
    """The families that exist at the end of a run. The others are temporary."""
    read: frozenset[str]
    """The families that a restart reads."""
    replaced: frozenset[str]
    """The patterns for which a run creates more than one file."""
    logs: frozenset[str] = frozenset()
    """The families of text files that grow."""
    indexes: frozenset[str] = frozenset()
    """The families that a restart reads, and that grow by one write in each save."""
    main: str = ""
    """The family of the main checkpoint file, which has one version per save."""

    def saved_files(self, history: History) -> list[SavedFile]:
        """Every version of every file that the run wrote, except logs."""
        rewrites = rewrites_in(history, lambda name: self.names.pattern(name) in self.replaced)
        rewrites |= {at for family in self.indexes for at in _appends(history, self.names, family)[1:]}
        found = []
        for version in versions_of(history, rewrites):
            families = [self.names.family(name) for _, name in version.names]
            # Prefer a name that a restart reads, then one that is permanent, then the last.
            preferred = (self.read, self.permanent)
            at = next((at for wanted in preferred for at, each in enumerate(families) if each in wanted), -1)
            since, name = version.names[at]
            if families[at] not in self.logs:
                found.append(SavedFile(version, name, families[at], max([since, *version.writes])))
        return found

    def main_files(self, history: History) -> list[SavedFile]:
        return [each for each in self.saved_files(history) if each.family == self.main]

    def is_read(self, name: str) -> bool:
        return self.names.family(name) in self.read


def learn_layout(
    recorded: CommandRun, other: CommandRun, read: Collection[str] = (), drafts: Collection[str] = ()
) -> Layout | None:
    """Learn from two uninterrupted runs and the files that a restart read. None if nothing is saved twice.

    `drafts` are temporary names, even if the history ends while such a file is there.
    """
    history = recorded.history
    versions = versions_of(history)
    given = [
        [name for each in run for _, name in each.names] for run in (versions, versions_of(other.history))
    ]
    names = NamePatterns.shared_by(*given)
    writers = defaultdict(set)
    for version in versions:
        for _, name in version.names:
            writers[names.pattern(name)].add(history.operations[version.first_op].rank)
    # Files that several ranks write are parts of a save, even if a restart reads only one of them.
    names = names.with_parts(given[0], [name for name in read if len(writers[names.pattern(name)]) < 2])
    for naming in (names, replace(names, parts={}, by_suffix=True)):
        layout = _without_main(history, naming, versions, read, drafts)
        families = defaultdict(list)
        for each in layout.saved_files(history):
            is_once_only = naming.by_suffix and (each.name in recorded.results or not each.size)
            # Recreating a link saves no new data.
            if not is_once_only and not each.version.is_link:
                families[each.family].append(each)
        repeated = {family: files for family, files in families.items() if len(files) > 1}
        if naming.by_suffix:
            repeated = {family: files for family, files in repeated.items() if _are_alike(files)}
        if repeated:
            return _with_indexes(history, replace(layout, main=_main_family(layout, repeated)))
    return _of_a_single_save(history, _without_main(history, names, versions, read, drafts))


def _without_main(
    history: History,
    names: NamePatterns,
    versions: list[Version],
    read: Collection[str],
    drafts: Collection[str],
) -> Layout:
    created = Counter(names.pattern(each.names[0][1]) for each in versions)
    layout = Layout(
        names,
        frozenset(map(names.family, history.end)).difference(map(names.family, drafts)),
        frozenset(map(names.family, read)),
        frozenset(pattern for pattern, count in created.items() if count > 1),
    )
    logs = {each.family for each in layout.saved_files(history) if _is_log(each.version, history)}
    return replace(layout, logs=frozenset(logs))


def _with_indexes(history: History, layout: Layout) -> Layout:
    """A file that gains a line per save and that a restart reads is part of the checkpoint, not a log."""
    count = len(layout.main_files(history))
    versions = Counter(each.family for each in replace(layout, logs=frozenset()).saved_files(history))
    reopened = {family for family in layout.logs & layout.read if versions[family] == count}
    kept_open = {
        family
        for family in layout.read
        if versions[family] == 1 and len(_appends(history, layout.names, family)) == count
    }
    return replace(layout, logs=layout.logs - reopened, indexes=frozenset(kept_open))


def _appends(history: History, names: NamePatterns, family: str) -> list[int]:
    return [
        at
        for at, each in enumerate(history.operations)
        if each.kind == Kind.WRITE and each.changes and names.family(each.name) == family
    ]


def _of_a_single_save(history: History, layout: Layout) -> Layout | None:
    """If a link is recreated repeatedly, its target is the checkpoint, even if that was saved only once."""
    links = Counter(
        name
        for operation in history.operations
        for name, entry in operation.changes.items()
        if entry and name == operation.name and not operation.node and entry.kind != "folder"
    )
    end = history.end
    for link in (name for name, count in links.items() if count > 1 and name in end):
        target = resolve(end, link, history.root)[0] or "/"
        files = [
            each
            for each in layout.saved_files(history)
            if not each.version.is_link
            and any(f"{name}/".startswith(f"{target}/") for _, name in each.version.names)
        ]
        if files:
            return replace(layout, main=max(files, key=lambda each: each.size).family)
    return None


def _main_family(layout: Layout, repeated: dict[str, list[SavedFile]]) -> str:
    # The files of one checkpoint are saved equally often. A chunk store's data files need not be.
    companions = Counter(len(files) for family, files in repeated.items() if family in layout.read)

    def rank(family: str) -> tuple[int, ...]:
        files = repeated[family]
        is_read, last = family in layout.read, files[-1].version
        is_whole = not 0 < last.base.size < last.content.size
        total = sum(each.size for each in files)
        return is_read, is_whole, is_read * companions[len(files)], family in layout.permanent, total

    return max(repeated, key=rank)


def _are_alike(files: list[SavedFile]) -> bool:
    return min(each.size for each in files) > 0.8 * max(each.size for each in files)


def _is_log(version: Version, history: History) -> bool:
    span = history.operations[version.first_op].span
    return bool(span and 0 < version.base.size <= span[0] and is_text(version.content.read(4096)))


def is_text(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="replace").count("\ufffd") <= 1
