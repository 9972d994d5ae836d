import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from trainref.io import BatchSampler, DistributedBatchSampler

PADDLE_ORDERS = """
import json, sys
from paddle.io import DistributedBatchSampler
samplers = [DistributedBatchSampler(range(length), *rest) for length, *rest in json.load(sys.stdin)]
print(json.dumps([[len(sampler), list(sampler), list(sampler)] for sampler in samplers]))
"""


@pytest.mark.parametrize(
    ("size", "shuffle", "by_rank"),
    [
        (2, False, [[[0, 1], [6, 7]], [[2, 3], [8, 9]], [[4, 5], [0, 1]]]),
        (2, True, [[[6, 1], [1, 7]], [[4, 0], [9, 3]], [[2, 8], [0, 5]]]),
        (3, False, [[[0, 1, 2], [9]], [[3, 4, 5], [0]], [[6, 7, 8], [1]]]),
    ],
)
def test_orders_recorded_from_paddle(size, shuffle, by_rank):
    assert [list(DistributedBatchSampler(range(10), size, 3, rank, shuffle)) for rank in range(3)] == by_rank


@pytest.mark.paddle
@pytest.mark.slow
@pytest.mark.skipif(find_spec("paddle") is None, reason="needs paddlepaddle")
def test_orders_of_real_paddle():
    grid = product([0, 1, 2, 7, 12, 101], [1, 2, 5], [1, 2, 3, 5], range(5), [False, True], [False, True])
    cases = [case for case in grid if case[3] < case[2]]
    command = [sys.executable, "-c", PADDLE_ORDERS]
    paddle = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True, check=True)
    samplers = [DistributedBatchSampler(range(length), *rest) for length, *rest in cases]
    ours = [[len(sampler), list(sampler), list(sampler)] for sampler in samplers]
    assert ours == json.loads(paddle.stdout.splitlines()[-1])


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(1, 6), st.integers(1, 5), st.booleans())
def test_ranks_share_the_set_equally(length, size, ranks, shuffle):
    samplers = [DistributedBatchSampler(range(length), size, ranks, rank, shuffle) for rank in range(ranks)]
    shares = [[index for batch in sampler for index in batch] for sampler in samplers]
    assert {len(share) for share in shares} == {-(-length // ranks)}
    assert set().union(*shares) == set(range(length))


def test_set_epoch_repeats_an_order():
    sampler = DistributedBatchSampler(range(20), 4, shuffle=True)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert list(sampler) == second != first


def test_batch_sampler_shuffles_by_the_seed():
    sampler = BatchSampler(range(20), shuffle=True, batch_size=4)
    first, second = list(sampler), list(sampler)
    trainref.seed(0)
    assert list(sampler) == first != second


@pytest.mark.parametrize(("drop_last", "batches"), [(False, [[5, 3], [1]]), (True, [[5, 3]])])
def test_batch_sampler_groups_a_samplers_indices(drop_last, batches):
    sampler = BatchSampler(sampler=[5, 3, 1], batch_size=2, drop_last=drop_last)
    assert (list(sampler), len(sampler)) == (batches, len(batches))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DistributedBatchSampler(range(4), 1, 2, 2), "rank must be from 0 to 1, found 2"),
        (lambda: DistributedBatchSampler(range(4), 1, 2, -1), "found -1"),
        (lambda: DistributedBatchSampler(range(4), 1, 0), "num_replicas"),
        (BatchSampler, "neither"),
        (lambda: BatchSampler(sampler=[0], shuffle=True), "shuffle"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
