"""Seeds the generators that a stream holds, for one pass.

A stream may rely on equal generators staying equal, as when ranks or shards shuffle alike and then each take
a slice. With several readers, a generator's seed therefore comes from its own state and not from the reader.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trainref.generators.search import GeneratorFinder
from trainref.generators.seeding import derive_key
from trainref.generators.wrappers import restoring


class StreamPass(NamedTuple):
    key: int
    epoch: int
    shards: int
    ranks: int


class StreamGenerators:
    def __init__(self, generators: GeneratorFinder, this_pass: StreamPass) -> None:
        self._finder = generators
        self._generators = dict(generators.found)
        self._seeds = dict.fromkeys(self._generators, 0)
        is_shared = this_pass.shards > 1 or this_pass.ranks > 1
        with restoring(self._generators.values()):
            for path, generator in self._generators.items():
                origin = derive_key(this_pass.epoch, generator.dump()) if is_shared else this_pass.key
                self._seeds[path] = derive_key(origin, path)
                generator.seed(self._seeds[path])
            self._states = [generator.get_state() for generator in self._generators.values()]
            watched = self._generators if this_pass.shards > 1 else {}
            self._unused = {path: generator.dump() for path, generator in watched.items()}
        self._known = set(self._generators)
        # The path and seed of each that the last batch first used.
        self.first_used: list[tuple[str, int]] = []

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """During the block, the generators continue from the pass's previous batch."""
        generators = self._generators
        with restoring(generators.values()):
            for generator, state in zip(generators.values(), self._states, strict=True):
                generator.set_state(state)
            yield
            self._states = [generator.get_state() for generator in generators.values()]
            used = [path for path, state in self._unused.items() if generators[path].dump() != state]
        self.first_used = [(path, self._seeds[path]) for path in used]
        for path in used:
            del self._unused[path]

    def poll_lazy(self) -> set[str]:
        """Return the paths at which the last batch created a generator for the first time."""
        made = self._finder.poll_new()
        self._finder.recreated |= made & self._known
        lazy = made - self._known
        self._known |= made
        return lazy


class ShardSeeds:
    """Rejects shards that draw from copies of one generator: it is unclear whether they should agree."""

    def __init__(self) -> None:
        self._used: set[tuple[str, int]] = set()

    def check(self, first_used: list[tuple[str, int]]) -> None:
        for path, _ in self._used.intersection(first_used):
            raise ValueError(
                f"the stream's shards draw from copies of one generator, {path}, so their draws would "
                "repeat. Draw from random, numpy.random or trainref; for a shuffle on which the shards "
                "agree, make a generator from get_worker_info().seed in __iter__"
            )
        self._used.update(first_used)
