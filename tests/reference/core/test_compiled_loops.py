"""The compiled loops give NumPy's bits, and an installation without them still trains."""

import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_checks import HALVES, assert_same_updates, master_updates, step_masters
from trainref.device import compiled, cpu_kernels
from trainref.device.base import AdamUpdate
from trainref.device.cpu_kernels import CpuKernels
from trainref.nn.functional import layer_norm
from trainref.ops import OPERATORS
from trainref.tensor import Tensor
from trainref.tensor.graph import unbroadcast

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


def stepped(variant, seed, sizes, decay, shrink):
    random = np.random.default_rng(seed)
    updates = []
    for size, dtype in zip(sizes, ["f4", "f8", "g", "f4"], strict=False):
        arrays = [
            (random.normal(size=size) * 10.0 ** random.integers(-25, 15, size)).astype(dtype)
            for _ in range(4)
        ]
        arrays[1][: size // 9] = random.choice([np.inf, np.nan, 0.0, -0.0], size // 9)
        updates.append(AdamUpdate(*arrays[:3], np.abs(arrays[3]), 0.9, 0.999, 0.01, 1e-8, shrink, decay))
    with np.errstate(all="ignore"):
        CpuKernels().adam(updates, variant)
    return [array for update in updates for array in update[:4]]


@needs_compiler
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 99),
    st.lists(st.integers(0, 70), max_size=4),
    st.sampled_from([0, 0.1]),
    st.sampled_from([1, 0.99]),
)
def test_the_same_bits_as_numpy(seed, sizes, decay, shrink):
    default, in_numpy = CpuKernels().adam_variants[:2]
    assert default == "compiled"
    for found, expected in zip(
        *(stepped(each, seed, sizes, decay, shrink) for each in (default, in_numpy)), strict=True
    ):
        np.testing.assert_array_equal(found, expected, strict=True)


@needs_compiler
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("wide_gradient", [False, True])
def test_master_weights_have_the_same_bits_as_in_numpy(half, wide_gradient):
    found, expected = (master_updates(half, wide_gradient) for _ in range(2))
    for update in found:
        assert cpu_kernels._step_compiled("adam" if isinstance(update, AdamUpdate) else "sgd", update)
    with mock.patch.object(compiled, "library", lambda: None):
        step_masters(CpuKernels(), expected)
    assert_same_updates(found, expected)


def test_without_the_library_numpy_is_the_default(monkeypatch):
    monkeypatch.setattr(compiled, "library", lambda: None)
    assert CpuKernels().adam_variants[0] == "blocks of 65536"


@needs_compiler
def test_read_only_memory_is_not_written():
    weight, *others = (np.ones(3) for _ in range(4))
    weight.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        CpuKernels().adam([AdamUpdate(weight, *others, 0.9, 0.9, 1, 1, 1, 0)], "compiled")


@needs_compiler
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(0, 9), st.integers(1, 40)),
    dtype=st.sampled_from(["f4", "f8"]),
    odd_value=st.sampled_from([0.0, -0.0, np.inf, -np.inf, np.nan]),
    order=st.sampled_from("CF"),
)
def test_cross_entropy_has_the_same_bits_as_in_numpy(seed, shape, dtype, odd_value, order):
    random = np.random.default_rng(seed)
    logits = np.asarray(random.normal(0, 10, shape), dtype, order)
    logits[random.random(shape) < 0.05] = odd_value
    arguments = logits, random.integers(-1, shape[1], shape[0]), -1

    def loss_and_gradient():
        kernels, of_loss = CpuKernels(), np.array(0.3, dtype)
        with np.errstate(all="ignore"):
            return kernels.mean_cross_entropy(*arguments), kernels.mean_cross_entropy_gradient(
                of_loss, *arguments
            )

    with mock.patch.object(compiled, "library", lambda: None):
        in_numpy = loss_and_gradient()
    for found, expected in zip(loss_and_gradient(), in_numpy, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def exact(array):
    """All but which NaN it is."""
    array = np.asarray(array)
    return array.dtype, array.shape, np.where(np.isnan(array), 7, array).tobytes(), np.isnan(array).tobytes()


def with_gradients(name, g, *inputs, **attributes):
    operator = OPERATORS[name]
    out = operator.forward(*inputs, **attributes)
    rules = [(operator.rule_for(at), each) for at, each in enumerate(inputs) if operator.rule_for(at)]
    return [out, *(unbroadcast(rule(g, out, *inputs, **attributes), each) for rule, each in rules)]


@needs_compiler
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**64 - 1),
    leading=st.lists(st.integers(1, 5), max_size=2),
    width=st.integers(1, 300) | st.sampled_from([1, 8, 128, 129, 1000, 8192, 8193]),
    dtype=st.sampled_from(["f4", "f8"]),
    odd_value=st.sampled_from([0.0, -0.0, 1e-40, 1e30, np.inf, -np.inf, np.nan]),
    odd_share=st.sampled_from([0, 0.01, 1]),
)
def test_each_loop_has_the_same_bits_as_in_numpy(seed, leading, width, dtype, odd_value, odd_share):
    random, last = np.random.default_rng(seed), len(leading)
    x, g = (random.normal(0, 3, (*leading, width)).astype(dtype) for _ in range(2))
    for each in (x, g):
        each[random.random(x.shape) < odd_share] = odd_value
    row, weight = (random.normal(size=shape).astype(dtype) for shape in ([width], [3, width]))
    ids, logits = random.integers(0, 3, leading), x.reshape(-1, width)

    def results():
        with np.errstate(all="ignore"):
            found = [
                *with_gradients("relu", g, x),
                *with_gradients("add", g, x, row),
                *with_gradients("add", g, x, x[(0,) * min(last, 1)]),
                *with_gradients("multiply", g, x, row),
                *with_gradients("softmax", g, x, axis=last),
                *with_gradients("standardize", g, x, axes=(last,), epsilon=1e-5),
                *with_gradients("dropout", g, x, seed, p=0.3),
                *with_gradients("embedding", g, weight, ids),
                *with_gradients("linear", g, np.ones((*leading, 3), dtype), weight, row),
                *with_gradients(
                    "mean_cross_entropy",
                    row[0],
                    logits.T.copy(),
                    np.arange(width) % len(logits),
                    ignore_index=1,
                ),
                CpuKernels().sum_of_squares([x, g.T, row]),
            ]
        return [*map(exact, found)]

    with mock.patch.object(compiled, "library", lambda: None):
        in_numpy = results()
    assert results() == in_numpy


@needs_compiler
def test_adam_takes_all_steps_or_none():
    def update(gradient):
        return (np.ones((2, 3)), gradient, np.zeros((2, 3)), np.zeros((2, 3)), 0.9, 0.9, 1, 1, 1, 0)

    good = update(np.ones((2, 3)))
    for misfit in (np.ones((3, 2)), np.ones((2, 3), "f4"), np.ones((3, 2)).T, None):
        assert not cpu_kernels.try_adam([good, update(misfit)])
    assert (good[0] == 1).all()
    assert cpu_kernels.try_adam([good])
    assert (good[0] < 1).all()


@needs_compiler
def test_a_loop_takes_only_arrays_that_fit():
    matrix, subtract = np.ones((2, 4), "f4"), compiled.library().minus_row_maxima
    unaligned = np.zeros(33, "u1")[1:].view("f4").reshape(2, 4)
    for misfit in (
        np.zeros((2, 3), "f4"),
        np.zeros((4, 2), "f4"),
        np.zeros((2, 4)),
        np.zeros((2, 4), "i4"),
        np.zeros((2, 4), ">f4"),
        np.ones((4, 2), "f4").T,
        unaligned,
        None,
    ):
        assert not subtract((misfit, matrix))
    assert subtract((np.zeros((2, 4), "f4"), matrix))


@needs_compiler
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 999),
    leading=st.lists(st.integers(1, 9), max_size=2),
    width=st.integers(1, 150),
    dtype=st.sampled_from(["f2", "f4", "f8"]),
    odd_value=st.sampled_from([0.0, -0.0, 1e-40, np.inf, np.nan]),
    frozen=st.sets(st.integers(0, 2), max_size=2),
    is_transposed=st.booleans(),
)
def test_layer_norm_has_the_bits_of_its_operators(
    seed, leading, width, dtype, odd_value, frozen, is_transposed
):
    random, shape = np.random.default_rng(seed), (*leading, width)
    x, weight, bias, g = (random.normal(size=each).astype(dtype) for each in (shape, width, width, shape))
    for each in (x, g):
        each[random.random(shape) < 0.02] = odd_value

    def results():
        inputs = [Tensor(each.copy(), at in frozen) for at, each in enumerate((x, weight, bias))]
        with np.errstate(all="ignore"):
            out = layer_norm(layer_norm(inputs[0], width, *inputs[1:]), width, *inputs[1:])
            if is_transposed:
                out.transpose([*reversed(range(x.ndim))]).backward(Tensor(g.T.copy()))
            else:
                out.backward(Tensor(g))
        return [each if each is None else exact(each.array) for each in (out, *(t.grad for t in inputs))]

    with mock.patch.object(compiled, "library", lambda: None):
        in_numpy = results()
    assert results() == in_numpy


@needs_compiler
def test_layer_norm_is_one_node_that_notices_a_changed_input():
    x, weight, bias = (Tensor(np.ones(shape, "f4"), stop_gradient=False) for shape in ((2, 3), 3, 3))
    out = layer_norm(x, 3, weight, bias)
    x.set_value(np.zeros((2, 3), "f4"))
    with pytest.raises(RuntimeError, match="'layer_norm' used was changed in place"):
        out.backward()
