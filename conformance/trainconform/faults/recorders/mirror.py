"""Keeps a journal's state in step with the real folder, at the cost of each change and not of a listing."""

import os
import stat
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from trainconform.faults.content import Content, changed_span
from trainconform.faults.history import ROOT_NODE, Operation
from trainconform.faults.recorders.journal import Journal
from trainconform.faults.state import Entry, FolderState, is_under, listing, read_entry

Changes = dict[str, Entry | None]
NAMELESS = "a file with no name"


class Mirror:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._root = journal.root
        self.device = next(path for path in (self._root, *self._root.parents) if path.exists()).stat().st_dev
        self.entries = {entry.node: entry for entry in journal.state.values()}
        """By node. A file that was opened with no name is here too."""
        self.names: dict[int, list[str]] = defaultdict(list)
        for name, entry in journal.state.items():
            self.names[entry.node].append(name)
        # The filesystem gives an inode's number to the next file, so nodes have numbers of their own.
        self._numbers = count(max(self.entries, default=ROOT_NODE) + 1)
        self._nodes: dict[int, int] = {}
        self._inodes: dict[int, int] = {}
        for name, status in listing(self._root).items():
            if name in journal.state:
                self._register(journal.state[name].node, status)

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

    def new_file(self, status: os.stat_result) -> Entry:
        entry = Entry(
            "file", Content(), next(self._numbers), stat.S_IMODE(status.st_mode), status.st_mtime_ns
        )
        self._register(entry.node, status)
        self.entries[entry.node] = entry
        return entry

    def holding(self, node: int, content: Content, status: os.stat_result) -> Changes:
        """The changes by which that file gets other bytes."""
        entry = self.entries[node] = replace(self.entries[node], content=content, mtime_ns=status.st_mtime_ns)
        return dict.fromkeys(self.names[node], entry)

    def reread(self, node: int, path: str) -> tuple[Changes, tuple[int, int] | None]:
        """The changes and their span, where a call does not say what it wrote."""
        content, data = self.entries[node].content, Path(path).read_bytes()
        span = changed_span(content.read(), data)
        if span is None and len(data) == content.size:
            return {}, None
        if len(data) < content.size:
            content = content.resized(len(data))
        if span:
            content = self._journal.store.read_into(content, path, span[0], span[2])
        return self.holding(node, content, Path(path).stat()), span and (span[0], span[2])

    def subtree(self, name: str) -> FolderState:
        state = self._journal.state
        if name in state and state[name].kind != "folder":
            return {name: state[name]}
        return {each: entry for each, entry in state.items() if is_under(each, name)}

    def adopt(self, name: str, deep: bool = True) -> Changes:
        """The changes that bring in what now has that name, and any folder above it that is not known."""
        path = self._root / name
        found = {name: path.lstat()}
        if deep and stat.S_ISDIR(found[name].st_mode):
            found |= {f"{name}/{inner}": status for inner, status in listing(path).items()}
        changes = self.missing_folders(name)
        for each, status in found.items():
            if (node := self.node_of(status)) in self.entries and stat.S_ISREG(status.st_mode):
                changes[each] = self.entries[node or 0]
            elif entry := read_entry(self._root / each, status, self._journal.store):
                changes[each] = replace(entry, node=(node := next(self._numbers)))
                self._register(node, status)
        return changes

    def missing_folders(self, name: str) -> Changes:
        """Another process may have made them in a call that strace has not yet printed."""
        folder = name.rpartition("/")[0]
        return self.adopt(folder, deep=False) if folder and folder not in self._journal.state else {}

    def add(self, operation: Operation, pid: int) -> None:
        state = self._journal.state
        left = {state[name].node for name in operation.changes if name in state}
        for name, entry in operation.changes.items():
            if entry is None or name not in state or state[name].node != entry.node:
                self._rebind(name, entry)
                if name in (operation.name, operation.source):
                    operation.times |= self.fresh_times(name.rpartition("/")[0], operation.changes)
        for node in left:
            if not self.names[node]:
                self._forget(node)
        self._journal.add(operation, pid)

    def _rebind(self, name: str, entry: Entry | None) -> None:
        if before := self._journal.state.get(name):
            self.names[before.node].remove(name)
        if entry:
            self.names[entry.node].append(name)
            self.entries[entry.node] = entry

    def _forget(self, node: int) -> None:
        self.entries.pop(node, None)
        if self._nodes.get(inode := self._inodes.pop(node, 0)) == node:
            del self._nodes[inode]

    def fresh_times(self, name: str, but_for: Changes) -> FolderState:
        """A restart may take the entry with the latest time for the newest."""
        if name in self._journal.state and name not in but_for:
            with suppress(OSError):
                status, node = (self._root / name).lstat(), self._journal.state[name].node
                entry = self.entries[node] = replace(self.entries[node], mtime_ns=status.st_mtime_ns)
                return dict.fromkeys(self.names[node], entry)
        return {}

    def strays(self) -> Changes:
        """How the real folder differs from the state. This one does list it."""
        state, real = self._journal.state, listing(self._root)
        changes: Changes = {name: None for name in state if name not in real}
        for name, status in real.items():
            with suppress(OSError):
                known = state.get(name)
                if known and known.node == self.node_of(status) and known.kind == "file":
                    changes |= self.reread(known.node, str(self._root / name))[0]
                elif not known or known.node != self.node_of(status):
                    changes[name] = self.adopt(name, deep=False).get(name)
        return {name: entry for name, entry in changes.items() if entry or name in state}
