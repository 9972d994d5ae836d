"""Finds where each save begins in a file that is overwritten in place."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from trainconform.faults.history import History, Kind

_LARGE_SHARE = 1 / 3


@dataclass
class _Pass:
    """Writes that go forward through a file, with no sync between them."""

    first: int
    size: int
    """The file's size before the pass."""
    is_reopened: bool
    is_mapped: bool
    overwritten: int = 0


def rewrites_in(history: History, is_replaced: Callable[[str], bool]) -> set[int]:
    """The writes that begin a new version. `is_replaced` is true of names that get a new file per save.

    Not every overwrite counts: such a file may be reopened to finish it, and any writer may fill in a header.
    """
    found: set[int] = set()
    for passes in _passes(history):
        sessions: list[list[_Pass]] = []
        for each in passes:
            if each.is_reopened or not sessions:
                sessions.append([])
            sessions[-1].append(each)
        kept_open = not is_replaced(history.operations[passes[0].first].name)
        found.update(
            session[0].first
            for session in sessions[1:]
            if kept_open or sum(each.overwritten for each in session) > _LARGE_SHARE * session[0].size
        )
        largest = max(passes, key=lambda each: each.overwritten)
        is_large = largest.is_mapped or largest.overwritten > _LARGE_SHARE * largest.size
        if kept_open and len(sessions) == 1 and is_large:
            least = largest.overwritten * _LARGE_SHARE
            found.update(each.first for each in passes[1:] if each.overwritten > least)
    return found


def _passes(history: History) -> list[list[_Pass]]:
    """The passes over each file. Creating or truncating the file starts a new list."""
    finished: list[list[_Pass]] = []
    current: dict[int, list[_Pass]] = defaultdict(list)
    position: dict[int, int] = {}
    reopened: set[int] = set()
    for index, operation, _ in history.replay():
        node, span = operation.node or 0, operation.span
        if operation.kind == Kind.CREATE or any(
            each and not each.size for each in operation.changes.values()
        ):
            finished.append(current.pop(node, []))
        elif operation.kind in (Kind.APPEND, Kind.UPDATE):
            reopened.add(node)
        elif operation.kind == Kind.SYNC:
            position.pop(node, None)
        elif operation.kind == Kind.WRITE and span and operation.replaced:
            goes_on = node not in reopened and position.get(node, span[0] + 1) <= span[0]
            if not (current[node] and goes_on):
                size = next(iter(operation.replaced.values())).size
                current[node].append(_Pass(index, size, node in reopened, operation.call is None))
            latest = current[node][-1]
            latest.overwritten += max(0, min(span[1], latest.size) - span[0])
            position[node] = span[1]
            reopened.discard(node)
    return [passes for passes in [*finished, *current.values()] if passes]
