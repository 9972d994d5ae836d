"""Works out which save each checkpoint in a folder holds. Names are no guide: they may hold times."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from trainconform.audit.checkpoints.layout import Layout, SavedFile, is_text
from trainconform.audit.checkpoints.results import is_tensor
from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.values.formats.buffers import buffer_of, digest_of
from trainconform.audit.values.reading import read_values
from trainconform.faults.content import Content
from trainconform.faults.history import History

_Families = dict[str, list[SavedFile]]


@dataclass(frozen=True)
class KeptFile:
    name: str
    family: str
    holds: SavedFile | None
    """The uninterrupted run's file with the same weights, if there is one."""


class CheckpointIndex:
    def __init__(self, layout: Layout, saves: list[Save], histories: Sequence[History]) -> None:
        """`histories` are the uninterrupted runs that restarts begin from. `saves` are those of the first."""
        self._layout, self._saves = layout, saves
        self._versions = self.files_in(histories[0])
        self._tensors = cache(_tensors_in)
        self.holds_weights = cache(self._holds_weights)
        self._by_content: dict[Content, SavedFile] = {}
        for history in histories:
            theirs = self.files_in(history)
            for family in sorted(self._versions, key=lambda each: each != layout.main):
                for ours, other in zip(self._versions[family], theirs[family], strict=False):
                    self._by_content.setdefault(other.version.content, ours)

    def files_in(self, history: History) -> _Families:
        families: _Families = defaultdict(list)
        for each in self._layout.saved_files(history):
            if each.size and not each.version.is_link:
                families[each.family].append(each)
        return families

    def holder_of(self, content: Content) -> SavedFile | None:
        return self._by_content.get(content)

    def saves_before(self, file: SavedFile) -> int:
        """How many saves the uninterrupted run had made when it finished the file."""
        return self._saves_by(file.finished)

    def _saves_by(self, operation: int) -> int:
        return bisect_right(self._saves, operation, key=lambda save: save.main.finished)

    def save_with(self, file: SavedFile | None) -> int:
        """The number of the save that the file is part of, or 0."""
        return next((x.number for x in self._saves if file and x.first <= file.finished <= x.last), 0)

    def describe(self, file: SavedFile | None) -> str:
        if file is None:
            return "weights that an uninterrupted run never saves"
        if number := self.save_with(file):
            return f"save {number}"
        number = self.saves_before(file)
        if number == len(self._saves):
            return "the weights written after the last save"
        return f"the weights written {f'after save {number} and ' if number else ''}before save {number + 1}"

    def _holds_weights(self, family: str) -> bool:
        """Unlike a plot, a table of predictions or a cache of the data."""
        if family == self._layout.main or not (files := self._versions.get(family)):
            return family == self._layout.main
        last, main = files[-1], self._saves[-1].main
        spans_saves = self.saves_before(last) > self._saves_by(last.version.first_op) + 1
        if spans_saves or min(each.size for each in files) <= 0.8 * max(each.size for each in files):
            return False  # it grows, like a log
        if self._saved_shapes:
            shapes = self._tensors(last.version.content).values()
            return max(shapes, key=math.prod, default=None) in self._saved_shapes
        # The format shows no tensors.
        is_alike = is_text(last.version.content.read(4096)) == is_text(main.version.content.read(4096))
        is_once_at_startup = len(files) == 1 and not self.saves_before(last)
        return is_alike and not is_once_at_startup and 0.25 < last.size / main.size < 1.25

    @cached_property
    def _saved_shapes(self) -> set[tuple[int, ...]]:
        files = self._saves[-1].needed(self._layout)
        return {shape for each in files for shape in self._tensors(each.version.content).values()}

    def _by_tensors(self, family: str, content: Content) -> SavedFile | None:
        """A tensor that several versions share, such as a frozen layer, tells nothing."""
        ours = self._tensors(content).keys()
        for each in dict.fromkeys([family, self._layout.main]) if ours else ():
            owners = defaultdict(set)
            for file in self._versions[each]:
                for digest in ours & self._tensors(file.version.content).keys():
                    owners[digest].add(self._by_content[file.version.content])
            if votes := [next(iter(files)) for files in owners.values() if len(files) == 1]:
                return max(votes, key=votes.count)
        return None

    def has_telling_tensors(self, family: str) -> bool:
        """Whether the tensors alone tell the family's versions apart."""
        files = self._versions[family]
        distinct = {frozenset(self._tensors(each.version.content)) for each in files}
        return len(distinct) == len(files) and all(distinct)

    def _by_position(self, file: SavedFile, written: _Families) -> SavedFile | None:
        """Count from the end, since a restart may begin by saving again what it has loaded."""
        ours, theirs, mains = self._versions[file.family], written[file.family], written[self._layout.main]
        if len(ours) >= len(self._saves):
            from_end = len(theirs) - theirs.index(file)
            return ours[-from_end] if from_end <= len(ours) and len(theirs) >= len(mains) else None
        later = sum(each.finished > file.finished for each in mains)
        same = [each for each in ours if self.saves_before(each) == len(self._saves) - later]
        return same[-1] if same else None

    def identify(self, file: SavedFile, written: _Families, is_bitwise: bool) -> SavedFile | None:
        """`file` is one of a restart's `written`. If that `is_bitwise` exact, its weights must match."""
        content = file.version.content
        found = self._by_content.get(content) or self._by_tensors(file.family, content)
        if found or (is_bitwise and self.has_telling_tensors(file.family)):
            return found
        # A backup is made later than the save that it holds.
        first = next((each for each in written[self._layout.main] if each.version.content == content), file)
        found = self._by_position(first, written)
        return found and self._by_content[found.version.content]

    def left_by(self, history: History, is_bitwise: bool) -> list[KeptFile]:
        """The files with weights at the end of a run."""
        written, kept = self.files_in(history), []
        latest = {each.version.node: each for files in written.values() for each in files}
        for name, entry in sorted(history.end.items()):
            family, file = self._layout.names.family(name), latest.get(entry.node)
            source = file or (self._by_content.get(entry.content) if entry.kind == "file" else None)
            # A checkpoint that was renamed, as to a backup, is still one. A draft that remains is not.
            if (
                source
                and entry.size
                and family in self._layout.permanent
                and self.holds_weights(source.family)
            ):
                holds = self.identify(file, written, is_bitwise) if file else source
                kept.append(KeptFile(name, family, holds))
        return kept


def _tensors_in(content: Content) -> dict[bytes, tuple[int, ...]]:
    """The shape of each floating-point tensor, by its digest."""
    return {
        digest_of(value): value.shape
        for value in read_values(buffer_of(content)).values()
        if is_tensor(value)
    }
