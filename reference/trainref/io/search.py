"""Finds the random generators that a dataset or a trainer can reach, and notices when it makes another.

The search is breadth first. Its cost does not grow with the number of rows, but for one pass over their
types: of a large container it takes a sample first, and the other rows only while a budget lasts. If a
read then draws from a generator that was not found, the search goes on until it has that one.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import compress, count, islice
from operator import is_
from types import FunctionType
from typing import Any

import numpy as np

from trainref.io.generators import Generator, cached_by_class, is_global, kind_of
from trainref.io.references import Holder, Opaque, holders_in, is_leaf, is_library
from trainref.io.strays import living_generators, noting_draws

_MOST_GENERATORS = 1000  # in a dataset, since each is seeded for each batch
_SMALL = 64  # entries of a container that is searched whole, and watched
_SAMPLE = 16
_MOST_OBJECTS, _MOST_SPARE_OBJECTS, _MOST_NEW_OBJECTS = 100_000, 5_000, 1_000
_MOST_TYPE_CHECKS = 5_000_000
_MOST_WATCHES = 1000
_FEW = 8  # a container with more entries holds rows, which are not watched

_Entry = tuple[str, Any, bool]  # a path, what is there, and whether that is in a row


@dataclass(slots=True)
class _Watch:
    path: str
    holder: Holder
    values: list[Any]
    inner: list["_Watch"] = field(default_factory=list)  # on what its last change brought


class HeldGenerators(Opaque):
    """`found` has each generator by the path at which it was first seen, such as "dataset.transform.rng".

    What `skips` is true of is not looked into. With `to_seed`, too many generators are refused.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        skips: Callable[[object], bool] | None = None,
        to_seed: bool = False,
    ) -> None:
        self.found: dict[str, Generator] = {}
        self.remade: set[str] = set()  # paths at which each read makes a new one, from a seed of its choice
        self._roots, self._skips, self._to_seed = roots, skips, to_seed
        self._watches: list[_Watch] = []
        self._is_stale = True
        self._strays: dict[int, Generator] | None = None
        self._wanted: dict[int, Generator] = {}  # strays that turned out to be in a row
        self._found_late: set[str] = set()

    def update(self) -> None:
        """Search again if anything that was searched has been replaced."""
        self.newly_made()
        if self._is_stale:
            self._search()

    def dump(self) -> dict[str, str]:
        self.update()
        return {path: generator.dump() for path, generator in self.found.items()}

    def load(self, states: Mapping[str, str] | None) -> None:
        if states:
            self.update()
            for path in states.keys() & self.found.keys():
                self.found[path].load(states[path])

    def newly_made(self) -> set[str]:
        """The paths of generators that have appeared since the last call. It is quick if none has."""
        paths = self._new_under(self._watches)
        if paths:
            self._search()
        late, self._found_late = self._found_late, set()
        return paths | late

    def reading(self) -> AbstractContextManager[None]:
        """A generator that is found only by its draws in here is put back, and counts as newly made."""
        return self._watching(self._strays) if self._strays else nullcontext()

    @contextmanager
    def _watching(self, strays: dict[int, Generator]) -> Iterator[None]:
        with noting_draws(strays.values()) as drawn:
            yield
        if drawn:
            self._wanted |= {id(each.native): strays.pop(id(each.native)) for each, _ in drawn}
            known = set(self.found)
            self._search()
            self._found_late = self.found.keys() - known
            held = {id(each.native) for each in self.found.values()}
            for generator, state in drawn:
                if id(generator.native) in held:
                    generator.set_state(state)
                else:
                    del self._wanted[id(generator.native)]  # a library's, or another thread's

    def _search(self) -> None:
        search = _Search(self._skips, self._to_seed)
        search.run(((path, root, False) for path, root in self._roots.items()), _MOST_OBJECTS)
        search.go_on_to(set(self._wanted))
        self.found = _with_first_names(search.found, self.found)
        self._watches, self._is_stale = search.watches, False
        if self._to_seed and self._strays is None and not search.is_complete:
            self._strays = living_generators()
        if self._strays:
            for generator in self.found.values():
                self._strays.pop(id(generator.native), None)

    def _new_under(self, watches: list[_Watch]) -> set[str]:
        paths: set[str] = set()
        for watch in watches:
            values = watch.holder.values()
            if len(values) != len(watch.values) or not all(map(is_, values, watch.values)):
                paths |= self._after_change(watch)
            if watch.inner:
                paths |= self._new_under(watch.inner)
        return paths

    def _after_change(self, watch: _Watch) -> set[str]:
        earlier, holder = watch.values, watch.holder
        old, watch.values = set(map(id, earlier)), list(holder.values())
        new = [
            (watch.path + _label(holder, name), value, False)
            for name, value in _entries(holder, watch.values)
            if id(value) not in old and not is_leaf(type(value))
        ]
        has_outgrown = holder.is_container and len(watch.values) > _SMALL
        if has_outgrown:
            watch.holder, watch.values = Holder(tuple), []  # a cache of rows
        if not new:
            return set()
        search = _Search(self._skips, self._to_seed, passing=old)
        search.run(new, _MOST_NEW_OBJECTS)
        watch.inner, self._is_stale = search.watches, True
        known = {id(generator.native) for generator in self.found.values()}
        paths = {path for path, each in search.found.items() if id(each.native) not in known} - self.remade
        if paths and has_outgrown and self._to_seed:
            raise _too_many(_SMALL, min(paths))
        return paths


class _Search:
    def __init__(
        self, skips: Callable[[object], bool] | None, to_seed: bool, passing: Iterable[int] = ()
    ) -> None:
        self._skips, self._to_seed = skips, to_seed
        self.found: dict[str, Generator] = {}
        self.watches: list[_Watch] = []
        self._seen: dict[int, object] = dict.fromkeys(passing)
        self._queue: deque[_Entry] = deque()
        self._spare: deque[Iterator[_Entry]] = deque()
        self._count = 0
        self._type_checks_left = _MOST_TYPE_CHECKS

    @property
    def is_complete(self) -> bool:
        return not self._queue and not self._spare

    def run(self, roots: Iterable[_Entry], budget: int) -> None:
        self._queue += roots
        self._visit_queue(budget)
        left = spare_budget = min(budget, _MOST_SPARE_OBJECTS)
        while not self.is_complete and left > 0:
            before = len(self.found)
            left = self._visit_next_row(left)
            if len(self.found) > before:
                left = spare_budget  # rows that have their own generators are all searched

    def go_on_to(self, wanted: set[int]) -> None:
        while not self.is_complete and not self._seen.keys() >= wanted:
            self._visit_next_row(sys.maxsize)

    def _visit_next_row(self, budget: int) -> int:
        if self._queue:
            return self._visit_queue(budget)
        if (entry := next(self._spare[0], None)) is None:
            self._spare.popleft()
            return budget
        self._spare.rotate(-1)  # a small container does not wait for a large one
        self._queue.append(entry)
        return self._visit_queue(budget)

    def _visit_queue(self, budget: int) -> int:
        while self._queue and budget > 0:
            budget -= 1
            path, thing, is_in_row = self._queue.popleft()
            if id(thing) in self._seen or (self._skips and self._skips(thing)):
                continue
            self._seen[id(thing)] = thing
            if (kind := kind_of(type(thing))) is not None:
                if is_global(thing):
                    continue
                self._add(path, kind(thing))
            for holder in holders_in(thing):
                self._open(path, holder, is_in_row)
        return budget

    def _add(self, path: str, generator: Generator) -> None:
        self._count += not isinstance(generator.native, np.random.SeedSequence)  # a bit generator has one
        if self._to_seed and self._count > _MOST_GENERATORS:
            raise _too_many(_MOST_GENERATORS, path)
        self.found[path if path not in self.found else f"{path}#{len(self.found)}"] = generator

    def _open(self, path: str, holder: Holder, is_in_row: bool) -> None:
        values = holder.values()
        if holder.is_container and len(values) > _SMALL:
            self._sample(path, values)
            return
        values = list(values)
        if (
            holder.can_change
            and not is_in_row
            and (len(self.watches) < _MOST_WATCHES or any(map(_is_generator, map(type, values))))
        ):
            self.watches.append(_Watch(path, holder, values))
        has_rows = holder.is_container and len(values) > _FEW
        rows: list[_Entry] = []
        for name, value in _entries(holder, values):
            if not is_leaf(type(value)):
                is_data = not _may_draw(type(value))
                entry = path + _label(holder, name), value, is_data and (has_rows or is_in_row)
                (rows if has_rows and is_data else self._queue).append(entry)
        if rows:
            self._spare.append(iter(rows))

    def _sample(self, path: str, values: Any) -> None:
        is_checked = len(values) <= self._type_checks_left
        self._type_checks_left -= len(values) * is_checked
        rows = values if isinstance(values, list | tuple) else list(values)
        picks = {*range(0, len(rows), len(rows) // _SAMPLE), *range(len(rows) - 4, len(rows))}
        if is_checked:
            kinds = {kind for kind in set(map(type, rows)) if not is_leaf(kind)}
            if not kinds:
                return
            # The sample has rows of each type, and all of those that are not mere data.
            wanted = set(filter(_may_draw, kinds)) | (kinds - {type(rows[index]) for index in picks})
            if wanted:
                matches = compress(count(), map(wanted.__contains__, map(type, rows)))
                picks.update(islice(matches, 2 * _MOST_GENERATORS))
        self._queue += (
            (f"{path}[{index}]", rows[index], not _may_draw(type(rows[index]))) for index in sorted(picks)
        )
        self._spare.append((f"{path}[{index}]", row, True) for index, row in enumerate(rows))


def _with_first_names(found: dict[str, Generator], earlier: dict[str, Generator]) -> dict[str, Generator]:
    """A shorter path may have come up since, which a restart or another worker would not have."""
    names = {id(each.native): path for path, each in earlier.items()}
    renamed = {path: each for path, each in found.items() if id(each.native) not in names}
    for each in found.values():
        if (name := names.get(id(each.native))) is not None:
            while name in renamed:  # a new one has taken its place
                name += "'"
            renamed[name] = each
    return renamed


def _too_many(limit: int, path: str) -> ValueError:
    return ValueError(
        f"found more than {limit} random generators, such as {path}, too many to seed for each batch. "
        "Share one, or make one from the index in __getitem__ and do not keep it"
    )


@cached_by_class
def _is_generator(cls: type) -> bool:
    return kind_of(cls) is not None or issubclass(cls, np.random.Generator)


@cached_by_class
def _may_draw(cls: type) -> bool:
    """Whether it is a generator, a function, a transform or a dataset."""
    if _is_generator(cls) or any("__call__" in vars(base) for base in cls.__mro__):
        return True
    readers = (getattr(cls, name, None) for name in ("__getitem__", "__iter__"))
    return not is_library(cls.__module__) and any(isinstance(each, FunctionType) for each in readers)


def _entries(holder: Holder, values: list[Any]) -> Iterable[tuple[Any, Any]]:
    return enumerate(values) if holder.names is None else zip(list(holder.names()), values, strict=False)


def _label(holder: Holder, name: object) -> str:
    if holder.names is None:
        return f"[{name}]"
    if not holder.is_container:
        return f".{name}"
    # Other keys may differ from process to process, as a worker's id does.
    return f"[{name!r}]" if isinstance(name, str) else "[...]"
