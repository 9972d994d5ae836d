"""A bucket as a local folder.

An object is a file. A folder marker, which is an empty object whose key ends in "/", is the sticky bit of
its folder. An open upload is a tree of empty folders, so that nothing takes it for a checkpoint:

    .s3-uploads/NUMBER/key/KEY...
    .s3-uploads/NUMBER/parts/PART-SIZE

Each method that changes the folder returns the names that it has changed.
"""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path, PurePosixPath

from trainconform.faults import state

UPLOADS = ".s3-uploads"
_MAX_NAME_BYTES = 255


@dataclass
class Upload:
    key: str
    place: str
    """Its folder."""
    parts: dict[int, int] = field(default_factory=dict)
    """The size of each part, by number."""
    is_restored: bool = field(default=False, compare=False)
    """If so it has a new id, and its parts hold zeros."""


class Mirror:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = "."
        """The folder of the current run. It holds that run's open uploads, and stays when it is empty."""

    def why_not(self, key: str) -> str:
        """Why that object cannot be mirrored, or ""."""
        names = key.removesuffix("/").split("/")
        for name in names:
            if name in ("", ".", "..", UPLOADS) or "\0" in name or len(name.encode()) > _MAX_NAME_BYTES:
                return f"no file can be named {name!r}"
        for depth in range(1, len(names) + 1):
            path = self.folder.joinpath(*names[:depth])
            is_folder = depth < len(names) or key.endswith("/")
            if path.is_symlink() or (path.exists() and path.is_dir() != is_folder):
                return f"{'/'.join(names[:depth])} would be both a file and a folder"
        return ""

    def put(self, key: str, body: Path) -> list[str]:
        """It takes the file `body` away."""
        name, path = key.removesuffix("/"), self.folder / key
        if key.endswith("/"):
            changed = self._make_folder(name)
            path.chmod(path.stat().st_mode | stat.S_ISVTX)
        else:
            changed = self._make_folder(str(PurePosixPath(name).parent))
            path.unlink(missing_ok=True)  # it may have hard links
            shutil.move(body, path)
        # The filesystem's own clock is too coarse to order quick writes.
        os.utime(path, ns=(time.time_ns(),) * 2)
        return [name, *changed]

    def delete(self, key: str) -> list[str]:
        name, path = key.removesuffix("/"), self.folder / key
        if not key.endswith("/"):
            path.unlink(missing_ok=True)
        elif path.is_dir():
            path.chmod(path.stat().st_mode & ~stat.S_ISVTX)
        return [name, *self._prune(name)]

    def modified(self, key: str) -> float:
        path = self.folder / key
        return path.stat().st_mtime if path.exists() else time.time()

    def open_upload(self, key: str) -> tuple[Upload, list[str]]:
        home = self.home if key.startswith(f"{self.home}/") else "."
        places = (str(PurePosixPath(home, UPLOADS, str(number))) for number in count(1))
        place = next(each for each in places if not (self.folder / each).exists())
        changed = self._make_folder(f"{place}/key/{key.removeprefix(f'{home}/')}")
        return Upload(key, place), changed

    def add_part(self, upload: Upload, number: int, size: int) -> list[str]:
        name, changed = f"{upload.place}/parts/{number}-", []
        if number in upload.parts:
            state.remove(self.folder / (old := f"{name}{upload.parts[number]}"))
            changed.append(old)
        upload.parts[number] = size
        return changed + self._make_folder(f"{name}{size}")

    def close_upload(self, upload: Upload) -> list[str]:
        inside = [f"{upload.place}/{name}" for name in state.listing(self.folder / upload.place)]
        state.remove(self.folder / upload.place)
        return [*inside, upload.place, *self._prune(upload.place)]

    def contents(self, within: str) -> tuple[dict[str, os.stat_result], list[Upload]]:
        """The objects and the open uploads that a subfolder stands for."""
        top = self.folder / within
        found = {str(PurePosixPath(within, name)): status for name, status in state.listing(top).items()}
        found |= {within: top.stat()} if within != "." and top.is_dir() else {}
        objects, uploads = {}, []
        for name, status in found.items():
            *above, _ = name.split("/")
            if above[-1:] == [UPLOADS]:
                uploads.append(self._read_upload(name))
            elif stat.S_ISREG(status.st_mode) and UPLOADS not in above:
                objects[name] = status
            elif stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX:
                objects[f"{name}/"] = status
        return objects, uploads

    def _read_upload(self, place: str) -> Upload:
        key = max(state.listing(self.folder / place / "key"), key=len)
        parts = (name.split("-") for name in state.listing(self.folder / place / "parts"))
        home = PurePosixPath(place).parent.parent
        return Upload(str(home / key), place, {int(number): int(size) for number, size in parts}, True)

    def _make_folder(self, name: str) -> list[str]:
        missing = [each for each in _upwards(name) if not (self.folder / each).exists()]
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        return missing[::-1]

    def _prune(self, name: str) -> list[str]:
        """A prefix exists only while some key has it. The folders of whole runs stay."""
        removed = []
        for each in _upwards(name):
            if not (path := self.folder / each).is_dir():
                continue
            is_kept = state.is_under(self.home, each) or ("/" not in each and each != UPLOADS)
            if is_kept or path.stat().st_mode & stat.S_ISVTX or any(path.iterdir()):
                break
            path.rmdir()
            removed.append(each)
        return removed


def _upwards(name: str) -> Iterator[str]:
    path = PurePosixPath(name)
    return (str(each) for each in (path, *path.parents) if each.parts)
