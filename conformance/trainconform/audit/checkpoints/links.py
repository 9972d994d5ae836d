"""Finds a link such as `last.ckpt` that is recreated although nothing new was saved."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from trainconform.audit.checkpoints.layout import Layout
from trainconform.audit.checkpoints.saves import Save
from trainconform.faults.history import History, Kind


@dataclass(frozen=True)
class StaleLink:
    name: str
    save: int
    """The number of the save that it points to."""
    index: int
    """The last operation that creates it before the next save."""
    repeats: int
    """How many more times it was created than in an ordinary save."""
    is_last: bool
    """No save follows. A command may then recreate it on exit, with no training in between."""


def stale_links(history: History, layout: Layout, saves: list[Save]) -> Iterator[StaleLink]:
    for name, made in _link_creations(history, layout).items():
        ends = [*(save.main.finished for save in saves[1:]), len(history.operations)]
        groups = [
            [at for at in made if save.main.finished <= at < end]
            for save, end in zip(saves, ends, strict=True)
        ]
        # Recreating it is normal if every save does so.
        usual = max(1, min(map(len, groups))) if len(saves) > 1 else 1
        save, group = max(zip(saves, groups, strict=True), key=lambda each: len(each[1]))
        if len(group) > usual:
            yield StaleLink(name, save.number, group[-1], len(group) - usual, save is saves[-1])


def _link_creations(history: History, layout: Layout) -> dict[str, list[int]]:
    """For each name that a restart reads, the operations that make it a symlink or a hard link."""
    made: dict[str, list[int]] = defaultdict(list)
    names = Counter(entry.node for entry in history.start.values())
    for index, operation, state in history.replay():
        names.subtract(entry.node for entry in operation.replaced.values())
        names.update(entry.node for entry in operation.changes.values() if entry)
        entry = state.get(operation.name)
        if entry and operation.kind in (Kind.LINK, Kind.RENAME) and layout.is_read(operation.name):
            made[operation.name] += [index] if entry.kind == "link" or names[entry.node] > 1 else []
    return made
