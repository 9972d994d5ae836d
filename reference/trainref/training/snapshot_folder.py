"""A folder of snapshots, which one job at a time resumes from and adds to.

Fault model: the process may die, or a write fail, at any point; what was not synced may be lost; a file
may be damaged or removed later; the folder may be moved or copied, with any file times.

So only the file names say which snapshots exist, a new snapshot is on disk under its final name before an
old one is deleted, and files with other names are never touched.
"""

import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainref.device.current import staying_on_host
from trainref.serialization import DamagedFileError, load, save
from trainref.serialization.atomic import make_folders, remove_partials, sync_folder
from trainref.training import records
from trainref.training.path_lock import PathLock
from trainref.training.retention import Retention

State = dict[str, Any]

_SNAPSHOT_NAME = re.compile(r"snapshot_iter_(0|[1-9][0-9]*)\.pdz")
_SET_ASIDE_NAME = re.compile(_SNAPSHOT_NAME.pattern + r"\.damaged(\.[0-9]+)?")


class SnapshotFolder:
    """Locks the folder until `close`.

    `why_unusable` says why a job cannot resume from a state that loads, or returns an empty string.
    """

    def __init__(self, path: Path, retention: Retention, why_unusable: Callable[[State], str]) -> None:
        make_folders(path)
        self._path = path
        self._retention = retention
        self._why_unusable = why_unusable
        self._listed: dict[str, int | None] = {}  # each name in the folder, with its iteration
        self._scores: dict[int, float | None] = {}
        self._has_added = False
        self._records = records.Records(path, self._file)
        self._lock = PathLock(path)
        # Ctrl-C can make the training thread lose track of a background save that is still going on.
        self._writing = threading.Lock()

    def resume(self, restore: Callable[[State], None]) -> State | None:
        """Hand the newest good snapshot to `restore` and return it, or None in a folder that never had one.

        The folder is tidied only after `restore` has accepted the state, so a refusal changes nothing.
        """
        self._records.read()
        state, damaged = self._load_newest_good()
        if state is None:
            self._refuse_to_start_over(damaged)
        else:
            try:
                restore(state)
            except Exception as error:
                error.add_note(f"While resuming from {self._file(state['iteration'])}.")
                raise
            self._clean_up(state, damaged)
        remove_partials(self._path, "snapshot_iter_[0-9]*.pdz")
        remove_partials(self._path, records.FILE_NAME)
        return state

    def add(self, state: State) -> None:
        """Write, sync, rename, sync the folder, and only then rotate."""
        iteration = state["iteration"]
        with self._writing:
            save(state, self._file(iteration))
            self._has_added = True
            self._scores[iteration] = self._retention.score(state)
            if not self._retention.keeps_all:
                self._rotate()
            elif iteration not in self._records.times:
                self._records.append(iteration)

    def best_path(self) -> Path | None:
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

    def _file(self, iteration: int) -> Path:
        return self._path / f"snapshot_iter_{iteration}.pdz"

    def _iterations(self) -> list[int]:
        """List the folder. It may have thousands of files, so only new names are examined."""
        names = set(os.listdir(self._path))  # noqa: PTH208
        for name in self._listed.keys() - names:
            del self._listed[name]
        for name in names - self._listed.keys():
            match = _SNAPSHOT_NAME.fullmatch(name)
            self._listed[name] = int(match[1]) if match and (self._path / name).is_file() else None
        return sorted(each for each in self._listed.values() if each is not None)

    def _load(self, iteration: int) -> State:
        path = self._file(iteration)
        with staying_on_host():
            state = load(path)
        found = state.get("iteration") if isinstance(state, dict) else None
        if not isinstance(found, int) or found != iteration:
            raise DamagedFileError(f"{path} should hold iteration {iteration}, found {found!r}")
        return dict(state)

    def _load_newest_good(self) -> tuple[State | None, dict[int, str]]:
        """Return the newest good state, and what is wrong with each newer snapshot."""
        damaged: dict[int, str] = {}
        for iteration in reversed(self._iterations()):
            try:
                state = self._load(iteration)
            except DamagedFileError as error:
                damaged[iteration] = str(error)
                continue
            if not (reason := self._why_unusable(state)):
                return state, damaged
            damaged[iteration] = f"in {self._file(iteration)}, {reason}"
        return None, damaged

    def _refuse_to_start_over(self, damaged: dict[int, str]) -> None:
        """Raise if there is any sign that the folder has had a snapshot."""
        set_aside = [path.name for path in self._path.iterdir() if _SET_ASIDE_NAME.fullmatch(path.name)]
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

    def _clean_up(self, resumed: State, damaged: dict[int, str]) -> None:
        iteration = resumed["iteration"]
        instead = f"Resuming from {self._file(iteration).name}."
        for each, problem in damaged.items():
            target = self._path_for_damaged(each)
            # The warning comes first: dying between the two must not make the step back a silent one.
            warnings.warn(f"{problem}. It is set aside as {target.name}. {instead}", stacklevel=2)
            self._file(each).rename(target)
        for each in self._records.times:
            if each > iteration and each not in damaged:
                warnings.warn(f"{self._file(each)} was saved, but is gone. {instead}", stacklevel=2)

        self._scores[iteration] = self._retention.score(resumed)
        # The last job may have died after its rename, with the folder neither synced nor rotated.
        sync_folder(self._path)
        self._rotate()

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
            return self._retention.score(self._load(iteration))
        except DamagedFileError as error:
            warnings.warn(f"{error}. It no longer counts for keep_best.", stacklevel=2)
            return None

    def _path_for_damaged(self, iteration: int) -> Path:
        suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
        targets = (self._path / f"{self._file(iteration).name}.damaged{suffix}" for suffix in suffixes)
        return next(target for target in targets if not target.exists())

    def _rotate(self) -> None:
        iterations = self._iterations()
        best = None if self._retention.keeps_all else self._best(iterations)
        expired = self._retention.expired(iterations, best)
        for iteration in expired:
            self._file(iteration).unlink(missing_ok=True)
            self._scores.pop(iteration, None)
        self._records.rewrite(set(iterations).difference(expired))
