"""Which samples a loader gives, in which order, and with which random draws."""

import math
import random
from dataclasses import replace

import numpy as np

from trainconform.backend import LoaderPart, LoaderPlan, NotRun, Rows, Unsupported
from trainconform.backend.part import check_supported
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect, expect_equal
from trainconform.harness.verdict import Guarded, attempt, describe, note, scenario, under_test
from trainconform.scenarios.loading.batches import (
    Epoch,
    batches,
    build,
    columns,
    control,
    epochs,
    expect_same_draws,
    ids,
    ids_by_batch,
    offered,
    rows_of,
    setting,
    workers_of,
)
from trainconform.scenarios.loading.datasets import (
    DRAW_COLUMNS,
    OWN_DRAWS,
    Drawing,
    Holding,
    Noise,
    Numbered,
    NumberedStream,
    OneSlow,
    Transforming,
)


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
    for plan in offered(loader, [LoaderPlan(), LoaderPlan(workers=1)]):
        control(loader, plan)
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
    for plan in offered(loader, plans):
        kept = 10 - 10 % plan.batch_size if plan.drop_last else 10
        with scenario(setting(10, plan)), under_test("reading two epochs"):
            for number, epoch in enumerate(epochs(loader, Numbered(10), plan)):
                seen, subject = sorted(ids(epoch)), f"samples in epoch {number}"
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
    control(loader, LoaderPlan(shuffle=True, workers=1))
    for plan in (LoaderPlan(shuffle=True), LoaderPlan(shuffle=True, seed=1)):
        due = _orders(loader, plan)
        if _orders(loader, plan) != due:
            raise NotRun("one seed gives two orders even with no workers; see loader.reshuffles")
        for workers in (1, 3):
            with (
                scenario(f"24 shuffled samples, seed {plan.seed}, {workers_of(workers)} against 0"),
                under_test("reading"),
            ):
                slow_first = OneSlow(24, due[0][0])
                for number, epoch in enumerate(epochs(loader, slow_first, replace(plan, workers=workers))):
                    expect_equal(ids(epoch), due[number], f"order of epoch {number}")


def _orders(loader: LoaderPart, plan: LoaderPlan, count: int = 2) -> list[list[int]]:
    return [ids(epoch) for epoch in epochs(loader, Numbered(24), plan, count)]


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
    control(loader, LoaderPlan(shuffle=True))
    plain = LoaderPlan(shuffle=True)
    for plan in offered(loader, [plain, replace(plain, workers=2), replace(plain, ranks=2)]):
        with scenario(setting(24, plan)), under_test("reading three epochs"):
            orders = _orders(loader, plan, 3)
            distinct = len({tuple(order) for order in orders})
            expect_equal(distinct, 3, "different orders in 3 epochs")
            for number, order in enumerate(_orders(loader, plan, 3)):
                expect_equal(order, orders[number], f"order of epoch {number} under the same seed")


def _drawing(loader: LoaderPart, count: int) -> tuple[Drawing, dict[str, slice]]:
    """A dataset that draws from each generator that there is, and where in its rows the draws are."""
    try:
        loader.draw()
    except Unsupported as reason:
        note(f"only `random` and `numpy.random` were tried: {reason}")
        return Drawing(count), dict(list(DRAW_COLUMNS.items())[:2])
    return Drawing(count, Guarded(loader.draw)), DRAW_COLUMNS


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
    control(loader, LoaderPlan(workers=2))
    dataset, sources = _drawing(loader, 8)
    for plan in (LoaderPlan(batch_size=2, workers=2), LoaderPlan(batch_size=2, workers=1, seed=42)):
        with scenario(f"{setting(8, plan)}, 3 epochs"), under_test("reading"):
            read = [rows for epoch in epochs(loader, dataset, plan, 3) for rows in epoch]
            for source, where in sources.items():
                draws = columns(read, where)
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
    control(loader, plan)
    for kind in (np.random.default_rng, np.random.RandomState, random.Random):
        places = {"an attribute": Holding(8, kind(0)), "a transform": Transforming(8, [Noise(kind(0))])}
        for place, dataset in places.items():
            name = f"{kind.__name__}(0) in {place}; {setting(8, plan)}, 3 epochs"
            with scenario(name), under_test("reading"):
                read, refusal = _read_until_refused(loader, dataset, plan)
                draws = columns(read, OWN_DRAWS)
                due = len(draws) if refusal else max(len(draws), 24)
                expect_equal(len(set(draws)), due, "different draws from the dataset's generator")
                if refusal:
                    note(f"refused with {describe(refusal)}")


def _read_until_refused(
    loader: LoaderPart, dataset: Rows, plan: LoaderPlan
) -> tuple[Epoch, BaseException | None]:
    read: Epoch = []

    def three_epochs() -> None:
        native = build(loader, dataset, plan)
        for number in range(3):
            read.extend(batches(loader, native, number))

    return read, attempt(three_epochs)[1]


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
    control(loader, LoaderPlan(workers=1))
    dataset, sources = _drawing(loader, 8)
    due = epochs(loader, dataset, LoaderPlan(batch_size=2))
    for workers in (1, 3):
        with scenario(f"8 samples, one seed, {workers_of(workers)} against 0"), under_test("reading"):
            found = epochs(loader, dataset, LoaderPlan(batch_size=2, workers=workers))
            for source, where in sources.items():
                for number, (epoch, due_epoch) in enumerate(zip(found, due, strict=True)):
                    expect_same_draws(epoch, due_epoch, where, f"draws from {source}, epoch {number}")


def _by_rank(loader: LoaderPart, count: int, plan: LoaderPlan) -> list[tuple[Epoch, ...]]:
    """For each of two epochs, what each rank gets."""
    each = [epochs(loader, Numbered(count), replace(plan, rank=rank)) for rank in range(plan.ranks or 1)]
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
    plan = LoaderPlan(batch_size=2, ranks=3)
    control(loader, plan)
    for count in (12, 10, 2):
        for each in offered(loader, [plan, replace(plan, shuffle=True)]):
            with scenario(setting(count, each)), under_test("reading each rank's share"):
                for shares in _by_rank(loader, count, each):
                    sizes = [(len(ids(share)), len(share)) for share in shares]
                    expect(
                        len(set(sizes)) == 1, "samples and batches on each rank", "equal counts", brief(sizes)
                    )
                    seen = sorted(sample for share in shares for sample in ids(share))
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

    def read(stream: NumberedStream, plan: LoaderPlan) -> list[int]:
        check_supported(loader, plan)
        return sorted(ids(list(batches(loader, loader.build_stream(stream, plan)))))

    control(loader, LoaderPlan(workers=2))
    read(NumberedStream(12), LoaderPlan())
    streams = {"does not shard itself": NumberedStream(12)}
    try:
        loader.worker()
        streams = {"shards itself by worker": NumberedStream(12, Guarded(loader.worker))} | streams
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
def kept_batches(loader: LoaderPart) -> None:
    """A batch that the user keeps is never overwritten.

    All 20 batches of an epoch are kept. After a second epoch, they are compared with copies made on arrival.
    """
    for plan in offered(loader, [LoaderPlan(batch_size=2), LoaderPlan(batch_size=2, workers=2)]):
        control(loader, plan)
        with scenario(setting(40, plan)), under_test("keeping an epoch's batches"):
            native = build(loader, Numbered(40), plan)
            kept = [
                (batch, rows_of(loader, batch))
                for _, batch in zip(range(40), loader.epoch(native, 0), strict=False)
            ]
            list(batches(loader, native, 1))
            now = ids_by_batch([rows_of(loader, batch) for batch, _ in kept])
            expect_equal(now, ids_by_batch([copy for _, copy in kept]), "samples in the kept batches")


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
    control(loader, LoaderPlan(ranks=3))
    for count, plan in [
        (10, LoaderPlan(batch_size=2, ranks=3)),
        (10, LoaderPlan(batch_size=3, ranks=3)),
        (10, LoaderPlan(batch_size=2, ranks=3, shuffle=True)),
        (23, LoaderPlan(batch_size=5, ranks=2, shuffle=True, drop_last=True)),
    ]:
        with scenario(setting(count, plan)), under_test("reading each rank's share"):
            for number, shares in enumerate(_by_rank(loader, count, plan)):
                for rank, share in enumerate(shares):
                    due = _paddles_batches(count, replace(plan, rank=rank), number)
                    expect_equal(ids_by_batch(share), due, f"rank {rank}'s batches in epoch {number}")


def _paddles_batches(count: int, plan: LoaderPlan, epoch: int) -> list[list[int]]:
    ranks, size = plan.ranks or 1, plan.batch_size
    indices = np.arange(math.ceil(count / ranks) * ranks) % count
    if plan.shuffle:
        np.random.RandomState(epoch).shuffle(indices)
    rounds = [indices[start : start + size * ranks] for start in range(0, len(indices), size * ranks)]
    mine = [np.split(dealt, ranks)[plan.rank].tolist() for dealt in rounds]
    return [batch for batch in mine if len(batch) == size or not plan.drop_last]
