"""A folder's whole contents, in memory: to compare with another moment's, or to put back."""

import contextlib
import os
import shutil
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Entry:
    kind: Literal["file", "folder", "link"]
    data: bytes
    inode: int
    mtime_ns: int = field(compare=False)


Image = dict[Path, Entry]
"""By path relative to the folder. A folder comes before what is in it."""


def take(root: Path) -> Image:
    image: Image = {}
    for folder, folders, files in os.walk(root):
        folders.sort()
        for path in (Path(folder, name) for name in folders + sorted(files)):
            # Another thread may be at work.
            with contextlib.suppress(FileNotFoundError):
                if entry := _read(path):
                    image[path.relative_to(root)] = entry
    return image


def _read(path: Path) -> Entry | None:
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return Entry("link", os.fsencode(path.readlink()), status.st_ino, status.st_mtime_ns)
    if stat.S_ISDIR(status.st_mode):
        return Entry("folder", b"", status.st_ino, status.st_mtime_ns)
    if stat.S_ISREG(status.st_mode):
        return Entry("file", path.read_bytes(), status.st_ino, status.st_mtime_ns)
    return None


def restore(image: Image, root: Path) -> None:
    """Make the folder just what the image shows, file times included."""
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for name, entry in image.items():
        if entry.kind == "folder":
            (root / name).mkdir()
        elif entry.kind == "link":
            (root / name).symlink_to(os.fsdecode(entry.data))
        else:
            (root / name).write_bytes(entry.data)
    for name, entry in image.items():
        os.utime(root / name, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def files_under(image: Image, path: Path) -> dict[Path, bytes]:
    return {
        name: entry.data
        for name, entry in image.items()
        if entry.kind == "file" and name.is_relative_to(path)
    }


def describe_change(before: Image, after: Image) -> str:
    """The file operations that lead from one to the other, such as "renaming a to b"."""
    vanished = {entry: name for name, entry in before.items() if name not in after}
    moved: list[Path] = []
    phrases = []
    for name, entry in after.items():
        old = before.get(name)
        if old == entry:
            continue
        if entry in vanished:
            source = vanished.pop(entry)
            if not any(source.is_relative_to(folder) for folder in moved):
                phrases.append(f"renaming {source} to {name}")
            moved.append(source)
        elif old is None or old.inode != entry.inode:
            phrases.append(f"{'creating' if old is None else 'replacing'} {name}")
        else:
            phrases.append(
                f"writing {name} up to byte {len(entry.data)}" if entry.data else f"emptying {name}"
            )
    return " and ".join(phrases + [f"deleting {name}" for name in vanished.values()])
