"""A folder of snapshots, which one job at a time resumes from and adds to.

Fault model: the process may die, or a write fail, at any point; what was not synced may be lost; a file
may be damaged or removed later; the folder may be moved or copied, with any file times.

So only the file names say which snapshots exist, a new snapshot is on disk under its final name before an
old one is deleted, and files with other names are never touched. On several ranks a snapshot's file is a
manifest, which is written after its shards and deleted before them.
"""

import itertools
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from trainref.device.current import staying_on_host
from trainref.serialization import DamagedFileError, load, save
from trainref.serialization.errors import DamagedShardError
from trainref.serialization.manifest import FOLDER_NAME, SHARD_NAME, Manifest, read_manifest, write_manifest
from trainref.serialization.shard_reader import ShardFiles
from trainref.storage import Location, storage_of
from trainref.training import records
from trainref.training.retention import Retention
from trainref.training.shard_folders import ShardFolders

State = dict[str, Any]

_SNAPSHOT_NAME = re.compile(r"snapshot_iter_(0|[1-9][0-9]*)\.pdz")
_SET_ASIDE_NAME = re.compile(_SNAPSHOT_NAME.pattern + r"\.damaged(\.[0-9]+)?")
_OWN_PATH = re.compile(
    rf"{_SNAPSHOT_NAME.pattern}|{_SET_ASIDE_NAME.pattern}|{re.escape(records.FILE_NAME)}"
    rf"|{FOLDER_NAME.pattern}(\.damaged)?/{SHARD_NAME.pattern}"
)


class SnapshotFolder:
    """Locks the folder until `close`.

    `why_unusable` says why a job cannot resume from a state that loads, or returns an empty string.
    """

    def __init__(self, path: Location, retention: Retention, why_unusable: Callable[[State], str]) -> None:
        self._storage = storage_of(path)
        self._storage.make_folders(path)
        self._path = path
        self._retention = retention
        self._why_unusable = why_unusable
        self._listed: dict[str, int | None] = {}  # each name in the folder, with its iteration
        self._scores: dict[int, float | None] = {}
        self._has_added = self._has_shards = False
        self._shard_folders = ShardFolders(path)
        self._records = records.Records(path, self._file)
        self._lock = self._storage.lock_folder(path, _OWN_PATH)
        # Ctrl-C can make the training thread lose track of a background save that is still going on.
        self._writing = threading.Lock()

    def resume(self, restore: Callable[[State | Manifest], None]) -> list[str]:
        """Hand the newest good snapshot, if the folder ever had one, to `restore`. Return what was warned of.

        If `restore` raises DamagedShardError it gets the next. The folder is tidied only after it has
        accepted one, so a refusal changes nothing.
        """
        self._records.read()
        resumed, damaged = self._restore_newest_good(restore)
        if resumed is None:
            self._refuse_to_start_over(damaged)
        warned = [] if resumed is None else self._clean_up(resumed, damaged)
        self._storage.remove_partials(self._path, "snapshot_iter_[0-9]*.pdz")
        self._storage.remove_partials(self._path, records.FILE_NAME)
        self._sweep()
        return warned

    def add(self, snapshot: State | Manifest) -> None:
        """Write, sync, rename, sync the folder, and only then rotate. A manifest's shards are synced."""
        iteration = _iteration_of(snapshot)
        file = self._file(iteration)
        with self._writing:
            replaces = iteration in self._records.times
            self._shard_folders.forget(file.name)
            if isinstance(snapshot, Manifest):
                write_manifest(snapshot, file)
            else:
                save(snapshot, file)
            self._has_added = True
            self._scores[iteration] = self._score(snapshot)
            if not self._retention.keeps_all:
                self._rotate(iteration)
            elif not replaces:
                self._records.append(iteration)
            elif self._has_shards or isinstance(snapshot, Manifest):
                self._sweep()

    def best_path(self) -> Location | None:
        best = self._best(self._iterations())
        return None if best is None else self._file(best)

    def would_be_best(self, observation: Mapping[str, Any]) -> bool:
        score, best = self._retention.score_of(observation), self._best(self._iterations())
        return score is not None and (best is None or score < (self._scores[best] or 0))

    def close(self) -> None:
        with self._writing:
            self._lock.release()
        if self._has_added and self._retention.keep_best and set(self._scores.values()) == {None}:
            warnings.warn(
                f"keep_best={self._retention.keep_best!r} kept nothing: no such number was reported at any "
                "step that was saved. Check its name.",
                stacklevel=2,
            )

    def _file(self, iteration: int) -> Location:
        return self._path / f"snapshot_iter_{iteration}.pdz"

    def _iterations(self) -> list[int]:
        """List the folder. It may have thousands of files, so only new names are examined."""
        names, is_file = self._storage.list(self._path)
        for name in self._listed.keys() - names:
            del self._listed[name]
        for name in names - self._listed.keys():
            self._has_shards |= bool(FOLDER_NAME.fullmatch(name))
            match = _SNAPSHOT_NAME.fullmatch(name)
            self._listed[name] = int(match[1]) if match and is_file(name) else None
        return sorted(each for each in self._listed.values() if each is not None)

    def _load(self, iteration: int) -> State | Manifest:
        """Of a manifest's shards, this checks only that they are there, with their sizes."""
        path = self._file(iteration)
        with staying_on_host():
            snapshot = read_manifest(path) or load(path)
        found = _iteration_of(snapshot) if isinstance(snapshot, dict | Manifest) else None
        if not isinstance(found, int) or found != iteration:
            raise DamagedFileError(f"{path} should hold iteration {iteration}, found {found!r}")
        if not isinstance(snapshot, Manifest):
            return dict(snapshot)
        try:
            ShardFiles(snapshot, self._path).check_sizes()
        except DamagedShardError as error:
            raise DamagedShardError(f"cannot load {path}: {error}") from None
        return snapshot

    def _score(self, snapshot: State | Manifest) -> float | None:
        if isinstance(snapshot, Manifest):
            return self._retention.score_of(snapshot.observation)
        return self._retention.score(snapshot)

    def _restore_newest_good(
        self, restore: Callable[[State | Manifest], None]
    ) -> tuple[State | Manifest | None, dict[int, str]]:
        """Return the snapshot that was restored, and what is wrong with each newer one."""
        damaged: dict[int, str] = {}
        for iteration in reversed(self._iterations()):
            path = self._file(iteration)
            try:
                snapshot = self._load(iteration)
            except DamagedFileError as error:
                damaged[iteration] = str(error)
                continue
            if not isinstance(snapshot, Manifest) and (reason := self._why_unusable(snapshot)):
                damaged[iteration] = f"in {path}, {reason}"
                continue
            try:
                restore(snapshot)
            except DamagedShardError as error:
                damaged[iteration] = f"cannot load {path}: {error}"
            except Exception as error:
                error.add_note(f"While resuming from {path}.")
                raise
            else:
                return snapshot, damaged
        return None, damaged

    def _refuse_to_start_over(self, damaged: dict[int, str]) -> None:
        """Raise if there is any sign that the folder has had a snapshot."""
        set_aside = filter(_SET_ASIDE_NAME.fullmatch, self._storage.list(self._path).names)
        problems = [
            *damaged.values(),
            *(f"{name} was set aside earlier" for name in sorted(set_aside)),
            *(
                f"{self._file(iteration).name} is in {records.FILE_NAME}, but the file is gone"
                for iteration in self._records.times
                if iteration not in damaged
            ),
        ]
        if problems:
            raise DamagedFileError(
                f"no good snapshot is left in {self._path}:\n"
                + "".join(f"  {problem}\n" for problem in problems)
                + "Put a good one back, or remove the folder to train from the start."
            )

    def _clean_up(self, resumed: State | Manifest, damaged: dict[int, str]) -> list[str]:
        iteration = _iteration_of(resumed)
        instead, warned = f"Resuming from {self._file(iteration).name}.", []
        for each, problem in damaged.items():
            target = self._path_for_damaged(each)
            # The warning comes first: dying between the two must not make the step back a silent one.
            warned.append(f"{problem}. It is set aside as {target.name}. {instead}")
            warnings.warn(warned[-1], stacklevel=2)
            self._shard_folders.set_aside(self._file(each).name, each, self._listed)
            self._storage.rename(self._file(each), target)
        for each in self._records.times:
            if each > iteration and each not in damaged:
                warned.append(f"{self._file(each)} was saved, but is gone. {instead}")
                warnings.warn(warned[-1], stacklevel=2)

        self._scores[iteration] = self._score(resumed)
        # The last job may have died after its rename, with the folder neither synced nor rotated.
        self._storage.sync_folder(self._path)
        self._rotate(iteration)
        return warned

    def _best(self, iterations: list[int]) -> int | None:
        """Return the earliest iteration with the best score. An earlier job's snapshots are read once."""
        if self._retention.keep_best is None:
            return None
        for each in iterations:
            if each not in self._scores:
                self._scores[each] = self._read_score(each)
        ranked = [(score, each) for each in iterations if (score := self._scores[each]) is not None]
        return min(ranked)[1] if ranked else None

    def _read_score(self, iteration: int) -> float | None:
        try:
            return self._score(self._load(iteration))
        except DamagedFileError as error:
            warnings.warn(f"{error}. It no longer counts for keep_best.", stacklevel=2)
            return None

    def _path_for_damaged(self, iteration: int) -> Location:
        suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
        targets = (self._path / f"{self._file(iteration).name}.damaged{suffix}" for suffix in suffixes)
        return next(target for target in targets if not self._storage.exists(target))

    def _rotate(self, current: int) -> None:
        iterations = self._iterations()
        best = None if self._retention.keeps_all else self._best(iterations)
        # A later snapshot that a predecessor got in must not displace this job's own.
        own = (
            [each for each in iterations if each <= current] if self._storage.has_late_writes else iterations
        )
        expired = self._retention.expired(own, best)
        for iteration in expired:
            self._storage.remove(self._file(iteration))
            self._scores.pop(iteration, None)
        self._records.rewrite(set(iterations).difference(expired))
        if self._has_shards:
            self._sweep()

    def _sweep(self) -> None:
        self._iterations()
        self._shard_folders.sweep(self._listed)


def _iteration_of(snapshot: State | Manifest) -> Any:
    return snapshot.iteration if isinstance(snapshot, Manifest) else snapshot.get("iteration")
