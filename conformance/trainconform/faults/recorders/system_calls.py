"""Turns each system call into an operation. The caller is paused, so /proc shows what it has open."""

import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainconform.faults import strace
from trainconform.faults.content import Content
from trainconform.faults.history import Kind, Operation
from trainconform.faults.recorders.arguments import (
    destination,
    opens_to_write,
    span_written,
    spans_synced,
    with_real_folder,
)
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.maps import MappedFiles, writable_mappings
from trainconform.faults.recorders.mirror import NAMELESS, Changes, FolderMirror
from trainconform.faults.recorders.pending_calls import PendingCalls
from trainconform.faults.strace import SystemCall

_RECORDED_ERRORS = ("EFBIG", "EACCES", "EXDEV")
_NO_OUTPUT = re.compile(r"^/(dev(?!/shm/)|proc|sys)/|/__pycache__/|^[^/]")
_MAX_ELSEWHERE = 1000
_READ_ONLY_CALLS = ("mmap", "readlink", "readlinkat", "execve")


class CallInterpreter:
    def __init__(self, writer: HistoryWriter, in_flight: Callable[[], list[SystemCall]]) -> None:
        self._writer = writer
        self._mirror = FolderMirror(writer)
        self.pending = PendingCalls(writer, self._mirror, in_flight)
        self._maps = MappedFiles(self._mirror)
        self._unsynced_outside: set[int] = set()
        self._handlers: dict[str, Callable[[SystemCall], None]] = {
            **dict.fromkeys(strace.OPENS, self._open),
            **dict.fromkeys(strace.WRITES + strace.RESIZES, self._write),
            **dict.fromkeys(strace.RENAMES, self._rename),
            **dict.fromkeys(strace.LINKS + strace.MKDIRS, self._make),
            **dict.fromkeys(strace.REMOVALS, self._remove),
            **dict.fromkeys(strace.SYNCS, self._sync),
            **dict.fromkeys(strace.ASYNC_IO_SETUPS, self._set_up_async_io),
            **dict.fromkeys(["readlink", "readlinkat"], self._read_link),
            "utimensat": self._touch,
            "mmap": self._map,
        }

    def see(self, call: SystemCall) -> None:
        count, fault = len(self._writer.history.operations), self._writer.fault
        if call.error and not call.injected and call.error not in _RECORDED_ERRORS:
            if call.error in ("ENOSPC", "EDQUOT"):
                self._note_full_disk(call)
            return
        # If a file has gone meanwhile and that matters, `check_end` finds it.
        with suppress(OSError):
            # Checking for stores rereads each mapped file, and an import makes thousands of read-only calls.
            if call.name not in _READ_ONLY_CALLS and not (
                call.name in strace.OPENS and "O_RDONLY" in call.text
            ):
                self._see_stores(call.thread, call)
            count = len(self._writer.history.operations)
            if handler := self._handlers.get(call.name):
                handler(call)
        if call.injected and fault and len(self._writer.history.operations) == count:
            fault.missed = True  # the call was not on the folder

    def preview_syncs(self, call: SystemCall) -> list[Operation]:
        """What a sync that has not begun is about to sync in the folder."""
        with suppress(OSError):
            rank = self._writer.rank_of(call.thread)
            return [replace(each, call=call, rank=rank) for each in self._syncs_of(call)]
        return []

    def close(self) -> None:
        self._maps.close()

    def _note_full_disk(self, call: SystemCall) -> None:
        with suppress(IndexError):
            is_write = call.name in strace.WRITES + strace.RESIZES + strace.SYNCS
            if name := self._writer.shown(
                os.path.realpath(destination(call) if is_write else call.paths()[-1])
            ):
                self._writer.history.out_of_space = name

    def _add(self, call: SystemCall, operation: Operation) -> None:
        operation.call, operation.error = call, call.error
        self._mirror.add(operation, call.thread)

    def _open(self, call: SystemCall) -> None:
        writer, mirror, flags = self._writer, self._mirror, call.text
        writes = opens_to_write(call)
        empties = writes and (call.name == "creat" or "O_TRUNC" in flags)
        kind = Kind.CREATE if empties else Kind.APPEND if "O_APPEND" in flags else Kind.UPDATE
        handle = call.handle(call.result)
        path = os.path.realpath(call.paths()[0]) if call.error else os.readlink(handle)  # noqa: PTH115
        name, shown = writer.name_of(path), writer.shown(path)
        if name is not None and not (call.error or empties or "O_WRONLY" in flags):
            writer.add_read(self._as_spelled(call.paths()[0]) or name)
            writer.add_read(name)
            if writer.watcher:
                writer.watcher.see_read(name, call.thread)
        if not writes and (name is None or "O_CREAT" not in flags):
            return
        if shown is None:
            elsewhere = writer.history.written_elsewhere
            if not call.error and not _NO_OUTPUT.search(path) and len(elsewhere) < _MAX_ELSEWHERE:
                elsewhere.append(path)
        elif call.error or name is None:
            shown = NAMELESS if "O_TMPFILE" in flags else shown
            is_new = "O_EXCL" in flags or "O_TMPFILE" in flags or (call.error and name not in writer.state)
            self._add(call, Operation(Kind.CREATE if is_new else kind, shown))
        elif stat.S_ISREG((status := Path(handle).stat()).st_mode):
            node = mirror.node_of(status)
            if "O_TMPFILE" in flags:
                node = mirror.new_file(status).node
                self._add(call, Operation(Kind.CREATE, self._mirror.name_of(node), node=node))
            elif node is None or not mirror.names[node]:
                entry = mirror.new_file(status)
                changes = mirror.missing_folders(name) | {name: entry}
                self._add(call, Operation(Kind.CREATE, name, node=entry.node, changes=changes))
            elif writes:
                changes = (
                    mirror.set_content(node, Content(), status)
                    if empties and mirror.entries[node].size
                    else {}
                )
                self._add(call, Operation(kind, name, node=node, changes=changes))

    def _as_spelled(self, path: str) -> str | None:
        """Its name in the folder, with no link inside the folder followed."""
        return self._writer.name_of(strace.as_spelled(path))

    def _write(self, call: SystemCall) -> None:
        handle, mirror = destination(call), self._mirror
        status = os.stat(handle)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):
            return
        kind, node = Kind.RESIZE if call.name in strace.RESIZES else Kind.WRITE, mirror.node_of(status)
        span, synced = (None, False) if kind == Kind.RESIZE else span_written(call, handle, status)
        if node is None:
            if not synced and status.st_dev == mirror.device:
                self._unsynced_outside.add(status.st_ino)
            if shown := self._writer.shown(os.path.realpath(handle)):
                self._add(call, Operation(kind, shown, span=span))
            return
        changes: Changes = {}
        content = mirror.entries[node].content
        if call.error:
            pass
        elif call.name == "fallocate" and call.arguments[1] != "0":
            changes = mirror.reread(node, handle)[0]
        elif kind == Kind.RESIZE:
            changes = mirror.set_content(node, content.resized(status.st_size), status)
        elif span is None:
            changes, span = mirror.reread(node, handle)
        else:
            changes, span = self._read_back(node, handle, span, status)
        is_no_op = not call.error and (
            status.st_size == content.size if call.name == "ftruncate" else span == (0, 0)
        )
        if not is_no_op:
            name = mirror.name_of(node)
            self._add(call, Operation(kind, name, node=node, span=span, synced=synced, changes=changes))

    def _read_back(
        self, node: int, handle: str, span: tuple[int, int], status: os.stat_result
    ) -> tuple[Changes, tuple[int, int]]:
        if span[0] == span[1]:
            return {}, (0, 0)
        content = self._mirror.entries[node].content
        content = self._writer.store.read_into(content, handle, min(span[0], content.size), span[1])
        return self._mirror.set_content(node, content, status), span

    def _rename(self, call: SystemCall) -> None:
        writer, mirror = self._writer, self._mirror
        old, new = map(with_real_folder, call.paths())
        source, name = writer.name_of(old), writer.name_of(new)
        if name is None:
            if source in writer.state:
                changes: Changes = {} if call.error else dict.fromkeys(mirror.subtree(source or ""))
                self._add(call, Operation(Kind.REMOVE, source or "", changes=changes))
            return
        kind = Kind.EXCHANGE if "RENAME_EXCHANGE" in call.text else Kind.RENAME
        operation = Operation(kind, name, writer.shown(old) or old)
        if call.error or name == ".":
            pass
        elif source is None or source not in writer.state:
            operation.changes = dict.fromkeys(mirror.subtree(name)) | mirror.adopt(name)
            operation.unsynced = self._unsynced_among(operation.changes)
            if source is not None:
                self._note_blind_spot(source)
        elif name not in writer.state or writer.state[name].node != writer.state[source].node:
            self._check_file(writer.state[source].node, new, call.thread)
            moved, displaced = mirror.subtree(source), mirror.subtree(name)
            operation.changes = dict.fromkeys([*moved, *displaced])
            operation.changes |= {name + each.removeprefix(source): entry for each, entry in moved.items()}
            if kind == Kind.EXCHANGE:
                operation.changes |= {
                    source + each.removeprefix(name): entry for each, entry in displaced.items()
                }
        self._add(call, operation)

    def _unsynced_among(self, arrivals: Changes) -> frozenset[int]:
        return frozenset(
            entry.node
            for name, entry in arrivals.items()
            if entry and (self._writer.root / name).lstat().st_ino in self._unsynced_outside
        )

    def _make(self, call: SystemCall) -> None:
        name = self._writer.name_of(with_real_folder(call.paths()[-1]))
        if name is None or name == ".":
            return
        operation = Operation(Kind.MKDIR if call.name in strace.MKDIRS else Kind.LINK, name)
        if not call.error and not (operation.kind == Kind.MKDIR and name in self._writer.state):
            known = set(self._mirror.entries)
            operation.changes = self._mirror.adopt(name, deep=False)
            operation.unsynced = self._unsynced_among(operation.changes) - known
        self._add(call, operation)

    def _remove(self, call: SystemCall) -> None:
        name = self._writer.name_of(with_real_folder(call.paths()[-1]))
        if name and name in self._writer.state:
            changes: Changes = {} if call.error else dict.fromkeys(self._mirror.subtree(name))
            self._add(call, Operation(Kind.REMOVE, name, changes=changes))

    def _syncs_of(self, call: SystemCall) -> list[Operation]:
        mirror = self._mirror
        if call.name == "msync":
            return [
                Operation(Kind.SYNC, mirror.name_of(node), node=node, span=span)
                for inode, span in spans_synced(call)
                if (node := self._maps.node_of(inode)) is not None
            ]
        status = None if call.name == "sync" else Path(destination(call)).stat()
        if status is None or (call.name == "syncfs" and status.st_dev == mirror.device):
            return [Operation(Kind.SYNC, "everything")]
        if (node := mirror.node_of(status)) is None or call.name == "syncfs":
            return []
        return [Operation(Kind.SYNC, mirror.name_of(node), node=node)]

    def _sync(self, call: SystemCall) -> None:
        syncs = self._syncs_of(call)
        if call.name == "msync":
            self._unsynced_outside -= {inode for inode, _ in spans_synced(call)}
        elif not syncs:
            if (status := Path(destination(call)).stat()).st_dev == self._mirror.device and not call.error:
                self._unsynced_outside.discard(status.st_ino)
        elif syncs[0].node is not None:
            self._check_file(syncs[0].node, destination(call), call.thread)
        elif not call.error:
            self._unsynced_outside.clear()
        for operation in syncs:
            self._add(call, operation)

    def _map(self, call: SystemCall) -> None:
        if "MAP_SHARED" in call.text and "PROT_WRITE" in call.text and "MAP_ANONYMOUS" not in call.text:
            self._watch_map(call.handle(call.arguments[4]))

    def watch_maps_of(self, pid: int) -> None:
        for *_, path in writable_mappings(pid):
            if self._writer.name_of(path):
                with suppress(OSError):
                    self._watch_map(path)

    def _watch_map(self, path: str) -> None:
        status = Path(path).stat()
        if (node := self._mirror.node_of(status)) is None:
            self._unsynced_outside.add(status.st_ino)
        else:
            self._maps.watch(node, path)
            self._writer.history.uses_mmap = True

    def _see_stores(self, pid: int, call: SystemCall | None = None) -> None:
        for operation in self._maps.stores(lambda node: self.pending.may_change(node, call)):
            self._mirror.add(operation, pid)

    def _read_link(self, call: SystemCall) -> None:
        if name := self._as_spelled(call.paths()[0]):
            entry = self._writer.state.get(name)
            if entry and entry.kind == "link" and name in self._writer.history.start:
                self._writer.history.reads.setdefault(name, len(self._writer.history.operations))

    def _touch(self, call: SystemCall) -> None:
        path = next(iter(call.paths()), call.handle(call.arguments[0]))
        operations, name = self._writer.history.operations, self._writer.name_of(os.path.realpath(path))
        if name and operations:
            times = self._mirror.fresh_times(name, {})
            operations[-1].times |= times
            self._writer.state |= times

    def _set_up_async_io(self, call: SystemCall) -> None:
        self._writer.history.uses_async_io = True

    def _check_file(self, node: int, path: str, pid: int) -> None:
        """Look for unseen writes before a sync or a rename. That reads the file, so only with async I/O."""
        entry = self._mirror.entries.get(node)
        if not (self._writer.history.uses_async_io and entry and entry.kind == "file"):
            return
        if not self.pending.may_change(node) and (changes := self._mirror.reread(node, path)[0]):
            self._note_blind_spot(self._mirror.name_of(node))
            self._mirror.add(
                Operation(Kind.WRITE, self._mirror.name_of(node), node=node, changes=changes), pid
            )

    def check_end(self, all_exited: bool) -> None:
        """Record any difference between the real folder and the history as a blind spot."""
        with suppress(OSError):
            self._see_stores(0)
        is_settled = self._writer.history.uses_async_io or (all_exited and not self.pending.may_change())
        if changes := self._mirror.unrecorded_changes():
            name = min(changes, key=lambda each: (getattr(changes[each], "kind", "") == "folder", each))
            self._mirror.add(Operation(Kind.WRITE, name, changes=changes), 0)
            if is_settled:
                self._note_blind_spot(name)

    def _note_blind_spot(self, name: str) -> None:
        how = "as in a reflink copy, or by another program"
        if self._writer.history.uses_async_io:
            how = "through io_uring or Linux AIO"
        self._writer.history.blind_spots.append(f"{name} changed with no system call that shows it, {how}")
