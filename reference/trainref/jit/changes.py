"""What a capture's code has changed outside itself. A program would not change it again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trainref.jit.guards import Guard, Items, is_same
from trainref.jit.surroundings import Surroundings
from trainref.static.symbol import Symbol
from trainref.tensor.capturing import CaptureError


class Appended(NamedTuple):
    name: str
    target: list[Any]
    items: list[Any]


def take_appended(surroundings: Surroundings) -> list[Appended]:
    """Take off what was appended to the lists that the code does not read. Each run will append its own."""
    taken = []
    while surroundings.logs:
        name, target, before = surroundings.logs.popitem()[1]
        taken.append(Appended(name, target, target[len(before.items) :]))
        del target[len(before.items) :]
    return taken


def take_back(surroundings: Surroundings) -> None:
    """Leave all as it was before the capture."""
    take_appended(surroundings)
    # The latest first, since an earlier guard of the same container holds an earlier state of it.
    for guard in reversed(surroundings.guards.values()):
        if guard.restore is not None and not guard.holds():
            guard.restore(guard.value)


def refuse_changes(surroundings: Surroundings) -> None:
    """Raise for any change but a new entry in a cache. That one stays, and the next call captures again."""
    changed = {
        guard.name: key
        for key, guard in surroundings.guards.items()
        if guard.restore is not None and not guard.holds() and not _is_filled(guard, surroundings)
    }
    if drawn := [name for name, key in changed.items() if key[1] == "generator"]:
        raise CaptureError(
            f"the captured code draws from {', '.join(drawn)}, and a program would repeat this run's values "
            "for ever. Draw with trainref.rand() and the like, or draw outside and pass the values in."
        )
    if changed:
        raise CaptureError(
            f"the captured code sets {', '.join(changed)}, which a program would not do again. Keep such "
            "state in a buffer, changed in place; if it is set only once, call the layer before capturing it."
        )


def _is_filled(guard: Guard, surroundings: Surroundings) -> bool:
    if guard not in surroundings.caches:
        return False
    cache, now = surroundings.caches[guard], guard.read()
    if isinstance(cache, set):
        return cache.issuperset(guard.value.items)
    if isinstance(now, Items):
        before, now = guard.value.pairs(), now.pairs()
        if not all(key in now and is_same(now[key], value) for key, value in before.items()):
            return False
    return not any(isinstance(each, Symbol) for each in leaves(now))


def leaves(tree: Any) -> Iterator[Any]:
    pending, seen = [tree], set()
    while pending:
        if not isinstance(node := pending.pop(), dict | list | tuple):
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            pending += node.values() if isinstance(node, dict) else node
