"""A folder at one moment. Contents are kept on disk, once each, since checkpoints are large."""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal

import xxhash

_BLOCK_BYTES = 1 << 20
# File times are coarse, so a file that changed this recently may change again and keep its times.
_COARSE_TIME_NS = 20_000_000
_MOST_LOOKS = 20


@dataclass(frozen=True)
class Entry:
    kind: Literal["file", "folder", "link"]
    digest: str = ""
    """Of a file's bytes. For a link, its target."""
    size: int = 0
    blob: Path = field(default=Path(), compare=False)
    """Begins with the file's bytes. A growing file's stages share one."""
    mode: int = field(default=0, compare=False)
    mtime_ns: int = field(default=0, compare=False)
    inode: int = field(default=0, compare=False)

    def read(self, most: int | None = None) -> bytes:
        with self.blob.open("rb") as file:
            return file.read(self.size if most is None else min(most, self.size))

    def holding(self, data: bytes) -> "Entry":
        """This file with other bytes."""
        digest = xxhash.xxh3_128_hexdigest(data)
        blob = self.blob.with_name(f"altered-{digest}")
        if not blob.exists():
            blob.write_bytes(data)
        return replace(self, digest=digest, size=len(data), blob=blob)


State = dict[str, Entry]
"""By path from the folder. A folder comes before what is in it."""


def key_of(state: State) -> Hashable:
    return frozenset(state.items())


def files_under(state: State, name: str) -> State:
    return {
        each: entry
        for each, entry in state.items()
        if entry.kind == "file" and (each == name or each.startswith(f"{name}/"))
    }


class Store:
    def __init__(self, root: Path, blobs: Path) -> None:
        self._root = root
        self._blobs = blobs
        self._by_digest: dict[str, Path] = {}
        self._latest: dict[int, Entry] = {}
        self._settled: dict[tuple[int, ...], Entry] = {}
        blobs.mkdir()

    def take(self, wanted: Callable[[str, int], bool] = lambda name, size: True) -> State:
        """Another process may be at work, so it looks until nothing has changed meanwhile."""
        listing = self._listing()
        for _ in range(_MOST_LOOKS):
            state = {}
            for name, status in listing.items():
                with contextlib.suppress(FileNotFoundError):
                    if wanted(name, status.st_size) and (entry := self._entry(name, status)):
                        state[name] = entry
            earlier, listing = listing, self._listing()
            if [*map(_stamp, earlier.values()), *earlier] == [*map(_stamp, listing.values()), *listing]:
                break
        return state

    def restore(self, state: State) -> None:
        """Make the folder just what the state shows, file times included."""
        self._settled.clear()
        remove(self._root)
        write_out(state, self._root)

    def _listing(self) -> dict[str, os.stat_result]:
        listing = {}
        for folder, folders, files in os.walk(self._root):
            folders.sort()
            for path in (f"{folder}/{name}" for name in folders + sorted(files)):
                with contextlib.suppress(FileNotFoundError):
                    listing[path[len(str(self._root)) + 1 :]] = os.lstat(path)
        return listing

    def _entry(self, name: str, status: os.stat_result) -> Entry | None:
        if known := self._settled.get(_stamp(status)):
            return known
        is_settled = time.time_ns() - status.st_ctime_ns > _COARSE_TIME_NS
        entry = Entry(
            "folder", mode=stat.S_IMODE(status.st_mode), mtime_ns=status.st_mtime_ns, inode=status.st_ino
        )
        if stat.S_ISLNK(status.st_mode):
            return replace(entry, kind="link", digest=str((self._root / name).readlink()))
        if not stat.S_ISREG(status.st_mode):
            return entry if stat.S_ISDIR(status.st_mode) else None
        with (self._root / name).open("rb") as file:
            entry = self._latest[entry.inode] = self._kept(file, replace(entry, kind="file"))
        if is_settled:
            self._settled[_stamp(status)] = entry
        return entry

    def _kept(self, file: BinaryIO, entry: Entry) -> Entry:
        """Copies while it hashes, so that the two agree even if the file changes."""
        earlier, hasher = self._latest.get(entry.inode), xxhash.xxh3_128()
        draft = blob = self._blobs / "draft"
        if earlier and earlier.size and earlier.blob.stat().st_size == earlier.size:
            for block in _blocks(file, earlier.size):
                hasher.update(block)
            if hasher.hexdigest() == earlier.digest:
                blob = earlier.blob
        if blob == draft:
            hasher.reset()
            file.seek(0)
        with blob.open("wb" if blob == draft else "ab") as copy:
            while block := file.read(_BLOCK_BYTES):
                hasher.update(block)
                copy.write(block)
        digest = hasher.hexdigest()
        if digest not in self._by_digest:
            self._by_digest[digest] = blob.rename(self._blobs / digest) if blob == draft else blob
        return replace(entry, digest=digest, size=file.tell(), blob=self._by_digest[digest])


def write_out(state: State, root: Path) -> None:
    root.mkdir(parents=True)
    for name, entry in state.items():
        path = root / name
        if entry.kind == "folder":
            path.mkdir(entry.mode | stat.S_IRWXU)
        elif entry.kind == "link":
            path.symlink_to(entry.digest)
        else:
            with entry.blob.open("rb") as source, path.open("xb") as copy:
                copy.writelines(_blocks(source, entry.size))
            path.chmod(entry.mode | stat.S_IWUSR)
    for name, entry in state.items():
        os.utime(root / name, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def remove(root: Path) -> None:
    """Follows no link, and gets into read-only folders."""
    if root.is_symlink():
        root.unlink()
    elif root.exists():
        root.chmod(stat.S_IRWXU)
        for folder, folders, _ in os.walk(root):
            for path in (Path(folder, name) for name in folders):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
        shutil.rmtree(root)


def _blocks(file: BinaryIO, count: int) -> Iterator[bytes]:
    while block := file.read(min(count, _BLOCK_BYTES)):
        count -= len(block)
        yield block


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
