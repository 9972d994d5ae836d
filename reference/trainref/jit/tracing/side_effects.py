"""The changes that captured code made to external objects. A program would not repeat them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trainref.jit.pytree import is_plain
from trainref.jit.tracing.guard_builder import GuardBuilder
from trainref.jit.tracing.guards import ABSENT, Contents, Guard, is_same
from trainref.nn import Layer
from trainref.static.symbol import Symbol
from trainref.tensor import Parameter, Tensor
from trainref.tensor.capturing import CaptureError
from trainref.tensor.sym_int import SymInt


class Appended(NamedTuple):
    target: list[Any]
    items: list[Any]


def take_appended(builder: GuardBuilder) -> list[Appended]:
    """Remove and return what was appended to lists that the code does not read. Each run appends its own."""
    taken = []
    for target, before in list(builder.appended.values()):
        items = target[len(before.items) :]
        if all(isinstance(each, Tensor) or is_plain(each) for each in leaves(items)):
            taken.append(Appended(target, items))
            del target[len(before.items) :], builder.appended[id(target)]
        else:  # a run could not make these again, so this is a change like any other
            builder.escape(target)
    return taken


def undo_changes(builder: GuardBuilder) -> None:
    """Restore everything to its state before the capture."""
    take_appended(builder)
    # The latest first, since an earlier guard of the same container holds an earlier state of it.
    for guard in reversed(builder.guards.values()):
        if guard.restore is not None and not guard.holds():
            guard.restore(guard.value)


def refuse_changes(builder: GuardBuilder, is_portable: bool) -> None:
    """Raise for changes that must not stay. Any other fails its guard, and causes a new capture."""
    refused = {
        guard.name: key
        for key, guard in builder.guards.items()
        if guard.restore is not None and not guard.holds() and not _may_stay(guard, builder, is_portable)
    }
    sources = [name for name, key in refused.items() if key[1] == "generator"]
    if is_portable and (sources := sources + builder.random_sources):
        raise CaptureError(
            f"the captured code draws from {', '.join(dict.fromkeys(sources))}, and a program would repeat "
            "this run's values forever. Draw with trainref.rand() and the like, or pass the values in."
        )
    if refused:
        raise CaptureError(
            f"the captured code sets {', '.join(refused)}, which a program would not do again. Return the "
            "value, or keep it in a buffer, changed in place; if it is set only once, call the layer before "
            "capturing it."
        )


def _may_stay(guard: Guard, builder: GuardBuilder, is_portable: bool) -> bool:
    if _keeps_a_symbol(guard, builder):
        return False
    return _is_filled(guard) or not (is_portable or guard.is_variable)


def _keeps_a_symbol(guard: Guard, builder: GuardBuilder) -> bool:
    """A new weight counts as one, since the draws for its first values were only the example's."""
    now = guard.read()
    for each in leaves(now.items if type(now) is Contents else now):
        has_weights = isinstance(each, Parameter) or (isinstance(each, Layer) and each.parameters())
        if isinstance(each, Symbol | SymInt) or (has_weights and not builder.is_external(each)):
            return True
    return False


def _is_filled(guard: Guard) -> bool:
    """Whether something that was missing has got its first value, as in a cache."""
    before = guard.value
    if not isinstance(before, Contents):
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
