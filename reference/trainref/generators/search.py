"""Finds the random generators that a dataset or a trainer can reach, and notices when it creates another.

The search is breadth first. Apart from one pass over their types, its cost does not grow with the number of
dataset rows: it samples a large container first, and visits the other rows only while a budget lasts. If a
read then draws from a generator that was not found, the search continues until it reaches that one.
"""

import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import compress, count, islice
from operator import is_
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from trainref.generators.references import Holder, Opaque, holders_in, is_leaf, is_library
from trainref.generators.wrappers import GeneratorWrapper, cached_by_class, is_global, wrapper_for

_MAX_GENERATORS = 1000  # in a dataset, since each is seeded for each batch
_MAX_SMALL_CONTAINER = 64  # a container up to this size is searched in full, and watched
_SAMPLE_SIZE = 16
_MAX_OBJECTS, _MAX_DEFERRED_OBJECTS, _MAX_NEW_OBJECTS = 100_000, 5_000, 1_000
_MAX_TYPE_CHECKS = 5_000_000
_MAX_WATCHES = 1000
_MAX_WATCHED_ENTRIES = 8  # a container with more entries holds rows, which are not watched
# These describe types, and lead through `typing` to every class that they name. A field's default is also
# one of `__init__`'s.
_DECLARATIONS = {"__annotations__", "__dataclass_fields__", "__dataclass_params__"}
_DECLARATIONS |= {"__annotate_func__", "__annotations_cache__"}  # since Python 3.14

_NOTHING_TO_WATCH = nullcontext()

_Wanted = TypeVar("_Wanted")
_Generators = dict[str, GeneratorWrapper]  # by path
_QueueItem = tuple[str, Any, bool]  # a path, the object there, and whether it is inside a dataset row


@dataclass(slots=True)
class _WatchedHolder:
    path: str
    holder: Holder
    values: list[Any]
    # Watches on the objects that its last change added.
    inner: list["_WatchedHolder"] = field(default_factory=list)


class GeneratorFinder(Opaque):
    """`found` maps the path at which each generator was first seen, such as "dataset.transform.rng", to it.

    Objects for which `skips` returns True are not searched. With `to_seed`, finding more generators than can
    be seeded for every batch is an error.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        skips: Callable[[object], bool] | None = None,
        to_seed: bool = False,
    ) -> None:
        self.found: _Generators = {}
        self.recreated: set[str] = set()  # paths where every read creates a generator with its own seed
        self._roots, self._skips, self._to_seed = roots, skips, to_seed
        self._watches: list[_WatchedHolder] = []
        self._is_stale = True
        self._unfound: dict[int, GeneratorWrapper] | None = None
        self._wanted: dict[int, GeneratorWrapper] = {}  # unfound generators that a read has drawn from
        self._found_late: set[str] = set()

    def update(self) -> None:
        """Search again if anything that was searched has been replaced."""
        self.poll_new()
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

    def poll_new(self) -> set[str]:
        """Return the paths of generators that are new since the last call. It is fast if there are none."""
        paths = self._new_under(self._watches)
        if paths:
            self._search()
        late, self._found_late = self._found_late, set()
        return paths | late

    def detecting_draws(self) -> AbstractContextManager[None]:
        """If the block draws from a generator that the search missed, rewind it and count it as new."""
        return self._watching(self._unfound) if self._unfound else _NOTHING_TO_WATCH

    @contextmanager
    def _watching(self, unfound: dict[int, GeneratorWrapper]) -> Iterator[None]:
        before = [(each, each.pickled()) for each in unfound.values()]
        yield
        if drawn := [(each, state) for each, state in before if each.pickled() != state]:
            self._wanted |= {id(each.native): unfound.pop(id(each.native)) for each, _ in drawn}
            known = set(self.found)
            self._search()
            self._found_late = self.found.keys() - known
            held = {id(each.native) for each in self.found.values()}
            for generator, state in drawn:
                if id(generator.native) in held:
                    generator.set_pickled(state)
                else:
                    del self._wanted[id(generator.native)]  # it belongs to a library or to another thread

    def _search(self) -> None:
        search = _Search(self._skips, self._to_seed)
        search.run(((path, root, False) for path, root in self._roots.items()), _MAX_OBJECTS)
        search.continue_until(set(self._wanted))
        self.found = _keep_earlier_paths(search.found, self.found)
        self._watches, self._is_stale = search.watches, False
        if self._to_seed and self._unfound is None and not search.is_complete:
            self._unfound = _live_generators()
        if self._unfound:
            for generator in self.found.values():
                self._unfound.pop(id(generator.native), None)

    def _new_under(self, watches: list[_WatchedHolder]) -> set[str]:
        paths: set[str] = set()
        for watch in watches:
            values = watch.holder.values()
            if len(values) != len(watch.values) or not all(map(is_, values, watch.values)):
                paths |= self._after_change(watch)
            if watch.inner:
                paths |= self._new_under(watch.inner)
        return paths

    def _after_change(self, watch: _WatchedHolder) -> set[str]:
        earlier, holder = watch.values, watch.holder
        old, watch.values = set(map(id, earlier)), list(holder.values())
        new = [
            (watch.path + _label(holder, name), value, False)
            for name, value in _entries(holder, watch.values)
            if id(value) not in old and not is_leaf(type(value))
        ]
        has_outgrown = holder.is_container and len(watch.values) > _MAX_SMALL_CONTAINER
        if has_outgrown:
            watch.holder, watch.values = Holder(tuple), []  # a cache of rows
        if not new:
            return set()
        search = _Search(self._skips, self._to_seed, passing=old)
        search.run(new, _MAX_NEW_OBJECTS)
        watch.inner, self._is_stale = search.watches, True
        known = {id(generator.native) for generator in self.found.values()}
        paths = {path for path, each in search.found.items() if id(each.native) not in known} - self.recreated
        if paths and has_outgrown and self._to_seed:
            raise _too_many(_MAX_SMALL_CONTAINER, min(paths))
        return paths


def find_instances(
    kind: type[_Wanted], roots: Mapping[str, object], skips: Callable[[object], bool]
) -> dict[str, _Wanted]:
    """Search once, as for generators, and return the instances of `kind` by path."""
    search = _Search(skips, to_seed=False)
    search.also_wanted = kind
    search.run(((path, root, False) for path, root in roots.items()), _MAX_OBJECTS)
    return search.also_found


class _Search:
    def __init__(
        self, skips: Callable[[object], bool] | None, to_seed: bool, passing: Iterable[int] = ()
    ) -> None:
        self._skips, self._to_seed = skips, to_seed
        self.found: _Generators = {}
        self.also_wanted: type | None = None
        self.also_found: dict[str, Any] = {}
        self.watches: list[_WatchedHolder] = []
        self._seen: dict[int, object] = dict.fromkeys(passing)
        self._queue: deque[_QueueItem] = deque()
        self._deferred: deque[Iterator[_QueueItem]] = deque()
        self._count = 0
        self._type_checks_left = _MAX_TYPE_CHECKS

    @property
    def is_complete(self) -> bool:
        return not self._queue and not self._deferred

    def run(self, roots: Iterable[_QueueItem], budget: int) -> None:
        self._queue += roots
        self._visit_queue(budget)
        left = deferred_budget = min(budget, _MAX_DEFERRED_OBJECTS)
        while not self.is_complete and left > 0:
            before = len(self.found)
            left = self._visit_next_row(left)
            if len(self.found) > before:
                left = deferred_budget  # rows that have their own generators are all searched

    def continue_until(self, wanted: set[int]) -> None:
        while not self.is_complete and not self._seen.keys() >= wanted:
            self._visit_next_row(sys.maxsize)

    def _visit_next_row(self, budget: int) -> int:
        if self._queue:
            return self._visit_queue(budget)
        if (entry := next(self._deferred[0], None)) is None:
            self._deferred.popleft()
            return budget
        self._deferred.rotate(-1)  # a small container does not wait for a large one
        self._queue.append(entry)
        return self._visit_queue(budget)

    def _visit_queue(self, budget: int) -> int:
        while self._queue and budget > 0:
            budget -= 1
            path, obj, is_in_row = self._queue.popleft()
            if id(obj) in self._seen or (self._skips and self._skips(obj)):
                continue
            self._seen[id(obj)] = obj
            if self.also_wanted is not None and issubclass(type(obj), self.also_wanted):
                found = self.also_found
                found[path if path not in found else f"{path}#{len(found)}"] = obj
                continue
            if (kind := wrapper_for(type(obj))) is not None:
                if is_global(obj):
                    continue
                self._add(path, kind(obj))
            for holder in holders_in(obj):
                self._open(path, holder, is_in_row)
        return budget

    def _add(self, path: str, generator: GeneratorWrapper) -> None:
        self._count += not isinstance(generator.native, np.random.SeedSequence)  # every bit generator has one
        if self._to_seed and self._count > _MAX_GENERATORS:
            raise _too_many(_MAX_GENERATORS, path)
        self.found[path if path not in self.found else f"{path}#{len(self.found)}"] = generator

    def _open(self, path: str, holder: Holder, is_in_row: bool) -> None:
        values = holder.values()
        if holder.is_container and len(values) > _MAX_SMALL_CONTAINER:
            self._sample(path, values)
            return
        values = list(values)
        if (
            holder.can_change
            and not is_in_row
            and (len(self.watches) < _MAX_WATCHES or any(map(_is_generator, map(type, values))))
        ):
            self.watches.append(_WatchedHolder(path, holder, values))
        has_rows = holder.is_container and len(values) > _MAX_WATCHED_ENTRIES
        rows: list[_QueueItem] = []
        for name, value in _entries(holder, values):
            if not is_leaf(type(value)) and (holder.is_container or name not in _DECLARATIONS):
                is_data = not _may_draw(type(value))
                entry = path + _label(holder, name), value, is_data and (has_rows or is_in_row)
                (rows if has_rows and is_data else self._queue).append(entry)
        if rows:
            self._deferred.append(iter(rows))

    def _sample(self, path: str, values: Any) -> None:
        is_checked = len(values) <= self._type_checks_left
        self._type_checks_left -= len(values) * is_checked
        rows = values if isinstance(values, list | tuple) else list(values)
        picks = {*range(0, len(rows), len(rows) // _SAMPLE_SIZE), *range(len(rows) - 4, len(rows))}
        if is_checked:
            kinds = {kind for kind in set(map(type, rows)) if not is_leaf(kind)}
            if not kinds:
                return
            # The sample has rows of each type, and all of those that are not mere data.
            wanted = set(filter(_may_draw, kinds)) | (kinds - {type(rows[index]) for index in picks})
            if wanted:
                matches = compress(count(), map(wanted.__contains__, map(type, rows)))
                picks.update(islice(matches, 2 * _MAX_GENERATORS))
        self._queue += (
            (f"{path}[{index}]", rows[index], not _may_draw(type(rows[index]))) for index in sorted(picks)
        )
        self._deferred.append((f"{path}[{index}]", row, True) for index, row in enumerate(rows))


def _keep_earlier_paths(found: _Generators, earlier: _Generators) -> _Generators:
    """Keep each generator's first path. A restart or another worker would not see a newer, shorter one."""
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
        "Share one generator, or create one from the index in __getitem__ without storing it"
    )


@cached_by_class
def _is_generator(cls: type) -> bool:
    return wrapper_for(cls) is not None or issubclass(cls, np.random.Generator)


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


def _live_generators() -> dict[int, GeneratorWrapper]:
    """Return all generators in the process by id, except the global ones and `tempfile`'s."""
    classes: list[type] = [random.Random, np.random.RandomState, np.random.BitGenerator]
    for cls in classes:
        classes += cls.__subclasses__()
    kinds = {cls: kind for cls in classes if (kind := wrapper_for(cls))}
    objects = gc.get_objects()
    natives = list(compress(objects, map(kinds.__contains__, map(type, objects))))
    inner = {id(each._bit_generator) for each in natives if isinstance(each, np.random.RandomState)}
    tempfiles = getattr(getattr(sys.modules.get("tempfile"), "_name_sequence", None), "_rng", None)
    others = (each for each in natives if not (id(each) in inner or each is tempfiles or is_global(each)))
    return {id(each): kinds[type(each)](each) for each in others}
