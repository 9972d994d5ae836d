"""A cheap private copy of the user's folder.

Small files are copied. Large files and crowded folders are symlinks to the originals, and each such link is
replaced by a copy just before the command changes anything through it.
"""

import os
import shutil
import stat
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath

from trainconform.audit.runs import SCRATCH_PREFIX, InputsUsed, View
from trainconform.faults import state
from trainconform.faults.content import ContentStore
from trainconform.faults.state import FolderState, is_under

_MAX_FILE_BYTES = 256 << 10
_MAX_COPIED_BYTES = 16 << 20
_MAX_ENTRIES = 3000
_CROWDED = 200
_PARENTS = 3
"""This many parent folders are mirrored with links, so that `../data` can be read."""


class FolderCopy:
    def __init__(self, original: Path, base: Path, command: Sequence[str]) -> None:
        self.original, self._base = original, base
        self._top = (
            original.parents[min(_PARENTS, len(original.parents)) - 1] if original.parents else original
        )
        self.root = base / original.relative_to(self._top)
        self.inputs: set[str] = set()
        """The files and links that stand for the user's. They are not part of any state."""
        self._links: set[str] = set()
        """Those of them that lead to the original."""
        self._scripts = [os.path.relpath(word) for word in command if os.path.isfile(word)]  # noqa: PTH113
        self._view: View | None = None
        self._fresh_start: FolderState = {}
        self._used = InputsUsed()
        self._bytes_left = 0

    def reset(self, view: View, start: FolderState, store: ContentStore) -> FolderState:
        """Put that state in place beside the inputs, or if it is empty, that of a first run. Return it."""
        if view != self._view or self._used.changed or self._used.opened:
            self._build(view, store)
        self._used = InputsUsed()
        for name, status in reversed(state.listing(self.root).items()):
            if stat.S_ISDIR(status.st_mode):
                (self.root / name).chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
                with suppress(OSError):  # it holds inputs
                    (self.root / name).rmdir()
            elif name not in self.inputs:
                (self.root / name).parent.chmod(0o755)
                (self.root / name).unlink()
        self.root.chmod(0o755)
        start = start or self._fresh_start
        for name in self.inputs & start.keys():
            (self.root / name).unlink()
            self._view = None
        state.write_into(start, self.root)
        return start

    def used(self) -> InputsUsed:
        return replace(self._used, present=frozenset(self.inputs))

    def note_read(self, name: str) -> None:
        """A file in a linked folder counts as that folder."""
        spellings = (name, *map(str, PurePath(name).parents))
        if found := next((each for each in spellings if each in self.inputs), None):
            self._used.read[found] = None

    def open_folder(self, name: str) -> None:
        """If it is a link to one of the user's folders, replace it by a folder of copies and links."""
        if name in self._links and (self.original / name).is_dir():
            self._unlink(name)
            (self.root / name).mkdir()
            self._fill(name, self._view or View())
            self._used.opened.add(name)

    def before_change(self, name: str, follow: bool, keep_content: bool) -> None:
        """Make sure that a change to that name, in a real folder of the copy, cannot reach the original."""
        path = self.root / name
        if name in self._links and follow and path.is_file():
            self._links.discard(name)
            path.unlink()
            if keep_content:
                shutil.copy2(self.original / name, path)
            else:
                path.touch()
        if name in self.inputs:
            self._used.changed.add(name)
            self._used.updated += [name] if keep_content else []
        elif not path.is_symlink() and path.is_dir():
            self._used.changed.update(each for each in self.inputs if is_under(each, name))

    def in_original(self, path: str) -> str:
        """The user's own path for one in the copy or in its mirrored parents."""
        return str(self._top / os.path.relpath(path, self._base)) if is_under(path, str(self._base)) else path

    def _unlink(self, name: str) -> None:
        (self.root / name).unlink()
        self._links.discard(name)
        self.inputs.discard(name)

    def _build(self, view: View, store: ContentStore) -> None:
        state.remove(self._base)
        self.root.mkdir(parents=True)
        self._link_parents()
        self.inputs.clear()
        self._links.clear()
        self._view, self._bytes_left = view, _MAX_COPIED_BYTES
        needed = {str(each) for name in [*self._scripts, *view.tracked] for each in PurePath(name).parents}
        pending, count = deque(["."]), 0
        while pending:
            for name in self._fill(pending.popleft(), view):
                count += 1
                has_room = count + len(self.inputs) < _MAX_ENTRIES
                is_needed = name in view.opened or (name in needed and not _is_tool(self.original / name))
                if is_needed or (has_room and _is_worth_copying(self.original / name)):
                    self._unlink(name)
                    (self.root / name).mkdir()
                    pending.append(name)
        for name in view.tracked & self.inputs:
            self.before_change(name, follow=name in self._links, keep_content=True)
            self.inputs.discard(name)
        listed = {
            name: status for name, status in state.listing(self.root).items() if name not in self.inputs
        }
        entries = {name: state.read_entry(self.root / name, status, store) for name, status in listed.items()}
        self._fresh_start = {name: entry for name, entry in entries.items() if entry}

    def _link_parents(self) -> None:
        for child in islice(
            [self.original, *self.original.parents], len(self.root.relative_to(self._base).parts)
        ):
            with suppress(OSError), os.scandir(child.parent) as entries:
                for entry in islice(entries, _MAX_ENTRIES):
                    if entry.name != child.name:
                        (self._base / Path(entry.path).relative_to(self._top)).symlink_to(entry.path)

    def _fill(self, folder: str, view: View) -> list[str]:
        """Copy or link each entry of the folder. Return those that are folders, which are linked so far."""
        folders = []
        for entry in sorted(os.scandir(self.original / folder), key=lambda entry: entry.name):
            name = str(PurePath(folder, entry.name))
            if name in view.hidden or entry.name.startswith(SCRATCH_PREFIX):
                continue
            path = self.root / name
            if entry.is_symlink():
                path.symlink_to(self._relinked(entry.path))
            elif not self._copy_if_small(entry, path):
                path.symlink_to(entry.path)
                self._links.add(name)
                folders += [name] if entry.is_dir() else []
            self.inputs.add(name)
        return folders

    def _relinked(self, link: str) -> str:
        """The user's own link leads where it did, but into the copy if that is inside the folder."""
        target = os.path.realpath(link)
        if not is_under(target, str(self.original)):
            return target
        return os.path.relpath(target, PurePath(link).parent)

    def _copy_if_small(self, entry: os.DirEntry[str], path: Path) -> bool:
        with suppress(OSError):
            size = entry.stat().st_size
            # Python finds a script's modules, and often its outputs, by the script's real path.
            is_small = size <= min(_MAX_FILE_BYTES, self._bytes_left) or entry.name.endswith(".py")
            if entry.is_file() and is_small:
                shutil.copy2(entry.path, path)
                self._bytes_left -= size
                return True
        return False


def _is_tool(folder: Path) -> bool:
    """A repository's history or a Python environment."""
    return folder.name == ".git" or any(
        os.path.lexists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta")
    )


def _is_worth_copying(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return len(list(islice(entries, _CROWDED + 1))) <= _CROWDED and not _is_tool(folder)
    except OSError:
        return False
