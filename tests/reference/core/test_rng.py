"""Draws repeat, resume, and follow a recipe that another device can follow too."""

import threading

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from trainref import rng
from trainref.device import current_device


def philox_block(counter, key):
    """Philox4x64-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3"."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        high0, low0 = divmod(0xD2E7470EE14C6C93 * c0, 2**64)
        high1, low1 = divmod(0xCA5A826395121157 * c2, 2**64)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B97F4A7C15) % 2**64, (k1 + 0xBB67AE8584CAA73B) % 2**64
    return c0, c1, c2, c3


def word(key, index):
    output = philox_block((index // 8 + 1, 0, 0, 0), (key, 0))[index % 8 // 2]
    return (output >> 32 * (index % 2)) % 2**32


def draws():
    return [trainref.rand([3]).tolist(), trainref.randn([2]).tolist(), trainref.randint(10**9).tolist()]


@pytest.mark.parametrize("key", [0, 12345, 2**64 - 1])
def test_each_word_can_be_computed_alone(key):
    assert current_device().kernels.random_words(key, 21).tolist() == [
        word(key, index) for index in range(21)
    ]


def test_a_dropout_mask_follows_from_one_key():
    trainref.seed(3)
    key = rng.next_key()
    trainref.seed(3)
    out = F.dropout(trainref.ones([5, 8]), 0.75)
    assert out.flatten().tolist() == [4 * (word(key, index) >= 3 * 2**30) for index in range(40)]


def test_a_stored_state_keeps_its_meaning():
    trainref.set_rng_state({"format": 1, "seed": 42, "draws": 7})
    assert rng.next_key() == 3131807408669484288


def test_a_seed_repeats_and_a_state_resumes():
    trainref.seed(1)
    first, state, second = draws(), trainref.get_rng_state(), draws()
    trainref.seed(2)
    assert draws() != first != second
    trainref.set_rng_state(state)
    assert draws() == second
    trainref.seed(1)
    assert draws() == first


def test_keyed_draws_depend_on_their_integers_alone():
    def keyed_draws(seed, *integers):
        trainref.seed(seed)
        before = trainref.get_rng_state()
        with rng.keyed(*integers):
            values = draws()
        assert trainref.get_rng_state() == before
        return str(values)

    assert keyed_draws(0, 1, 2) == keyed_draws(5, 1, 2)
    keys = [(), (0,), (1,), (0, 0), (1, 0), (0, 1), (1, 2), (2, 1), (-1,)]
    assert len({keyed_draws(0, *integers) for integers in keys}) == len(keys)


def test_other_threads_stay_on_the_main_stream():
    trainref.seed(1)
    expected, found = draws(), []
    trainref.seed(1)
    with rng.keyed(9):
        thread = threading.Thread(target=lambda: found.extend(draws()))
        thread.start()
        thread.join()
    assert found == expected


def test_the_distributions_are_right():
    trainref.seed(0)
    uniform, normal = trainref.rand([50_000]).numpy(), trainref.randn([50_000]).numpy()
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [0, 0.25, 0.5, 1], atol=0.01)
    np.testing.assert_allclose(np.quantile(normal, [0.025, 0.5, 0.8413]), [-1.96, 0, 1], atol=0.03)
    values, counts = np.unique(trainref.randint(-2, 2, [40_000], "int32"), return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1]
    np.testing.assert_allclose(counts, 10_000, rtol=0.03)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rand_never_rounds_up_to_one(dtype):
    trainref.seed(0)
    assert trainref.rand([50_000], dtype).max() < 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: trainref.seed(1.5),
        lambda: trainref.seed(-1),
        lambda: trainref.randint(3, 3),
        lambda: trainref.randint(0, 300, dtype="uint8"),
        lambda: trainref.rand([2], "int64"),
        lambda: trainref.set_rng_state(None),
        lambda: trainref.set_rng_state({"format": 1, "seed": 1}),
        lambda: trainref.set_rng_state({"format": 1, "seed": 1, "draws": "2"}),
        lambda: trainref.set_rng_state({"format": 2, "seed": 1, "draws": 2}),
    ],
)
def test_bad_input_leaves_the_stream_alone(call):
    before = trainref.get_rng_state()
    with pytest.raises((TypeError, ValueError)):
        call()
    assert trainref.get_rng_state() == before
