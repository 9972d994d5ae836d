"""Storage in S3, GCS or Azure.

Fault model: an object appears whole or not at all, and is durable once the store has said so; reads and
listings show every finished write; any request may fail, and its reply may be lost after it took effect.
There are no folders, no renames and no syncs.
"""

import io
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import BinaryIO, cast

from trainref.storage.base import Listing, Lock, Opened, Storage
from trainref.storage.bucket import bucket_of
from trainref.storage.download import Download
from trainref.storage.lease import Lease, lease_over
from trainref.storage.location import StorePath
from trainref.storage.upload import Upload

_MAX_COPY_BYTES = 5 * 10**9  # S3 copies no more in one request
_KEPT_OPEN = 3


class ObjectStore(Storage[StorePath]):
    has_late_writes = True

    @contextmanager
    def open(self, path: StorePath) -> Iterator[tuple[io.RawIOBase, int]]:
        with Download(path) as file:
            yield file, file.size

    def opener(self) -> Callable[[StorePath], Opened]:
        recent: dict[StorePath, Download] = {}  # they keep what they have read ahead

        def reopen(path: StorePath) -> Opened:
            file = recent[path] = recent.pop(path) if path in recent else Download(path)
            if len(recent) > _KEPT_OPEN:
                recent.pop(next(iter(recent))).close()
            return nullcontext((file, file.size))

        return reopen

    def read(self, path: StorePath) -> bytes:
        return bytes(bucket_of(path).get(path.key).data)

    def replace(self, path: StorePath) -> AbstractContextManager[BinaryIO]:
        return _uploading(path, is_new=False)

    def create(self, path: StorePath) -> AbstractContextManager[BinaryIO]:
        return _uploading(path, is_new=True)

    def append(self, path: StorePath, data: bytes) -> None:
        with self.replace(path) as file:
            with suppress(FileNotFoundError):
                file.write(self.read(path))
            file.write(data)

    def rename(self, path: StorePath, target: StorePath) -> None:
        try:
            size = self.size(path)
        except FileNotFoundError:
            for name in sorted(self.list(path).names):
                self.rename(path / name, target / name)
            return
        if size <= _MAX_COPY_BYTES:
            _check_lease(target)
            bucket_of(path).copy(path.key, target.key)
        else:
            with Download(path) as source, self.replace(target) as file:
                shutil.copyfileobj(source, file, 2**20)
        self.remove(path)

    def remove(self, path: StorePath) -> None:
        _check_lease(path)
        bucket_of(path).delete(path.key)

    def remove_folder(self, path: StorePath, names: re.Pattern[str]) -> None:
        for name in sorted(filter(names.fullmatch, self.list(path).names)):
            self.remove(path / name)

    def remove_partials(self, folder: StorePath, name_pattern: str) -> None:
        """A killed writer leaves only uploads, which went when its lock was taken over."""

    def list(self, folder: StorePath) -> Listing:
        files, folders = bucket_of(folder).list(folder.key)
        return Listing(files | folders, files.__contains__)

    def exists(self, path: StorePath) -> bool:
        return self.is_file(path) or self.is_folder(path)

    def is_file(self, path: StorePath) -> bool:
        return bucket_of(path).version(path.key) is not None

    def is_folder(self, path: StorePath) -> bool:
        return bool(self.list(path).names)

    def can_write_in(self, folder: StorePath) -> bool:
        return True

    def size(self, path: StorePath) -> int:
        return int(bucket_of(path).head(path.key)["size"])

    def modified(self, path: StorePath) -> float:
        return float(bucket_of(path).head(path.key)["last_modified"].timestamp())

    def link_target(self, path: StorePath) -> None:
        return None

    def make_folders(self, path: StorePath) -> None:
        bucket_of(path).check(path.key)

    def sync_folder(self, path: StorePath) -> None:
        """What the store has confirmed is durable."""

    def lock_folder(self, path: StorePath, names: re.Pattern[str]) -> Lock:
        return Lease(path / ".lock", names, path)


@contextmanager
def _uploading(path: StorePath, is_new: bool) -> Iterator[BinaryIO]:
    upload = Upload(path, is_new)
    try:
        yield cast(BinaryIO, upload)
        upload.commit()
    finally:
        upload.abort()


def _check_lease(path: StorePath) -> None:
    if lease := lease_over(path):
        lease.check()
