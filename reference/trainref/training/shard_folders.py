"""Deletes the folders of shards that no manifest names: of rotated, replaced, failed and killed saves."""

from collections.abc import Collection
from contextlib import suppress

from trainref.serialization import DamagedFileError, NewerFormatError
from trainref.serialization.manifest import FOLDER_NAME, SHARD_NAME, read_manifest
from trainref.serialization.pickle_file import is_whole_file
from trainref.storage import Location, storage_of


class ShardFolders:
    """Any manifest in the folder keeps its shards, also one that the user has copied or renamed."""

    def __init__(self, path: Location) -> None:
        self._path, self._storage = path, storage_of(path)
        self._named: dict[str, str | None] = {}  # for each snapshot that was read, its folder

    def forget(self, name: str) -> None:
        """Call this before a snapshot's file is replaced."""
        self._named.pop(name, None)

    def sweep(self, listed: dict[str, int | None]) -> None:
        """`listed` has each name in the folder, with its iteration if it is a snapshot's."""
        folders = {name: int(match[1]) for name in listed if (match := FOLDER_NAME.fullmatch(name))}
        self._named = {name: folder for name, folder in self._named.items() if name in listed}
        if not folders:
            return
        kept, unsure = set(), set()
        for name, iteration in listed.items():
            if name in self._named:
                kept.add(self._named[name])
            elif name not in folders:
                folder = self._folder_of(name)
                kept.add(folder)
                if iteration is not None and (folder or is_whole_file(self._path / name)):
                    self._named[name] = folder
                else:
                    unsure.add(iteration)  # perhaps a manifest that is damaged, or of a later version
        if unused := [name for name, each in folders.items() if name not in kept and each not in unsure]:
            # A power cut must not bring back a manifest without its shards.
            self._storage.sync_folder(self._path)
            for name in unused:
                remove_shards(self._path / name)

    def set_aside(self, name: str, iteration: int, listed: Collection[str]) -> None:
        """Keep the shards of a damaged snapshot. If its manifest cannot name them, they are renamed."""
        self.forget(name)
        if self._folder_of(name) is None:
            named = {self._folder_of(each) for each in listed}
            for each in listed:
                if (
                    (match := FOLDER_NAME.fullmatch(each))
                    and int(match[1]) == iteration
                    and each not in named
                ):
                    self._storage.rename(self._path / each, self._path / f"{each}.damaged")

    def _folder_of(self, name: str) -> str | None:
        with suppress(DamagedFileError, NewerFormatError, FileNotFoundError, PermissionError):
            if self._storage.is_file(self._path / name) and (manifest := read_manifest(self._path / name)):
                return manifest.folder_name
        return None


def remove_shards(folder: Location, ignore_errors: bool = False) -> None:
    """Remove the shards, and the folder unless it holds something else."""
    with suppress(OSError if ignore_errors else FileNotFoundError):
        storage_of(folder).remove_folder(folder, SHARD_NAME)
