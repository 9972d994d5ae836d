"""What a capture's code has changed outside itself. A program would not change it again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trainref.jit.guards import ABSENT, Guard, Items, is_same
from trainref.jit.surroundings import Surroundings
from trainref.jit.trees import is_plain
from trainref.nn import Layer
from trainref.static.symbol import Symbol
from trainref.tensor import Parameter, Tensor
from trainref.tensor.capturing import CaptureError
from trainref.tensor.number import Number


class Appended(NamedTuple):
    target: list[Any]
    items: list[Any]


def take_appended(surroundings: Surroundings) -> list[Appended]:
    """Take off what was appended to the lists that the code does not read. Each run will append its own."""
    taken = []
    for target, before in list(surroundings.logs.values()):
        items = target[len(before.items) :]
        if all(isinstance(each, Tensor) or is_plain(each) for each in leaves(items)):
            taken.append(Appended(target, items))
            del target[len(before.items) :], surroundings.logs[id(target)]
        else:  # a run could not make these again, so this is a change like any other
            surroundings.escape(target)
    return taken


def take_back(surroundings: Surroundings) -> None:
    """Leave all as it was before the capture."""
    take_appended(surroundings)
    # The latest first, since an earlier guard of the same container holds an earlier state of it.
    for guard in reversed(surroundings.guards.values()):
        if guard.restore is not None and not guard.holds():
            guard.restore(guard.value)


def refuse_changes(surroundings: Surroundings, is_portable: bool) -> None:
    """A change that is not refused stays, as this call's own. Its guard fails, so the program runs once."""
    refused = {
        guard.name: key
        for key, guard in surroundings.guards.items()
        if guard.restore is not None and not guard.holds() and not _may_stay(guard, surroundings, is_portable)
    }
    sources = [name for name, key in refused.items() if key[1] == "generator"]
    if is_portable and (sources := sources + surroundings.sources):
        raise CaptureError(
            f"the captured code draws from {', '.join(dict.fromkeys(sources))}, and a program would repeat "
            "this run's values for ever. Draw with trainref.rand() and the like, or pass the values in."
        )
    if refused:
        raise CaptureError(
            f"the captured code sets {', '.join(refused)}, which a program would not do again. Return the "
            "value, or keep it in a buffer, changed in place; if it is set only once, call the layer before "
            "capturing it."
        )


def _may_stay(guard: Guard, surroundings: Surroundings, is_portable: bool) -> bool:
    if _keeps_a_symbol(guard, surroundings):
        return False
    return _is_filled(guard) or not (is_portable or guard.is_variable)


def _keeps_a_symbol(guard: Guard, surroundings: Surroundings) -> bool:
    """A new weight counts as one, since the draws for its first values were only the example's."""
    now = guard.read()
    for each in leaves(now.items if type(now) is Items else now):
        has_weights = isinstance(each, Parameter) or (isinstance(each, Layer) and each.parameters())
        if isinstance(each, Symbol | Number) or (has_weights and not surroundings.knows(each)):
            return True
    return False


def _is_filled(guard: Guard) -> bool:
    """Whether something that was missing has got its first value, as in a cache."""
    before = guard.value
    if not isinstance(before, Items):
        return before is ABSENT or before is None
    if before.kind is set:
        return set(guard.read().items).issuperset(before.items)
    if before.kind is dict:
        now = guard.read().pairs()
        return all(key in now and is_same(now[key], value) for key, value in before.pairs().items())
    return False


def leaves(tree: Any) -> Iterator[Any]:
    pending, seen = [tree], set()
    while pending:
        if not isinstance(node := pending.pop(), dict | list | tuple):
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            pending += node.values() if isinstance(node, dict) else node
