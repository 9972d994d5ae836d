"""What is wrong with the folder after the operation that made it unsafe."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePosixPath

from trainconform.audit.checkpoints.layout import Layout
from trainconform.audit.checkpoints.saves import MAX_POINTER_BYTES, Save
from trainconform.audit.checkpoints.shards import rank_of
from trainconform.audit.runs import CommandRun
from trainconform.faults.history import History, Kind
from trainconform.faults.kills import KillPoint
from trainconform.faults.state import FolderState, is_under, resolve


class Flaw(Enum):
    """The kinds of fault that need different fixes."""

    FINAL_NAME = auto()
    COPIED = auto()
    IN_PARTS = auto()
    DRAFT_PICKED = auto()
    RENAMED_EARLY = auto()
    DELETED_EARLY = auto()
    HALF_DELETED = auto()
    DANGLING = auto()
    LINK_GAP = auto()
    WRONG_NEWEST = auto()
    STALE_LINK = auto()
    SWALLOWED = auto()
    GOES_ON = auto()
    FILE_UNSYNCED = auto()
    FOLDER_UNSYNCED = auto()
    SIDE_FILE_UNSYNCED = auto()
    SYNC_SWALLOWED = auto()
    SYNC_RETRIED = auto()
    SYNCED_LATE = auto()
    UNVERIFIED = auto()
    UNVERIFIED_ZIP = auto()
    MIXED = auto()
    STALE_SHARD = auto()
    NO_BARRIER = auto()
    LIVE_STATE = auto()
    LEFT_WAITING = auto()
    RANKS_DISAGREE = auto()
    ONE_PAGE = auto()
    ERROR_AS_ABSENT = auto()


@dataclass(frozen=True)
class Defect:
    flaw: Flaw
    text: str


class UnsafeStep:
    """A point of the uninterrupted run's save. A restart from just before it recovered, and this one not."""

    def __init__(self, history: History, layout: Layout, save: Save, point: KillPoint, restart: CommandRun):
        self._history, self._layout, self._save, self._point = history, layout, save, point
        self._operation, self._state = history.operations[point.index], point.state_in(history)
        self._before = history.state_after(point.index - 1)
        self._opened = set(map(layout.names.family, restart.history.reads))
        needed = [each for each in save.needed(layout) if each.size]
        missing = [each for each in needed if (each.finished, True) > point.order[:2]]
        self._missing = [each.name for each in missing]
        self._awaited = {rank_of(each, history) for each in missing} - {None, self._operation.rank}
        """The other ranks that have not finished."""

    def defect(self) -> Defect | None:
        kind = self._operation.kind
        if found := self._dangling():
            return found
        if self._awaited and self._commits():
            operation, other = self._operation, min(filter(None, self._awaited), default=0)
            text = f"rank {operation.rank} runs `{operation}` without waiting for rank {other}"
            return Defect(Flaw.NO_BARRIER, text)
        if kind == Kind.REMOVE:
            return self._removed(self._operation.name, "removes")
        if kind == Kind.MKDIR:
            return self._new_folder()
        if kind in (Kind.RENAME, Kind.EXCHANGE, Kind.LINK):
            return self._renamed()
        return None if kind == Kind.UPLOAD else self._written()

    def _commits(self) -> bool:
        """Whether the operation is no part of its rank's own shard, and that shard is finished."""
        rank, files = self._operation.rank, self._save.needed(self._layout)
        own = [each for each in files if rank_of(each, self._history) == rank][:1]
        return rank is not None and bool(own) and own[0].finished < self._point.index

    def _says(self, flaw: Flaw, text: str) -> Defect:
        return Defect(flaw, f"`{self._operation}` {text}")

    def _was_opened(self, name: str) -> bool:
        """Without strace, what native code opens is not seen."""
        family = self._layout.names.family(name)
        return family in self._opened or (bool(self._history.partial) and family == self._layout.main)

    def _dangling(self) -> Defect | None:
        operation = self._operation
        for name in filter(self._layout.is_read, self._state):
            target = self._target_of(name, self._state)
            if target is None or target in self._state:
                continue
            if target in self._before:
                what = self._before[target].kind
                text = f"after `{operation}`, {name} points to a {what} that was just deleted"
                return Defect(Flaw.DANGLING, text)
            if name in operation.changes and target in self._history.state_after(self._save.last):
                return self._says(Flaw.DANGLING, f"points {name} to {target}, which does not exist yet")
        return None

    def _target_of(self, name: str, state: FolderState) -> str | None:
        """A small file that the restart opened may hold the name of a checkpoint, like a link."""
        entry = state[name]
        if entry.kind == "link":
            return resolve(state, name, self._history.root)[0]
        if entry.kind == "file" and 0 < entry.size <= MAX_POINTER_BYTES and self._was_opened(name):
            path = PurePosixPath(entry.content.read().decode(errors="replace").strip())
            return str(PurePosixPath(name).parent / path.name) if path.name else None
        return None

    def _removed(self, name: str, verb: str) -> Defect | None:
        end = self._history.state_after(self._save.last)
        if self._before[name].kind == "link" and name in end:
            return self._says(Flaw.LINK_GAP, "leaves no link until the new one is made")
        if self._missing:
            was_needed = any(is_under(each, name) and self._layout.is_read(each) for each in self._before)
            # A restart may check that a marker exists, and never open it.
            if was_needed or self._layout.names.family(name) in {each.family for each in self._save.files}:
                return self._says(
                    Flaw.DELETED_EARLY, f"{verb} the old checkpoint before the new one is complete"
                )
        elif (folder := str(PurePosixPath(name).parent)) not in end:
            return self._says(Flaw.HALF_DELETED, f"leaves a part of {folder}, and the restart trips over it")
        return None

    def _new_folder(self) -> Defect | None:
        name = self._operation.name
        if name not in self._history.state_after(self._save.last):
            return self._left_over(name)
        if any(is_under(each, name) for each in self._missing):
            text = "gives the checkpoint its final name while it is empty, and the restart takes it"
            return self._says(Flaw.IN_PARTS, text)
        return None

    def _left_over(self, name: str) -> Defect:
        return self._says(
            Flaw.DRAFT_PICKED, f"leaves the unfinished {name}, which the restart does not ignore"
        )

    def _renamed(self) -> Defect | None:
        name, source = self._operation.name, self._operation.source
        for each in self._operation.changes:
            if each in self._state and self._is_unfinished(each) and self._was_opened(each):
                return self._says(Flaw.RENAMED_EARLY, f"comes before the last write to {each}")
        if source in self._before and source not in self._state and self._is_old(source):
            return self._removed(source, "moves away")
        return self._in_parts(name)

    def _written(self) -> Defect | None:
        name = self._operation.name
        if name not in self._state:
            return None
        end, node = self._history.state_after(self._save.last), self._state[name].node
        if name not in end or end[name].node != node:
            return self._left_over(name)
        if not self._is_unfinished(name):
            return self._in_parts(name)
        earlier = self._history.operations[self._save.first : self._point.index]
        if copy := next((each for each in earlier if each.error == "EXDEV" and each.name == name), None):
            source = PurePosixPath(copy.source).parent
            text = f"is part of a copy, not a rename: the file is moved in from another filesystem ({source})"
            return self._says(Flaw.COPIED, text)
        if not self._was_opened(name):
            return self._in_parts(name)
        # Renaming just this file into place would leave the later ones old or missing.
        flaw = Flaw.IN_PARTS if set(self._missing) - {name} else Flaw.FINAL_NAME
        if self._is_old(name):
            return self._says(
                flaw, "overwrites the file in place, so the restart finds neither version whole"
            )
        return self._says(flaw, "writes the file under its final name, so the restart finds it unfinished")

    def _in_parts(self, name: str) -> Defect | None:
        if later := [each for each in self._missing if not is_under(each, name)]:
            return self._says(
                Flaw.IN_PARTS, f"comes before {later[0]} is complete, and the restart needs both"
            )
        return None

    def _is_old(self, name: str) -> bool:
        """Whether it was there, as the same file or folder, before the save."""
        old, entry = self._history.state_after(self._save.first - 1).get(name), self._before.get(name)
        return bool(old and entry and old.node == entry.node)

    def _is_unfinished(self, name: str) -> bool:
        later = self._history.operations[self._point.index + (self._point.cut is None) : self._save.last + 1]
        return any(each.kind == Kind.WRITE and each.node == self._state[name].node for each in later)
