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


@needs_compiler
def test_a_loop_takes_only_arrays_that_fit():
    matrix, subtract = np.ones((2, 4), "f4"), compiled.library().subtract_row_maxima
    unaligned = np.zeros(33, "u1")[1:].view("f4")
    for misfit in (
        np.zeros(7, "f4"),
        np.zeros(8),
        np.zeros(8, "i4"),
        np.zeros(8, ">f4"),
        matrix.T,
        unaligned,
        None,
    ):
        assert not subtract((matrix, misfit))
    assert subtract((matrix, np.zeros(8, "f4")))
