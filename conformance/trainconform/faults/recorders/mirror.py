"""Keeps the recorded state in step with the real folder, change by change, without listing the folder."""

import os
import stat
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from trainconform.faults.content import Content, changed_span
from trainconform.faults.history import ROOT_NODE, Operation
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.state import DirEntry, FolderState, listing, read_entry

Changes = dict[str, DirEntry | None]
NAMELESS = "a file with no name"


class FolderMirror:
    def __init__(self, writer: HistoryWriter) -> None:
        self._writer = writer
        self._root = writer.root
        self.device = next(path for path in (self._root, *self._root.parents) if path.exists()).stat().st_dev
        self.entries = {entry.node: entry for entry in writer.state.values()}
        """By node. A file that was opened with no name is here too."""
        self.names: dict[int, list[str]] = defaultdict(list)
        for name, entry in writer.state.items():
            self.names[entry.node].append(name)
        # The filesystem gives an inode's number to the next file, so nodes have numbers of their own.
        self._numbers = count(max(self.entries, default=ROOT_NODE) + 1)
        self._nodes: dict[int, int] = {}
        self._inodes: dict[int, int] = {}
        for name, status in listing(self._root).items():
            if name in writer.state:
                self._register(writer.state[name].node, status)

    def _register(self, node: int, status: os.stat_result) -> None:
        self._nodes[status.st_ino], self._inodes[node] = node, status.st_ino

    def node_of(self, status: os.stat_result) -> int | None:
        if status.st_dev != self.device:
            return None
        if stat.S_ISDIR(status.st_mode) and self._root.exists() and status.st_ino == self._root.stat().st_ino:
            return ROOT_NODE
        return self._nodes.get(status.st_ino)

    def name_of(self, node: int) -> str:
        return next(iter(self.names[node]), NAMELESS) if node != ROOT_NODE else "."

    def new_file(self, status: os.stat_result) -> DirEntry:
        entry = DirEntry(
            "file", Content(), next(self._numbers), stat.S_IMODE(status.st_mode), status.st_mtime_ns
        )
        self._register(entry.node, status)
        self.entries[entry.node] = entry
        return entry

    def set_content(self, node: int, content: Content, status: os.stat_result) -> Changes:
        """Give the file new content, and return the changes."""
        old = self.entries[node]
        entry = self.entries[node] = DirEntry(old.kind, content, old.node, old.mode, status.st_mtime_ns)
        return dict.fromkeys(self.names[node], entry)

    def reread(self, node: int, path: str) -> tuple[Changes, tuple[int, int] | None]:
        """Find the changes and their span by reading the file, if a call does not say what it wrote."""
        content = self.entries[node].content
        span, size = changed_span(content, Path(path)), Path(path).stat().st_size
        if span is None and size >= content.size:
            return {}, None
        if size < content.size:
            content = content.resized(size)
        if span:
            content = self._writer.store.read_into(content, path, span[0], span[2])
        return self.set_content(node, content, Path(path).stat()), span and (span[0], span[2])

    def subtree(self, name: str) -> FolderState:
        state = self._writer.state
        if name in state and state[name].kind != "folder":
            return {name: state[name]}
        inside = f"{name}/" if name != "." else ""
        return {each: entry for each, entry in state.items() if each.startswith(inside) or each == name}

    def adopt(self, name: str, deep: bool = True) -> Changes:
        """The changes that add this name from the real folder, along with any unknown parent folders."""
        path = self._root / name
        found = {name: path.lstat()}
        if deep and stat.S_ISDIR(found[name].st_mode):
            found |= {f"{name}/{inner}": status for inner, status in listing(path).items()}
        changes = self.missing_folders(name)
        for each, status in found.items():
            if (node := self.node_of(status)) in self.entries and stat.S_ISREG(status.st_mode):
                changes[each] = self.entries[node or 0]
            elif entry := read_entry(self._root / each, status, self._writer.store):
                changes[each] = replace(entry, node=(node := next(self._numbers)))
                self._register(node, status)
        return changes

    def missing_folders(self, name: str) -> Changes:
        """Another process may have made them in a call that strace has not yet printed."""
        folder = name.rpartition("/")[0]
        return self.adopt(folder, deep=False) if folder and folder not in self._writer.state else {}

    def add(self, operation: Operation, pid: int) -> None:
        state = self._writer.state
        left = {state[name].node for name in operation.changes if name in state}
        for name, entry in operation.changes.items():
            if entry is None or name not in state or state[name].node != entry.node:
                self._rebind(name, entry)
                if name in (operation.name, operation.source):
                    operation.times |= self.fresh_times(name.rpartition("/")[0], operation.changes)
        for node in left:
            if not self.names[node]:
                self._forget(node)
        self._writer.add(operation, pid)

    def _rebind(self, name: str, entry: DirEntry | None) -> None:
        if before := self._writer.state.get(name):
            self.names[before.node].remove(name)
        if entry:
            self.names[entry.node].append(name)
            self.entries[entry.node] = entry

    def _forget(self, node: int) -> None:
        self.entries.pop(node, None)
        if self._nodes.get(inode := self._inodes.pop(node, 0)) == node:
            del self._nodes[inode]

    def fresh_times(self, name: str, skip: Changes) -> FolderState:
        """Mtimes matter, because a restart may pick the newest checkpoint by them."""
        if name in self._writer.state and name not in skip:
            with suppress(OSError):
                status, node = (self._root / name).lstat(), self._writer.state[name].node
                entry = self.entries[node] = replace(self.entries[node], mtime_ns=status.st_mtime_ns)
                return dict.fromkeys(self.names[node], entry)
        return {}

    def unrecorded_changes(self) -> Changes:
        """How the real folder differs from the state. This lists the whole folder."""
        state, real = self._writer.state, listing(self._root)
        changes: Changes = {name: None for name in state if name not in real}
        for name, status in real.items():
            with suppress(OSError):
                known = state.get(name)
                if known and known.node == self.node_of(status) and known.kind == "file":
                    changes |= self.reread(known.node, str(self._root / name))[0]
                elif known.node != self.node_of(status) if known else name not in self._writer.inputs:
                    changes[name] = self.adopt(name, deep=False).get(name)
        return {name: entry for name, entry in changes.items() if entry or name in state}
