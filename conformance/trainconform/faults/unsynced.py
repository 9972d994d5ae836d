"""Tracks what is only in the page cache: data until its file is synced, a name until its folder is."""

from trainconform.faults.history import ROOT_NODE, Kind, Operation
from trainconform.faults.state import FolderState

_Slot = tuple[int, str]
"""A folder's node, and a name in it."""
_EVERY_BYTE = (0, 1 << 63)


class Unsynced:
    def __init__(self) -> None:
        self.spans: dict[int, list[tuple[int, int]]] = {}
        """By file, the bytes that are not synced."""
        self.slots: dict[_Slot, list[int | None]] = {}
        """For each unsynced name, the nodes that it has pointed to since its last sync."""

    def apply(self, operation: Operation, state: FolderState) -> None:
        """`state` is the one after the operation."""
        node = operation.node
        if operation.kind == Kind.SYNC:
            self._sync(node, operation.span)
        elif operation.kind in (Kind.WRITE, Kind.RESIZE) and node is not None:
            if not operation.synced:
                self.spans.setdefault(node, []).append(operation.span or (0, 0))
            elif operation.span:
                self._sync_span(node, operation.span)
        elif operation.kind == Kind.CREATE and node is not None and operation.replaced:
            self.spans[node] = [(0, 0)]
        self.spans |= {each: [_EVERY_BYTE] for each in operation.unsynced}
        # What is inside a renamed folder keeps its name in that folder.
        for name in {operation.name, operation.source} & operation.changes.keys():
            before, after = (
                each.node if each else None for each in (operation.replaced.get(name), state.get(name))
            )
            if before != after:
                self.slots.setdefault(slot_of(name, state), [before]).append(after)

    def _sync(self, node: int | None, span: tuple[int, int] | None) -> None:
        if node is None:
            self.spans, self.slots = {}, {}
        else:
            self._sync_span(node, span or _EVERY_BYTE)
            self.slots = {slot: held for slot, held in self.slots.items() if slot[0] != node}

    def _sync_span(self, node: int, span: tuple[int, int]) -> None:
        """An empty span is a change of size, which any sync of the file covers."""
        parts = [
            part
            for start, stop in self.spans.pop(node, [])
            for part in ((start, min(stop, span[0])), (max(start, span[1]), stop))
        ]
        if left := [(start, stop) for start, stop in parts if start < stop]:
            self.spans[node] = left


def slot_of(name: str, state: FolderState) -> _Slot:
    folder, _, base = name.rpartition("/")
    return state[folder].node if folder in state else ROOT_NODE, base
