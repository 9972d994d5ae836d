"""Runs a loader uninterrupted, and again from its saved states. Each start of each rank is a new process."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

import numpy as np

from trainconform.backend import Array, LoaderPart, LoaderPlan, NotRun
from trainconform.backend.part import check_supported
from trainconform.clauses.resume.refusals import Refusal
from trainconform.comparison import counts
from trainconform.harness.expect import brief, expect, plotted
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import attempt, describe, under_test
from trainconform.scenarios import loading
from trainconform.scenarios.forked_workers import call_with_forks
from trainconform.scenarios.loading import ID, IndexDataset
from trainconform.scenarios.seeding import seed_globals

# Where a state is taken, if not after a number of batches. They count from the end of `Pass.states`.
LAST_BATCH, AFTER_LOOP = -2, -1


@dataclass(frozen=True)
class Setup:
    """A loader over shards of these sizes. With no folder, over a map-style dataset of as many rows."""

    sizes: tuple[int, ...]
    plan: LoaderPlan
    folder: Path | None = None

    @property
    def count(self) -> int:
        return sum(self.sizes)

    def shards(self) -> list[Array]:
        rows = np.stack([np.arange(self.count), np.zeros(self.count, int)], axis=1).astype(np.int64)
        return np.split(rows, np.cumsum(self.sizes)[:-1])

    def changed(self, **fields: Any) -> Self:
        return replace(self, plan=replace(self.plan, **fields))

    def of_each_rank(self) -> list[Self]:
        return [self.changed(rank=rank) for rank in range(self.plan.ranks or 1)]

    def build(self, part: LoaderPart) -> Any:
        if self.folder is None:
            return loading.build(part, IndexDataset(self.count), self.plan, resumable=True)
        check_supported(part, self.plan)
        seed_globals(self.plan.seed)
        return part.build_sharded(self.shards(), self.folder, self.plan)

    def __str__(self) -> str:
        plan = self.plan
        parts = [f"shards of {list(self.sizes)} rows" if self.folder else f"{self.count} map-style samples"]
        if plan.shuffle:
            parts.append(f"a shuffle buffer of {plan.buffer_size}" if plan.buffer_size else "shuffle")
        parts += [f"batches of {plan.batch_size}", loading.workers_of(plan.workers)]
        return ", ".join(parts + ([f"{plan.ranks} ranks"] if plan.ranks else []))


@dataclass(frozen=True)
class Cut:
    epoch: int
    batches: int
    """On each rank; or LAST_BATCH, or AFTER_LOOP."""

    def __str__(self) -> str:
        where = {LAST_BATCH: "the last batch", AFTER_LOOP: "the loop"}.get(self.batches)
        return f"the state is taken after {where or f'batch {self.batches}'} of epoch {self.epoch + 1}"


@dataclass
class Pass:
    """What one rank read of an epoch, and its state after each batch and after the loop."""

    batches: list[list[int]] = field(default_factory=list)
    states: list[bytes] = field(default_factory=list)

    def rows(self, cut: int = AFTER_LOOP) -> list[int]:
        return list(chain.from_iterable(self.batches[:cut] if cut > 0 else self.batches))

    def state(self, cut: int) -> bytes:
        return self.states[cut - 1 if cut > 0 else cut]

    def read(self, part: LoaderPart, native: Any, number: int) -> Self:
        for rows in loading.batches(part, native, number):
            self.batches.append(rows[:, ID].tolist())
            self.states.append(pickle.dumps(part.get_state(native)))
        self.states.append(pickle.dumps(part.get_state(native)))
        return self


@dataclass
class Resumed:
    rest: Pass = field(default_factory=Pass)
    following: Pass = field(default_factory=Pass)
    """The next epoch."""
    refusal: Refusal | None = None


@dataclass(frozen=True)
class Tally:
    """How an epoch differs from each row once."""

    lost: list[int]
    repeated: list[int]

    @classmethod
    def of(cls, rows: Iterable[int], count: int) -> Self:
        seen, once = Counter(rows), Counter(range(count))
        return cls(sorted(once - seen), sorted((seen - once).elements()))

    def exceeds(self, other: "Tally") -> bool:
        return len(self.lost) > len(other.lost) or len(self.repeated) > len(other.repeated)

    def __str__(self) -> str:
        found = [f"{len(rows)} {name} {brief(rows)}" for name, rows in vars(self).items() if rows]
        return " and ".join(found) or "none lost or repeated"


def rows_of(passes: Iterable[Pass], cut: int = AFTER_LOOP) -> list[int]:
    return [row for each in passes for row in each.rows(cut)]


def expect_rows(rows: Sequence[int], usual: Sequence[int], count: int, subject: str) -> None:
    """No more are lost or repeated than in `usual`. Ranks may drop or repeat a few, to stay in step."""
    found, allowed = Tally.of(rows, count), Tally.of(usual, count)
    with plotted("row", counts("reads", "how often the epoch has each row", usual, rows)):
        expect(not found.exceeds(allowed), subject, str(allowed), str(found))


def stored(loader: Remote[LoaderPart], sizes: tuple[int, ...], plan: LoaderPlan) -> Setup:
    setup = Setup(sizes, plan, Path(mkdtemp(prefix="shards-", dir=loader.folder)))
    loader.call(_write, setup)
    return setup


def _write(part: LoaderPart, setup: Setup) -> None:
    assert setup.folder
    check_supported(part, setup.plan)
    part.write_shards(setup.shards(), setup.folder)


class Refused(NotRun):
    """The uninterrupted run raised."""


def uninterrupted(loader: Remote[LoaderPart], setup: Setup, epochs: int) -> list[list[Pass]]:
    """The control, by epoch and rank. Raises NotRun unless it has the rows, and shuffles them if asked to."""
    by_rank = []
    for own in setup.of_each_rank():
        passes = loader.call(_read_epochs, own, epochs)
        if isinstance(passes, str):
            raise Refused(f"with {setup}, an uninterrupted run raised {passes}")
        by_rank.append(passes)
    by_epoch = [list(passes) for passes in zip(*by_rank, strict=True)]
    plan = setup.plan
    slack = plan.ranks * plan.batch_size * max(plan.workers, 1) - 1 if plan.ranks else 0
    for passes in by_epoch:
        tally = Tally.of(rows_of(passes), setup.count)
        if max(len(tally.lost), len(tally.repeated)) > slack:
            raise NotRun(f"with {setup}, even an uninterrupted epoch has {tally}")
        if min(len(each.batches) for each in passes) < 2:
            raise NotRun(f"with {setup}, an uninterrupted epoch has fewer than 2 batches on a rank")
        if plan.shuffle and not any(_is_shuffled(each.rows(), setup) for each in passes):
            raise NotRun(f"with {setup}, an uninterrupted epoch does not shuffle the rows of any shard")
    return by_epoch


def _is_shuffled(rows: list[int], setup: Setup) -> bool:
    """Shards that only take turns, or come in another order, keep their own rows in order."""
    shards = [set(shard[:, ID].tolist()) for shard in setup.shards()]
    by_shard = ([row for row in dict.fromkeys(rows) if row in shard] for shard in shards)
    return any(later < earlier for own in by_shard for earlier, later in pairwise(own))


def _read_epochs(part: LoaderPart, setup: Setup, epochs: int) -> list[Pass] | str:
    def read() -> list[Pass]:
        native = setup.build(part)
        return [Pass().read(part, native, number) for number in range(epochs)]

    passes, error = attempt(read)
    return describe(error) if error else passes or []


def resume(
    loader: Remote[LoaderPart], setup: Setup, saved: Sequence[Pass], cut: Cut, may_refuse: bool = False
) -> list[Resumed]:
    """Each rank goes on from its own state, to the end of the next epoch."""
    call: Callable[..., Resumed] = partial(call_with_forks, loader) if setup.plan.workers else loader.call
    return [
        call(_resume, own, before, cut, may_refuse)
        for own, before in zip(setup.of_each_rank(), saved, strict=True)
    ]


def _resume(part: LoaderPart, setup: Setup, before: Pass, cut: Cut, may_refuse: bool) -> Resumed:
    native, resumed = setup.build(part), Resumed()

    def finish_epoch() -> None:
        part.set_state(native, pickle.loads(before.state(cut.batches)))
        if cut.batches != AFTER_LOOP:
            resumed.rest.read(part, native, cut.epoch)

    with under_test("going on"):
        if not may_refuse:
            finish_epoch()
        elif error := attempt(finish_epoch)[1]:
            resumed.refusal = Refusal.of(error, setup.plan)
            return resumed
    if cut.batches == LAST_BATCH and 2 * len(resumed.rest.rows()) > len(before.rows()):
        # The loader knew that its epoch was over, and has gone on to the next.
        return Resumed(following=resumed.rest)
    with under_test("reading the next epoch"):
        resumed.following.read(part, native, cut.epoch + 1)
    return resumed
