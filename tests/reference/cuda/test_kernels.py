"""Each CUDA kernel matches the NumPy path, and touches nothing outside its arrays."""

import copy
import math

import ml_dtypes
import numpy as np
import pytest

from kernel_checks import (
    CPU,
    HALVES,
    IGNORED,
    Bench,
    assert_close,
    assert_same_bits,
    assert_same_updates,
    check_cross_entropy,
    check_dropout,
    check_squares,
    classified,
    master_updates,
    normal,
    step_masters,
)
from trainref.device.base import AdamUpdate
from trainref.device.cuda.kernels import CudaKernels

both_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])
SHAPES = [(), (0,), (3, 0), (1,), (255,), (257,), (2, 1024), (2049,), (8193,)]


@pytest.fixture
def bench(cupy):
    bench = Bench(cupy)
    yield bench
    bench.check_guards()


def adam_update(shape, dtype, seed):
    weight, gradient, moment1, root = (normal(shape, dtype, 4 * seed + i) for i in range(4))
    scalars = (0.9 - seed / 1000, 0.999, 0.01 / (seed + 1), 1e-8, (1, 0.997)[seed % 2], (0, 0, 0.1)[seed % 3])
    return AdamUpdate(weight, gradient, moment1, np.asarray(root * root), *scalars)


def check_adam(bench, updates, variant=CudaKernels.adam_variants[0]):
    on_device = [AdamUpdate(*map(bench.put, update[:4]), *update[4:]) for update in updates]
    for _ in range(2):
        bench.kernels.adam(on_device, variant)
        with np.errstate(all="ignore"):
            CPU.adam(updates, CPU.adam_variants[-1])
    for actual, expected in zip(on_device, updates, strict=True):
        for i in range(4):
            assert_same_bits(actual[i].get(), expected[i])


@both_floats
@pytest.mark.parametrize("variant", CudaKernels.adam_variants)
def test_adam_is_bit_equal(bench, dtype, variant):
    check_adam(bench, [adam_update(shape, dtype, seed) for seed, shape in enumerate(SHAPES)], variant)


def test_adam_takes_more_tensors_than_a_table_holds_and_mixed_types(bench):
    check_adam(
        bench, [adam_update(1 + 13 * i, np.float32 if i % 5 < 3 else np.float64, i) for i in range(95)]
    )


def test_adam_without_decay_keeps_an_infinite_weight_out_of_the_moments(bench):
    update = adam_update(4, np.float32, seed=0)
    update.weight[0], update.gradient[1], update.gradient[2] = np.inf, np.nan, 1e30
    check_adam(bench, [update])


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("wide_gradient", [False, True])
def test_master_weights_are_bit_equal(bench, half, wide_gradient):
    updates = master_updates(half, wide_gradient)
    updates += [copy.deepcopy(updates[which]) for which in (4, -2) for _ in range(90)]  # over a table's worth

    def moved(update, move):
        return update._make(move(each) if hasattr(each, "strides") else each for each in update)

    on_device = [moved(update, bench.put) for update in updates]
    step_masters(bench.kernels, on_device)
    step_masters(CPU, updates)
    assert_same_updates([moved(update, lambda array: array.get()) for update in on_device], updates)


def test_adam_refuses_arrays_that_it_would_overrun_or_misread(bench):
    update = AdamUpdate(*(bench.put(np.ones((2, 2))) for _ in range(4)), 0.9, 0.99, 0.1, 1e-8, 1, 0)
    for gradient, error, words in [
        (bench.put(np.ones(3)), ValueError, "differ in shape"),
        (bench.put(np.ones((2, 2), np.float32)), TypeError, "gradient must be a float64 array"),
        (update.gradient.T, ValueError, "gradient must be contiguous"),
    ]:
        with pytest.raises(error, match=words):
            bench.kernels.adam([update._replace(gradient=gradient)], bench.kernels.adam_variants[0])


@both_floats
@pytest.mark.parametrize("shapes", [[], [(0,)], [()], [(8192,)], SHAPES, [(3,)] * 300], ids=len)
def test_sum_of_squares(bench, dtype, shapes):
    check_squares(bench, [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)])


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_sum_of_squares_of_mixed_types(bench, half):
    check_squares(bench, [normal(9000, dtype) for dtype in (np.float32, half, np.float64, np.float32)])


def test_sum_of_squares_does_not_overflow(bench):
    check_squares(bench, [np.full(10, 3e38, np.float32)])


@pytest.mark.parametrize("key", [0, 2**63 + 12345, 2**64 - 1])
@pytest.mark.parametrize("count", [0, 1, 9, 2048, 4099])
def test_random_words_are_bit_equal(bench, key, count):
    assert_same_bits(bench.kernels.random_words(key, count).get(), CPU.random_words(key, count))


@both_floats
def test_dropout_is_bit_equal(bench, dtype):
    for shape in SHAPES:
        check_dropout(bench, normal(shape, dtype))
    for p in (0.0, 0.5, 1 - 2**-53):
        check_dropout(bench, np.tile(np.array([np.nan, np.inf, -1, 0], dtype), 8), p=p)


def test_dropout_keeps_a_word_that_equals_the_threshold(bench):
    word = int(CPU.random_words(7, 1)[0])
    kept = [bench.kernels.dropout(bench.put(np.ones(1)), 7, (word + i) / 2**32).get()[0] != 0 for i in (0, 1)]
    assert kept == [True, False]


@both_floats
@pytest.mark.parametrize(
    ("count", "height", "width"),
    [(0, 3, 2), (4, 3, 0), (1, 1, 1), (16, 5, 3), (17, 50, 300), (256, 1, 2), (257, 9, 1), (4100, 700, 3)],
)
def test_scatter_add_is_bit_equal(bench, dtype, count, height, width):
    target, values = normal((height, width), dtype), normal((count, width), dtype, seed=1)
    rows = np.random.default_rng(2).integers(0, height, count)
    on_device = bench.put(target)
    bench.kernels.scatter_add(on_device, bench.put(rows), bench.put(values))
    CPU.scatter_add(target, rows, values)
    assert_same_bits(on_device.get(), target)


def test_scatter_add_skips_rows_outside_the_target(bench):
    target = bench.put(np.zeros((3, 1)))
    rows = np.array([3, 1, -1, 2**63 - 1, -(2**63), 1, 3])
    bench.kernels.scatter_add(target, bench.put(rows), bench.put(2.0 ** np.arange(7).reshape(7, 1)))
    assert target.get().tolist() == [[0], [34], [0]]


@both_floats
def test_erf(bench, dtype):
    for x in [*(normal(shape, dtype) for shape in SHAPES), np.array([np.inf, -np.inf, np.nan, 0], dtype)]:
        actual = bench.kernels.erf(bench.put(x)).get()
        assert_close(actual, np.vectorize(math.erf, otypes=[dtype])(x), ulps=4)
        # In float32 the CPU's formula has an absolute error.
        assert_close(actual, np.asarray(CPU.erf(x)), ulps=8, scale=1)


@both_floats
@pytest.mark.parametrize(
    ("rows", "classes"),
    [(0, 10), (1, 1), (64, 10), (257, 16), (129, 17), (37, 100), (2048, 3), (2049, 3), (3, 50_000)],
)
def test_cross_entropy(bench, dtype, rows, classes):
    check_cross_entropy(bench, *classified(rows, classes, dtype))


def test_cross_entropy_with_more_blocks_than_a_block_has_threads(bench):
    check_cross_entropy(bench, *classified(70_000, 2, np.float64))


@pytest.mark.parametrize("classes", [4, 600])
def test_cross_entropy_of_extreme_logits(bench, classes):
    logits, labels = normal((4, classes), np.float32), np.array([0, 1, 1, IGNORED])
    logits[0, 2:] = -np.inf
    logits[1] += 1e4
    logits[2] -= 1e4
    logits[3] = np.nan
    check_cross_entropy(bench, logits, labels)
    logits[0, 0] = -np.inf
    check_cross_entropy(bench, logits, labels)
    logits[1, 3] = np.nan
    check_cross_entropy(bench, logits, labels)


@pytest.mark.parametrize("labels", [[2, 2, 2], [2, 0, 1]])
def test_cross_entropy_ignores_a_real_class(bench, labels):
    check_cross_entropy(bench, normal((3, 3), np.float32), np.array(labels), ignored=2)


@pytest.mark.parametrize("label", [-1, 5, 2**62, -(2**63)])
def test_a_label_out_of_range_spoils_the_mean_but_not_the_gradient(bench, label):
    logits, g = normal((2, 5), np.float64), np.asarray(1.0)
    arguments = bench.put(logits), bench.put(np.array([1, label])), IGNORED
    assert np.isnan(bench.kernels.mean_cross_entropy(*arguments).get())
    expected = CPU.mean_cross_entropy_gradient(g / 2, logits, np.array([1, IGNORED]), IGNORED)
    assert_close(bench.kernels.mean_cross_entropy_gradient(bench.put(g), *arguments).get(), expected, ulps=16)


def test_inputs_need_not_be_contiguous(bench):
    def results(kernels, matrix, numbers, target, g):
        x, labels = matrix.T, numbers[::-2]
        kernels.scatter_add(target, labels, x)
        return [
            target,
            kernels.sum_of_squares([x, x[::2]]),
            kernels.dropout(x, 1, 0.5),
            kernels.erf(x),
            kernels.mean_cross_entropy(x, labels, IGNORED),
            kernels.mean_cross_entropy_gradient(g, x, labels, IGNORED),
        ]

    inputs = normal((3, 5), np.float64), np.arange(10) % 3, np.zeros((3, 3)), np.asarray(2.0)
    actual = results(bench.kernels, *map(bench.put, inputs))
    for on_device, expected in zip(actual, results(CPU, *inputs), strict=True):
        assert_close(on_device.get(), expected, ulps=16, scale=1)


def test_sizes_and_types_that_do_not_fit_are_refused(bench):
    matrix, labels, kernels = bench.put(np.ones((3, 2))), bench.put(np.zeros(3, np.int64)), bench.kernels
    with pytest.raises(ValueError, match="to 2 rows"):
        kernels.scatter_add(matrix, labels[:2], matrix)
    with pytest.raises(ValueError, match="a label for each row"):
        kernels.mean_cross_entropy(matrix, labels[:2], IGNORED)
    with pytest.raises(ValueError, match="one element"):
        kernels.mean_cross_entropy_gradient(matrix, matrix, labels, IGNORED)
    with pytest.raises(TypeError, match="float32 or float64, but got int64"):
        kernels.erf(labels)
    with pytest.raises(ValueError, match="consecutive"):
        kernels.flag_bad_index(labels, range(0, 4, 2), None, np.zeros(2, np.int64), 1)
    with pytest.raises(ValueError, match="2 elements"):
        kernels.flag_bad_index(labels, range(4), None, np.zeros(1, np.int64), 1)


@pytest.mark.parametrize(
    ("indices", "allowed", "ignored", "before", "after"),
    [
        ([], range(3), None, [0, 9], [[0, 9]]),
        ([-3, 0, 2], range(-3, 3), None, [0, 9], [[0, 9]]),
        ([0, IGNORED], range(3), IGNORED, [0, 9], [[0, 9]]),
        ([0] * 600 + [3], range(3), IGNORED, [0, 9], [[5, 3]]),
        ([0], range(1, 3), None, [0, 9], [[5, 0]]),
        (0, range(0), None, [0, 9], [[5, 0]]),
        ([-1, 1, 2**40], range(3), None, [0, 9], [[5, -1], [5, 2**40]]),
        ([7], range(3), None, [5, 9], [[5, 7]]),
        ([7], range(3), None, [4, 9], [[4, 9]]),
    ],
)
def test_flag_bad_index(cupy, bench, indices, allowed, ignored, before, after):
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(32), np.int64, 4)
    pinned[:] = [-1, *before, -1]
    bench.kernels.flag_bad_index(bench.put(np.array(indices, np.int64)), allowed, ignored, pinned[1:3], 5)
    cupy.cuda.get_current_stream().synchronize()
    assert pinned.tolist() in [[-1, *record, -1] for record in after]
