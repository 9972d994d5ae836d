import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import trainref
from reference.loader.datasets import Calling, Stream, epoch, flat, noisy, noisy_stream, own_share
from trainref.io import DataLoader, DistributedBatchSampler


class GloballyShuffled:
    """A user's sampler: no length, and draws from NumPy's global stream as it goes."""

    def __iter__(self):
        for _ in range(3):
            yield np.random.permutation(5)[:2]


# Each has three batches to an epoch.
LOADERS = {
    "shuffled": lambda **options: DataLoader(noisy(5), batch_size=2, shuffle=True, **options),
    "distributed": lambda **options: DataLoader(
        noisy(9), batch_sampler=DistributedBatchSampler(range(9), 2, 2, 1, shuffle=True), **options
    ),
    "own sampler": lambda **options: DataLoader(noisy(5), batch_sampler=GloballyShuffled(), **options),
    "stream": lambda **options: DataLoader(noisy_stream(5), batch_size=2, **options),
}


def take(loader, count):
    """Like a training loop, which stops inside an epoch. No epoch may be empty."""
    batches = []
    while len(batches) < count:
        more = epoch(islice(loader, count - len(batches)))
        assert more
        batches += more
    return batches


def restarted(loader, build, workers):
    state = json.loads(json.dumps(loader.state_dict()))
    successor = build(num_workers=workers)  # with another key
    successor.set_state_dict(state)
    assert successor.state_dict() == state
    return successor


@pytest.mark.parametrize("cut", range(7))
@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_resumes_from_any_cut_twice_with_other_workers(build, cut):
    straight = take(build(), 12)
    trainref.seed(0)
    loader = build(num_workers=cut % 2)
    batches = take(loader, cut)
    loader = restarted(loader, build, workers=2)
    batches += take(loader, 2)
    loader = restarted(restarted(loader, build, workers=1), build, workers=0)
    assert batches + take(loader, 10 - cut) == straight


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_the_end_of_an_epoch_goes_on_with_the_whole_next_one(build):
    loader = build()
    at_last_batch = [loader.state_dict() for _ in loader][-1]
    after_loop = loader.state_dict()
    following = [epoch(loader), epoch(loader)]
    for state in (at_last_batch, after_loop):
        loader.set_state_dict(state)
        assert [epoch(loader), epoch(loader)] == following


def test_skipped_samples_are_not_read():
    read = []
    loader = DataLoader(Calling(10, lambda index: read.append(index) or index), batch_size=2)
    take(loader, 3)
    loader.set_state_dict(loader.state_dict())
    iter(loader)  # an iterator that is never read takes nothing
    assert flat(loader) == [6, 7, 8, 9]
    assert read == list(range(10))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sharded_stream_finishes_its_epoch_in_the_saved_shards(workers):
    def build(num_workers):
        return DataLoader(Stream(lambda: own_share(11), True), batch_size=2, num_workers=num_workers)

    loader = build(3)
    straight = epoch(loader)
    head = take(loader, 2)
    assert head + epoch(restarted(loader, build, workers)) == straight


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_an_iterator_goes_on_after_close(build):
    straight = take(build(), 6)
    trainref.seed(0)
    loader = build(num_workers=1)
    batches = []
    for _ in range(2):
        for batch in loader:
            batches.append(batch)
            loader.close()
    assert epoch(batches) == straight


def test_a_sampler_that_cannot_be_replayed_is_not_skipped_through():
    loader = DataLoader(range(9), batch_sampler=([index] for index in range(9)))
    batches = iter(loader)
    next(batches)
    loader.close()
    with pytest.raises(RuntimeError, match="only once"):
        next(batches)


def test_a_break_abandons_the_epoch():
    loader = LOADERS["shuffled"]()
    straight = take(loader, 6)
    trainref.seed(0)
    loader = LOADERS["shuffled"]()
    take(loader, 1)
    assert epoch(loader) == straight[3:]


def test_a_failed_batch_is_still_to_come():
    failures = [OSError("try again")]

    def sample(index):
        if index == 2 and failures:
            raise failures.pop()
        return index

    loader = DataLoader(Calling(4, sample))
    batches = iter(loader)
    with pytest.raises(OSError, match="try again"):
        list(batches)
    assert loader.state_dict()["position"] == 2
    assert flat(batches) == [2, 3]


def test_set_epoch_by_the_user_is_followed():
    loader = LOADERS["distributed"]()
    loader.batch_sampler.set_epoch(7)
    head = take(loader, 1)
    batches = head + epoch(restarted(loader, LOADERS["distributed"], workers=0))
    loader.batch_sampler.set_epoch(7)
    assert [[row[0] for row in batch] for batch in batches] == list(loader.batch_sampler)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset_length": 6}, "dataset_length is 6 in the state and 5 here"),
        ({"batch_size": 3}, "batch_size is 3 in the state and 2 here"),
        ({"dataset_kind": "stream"}, "'stream' in the state and 'map' here"),
        ({"format": 4}, "format 4, but this trainref reads 1 to 3"),
        ({"format": 3}, "lacks stream"),
        ({"format": 2}, "lacks earlier"),
        ({"position": 4}, "at batch 4, but an epoch has 3"),
        ({"epoch": -1}, "epoch must be at least 0"),
        ({"shards": 2}, "2 shards"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(change, message):
    loader = LOADERS["shuffled"]()
    before = loader.state_dict()
    for load in (loader.check_state_dict, loader.set_state_dict):
        with pytest.raises(ValueError, match=message):
            load({**before, "key": 1, **change})
        with pytest.raises(ValueError, match="lacks format, key"):
            load({})
    assert loader.state_dict() == before


def test_a_stream_shorter_than_the_state_is_an_error():
    loader = DataLoader(Stream(lambda: range(2)))
    loader.set_state_dict({**loader.state_dict(), "position": 3})
    with pytest.raises(ValueError, match="at batch 3, but the stream has 2"):
        list(loader)


def test_a_stored_state_gives_the_stored_batches():
    sample = json.loads(Path(__file__).with_name("state_format_1.json").read_text())
    loader = LOADERS["shuffled"]()
    loader.set_state_dict(sample["state"])
    np.testing.assert_allclose(flat(loader) + flat(loader), sample["samples"], rtol=1e-12)
