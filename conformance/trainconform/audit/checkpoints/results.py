"""Which files are a run's result: those that `--result` names, or else those that hold its weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

import numpy as np

from trainconform.arrays import is_inexact
from trainconform.audit.checkpoints.layout import Layout, SavedFile, is_text
from trainconform.audit.checkpoints.names import NamePatterns
from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.values.formats.buffers import buffer_of
from trainconform.audit.values.formats.tree import RawBytes
from trainconform.audit.values.mismatches import unboxed
from trainconform.audit.values.reading import read_values
from trainconform.faults.content import Content
from trainconform.faults.history import History
from trainconform.faults.state import FolderState, files_under, resolve

Shape = tuple[int, ...]
_MAX_STEP = 10**8
_LEAST_PACKED_BYTES = 64
"""Weights may be stored as a string of bytes, or as integers."""


@dataclass(frozen=True)
class NamedResults:
    globs: Sequence[str]
    """Relative to the recorded folder."""

    def __call__(self, history: History) -> FolderState:
        end = history.end
        results: FolderState = {}
        for name in sorted(
            each for glob in self.globs for each in _glob(history, end, ".", PurePath(glob).parts)
        ):
            # A result may be a link to the last checkpoint.
            if source := resolve(end, name, history.root)[0]:
                files = files_under(end, source)
                results |= {name + inner.removeprefix(source): files[inner] for inner in sorted(files)}
        return results


def _glob(history: History, state: FolderState, folder: str, parts: Sequence[str]) -> Iterator[str]:
    """As `Path.glob`, in a state."""
    if not parts:
        yield folder
        return
    if parts[0] == "**":
        yield from _glob(history, state, folder, parts[1:])
    real = resolve(state, folder, history.root)[0]
    for name, entry in state.items():
        parent, _, base = name.rpartition("/")
        if (parent or ".") != real:
            continue
        if parts[0] == "**" and entry.kind == "folder":
            yield from _glob(history, state, str(PurePath(folder, base)), parts)
        elif parts[0] != "**" and fnmatchcase(base, parts[0]):
            yield from _glob(history, state, str(PurePath(folder, base)), parts[1:])


@dataclass(frozen=True)
class ChosenResults:
    """A checkpoint also holds paths, timings and running averages, which a correct restart may change."""

    names: NamePatterns
    families: dict[str, str]
    """Each with its name in the uninterrupted run. A restart may put it in a folder with another number."""
    shapes: frozenset[Shape]
    """Those of the tensors that every save has. A list of losses, which grows, is not among them."""
    is_checkpoint: bool

    def __call__(self, history: History) -> FolderState:
        changed = {name: at for at, each in enumerate(history.operations) for name in each.changes}
        files = files_under(history.end)
        oldest_first = sorted(files, key=lambda name: (changed.get(name, -1), files[name].mtime_ns, name))
        newest = {self.names.family(name): files[name] for name in oldest_first}
        return {name: newest[family] for family, name in self.families.items() if family in newest}

    def decides(self, value: Any) -> bool:
        """Whether training decides that value, so that it is to be compared."""
        if self.shapes:
            return is_tensor(value) and value.shape in self.shapes
        if isinstance(value, np.ndarray):
            return is_inexact(value) or value.nbytes >= _LEAST_PACKED_BYTES
        return isinstance(value, RawBytes | float)

    def __str__(self) -> str:
        what = "the tensors" if self.shapes else "the computed values"
        where = "the last checkpoint" if self.is_checkpoint else "what the run saves at its end"
        return f"{what} in {where}"


def choose_results(history: History, layout: Layout, saves: list[Save]) -> ChosenResults:
    """The weights that a run saves after its last checkpoint, or else that checkpoint."""
    end, last = history.end, saves[-1]
    shapes = {each: _shapes_in(each.version.content) for each in last.files if not each.version.is_link}
    earlier = {each.family: each for each in saves[-2:][0].files if not each.version.is_link}
    stable = frozenset(
        shape
        for each, found in shapes.items()
        if found and each.family in earlier
        for shape in found & _shapes_in(earlier[each.family].version.content)
    )

    def has_weights(file: SavedFile) -> bool:
        if stable:
            return bool(stable & (shapes[file] if file in shapes else _shapes_in(file.version.content)))
        is_data = is_text(last.main.version.content.read(4096)) == is_text(file.version.content.read(4096))
        return file is last.main or (
            is_data and _suffix(file) == _suffix(last.main) and 10 * file.size > last.main.size
        )

    def left(files: Sequence[SavedFile]) -> dict[str, str]:
        real = [each for each in files if each.name in end and not each.version.is_link]
        return {each.family: each.name for each in real if has_weights(each)}

    saved = {each.family for save in saves for each in save.files}
    later = [
        each
        for each in layout.saved_files(history)
        if each.version.first_op > last.main.finished and each.family not in saved
    ]
    finals = left(later)
    return ChosenResults(layout.names, finals or left(last.files), stable, not finals)


def ends_at_another_step(layout: Layout, history: History, results: FolderState) -> bool:
    """Whether a counter in another run's last checkpoint differs from that in this history's."""
    ours = layout.main_files(history)[-2:]
    if len(ours) < 2 or ours[-1].name not in results:
        return False
    before, last = (_counters_in(each.version.content) for each in ours)
    others = _counters_in(results[ours[-1].name].content)
    return any(before.get(name, count) < count != others.get(name, count) for name, count in last.items())


def _counters_in(content: Content) -> dict[str, int]:
    values = {name: unboxed(value) for name, value in read_values(buffer_of(content)).items()}
    return {name: value for name, value in values.items() if type(value) is int and value < _MAX_STEP}


def holds_tensors(content: Content) -> bool:
    return bool(_shapes_in(content))


def _shapes_in(content: Content) -> set[Shape]:
    return {value.shape for value in read_values(buffer_of(content)).values() if is_tensor(value)}


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size > 1 and is_inexact(value)


def _suffix(file: SavedFile) -> str:
    return PurePath(file.name).suffix
