"""Follows each version of a file, from its first operation through its renames and links."""

from collections.abc import Collection
from dataclasses import dataclass, field

from trainconform.faults.content import Content
from trainconform.faults.history import History, Kind


@dataclass(eq=False)
class Version:
    """The numbers are indices of operations."""

    node: int
    first_op: int
    base: Content
    """What the file held before. Empty unless it is written in place."""
    content: Content
    is_link: bool = False
    names: list[tuple[int, str]] = field(default_factory=list)
    """Each name that it has had, and since when."""
    writes: list[int] = field(default_factory=list)

    @property
    def first_write(self) -> int:
        return min(self.writes, default=self.first_op)


def versions_of(history: History, rewrites: Collection[int] = ()) -> list[Version]:
    """Oldest first. Each write in `rewrites` begins a new version of its file, in place."""
    versions: list[Version] = []
    latest: dict[int, Version] = {}
    older = {entry.node for entry in history.start.values()}
    for index, operation, _ in history.replay():
        is_write = operation.kind in (Kind.WRITE, Kind.RESIZE)
        begun = set()
        for name, entry in operation.changes.items():
            if entry is None or entry.kind == "folder":
                continue
            before, version = operation.replaced.get(name), latest.get(entry.node)
            is_same_file = before is not None and before.node == entry.node
            if version is None:
                is_new = is_same_file or entry.node not in older or operation.kind == Kind.CREATE
            else:
                is_new = (is_same_file and not entry.size) or index in rewrites
                is_new |= operation.kind == Kind.CREATE
            if is_new and entry.node not in begun:
                base = before.content if before and is_same_file and entry.size else Content()
                version = latest[entry.node] = Version(entry.node, index, base, base, entry.kind == "link")
                versions.append(version)
                begun.add(entry.node)
            if version is None:
                continue
            version.content = entry.content
            if entry.node in begun or not is_same_file:
                version.names.append((index, name))
            if is_write and version.writes[-1:] != [index]:
                version.writes.append(index)
    return versions
