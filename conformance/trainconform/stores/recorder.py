"""Turns the changes that requests make to the mirror into a history."""

from contextlib import suppress
from dataclasses import replace
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path

from trainconform.faults.content import ContentStore
from trainconform.faults.history import ROOT_NODE, Operation
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.state import DirEntry, FolderState, files_under, is_under, read_entry, take
from trainconform.stores.faults import Failure, Request, StoreRecording
from trainconform.stores.messages import BUCKET, Message


class StoreRecorder:
    def __init__(self, folder: Path, home: str, start: FolderState | None, blocks: Path | None) -> None:
        """It records the subfolder `home` of the mirror. `start` is what that holds, if the caller knows."""
        store, self.home = ContentStore(blocks), home
        self._writer = HistoryWriter(
            folder / home, take(folder / home, store) if start is None else start, store
        )
        self.history = self._writer.history
        self.recording = StoreRecording(self.history)
        self.follower: Connection | None = None
        self._nodes = count(max((each.node for each in self.history.start.values()), default=ROOT_NODE) + 1)

    def add_request(self, message: Message, port: int) -> Request:
        key = message.key or message.query.get("prefix", "")
        if message.api == "DeleteObjects":
            key = message.xml.findtext("Object/Key", "")
        part = message.query.get("partNumber", "")
        request = Request(
            message.api,
            message.method,
            self._shown(key) if message.bucket == BUCKET else f"s3://{message.bucket}/{key}",
            self._shown(message.source[1]),
            int(part) if part.isdecimal() else 0,
            len(self.history.operations),
            port,
        )
        self.recording.requests.append(request)
        return request

    def add(self, request: Request, key: str, changed: list[str], error: str = "") -> None:
        """`changed` are names in the mirror."""
        if not is_under(key, self.home):
            self.history.written_elsewhere += [f"s3://{BUCKET}/{key}"] if changed else []
            return
        operation = replace(request, key=self._shown(key)).as_operation()
        names = [self._shown(each) for each in changed if each != self.home and is_under(each, self.home)]
        operation.error, operation.changes = error, {each: self._entry(each) for each in dict.fromkeys(names)}
        operation.node = entry.node if (entry := operation.changes.get(operation.name)) else None
        self._writer.add(operation, 0)
        self.tell(request, operation)

    def add_read(self, request: Request, key: str) -> None:
        if is_under(key, self.home):
            self._writer.add_read(self._shown(key))
            self.tell(request, self._shown(key))

    def tell(self, request: Request, event: Request | Operation | str | None) -> Failure | None:
        """The follower's answer, if there is one."""
        answer: Failure | None = None
        if self.follower:
            with suppress(OSError, EOFError):
                self.follower.send((request, event))
                answer = self.follower.recv()
        return answer

    def finish(self, unlike_the_server: list[str]) -> StoreRecording:
        recorded, real = (
            files_under(self._writer.state),
            files_under(take(self._writer.root, self._writer.store)),
        )
        local = [name for name in sorted(recorded | real) if recorded.get(name) != real.get(name)]
        self.history.blind_spots += [
            f"{name} changed on the local disk, and not in the store" for name in local
        ]
        self.history.blind_spots += [
            f"the store's listing and the recorded requests disagree on {name}"
            for name in map(self._shown, unlike_the_server)
            if name not in local
        ]
        return self.recording

    def _shown(self, key: str) -> str:
        return "" if key == self.home else key.removeprefix(f"{self.home}/")

    def _entry(self, name: str) -> DirEntry | None:
        path, known = self._writer.root / name, self._writer.state.get(name)
        entry = read_entry(path, path.lstat(), self._writer.store) if path.exists() else None
        return entry and replace(
            entry, node=known.node if known and known.kind == "folder" else next(self._nodes)
        )
