"""The points in a history at which a kill can land, and the state that each leaves."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from trainconform.faults.content import changed_span
from trainconform.faults.history import History, Kind
from trainconform.faults.state import FolderState, with_content
from trainconform.faults.versions import Version


@dataclass(frozen=True)
class KillPoint:
    index: int
    """The index of the last operation that has begun."""
    cut: int | None = None
    """The byte of the file that the write has reached, if the kill lands inside it."""
    backwards: bool = False
    """The bytes after the cut are written, and not those before."""

    @property
    def order(self) -> tuple[int, bool, int]:
        return self.index, self.cut is None, self.cut or 0

    def state_in(self, history: History) -> FolderState:
        state = history.state_after(self.index)
        if self.cut is None or (operation := history.operations[self.index]).span is None:
            return state
        name, (start, stop) = next(iter(operation.changes)), operation.span
        span = (self.cut, stop) if self.backwards else (start, self.cut)
        return with_content(state, name, operation.replaced[name].content.torn(state[name].content, *span))

    def where_in(self, history: History) -> str:
        if self.index < 0:
            return "before its first file operation"
        operation = history.operations[self.index]
        if self.cut is not None:
            return f"inside `{operation}`, at byte {self.cut:,}"
        return f"after `{operation}`" + (f", at byte {operation.span[1]:,}" if operation.span else "")

    def reversed_in(self, history: History) -> "KillPoint | None":
        """For a cut in stores to a memory map, whose order is unknown: the same cut in the opposite order."""
        operation = history.operations[self.index] if self.cut is not None else None
        if operation is None or operation.call or operation.span is None:
            return None
        is_overwrite = operation.span[0] < next(iter(operation.replaced.values())).size
        return replace(self, backwards=True) if is_overwrite else None


def after_each_change(history: History, first: int, last: int) -> list[KillPoint]:
    points, has_changed = [], False
    for index in range(first, last + 1):
        has_changed |= bool(history.operations[index].changes)
        if has_changed and history.operations[index].seen:
            points.append(KillPoint(index))
            has_changed = False
    return points


def inside_writes(history: History, version: Version) -> dict[str, KillPoint]:
    """The points just after the "first" changed byte, in the "middle", and just before the "last"."""
    size = version.content.size
    span = changed_span(version.base, version.content) if version.base.size else (0, size // 2, size)
    if span is None:
        return {}
    points = {}
    for label, byte in {"first": span[0] + 1, "middle": span[1], "last": span[2] - 1}.items():
        for index in version.writes if span[0] < byte < span[2] else ():
            operation = history.operations[index]
            start, stop = operation.span or (0, 0)
            if operation.kind == Kind.WRITE and start < byte <= stop:
                points[label] = KillPoint(index, byte if byte < stop else None)
                break
    return points


def in_order(points: Iterable[KillPoint]) -> list[KillPoint]:
    return sorted(set(points), key=lambda point: point.order)
