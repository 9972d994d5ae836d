"""The contents of a folder at one moment, which can be compared or restored."""

import os
import shutil
import stat
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from trainconform.faults.content import Content, ContentStore


@dataclass(frozen=True)
class DirEntry:
    kind: Literal["file", "folder", "link"]
    content: Content = field(default_factory=Content)
    """For a symlink, its target."""
    node: int = field(default=0, compare=False)
    """Like an inode number: a rename keeps it, and hard links share it."""
    mode: int = field(default=0o755, compare=False)
    mtime_ns: int = field(default=0, compare=False)

    @property
    def size(self) -> int:
        return self.content.size

    @property
    def target(self) -> str:
        return os.fsdecode(self.content.read())


FolderState = dict[str, DirEntry]
"""The keys are paths relative to the folder."""

_IN_MEMORY = ContentStore()


def key_of(state: FolderState) -> Hashable:
    return frozenset(state.items())


def is_under(name: str, folder: str) -> bool:
    return folder in (".", name) or name.startswith(f"{folder}/")


def files_under(state: FolderState, folder: str | Path = ".") -> FolderState:
    return {
        name: entry for name, entry in state.items() if entry.kind == "file" and is_under(name, str(folder))
    }


def with_content(state: FolderState, name: str, content: Content) -> FolderState:
    """The state with new content in that file and its hard links."""
    node = state[name].node
    return {key: replace(each, content=content) if each.node == node else each for key, each in state.items()}


def resolve(state: FolderState, name: str, root: Path) -> tuple[str | None, list[str]]:
    """The name with symlinks resolved, or None if it leaves the folder; and the symlinks followed."""
    reached: list[str] = []
    links: list[str] = []
    pending = name.split("/")
    while pending and len(links) < 40:
        part = pending.pop(0)
        if part == "..":
            if not reached:
                return None, links
            reached.pop()
        elif part not in ("", "."):
            entry = state.get(here := "/".join([*reached, part]))
            if entry is None or entry.kind != "link":
                reached.append(part)
                continue
            links.append(here)
            if (target := entry.target).startswith("/"):
                if not is_under(target, str(root)):
                    return None, links
                reached, target = [], target.removeprefix(str(root))
            pending[:0] = target.split("/")
    return "/".join(reached) or ".", links


def listing(root: Path) -> dict[str, os.stat_result]:
    found = {}
    for folder, folders, files in os.walk(root):
        folders.sort()
        for path in (f"{folder}/{name}" for name in folders + sorted(files)):
            # Another process may have just deleted it.
            with suppress(FileNotFoundError):
                found[path[len(str(root)) + 1 :]] = os.lstat(path)
    return found


def read_entry(path: Path, status: os.stat_result, store: ContentStore) -> DirEntry | None:
    """None for a socket, a pipe or a device."""
    entry = DirEntry("folder", Content(), status.st_ino, stat.S_IMODE(status.st_mode), status.st_mtime_ns)
    if stat.S_ISLNK(status.st_mode):
        return replace(entry, kind="link", content=Content().written(0, os.readlink(bytes(path))))  # noqa: PTH115
    if stat.S_ISREG(status.st_mode):
        return replace(entry, kind="file", content=store.read_file(path))
    return entry if stat.S_ISDIR(status.st_mode) else None


def take(root: Path, store: ContentStore = _IN_MEMORY) -> FolderState:
    state = {}
    for name, status in listing(root).items():
        with suppress(FileNotFoundError):
            if entry := read_entry(root / name, status, store):
                state[name] = entry
    return state


def restore(state: FolderState, root: Path) -> None:
    """Make the folder match the state exactly, including hard links and mtimes."""
    remove(root)
    write_into(state, root)


def write_into(state: FolderState, root: Path) -> None:
    """Add the state's entries to whatever else the folder holds."""
    root.mkdir(parents=True, exist_ok=True)
    written: dict[int, Path] = {}
    for name in sorted(state):
        entry, path = state[name], root / name
        if entry.kind == "folder":
            path.mkdir(entry.mode | stat.S_IRWXU, exist_ok=True)
        elif entry.kind == "link":
            path.symlink_to(entry.target)
        elif entry.node in written:
            path.hardlink_to(written[entry.node])
        else:
            with path.open("xb") as file:
                file.writelines(entry.content.chunks())
            path.chmod(entry.mode | stat.S_IWUSR)
            written[entry.node] = path
    for name, entry in state.items():
        os.utime(root / name, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def remove(root: Path) -> None:
    """Like `rm -rf`, but it also works on read-only folders."""
    if root.is_symlink():
        root.unlink()
    elif root.exists():
        root.chmod(stat.S_IRWXU)
        for folder, folders, _ in os.walk(root):
            for path in (Path(folder, name) for name in folders):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
        shutil.rmtree(root)
