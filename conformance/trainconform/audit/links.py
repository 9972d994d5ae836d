"""Finds a link such as `last.ckpt` that is made anew though nothing new was saved."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from trainconform.audit.layout import Layout
from trainconform.audit.saves import Save
from trainconform.faults.history import History, Kind


@dataclass(frozen=True)
class IdleLink:
    name: str
    save: int
    """The number of the save that it leads to."""
    index: int
    """The last operation that makes it before the next save."""
    idle: int
    """How often it was made since it first led there."""
    is_last: bool
    """No save follows. A command may then make it once more as it ends, with no work in between."""


def idle_links(history: History, layout: Layout, saves: list[Save]) -> Iterator[IdleLink]:
    for name, made in _makings(history, layout).items():
        ends = [*(save.main.finished for save in saves[1:]), len(history.operations)]
        groups = [
            [at for at in made if save.main.finished <= at < end]
            for save, end in zip(saves, ends, strict=True)
        ]
        # What each save does is no sign of anything.
        usual = max(1, min(map(len, groups))) if len(saves) > 1 else 1
        save, group = max(zip(saves, groups, strict=True), key=lambda each: len(each[1]))
        if len(group) > usual:
            yield IdleLink(name, save.number, group[-1], len(group) - usual, save is saves[-1])


def _makings(history: History, layout: Layout) -> dict[str, list[int]]:
    """Where each name that a restart reads is given to a symbolic link, or to a file with another name."""
    made: dict[str, list[int]] = defaultdict(list)
    for index, operation, state in history.replay():
        entry = state.get(operation.name)
        if entry and operation.kind in (Kind.LINK, Kind.RENAME) and layout.is_read(operation.name):
            names = sum(each.node == entry.node for each in state.values())
            made[operation.name] += [index] if entry.kind == "link" or names > 1 else []
    return made
