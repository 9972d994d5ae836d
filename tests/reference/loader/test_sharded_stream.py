"""A ShardedStream's order and its resumes. Here all ranks' loaders are in one process."""

import json
import os
import random
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from trainref.io import DataLoader, ShardedStream


class Shards:
    """Shard s has the rows 1000 s, 1000 s + 1, ... Their offsets have gaps, as byte positions do."""

    def __init__(self, sizes):
        self.sizes = sizes
        self.reads = []

    def __call__(self, shard, start):
        for index in range(-(-start // 3), self.sizes[shard]):
            self.reads.append(1000 * shard + index)
            yield 3 * index, 1000 * shard + index

    def rows(self):
        return [1000 * shard + index for shard, size in enumerate(self.sizes) for index in range(size)]


def job(shards, buffer=8, ranks=1, size=4, state=None, seed=0, transform=None, **options):
    """Each rank's loader."""
    streams = [
        ShardedStream(
            range(len(shards.sizes)),
            read=shards,
            transform=transform,
            shuffle_buffer=buffer,
            seed=seed,
            num_replicas=ranks,
            rank=rank,
        )
        for rank in range(ranks)
    ]
    loaders = [DataLoader(stream, batch_size=size, **options) for stream in streams]
    for loader in loaders if state else ():
        loader.set_state_dict(json.loads(json.dumps(state)))
    return loaders


def rounds(loaders, count=None):
    """Each round's batches, by rank. All ranks must have as many."""
    by_rank = [[batch.tolist() for batch in islice(loader, count)] for loader in loaders]
    return [list(batches) for batches in zip(*by_rank, strict=True)]


def rows(loaders, count=None):
    return [row for batches in rounds(loaders, count) for batch in batches for row in batch]


sizes = st.lists(st.integers(0, 25), min_size=1, max_size=5)
buffers = st.sampled_from([0, 1, 2, 7, 200])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(sizes, buffers, st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_ranks_share_one_order_and_have_as_many_batches(sizes, buffer, ranks, size, drop_last):
    shards = Shards(sizes)
    order = rows(job(shards, buffer, size=3))
    assert (sorted(order) if buffer else order) == shards.rows()
    found = rounds(job(shards, buffer, ranks, size, drop_last=drop_last))
    assert all(1 <= len(batch) <= size for batches in found for batch in batches)
    flat = [row for batches in found for batch in batches for row in batch]
    if drop_last:
        assert flat == order[: len(order) - len(order) % (ranks * size)]
    elif size > 1 and len(order) >= ranks:
        assert flat == order
    else:
        assert set(flat) == set(order) and len(flat) == len(order) + -len(order) % ranks


@settings(derandomize=True, deadline=None, max_examples=150)
@given(sizes, buffers, st.integers(1, 3), st.integers(1, 5), st.integers(0, 1), st.data())
def test_a_resume_gives_the_same_batches_and_reads_no_row_that_was_taken(
    sizes, buffer, ranks, size, epoch, data
):
    straight, first = (job(Shards([*sizes, 1]), buffer, ranks, size) for _ in range(2))
    expected = [rounds(straight) for _ in range(epoch + 2)]
    cut = data.draw(st.integers(1, len(expected[epoch])))
    for _ in range(epoch):
        rounds(first)
    taken = rows(first, cut)
    resumed = job(shards := Shards([*sizes, 1]), buffer, ranks, size, first[-1].state_dict())
    if cut < len(expected[epoch]):
        assert rounds(resumed) == expected[epoch][cut:]
        assert Counter(shards.reads) == dict.fromkeys(set(shards.rows()) - set(taken), ranks)
    assert rounds(resumed) == expected[epoch + 1]


layouts = st.tuples(st.integers(1, 5), st.integers(2, 4), st.integers(1, 3))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(sizes, buffers, st.lists(layouts, min_size=2, max_size=5))
def test_any_chain_of_rank_counts_and_batch_sizes_keeps_the_order(sizes, buffer, chain):
    shards = Shards([*sizes, 30])
    order, seen, state = rows(job(shards, buffer)), [], None
    for ranks, size, count in [*chain[:-1], (*chain[-1][:2], None)]:
        left = len(order) - len(seen)
        loaders = job(shards, buffer, ranks, size, state)
        found = rows(loaders, count)
        if left < ranks:  # only then is a row repeated
            assert len(found) == ranks
            found = [row for row in order if row in found]
        seen += found
        if len(seen) >= len(order):
            break
        state = loaders[0].state_dict()
    assert seen == order


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (3, 1), (2, 2)])
def test_workers_change_neither_the_order_nor_the_random_draws(before, after):
    def loader(workers, state=None):
        trainref.seed(0)
        held = np.random.default_rng(0)
        noisy = lambda row: np.array([row, random.random(), held.random()])  # noqa: E731
        return job(Shards([17, 3, 20]), state=state, transform=noisy, num_workers=workers)

    expected = rows(loader(0))
    assert len({draw for row in expected for draw in row[1:]}) == 80
    for cut in (1, 5, 9):
        first = loader(before)
        assert rows(first, cut) + rows(loader(after, first[0].state_dict())) == expected


def test_workers_do_the_transform_and_end_after_a_break():
    before = psutil.Process().children()
    pids = set(rows(job(Shards([100]), transform=lambda _: os.getpid(), num_workers=2), 4))
    assert len(pids - {os.getpid()}) == 2
    assert psutil.Process().children() == before


def test_a_rank_transforms_only_its_own_rows():
    transformed = []
    loader, _ = job(Shards([9, 11]), ranks=2, transform=lambda row: transformed.append(row) or row)
    assert rows([loader]) == transformed and len(transformed) == 10


def test_each_epoch_and_seed_has_another_order_of_shards_and_rows():
    loaders = job(Shards([20] * 6))
    orders = [rows(loaders), rows(loaders), rows(job(Shards([20] * 6), seed=1))]
    assert len({tuple(dict.fromkeys(row // 1000 for row in order)) for order in orders}) == 3
    assert len({tuple(row for row in order if row < 1000) for order in orders}) == 3
    trainref.seed(5)
    assert rows(job(Shards([20] * 6))) == orders[0]


def test_deep_in_a_shard_a_resume_costs_the_buffer_and_the_state_has_not_grown():
    first = job(Shards([10**9]), buffer=50, size=500)
    batches, lengths = iter(first[0]), []
    for count in (1, 99):
        taken = {row for batch in islice(batches, count) for row in batch.tolist()}
        lengths.append(len(json.dumps(first[0].state_dict()).split(",")))
    resumed = job(shards := Shards([10**9]), buffer=50, size=500, state=first[0].state_dict())
    assert rows(resumed, 1) == next(batches).tolist()
    assert len(shards.reads) <= 50 + 2 * 500 + 1 and not taken & set(shards.reads)
    assert lengths[0] == lengths[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_after_an_error_the_same_batch_comes_again(workers, tmp_path):
    def transform(row):
        if row == 13 and not (tmp_path / "mended").exists():
            raise OSError("no such image")
        return row

    batches, seen = iter(job(Shards([30]), transform=transform, num_workers=workers)[0]), []
    with pytest.raises(ValueError, match="0, offset 39: transform raised OSError: no such image"):
        for batch in batches:
            seen += batch.tolist()
    (tmp_path / "mended").touch()
    assert seen + rows([batches]) == rows(job(Shards([30])))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: job(Shards([9, 9]), seed=3), "seed is 0 in the state and 3 here"),
        (lambda: job(Shards([9, 9]), buffer=4), "shuffle_buffer is 8 in the state and 4 here"),
        (lambda: job(Shards([9, 9, 9])), "the length of shard_names is 2 in the state and 3 here"),
        (
            lambda: [DataLoader(ShardedStream([1, 0], read=Shards([9, 9]), shuffle_buffer=8))],
            r"shard_names\[0\] is '0' in the state and '1' here",
        ),
        (lambda: [DataLoader(range(18))], "'sharded' in the state and 'map' here$"),
    ],
)
def test_a_state_of_another_stream_is_refused_and_changes_nothing(other, message):
    first, (loader,) = job(Shards([9, 9])), other()
    rows(first, 1)
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.set_state_dict(first[0].state_dict())
    assert loader.state_dict() == before


@pytest.mark.parametrize("damage", [{"buffer_shards": [0]}, {"unread": [2, 0]}, {"rows": -1}, {"unread": 3}])
def test_a_damaged_position_is_refused(damage):
    first = job(Shards([9, 9]))
    rows(first, 1)
    state = first[0].state_dict()
    with pytest.raises(ValueError, match="its place in the stream is damaged"):
        job(Shards([9, 9]), state=state | {"stream": state["stream"] | damage})


def test_a_shard_that_has_lost_a_saved_row_is_an_error():
    first = job(Shards([40]))
    rows(first, 5)
    with pytest.raises(ValueError, match="0 has changed since the state was taken: it has no row at offset"):
        rows(job(Shards([20]), state=first[0].state_dict()))


def test_a_reader_that_ignores_its_start_is_an_error():
    def loader():
        return DataLoader(ShardedStream(["a"], read=lambda shard, start: enumerate(range(9))))

    first, second = loader(), loader()
    rows([first], 2)
    second.set_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"must begin at `start`.* in a it gave 0 where at least 2 was due"):
        rows([second])


class OwnIter(ShardedStream):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: ShardedStream("data/*.jsonl"), TypeError, "shards must be a list.*found str"),
        (lambda: ShardedStream({__file__}), TypeError, "shards must be a list.*found set"),
        (lambda: ShardedStream([]), ValueError, "shards is empty"),
        (lambda: ShardedStream(["absent.jsonl"]), FileNotFoundError, "absent.jsonl"),
        (lambda: ShardedStream(["."]), ValueError, "must be a regular file"),
        (lambda: ShardedStream([3]), TypeError, "without `read`, a shard must be a file's path"),
        (lambda: ShardedStream([[1]], read=print), TypeError, "a path, a string or a number.*found list"),
        (lambda: ShardedStream([__file__], shuffle_buffer=True), TypeError, "must be an integer"),
        (lambda: ShardedStream([__file__], transform="json"), TypeError, "transform must be callable"),
        (lambda: ShardedStream([__file__], num_replicas=2, rank=2), ValueError, "rank must be from 0 to 1"),
        (lambda: list(ShardedStream([__file__])), TypeError, "only a DataLoader"),
        (lambda: DataLoader(OwnIter([__file__])), TypeError, "never calls a ShardedStream's __iter__"),
        (lambda: list(DataLoader(ShardedStream([0], read=lambda *_: "ab"))), TypeError, "pairs, found a str"),
    ],
)
def test_bad_arguments_are_named(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


def test_a_stored_state_gives_the_stored_rows():
    sample = json.loads(Path(__file__).with_name("state_format_3.json").read_text())
    loaders = job(Shards([17, 3, 20]), state=sample["state"])
    assert [rows(loaders), rows(loaders)] == sample["rows"]
