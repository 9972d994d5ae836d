"""Which samples a loader gives, in which order, and with which random draws."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from trainconform.backend import Array, LoaderPart, LoaderPlan, NotRun, Rows, Unsupported
from trainconform.backend.part import check_supported
from trainconform.clause import Level, clause
from trainconform.clauses.loader.datasets import (
    DRAW_COLUMNS,
    OWN_DRAWS,
    IndexStream,
    OneSlowSampleDataset,
    OwnRngDataset,
    RandomTransform,
    TransformedDataset,
)
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import Guarded, attempt, describe, note, scenario, under_test
from trainconform.scenarios import loading
from trainconform.scenarios.forked_workers import call_with_forks
from trainconform.scenarios.loading import Epoch, IndexDataset, RandomDataset


@clause(
    "loader.covers-epoch",
    Level.CORE,
    source="Paddle, paddle.io.DataLoader",
    cost="Some samples are never trained on, or are trained on twice.",
    cure="Check the short last batch, and workers that get no batch.",
)
def covers_epoch(loader: LoaderPart) -> None:
    """Each epoch yields every sample once, for any batch size and worker count. `drop_last` drops only the
    incomplete last batch.

    Ten samples, batch sizes 1 to 16, 0 to 3 workers, shuffled and not, for two epochs. At most one batch may
    be short.
    """
    for plan in loading.supported_plans(loader, [LoaderPlan(), LoaderPlan(workers=1)]):
        loading.control(loader, plan)
    plans = [LoaderPlan(batch_size=size) for size in (1, 3, 5, 16)] + [
        LoaderPlan(batch_size=4, shuffle=True),
        LoaderPlan(batch_size=4, drop_last=True),
        LoaderPlan(batch_size=5, drop_last=True),
        LoaderPlan(batch_size=3, workers=1),
        LoaderPlan(batch_size=3, workers=2, shuffle=True),
        LoaderPlan(batch_size=16, workers=2),
        LoaderPlan(batch_size=1, workers=3),
        LoaderPlan(batch_size=4, workers=2, drop_last=True),
        LoaderPlan(batch_size=3, workers=2, shuffle=True, drop_last=True),
    ]
    for plan in loading.supported_plans(loader, plans):
        kept = 10 - 10 % plan.batch_size if plan.drop_last else 10
        with scenario(loading.describe(10, plan)), under_test("reading two epochs"):
            for number, epoch in enumerate(loading.epochs(loader, IndexDataset(10), plan)):
                seen, subject = sorted(loading.ids(epoch)), f"samples in epoch {number}"
                if plan.shuffle and plan.drop_last:
                    expect(
                        len(set(seen)) == len(seen) == kept, subject, f"{kept} different ones", brief(seen)
                    )
                else:
                    expect_equal(seen, list(range(kept)), subject)
                sizes = sorted(map(len, epoch), reverse=True)
                full = [min(plan.batch_size, kept - start) for start in range(0, kept, plan.batch_size)]
                expect_equal(sizes, full, f"sizes of the batches in epoch {number}")


@clause(
    "loader.order-ignores-workers",
    Level.CORE,
    source="Paddle, paddle.io.DataLoader",
    cost="A run cannot be reproduced on a machine with a different number of cores.",
    cure="Yield batches in order, not as they arrive, and do not draw worker seeds from the shuffle's RNG.",
)
def order_ignores_workers(loader: LoaderPart) -> None:
    """A seed gives the same sample order with 0, 1 or 3 workers.

    Two shuffled epochs for each of two seeds, with a slow first batch. As a control, two loaders without
    workers must agree.
    """
    loading.require_map_style(loader)
    loading.control(loader, LoaderPlan(shuffle=True, workers=1))
    for plan in (LoaderPlan(shuffle=True), LoaderPlan(shuffle=True, seed=1)):
        expected = _orders(loader, plan)
        if _orders(loader, plan) != expected:
            raise NotRun("one seed gives two orders even with no workers; see loader.reshuffles")
        for workers in (1, 3):
            with (
                scenario(f"24 shuffled samples, seed {plan.seed}, {loading.workers_of(workers)} against 0"),
                under_test("reading"),
            ):
                slow_first = OneSlowSampleDataset(24, expected[0][0])
                for number, epoch in enumerate(
                    loading.epochs(loader, slow_first, replace(plan, workers=workers))
                ):
                    expect_equal(loading.ids(epoch), expected[number], f"order of epoch {number}")


def _orders(loader: LoaderPart, plan: LoaderPlan, count: int = 2) -> list[list[int]]:
    return [loading.ids(epoch) for epoch in loading.epochs(loader, IndexDataset(24), plan, count)]


@clause(
    "loader.reshuffles",
    Level.CORE,
    source="Paddle, paddle.io.BatchSampler",
    cost="Every epoch has the same batches, or runs cannot be reproduced.",
    cure="Derive each epoch's order from the seed and the epoch number.",
)
def reshuffles(loader: LoaderPart) -> None:
    """Each epoch is shuffled differently, and the same seed reproduces the orders.

    Three epochs of 24 samples, with 0 and 2 workers, and with the distributed sampler.
    """
    loading.control(loader, LoaderPlan(shuffle=True))
    plain = LoaderPlan(shuffle=True)
    for plan in loading.supported_plans(loader, [plain, replace(plain, workers=2), replace(plain, ranks=2)]):
        with scenario(loading.describe(24, plan)), under_test("reading three epochs"):
            orders = _orders(loader, plan, 3)
            distinct = len({tuple(order) for order in orders})
            expect_equal(distinct, 3, "different orders in 3 epochs")
            for number, order in enumerate(_orders(loader, plan, 3)):
                expect_equal(order, orders[number], f"order of epoch {number} under the same seed")


def _random_dataset(loader: LoaderPart, count: int) -> tuple[RandomDataset, dict[str, slice]]:
    """A dataset that draws from every available RNG, and each RNG's columns in its rows."""
    try:
        loader.draw()
    except Unsupported as reason:
        note(f"only `random` and `numpy.random` were tried: {reason}")
        return RandomDataset(count), dict(list(DRAW_COLUMNS.items())[:2])
    return RandomDataset(count, Guarded(loader.draw)), DRAW_COLUMNS


@clause(
    "loader.worker-randomness",
    Level.CORE,
    source="https://github.com/Lightning-AI/pytorch-lightning/issues/20412",
    cost="Augmentations repeat across workers or epochs.",
    cure="Reseed each RNG for every worker and epoch. Forked workers inherit the parent's state.",
)
def worker_randomness(loader: LoaderPart) -> None:
    """The dataset's random numbers differ across workers and epochs, for `random`, `numpy.random` and the
    framework's RNG.

    Three epochs, with 1 and 2 workers and two seeds. Each sample draws two numbers, and no pair may repeat.
    """
    loading.control(loader, LoaderPlan(workers=2))
    dataset, sources = _random_dataset(loader, 8)
    for plan in (LoaderPlan(batch_size=2, workers=2), LoaderPlan(batch_size=2, workers=1, seed=42)):
        with scenario(f"{loading.describe(8, plan)}, 3 epochs"), under_test("reading"):
            read = [rows for epoch in loading.epochs(loader, dataset, plan, 3) for rows in epoch]
            for source, where in sources.items():
                draws = loading.columns(read, where)
                expect_equal(len(set(draws)), len(draws), f"different draws from {source}")


@clause(
    "loader.own-generator",
    Level.STRICT,
    source="torch and Paddle, DataLoader with workers",
    cost="Augmentations repeat across workers and epochs.",
    cure="Find and reseed each worker's copy of the RNG, or reject the dataset.",
)
def own_generator(loader: LoaderPart) -> None:
    """Numbers from the dataset's own RNG differ across workers and epochs, or the loader rejects the dataset.

    Three epochs with 2 workers. The RNG is a NumPy `Generator` or `RandomState`, or a `random.Random`, in an
    attribute or a list of transforms. No sample's pair of numbers may repeat. To reject the dataset, the
    loader must raise before any repeat; a warning is not enough.
    """
    plan = LoaderPlan(batch_size=2, workers=2)
    loading.control(loader, plan)
    for kind in (np.random.default_rng, np.random.RandomState, random.Random):
        places = {
            "an attribute": OwnRngDataset(8, kind(0)),
            "a transform": TransformedDataset(8, [RandomTransform(kind(0))]),
        }
        for place, dataset in places.items():
            name = f"{kind.__name__}(0) in {place}; {loading.describe(8, plan)}, 3 epochs"
            with scenario(name), under_test("reading"):
                read: Epoch = []
                _, refusal = attempt(partial(read.extend, _three_epochs(loader, dataset, plan)))
                draws = loading.columns(read, OWN_DRAWS)
                expected = len(draws) if refusal else max(len(draws), 24)
                expect_equal(len(set(draws)), expected, "different draws from the dataset's generator")
                if refusal:
                    note(f"refused with {describe(refusal)}")


def _three_epochs(loader: LoaderPart, dataset: Rows, plan: LoaderPlan) -> Iterator[Array]:
    native = loading.build(loader, dataset, plan)
    for number in range(3):
        yield from loading.batches(loader, native, number)


@clause(
    "loader.draws-ignore-workers",
    Level.STRICT,
    source="Paddle, paddle.io.DataLoader",
    cost="Results change with the worker count, so a job that resumes on another machine diverges.",
    cure="Seed by sample or batch, not by worker.",
)
def draws_ignore_workers(loader: LoaderPart) -> None:
    """A sample's random numbers do not depend on the worker count.

    Two unshuffled epochs, with 0, 1 and 3 workers.
    """
    loading.require_map_style(loader)
    loading.control(loader, LoaderPlan(workers=1))
    dataset, sources = _random_dataset(loader, 8)
    expected = loading.epochs(loader, dataset, LoaderPlan(batch_size=2))
    for workers in (1, 3):
        with scenario(f"8 samples, one seed, {loading.workers_of(workers)} against 0"), under_test("reading"):
            found = loading.epochs(loader, dataset, LoaderPlan(batch_size=2, workers=workers))
            for source, where in sources.items():
                for number, epochs in enumerate(zip(found, expected, strict=True)):
                    loading.expect_same_draws(*epochs, where, f"draws from {source}, epoch {number}")


def _by_rank(loader: LoaderPart, count: int, plan: LoaderPlan) -> list[tuple[Epoch, ...]]:
    """The batches of each rank, for each of two epochs."""
    each = [
        loading.epochs(loader, IndexDataset(count), replace(plan, rank=rank))
        for rank in range(plan.ranks or 1)
    ]
    return list(zip(*each, strict=True))


@clause(
    "loader.ranks-partition",
    Level.CORE,
    source="Paddle, paddle.io.DistributedBatchSampler",
    cost="Ranks duplicate some samples and miss others, or one finishes early and the job hangs.",
    cure="Shuffle with the same seed on all ranks, pad to a multiple of the world size, and then split.",
)
def ranks_partition(loader: LoaderPart) -> None:
    """Ranks get equal numbers of samples and together cover the dataset. They overlap only in padding.

    12, 10 and 2 samples on 3 ranks, shuffled and not. Padding may fill up the last batch of each rank.
    """
    loading.require_map_style(loader)
    plan = LoaderPlan(batch_size=2, ranks=3)
    loading.control(loader, plan)
    for count in (12, 10, 2):
        for each in loading.supported_plans(loader, [plan, replace(plan, shuffle=True)]):
            with scenario(loading.describe(count, each)), under_test("reading each rank's share"):
                for shares in _by_rank(loader, count, each):
                    sizes = [(len(loading.ids(share)), len(share)) for share in shares]
                    expect(
                        len(set(sizes)) == 1, "samples and batches on each rank", "equal counts", brief(sizes)
                    )
                    seen = sorted(sample for share in shares for sample in loading.ids(share))
                    expect_equal(sorted(set(seen)), list(range(count)), "samples on all ranks together")
                    padded = math.ceil(count / 6) * 6
                    expect(
                        len(seen) <= padded, "samples read by all ranks", f"at most {padded}", str(len(seen))
                    )


@clause(
    "loader.stream-not-duplicated",
    Level.STRICT,
    source="torch and Paddle, IterableDataset",
    cost="Each item is trained on once per worker.",
    cure="Let one worker read a stream, unless the stream shards itself.",
)
def stream_not_duplicated(loader: LoaderPart) -> None:
    """With several workers, an iterable dataset yields each item once, whether or not it shards itself.

    Twelve items and 2 workers.
    """

    def read(stream: IndexStream, plan: LoaderPlan) -> list[int]:
        check_supported(loader, plan)
        return sorted(loading.ids(loading.batches(loader, loader.build_stream(stream, plan))))

    read(IndexStream(12), LoaderPlan())
    loading.control(loader, LoaderPlan(workers=2))
    streams = {"does not shard itself": IndexStream(12)}
    try:
        loader.worker()
        streams = {"shards itself by worker": IndexStream(12, Guarded(loader.worker))} | streams
    except Unsupported as reason:
        note(f"a stream that shards itself was not tried: {reason}")
    for kind, stream in streams.items():
        with scenario(f"a stream of 12 items that {kind}, 2 workers"), under_test("reading"):
            expect_equal(read(stream, LoaderPlan(batch_size=2, workers=2)), list(range(12)), "items read")


@clause(
    "loader.kept-batches",
    Level.STRICT,
    source="Paddle, DataLoader(use_shared_memory)",
    cost="Batches kept for accumulation or a metric are overwritten by later ones.",
    cure="Copy the batch, or reuse its buffer only after the user has released it.",
)
def kept_batches(loader: Remote[LoaderPart]) -> None:
    """A batch that the user keeps is never overwritten.

    All 20 batches of an epoch are kept. After a second epoch, they are compared with copies made on arrival.
    """
    call_with_forks(loader, _expect_batches_stay)


def _expect_batches_stay(loader: LoaderPart) -> None:
    for plan in loading.supported_plans(
        loader, [LoaderPlan(batch_size=2), LoaderPlan(batch_size=2, workers=2)]
    ):
        loading.control(loader, plan)
        with scenario(loading.describe(40, plan)), under_test("keeping an epoch's batches"):
            native = loading.build(loader, IndexDataset(40), plan)
            kept = [
                (batch, loading.rows_of(loader, batch))
                for _, batch in zip(range(40), loader.epoch(native, 0), strict=False)
            ]
            list(loading.batches(loader, native, 1))
            now = loading.ids_by_batch([loading.rows_of(loader, batch) for batch, _ in kept])
            expect_equal(now, loading.ids_by_batch([copy for _, copy in kept]), "samples in the kept batches")


@clause(
    "loader.paddle-sampler-order",
    Level.PADDLE,
    source="Paddle, paddle.io.DistributedBatchSampler",
    cost="A run ported from Paddle sees different batches.",
    cure="Pad before shuffling, shuffle with `RandomState(epoch)`, and distribute whole batches.",
)
def paddle_sampler_order(loader: LoaderPart) -> None:
    """`DistributedBatchSampler` gives Paddle's exact indices.

    Indices are padded from the start to a multiple of the world size, and shuffled by `RandomState(epoch)`.
    Whole batches go to the ranks in turn, and the remainder is split evenly. `drop_last` drops a short batch.
    """
    loading.control(loader, LoaderPlan(ranks=3))
    for count, plan in [
        (10, LoaderPlan(batch_size=2, ranks=3)),
        (10, LoaderPlan(batch_size=3, ranks=3)),
        (10, LoaderPlan(batch_size=2, ranks=3, shuffle=True)),
        (23, LoaderPlan(batch_size=5, ranks=2, shuffle=True, drop_last=True)),
    ]:
        with scenario(loading.describe(count, plan)), under_test("reading each rank's share"):
            for number, shares in enumerate(_by_rank(loader, count, plan)):
                for rank, share in enumerate(shares):
                    expected = _paddle_batches(count, replace(plan, rank=rank), number)
                    loading.expect_batches(share, expected, f"rank {rank}'s batches in epoch {number}")


def _paddle_batches(count: int, plan: LoaderPlan, epoch: int) -> list[list[int]]:
    ranks, size = plan.ranks or 1, plan.batch_size
    indices = np.arange(math.ceil(count / ranks) * ranks) % count
    if plan.shuffle:
        np.random.RandomState(epoch).shuffle(indices)
    rounds = [indices[start : start + size * ranks] for start in range(0, len(indices), size * ranks)]
    mine = [np.split(dealt, ranks)[plan.rank].tolist() for dealt in rounds]
    return [batch for batch in mine if len(batch) == size or not plan.drop_last]
