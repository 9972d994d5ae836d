import os
import random
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from reference.loader.datasets import Calling, Stream, epoch, flat, noisy, noisy_stream, own_share, pids
from trainref import Tensor
from trainref.device import as_dtype
from trainref.io import DataLoader, DistributedBatchSampler, Subset, TensorDataset, get_worker_info

both_ways = pytest.mark.parametrize("workers", [0, 2])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 20), st.integers(1, 7), st.integers(0, 3), st.booleans(), st.integers(1, 3))
def test_an_epoch_has_each_sample_once(length, size, workers, drop_last, prefetch):
    options = {"batch_size": size, "drop_last": drop_last, "prefetch_factor": prefetch}
    expected = list(range(length - length % size if drop_last else length))
    loader = DataLoader(range(length), num_workers=workers, **options)
    batches = list(loader)
    assert flat(batches) == expected
    assert len(batches) == len(loader)
    assert flat(DataLoader(Stream(lambda: range(length)), num_workers=workers, **options)) == expected


@pytest.mark.parametrize(("dataset", "shuffle"), [(noisy(12), True), (noisy_stream(12), False)])
def test_order_and_draws_follow_the_seed_and_not_the_workers(dataset, shuffle):
    def two_epochs(seed, **options):
        trainref.seed(seed)
        loader = DataLoader(dataset, batch_size=5, shuffle=shuffle, **options)
        return np.array(flat(loader) + flat(loader()))

    rows = two_epochs(1)
    for options in [{"num_workers": 1}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}]:
        assert np.array_equal(two_epochs(1, **options), rows)
    assert len(np.unique(rows[:, 1:])) == rows[:, 1:].size
    assert not np.isin(two_epochs(2)[:, 1:], rows[:, 1:]).any()
    assert np.array_equal(rows[:12, 0], rows[12:, 0]) != shuffle


def test_ranks_draw_differently():
    def draws(rank):
        trainref.seed(0)
        sampler = DistributedBatchSampler(range(4), 2, num_replicas=2, rank=rank)
        return np.array(flat(DataLoader(noisy(4), batch_sampler=sampler)))[:, 1:]

    assert not np.isin(draws(0), draws(1)).any()


@both_ways
def test_the_consumers_streams_are_left_alone(workers):
    loader = DataLoader(noisy(6), batch_size=2, shuffle=True, num_workers=workers)

    def draws(steps):
        random.seed(3)
        np.random.seed(3)
        trainref.seed(3)
        # An odd number of normal draws leaves one cached in NumPy.
        return [(random.random(), np.random.randn(), trainref.rand([1]).numpy()[0]) for _ in steps]

    assert draws(loader) == draws(range(3))


@both_ways
def test_default_collate(workers):
    def sample(i):
        half = np.full(10_000, i, as_dtype("bfloat16"))
        return trainref.to_tensor([i, i]), {"half": half, "name": f"n{i}"}, [np.float32(i), i, i > 0]

    (batch,) = DataLoader(Calling(2, sample), batch_size=2, num_workers=workers)
    tensor, mapping, numbers = batch
    assert type(batch) is list
    assert tensor.numpy().tolist() == [[0, 0], [1, 1]]
    assert mapping["name"] == ["n0", "n1"]
    assert mapping["half"].numpy().dtype == as_dtype("bfloat16")
    assert mapping["half"].numpy()[:, -1].tolist() == [0, 1]
    assert [number.numpy().dtype for number in numbers] == [np.float32, np.int64, np.bool_]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([np.zeros(2), np.zeros(3)], r"shapes \[\(2,\), \(3,\)\]"),
        ([(1, 2), (1,)], r"number of fields: \[1, 2\]"),
        ([{"a": 1}, {"a": 1, "b": 2}], r"\['a'\] and \['a', 'b'\]"),
        ([None, None], "cannot batch a NoneType"),
        ([1, None], "NoneType"),
        ([1, "2"], "str"),
    ],
)
def test_samples_that_do_not_stack_are_refused(samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(DataLoader(samples, batch_size=2))


Pair = namedtuple("Pair", "values count")


@both_ways
def test_collate_fn_and_unbatched_samples(workers):
    def collate(samples):
        return Pair(np.array(samples), len(samples))

    (batch,) = DataLoader([4, 5], batch_size=2, collate_fn=collate, num_workers=workers)
    assert (batch.values.numpy().tolist(), batch.count) == ([4, 5], 2)
    assert epoch(DataLoader(np.eye(2), batch_size=None, num_workers=workers)) == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "use_shared_memory": False}], ids=str
)
def test_kept_batches_are_never_overwritten(options):
    reused = np.zeros(200_000, np.float32)
    sizes = [10, 200_000, 9_000, 30_000, 3, 100_000] * 3

    def collate(samples):
        reused[:] = samples[0]
        view = reused[: sizes[samples[0]]]
        view.flags.writeable = False
        return view, view[::2]

    kept = list(DataLoader(range(len(sizes)), collate_fn=collate, **options))
    for index, (whole, strided) in enumerate(kept):
        assert np.array_equal(whole.numpy(), np.full(sizes[index], index))
        assert np.array_equal(strided.numpy(), whole.numpy()[::2])
        assert not whole.zero_().any()


def test_huge_index_lists_and_batches_do_not_block_each_other():
    loader = DataLoader(range(400_000), batch_size=100_000, num_workers=1, use_shared_memory=False)
    assert flat(loader) == list(range(400_000))


@both_ways
def test_tensor_dataset_and_subset(workers):
    dataset = TensorDataset([trainref.to_tensor(np.arange(8.0).reshape(4, 2)), np.arange(4)])
    assert isinstance(dataset[1][1], Tensor)
    (direct,) = DataLoader(dataset, batch_sampler=[[3, 1]], num_workers=workers)
    (through_subset,) = DataLoader(Subset(dataset, [3, 1]), batch_size=2, num_workers=workers)
    assert epoch(direct) == epoch(through_subset) == [[[6, 7], [2, 3]], [3, 1]]
    with pytest.raises(ValueError, match=r"\[\(2,\), \(3,\)\]"):
        TensorDataset([np.zeros(2), np.zeros(3)])


@both_ways
def test_any_iterable_of_index_lists_is_a_sampler(workers):
    def endless():
        reused = [0]
        while True:
            yield reused
            reused[0] += 1

    batches = iter(DataLoader(range(99), batch_sampler=endless(), num_workers=workers))
    assert epoch(next(batches) for _ in range(3)) == [[0], [1], [2]]
    assert flat(DataLoader({"a": 1, "b": 2}, batch_sampler=[("b", "a")], num_workers=workers)) == [2, 1]
    with pytest.raises(ValueError, match="lists of indices, found 0"):
        list(DataLoader(range(3), batch_sampler=range(3), num_workers=workers))


@pytest.mark.parametrize("shards_itself", [False, True])
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_stream_that_picks_its_share_yields_each_item_once(workers, shards_itself):
    stream = Stream(lambda: ((item, os.getpid()) for item in own_share(10)), shards_itself)
    items, readers = zip(*DataLoader(stream, batch_size=2, num_workers=workers), strict=True)
    assert sorted(flat(items)) == list(range(10))
    assert len(set(flat(readers))) == (max(1, workers) if shards_itself else 1)


def test_worker_info_and_init():
    initialised = []

    def sample(index):
        info = get_worker_info()
        assert info.dataset is dataset
        return np.array([info.id, info.num_workers, *initialised, info.seed])

    dataset = Calling(4, sample)
    loader = DataLoader(dataset, num_workers=2, worker_init_fn=initialised.append, persistent_workers=True)
    rows = np.array(flat(loader) + flat(loader))
    assert rows[:, :3].tolist() == [[0, 2, 0], [1, 2, 1]] * 4
    assert len(set(rows[:4, 3])) == len(set(rows[4:, 3])) == 1
    assert rows[0, 3] != rows[4, 3]
    assert get_worker_info() is None


@pytest.mark.parametrize(("persistent", "processes"), [(False, 4), (True, 2)])
def test_persistent_workers_serve_later_epochs(persistent, processes):
    loader = DataLoader(pids(4), num_workers=2, persistent_workers=persistent)
    assert len(set(flat(loader) + flat(loader)) - {os.getpid()}) == processes


@both_ways
def test_two_iterators_are_two_epochs(workers):
    loader = DataLoader(range(20), batch_size=3, shuffle=True, num_workers=workers)
    first, second = map(flat, zip(*zip(loader, loader, strict=True), strict=True))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1, found 0"),
        ({"batch_size": 2.0}, "batch_size must be an integer, found 2.0"),
        ({"num_workers": -1}, "num_workers must be at least 0, found -1"),
        ({"prefetch_factor": 0}, "from 1 to 128, found 0"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"timeout": float("nan")}, "timeout"),
        ({"collate_fn": 3}, "collate_fn must be callable"),
        ({"batch_sampler": [[0]], "shuffle": True}, "leave out"),
        ({"batch_size": None, "drop_last": True}, "needs a batch_size"),
        ({"return_list": False}, "static graphs"),
        ({"places": "moon"}, "moon"),
        ({"dataset": iter([])}, "IterableDataset"),
        ({"dataset": Stream(list), "shuffle": True}, "own order"),
    ],
)
def test_bad_arguments_are_refused_before_a_key_is_drawn(options, message):
    before = trainref.get_rng_state()
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoader(**{"dataset": range(4), **options})
    assert trainref.get_rng_state() == before


@both_ways
@pytest.mark.parametrize("size", [3, 5000, 1 << 20], ids=["small", "copied", "lent"])
def test_an_array_that_is_in_a_batch_twice_becomes_two_tensors(workers, size):
    def with_labels(rows):
        ids = np.stack(rows)
        return {"ids": ids, "labels": ids}

    (batch,) = DataLoader([np.ones(size, "int32")], collate_fn=with_labels, num_workers=workers)
    batch["ids"].fill_(0)
    assert batch["labels"].numpy().all()


def test_a_sum_of_a_strided_batch_has_the_same_bits_with_workers():
    def rgb_first(images):
        return np.stack(images)[..., :3].transpose(0, 3, 1, 2)

    images = np.random.default_rng(0).normal(size=(8, 16, 16, 4)).astype("float32")
    (own,), (sent,) = (DataLoader(images, batch_size=8, collate_fn=rgb_first, num_workers=n) for n in (0, 1))
    assert own.sum().item() == sent.sum().item()
    assert np.array_equal(own.numpy(), rgb_first(images))
