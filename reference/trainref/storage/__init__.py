"""Where files are kept: on a disk, or in an object store. docs/reference-stores.md has the guarantees."""

from typing import Any

from trainref.storage.base import Storage
from trainref.storage.disk import Disk
from trainref.storage.location import Location, PathArgument, StorePath, local_path, locate

__all__ = ["Location", "PathArgument", "Storage", "StorePath", "local_path", "locate", "storage_of"]


def storage_of(path: Location) -> Storage[Any]:
    if not isinstance(path, StorePath):
        return Disk()
    from trainref.storage.object_store import ObjectStore

    return ObjectStore()
