"""The one array comparison, on seeded random arrays and on each special value."""

import math

import ml_dtypes
import numpy as np
import pytest

from trainconform.arrays import Tolerance, compare

FLOATS = [np.float16, np.float32, np.float64, np.complex64, ml_dtypes.bfloat16]
SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1.0]
each_seed = pytest.mark.parametrize("seed", range(20))


def random_array(random, dtypes):
    """Of up to three dimensions, and not contiguous."""
    shape = random.integers(1, 5, random.integers(4))
    return np.array(random.normal(0, 20, shape)).astype(dtypes[random.integers(len(dtypes))]).T


@each_seed
def test_any_flipped_bit_is_found_and_located(seed):
    random = np.random.default_rng(seed)
    expected = random_array(random, [*FLOATS, np.int8, np.int64])
    assert compare(expected.copy(), expected) is None
    data = bytearray(expected.tobytes())
    byte = random.integers(len(data))
    data[byte] ^= 1 << int(random.integers(8))
    difference = compare(np.frombuffer(data, expected.dtype).reshape(expected.shape), expected)
    assert difference.index == np.unravel_index(byte // expected.itemsize, expected.shape)
    assert difference.count == 1


@each_seed
@pytest.mark.parametrize("equal_nan", [False, True])
def test_a_tolerance_agrees_with_numpys_isclose(seed, equal_nan):
    random = np.random.default_rng(seed)
    expected = random.normal(size=(6, 7))
    actual = expected + random.normal(0, 0.01, expected.shape)
    for array in (expected, actual):
        array[:3] = random.choice(SPECIAL, (3, 7))
    atol, rtol = random.uniform(0, 0.02, 2)
    close = np.isclose(actual, expected, rtol, atol, equal_nan)
    tolerance = Tolerance(atol, rtol, equal_nan)
    difference = compare(actual, expected, tolerance)
    assert difference.count == (~close).sum() and not close[difference.index]
    assert compare(actual[close], expected[close], tolerance) is None


@each_seed
def test_the_largest_gap_is_the_least_tolerance_that_passes(seed):
    random = np.random.default_rng(seed)
    expected = random_array(random, FLOATS)
    actual = np.array(expected + random.uniform(1, 2, expected.shape)).astype(expected.dtype)
    difference = compare(actual, expected, Tolerance())
    gap = difference.largest_gap
    assert compare(actual, expected, Tolerance(gap)) is None
    assert compare(actual, expected, Tolerance(gap * 0.999)).index == difference.index
    assert difference.relative_gap == pytest.approx(gap / float(np.abs(expected).max()))


@pytest.mark.parametrize(
    ("actual", "expected", "same_bits", "close", "close_with_equal_nan"),
    [
        (-0.0, 0.0, False, True, True),
        (np.nan, np.nan, True, False, True),
        (-np.nan, np.nan, False, False, True),
        (np.nan, 1.0, False, False, False),
        (np.inf, np.inf, True, True, True),
        (1.0, np.inf, False, False, False),
        (np.float32(1), 1.0, False, True, True),
        (2**60 + 1, 2**60, False, False, False),
        ([1.0, 1.0], [1.0], False, False, False),
        ([], [], True, True, True),
        ("a", "b", False, False, False),
    ],
)
def test_special_values(actual, expected, same_bits, close, close_with_equal_nan):
    tolerances = [None, Tolerance(math.inf), Tolerance(math.inf, equal_nan=True)]
    verdicts = [compare(np.array(actual), np.array(expected), each) is None for each in tolerances]
    assert verdicts == [same_bits, close, close_with_equal_nan]


@pytest.mark.parametrize(
    ("actual", "tolerance", "words"),
    [
        (np.float32([[1, 2.5, 4]]), None, ("w[0, 1] = 2.0", "w[0, 1] = 2.5")),
        (np.float32([[1, 2.5, 4]]), Tolerance(0.1), ("w[0, 2] = 3 within 0.1", "w[0, 2] = 4")),
        (np.float64([[1, 2, 3]]), Tolerance(check_dtype=True), ("float32[1, 3]", "float64[1, 3]")),
    ],
)
def test_a_difference_shows_both_sides(actual, tolerance, words):
    difference = compare(actual, np.float32([[1, 2, 3]]), tolerance, "w")
    assert (difference.expected, difference.actual) == words
