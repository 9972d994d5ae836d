"""Follows each content that a run writes, from its first operation through its renames to its end."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trainconform.audit.runs import Kind, Operation


@dataclass(eq=False)
class Version:
    """The numbers are indices of operations."""

    names: list[tuple[int, str]]
    """Each name that it has had, and since when."""
    appended: bool = False
    writes: list[int] = field(default_factory=list)
    destroyed: int | None = None

    @property
    def born(self) -> int:
        return self.names[0][0]

    def name_at(self, index: int) -> str:
        return next((name for since, name in reversed(self.names) if since <= index), self.names[0][1])


def versions_of(operations: Sequence[Operation]) -> list[Version]:
    """In the order of their birth."""
    versions: list[Version] = []
    living: dict[str, Version] = {}
    reopened: dict[str, Kind] = {}

    def destroy(name: str, index: int) -> None:
        if name in living:
            living.pop(name).destroyed = index

    def begin(name: str, index: int, appended: bool = False) -> None:
        if not appended:
            destroy(name, index)
        living[name] = Version([(index, name)], appended)
        versions.append(living[name])

    for index, operation in enumerate(operations):
        kind, name, source = operation.kind, operation.name, operation.source
        # mkstemp() makes an empty file, which is then opened again.
        is_blank = name in living and not living[name].writes and len(living[name].names) == 1
        if operation.error:
            continue
        if kind == Kind.CREATE:
            reopened.pop(name, None)
            if not is_blank:
                begin(name, index)
        elif kind in (Kind.APPEND, Kind.UPDATE):
            reopened[name] = kind
        elif kind == Kind.WRITE:
            how = reopened.pop(name, None)
            if name not in living or (how and not is_blank):
                begin(name, index, appended=how == Kind.APPEND)
            living[name].writes.append(index)
        elif kind == Kind.REMOVE:
            destroy(name, index)
        elif kind == Kind.LINK or (kind == Kind.RENAME and source.startswith("/")):
            begin(name, index)
            living[name].writes.append(index)
        elif kind == Kind.RENAME and source != name:
            destroy(name, index)
            for old in [each for each in living if each == source or each.startswith(f"{source}/")]:
                new = name + old.removeprefix(source)
                living[new] = living.pop(old)
                living[new].names.append((index, new))
    return versions
