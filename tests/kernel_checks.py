"""Runs the CUDA kernels beside the NumPy ones, with guard bytes around every array on the device."""

import math

import ml_dtypes
import numpy as np

from trainref.device.base import AdamUpdate, SgdUpdate
from trainref.device.cpu_kernels import CpuKernels
from trainref.device.cuda.kernels import CudaKernels
from trainref.device.cuda.launcher import Launcher

CPU = CpuKernels()
IGNORED = -100
HALVES = [np.float16, ml_dtypes.bfloat16]

# As a float this is huge but finite, so that reading it spoils a result and updating it changes it.
_GUARD_BYTE = 0x7B
_GUARD_LENGTH = 4097


class Bench:
    """`kernels` on a CuPy whose `empty` gives guarded arrays that are full of guard bytes themselves."""

    def __init__(self, cupy, sources=None):
        self._cupy = cupy
        self._buffers = []
        self.kernels = CudaKernels(self, Launcher(cupy, sources))
        self.ascontiguousarray = cupy.ascontiguousarray

    def empty(self, shape, dtype):
        return self.put(_filled(int(np.prod(shape)), dtype).reshape(shape))

    def put(self, host):
        guard = _filled(_GUARD_LENGTH, host.dtype)
        buffer = self._cupy.asarray(np.concatenate([guard, host.ravel(), guard]))
        self._buffers.append(buffer)
        return buffer[_GUARD_LENGTH:-_GUARD_LENGTH].reshape(host.shape)

    def check_guards(self):
        for buffer in self._buffers:
            host = buffer.get()
            guard = _filled(_GUARD_LENGTH, host.dtype)
            assert_same_bits(host[:_GUARD_LENGTH], guard)
            assert_same_bits(host[-_GUARD_LENGTH:], guard)


def _filled(length, dtype):
    return np.full(length * np.dtype(dtype).itemsize, _GUARD_BYTE, np.uint8).view(dtype)


def normal(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def assert_same_bits(actual, expected):
    """All NaNs count as one, since a GPU has its own."""
    expected = np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


def assert_close(actual, expected, ulps, scale=0.0):
    """Allow `ulps` of each value, and as many of `scale`."""
    tolerance = ulps * float(np.finfo(expected.dtype).eps)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, strict=True)


def master_updates(half, wide_gradient):
    """Steps on master weights. The first two move nothing, and so try each conversion at all of its edges."""
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(half)
        wide = every.astype(np.float32)
        wide = wide[np.isfinite(wide) & (abs(wide) > 1e-30)]  # a GPU flushes float32's denormals
        ties = (wide[:-1].astype(np.float64) + wide[1:]) / 2
        ties = np.concatenate([ties, [65520, 2.0**-25, 3.3961775e38, np.inf, np.nan]]).astype(np.float32)
        edges = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        written = np.concatenate([wide, [0, -0.0, np.inf, -np.inf, np.nan]]).astype(half)
        gradient_type = np.float32 if wide_gradient else half
        updates = [
            SgdUpdate(weight, np.zeros(weight.shape, gradient_type), 0, 0, rounded)
            for weight, rounded in [(edges, edges.astype(half)), (np.ones(written.shape, "f4"), written)]
        ]
    for seed, shape in enumerate([(), (0,), (3, 5), (1025,), (70,), (2049,)] * 2):
        weight, gradient, moment1, root = (normal(shape, np.float32, 4 * seed + i) for i in range(4))
        rounded = np.where(random.random(shape) < 0.2, root, weight).astype(half)
        gradient, decay = gradient.astype(gradient_type), (0, 0.1)[seed % 2]
        moments = moment1, np.asarray(root * root)
        updates.append(
            AdamUpdate(weight, gradient, *moments, 0.9, 0.999, 0.01, 1e-8, 0.997, decay, rounded)
            if seed < 6
            else SgdUpdate(weight, gradient, 0.01, decay, rounded)
        )
    return updates


def step_masters(kernels, updates):
    with np.errstate(all="ignore"):
        kernels.adam([each for each in updates if isinstance(each, AdamUpdate)], kernels.adam_variants[0])
        kernels.sgd([each for each in updates if isinstance(each, SgdUpdate)])


def assert_same_updates(found, expected):
    for one, other in zip(found, expected, strict=True):
        for actual, due in zip(one, other, strict=True):
            if isinstance(due, np.ndarray):
                with np.errstate(invalid="ignore"):
                    assert_same_bits(actual.astype(np.float32), due.astype(np.float32))


def check_squares(bench, arrays):
    total = bench.kernels.sum_of_squares([bench.put(array) for array in arrays])
    assert_close(total.get(), CPU.sum_of_squares(arrays), ulps=16)


def check_dropout(bench, x, key=7, p=0.3):
    with np.errstate(invalid="ignore"):
        expected = CPU.dropout(x, key, p)
    assert_same_bits(bench.kernels.dropout(bench.put(x), key, p).get(), expected)


def classified(rows, classes, dtype):
    """Return logits and labels, of which about a fifth are ignored."""
    random = np.random.default_rng(rows)
    labels = random.integers(0, classes, rows)
    labels[1:][random.random(rows)[1:] < 0.2] = IGNORED
    return 3 * normal((rows, classes), dtype), labels


def check_cross_entropy(bench, logits, labels, ignored=IGNORED):
    g = np.asarray(-1.5, logits.dtype)
    on_device = bench.put(logits), bench.put(labels), ignored
    ulps = 16 + math.isqrt(logits.shape[1]) // 8
    mean = bench.kernels.mean_cross_entropy(*on_device).get()
    assert_close(mean, CPU.mean_cross_entropy(logits, labels, ignored), ulps, scale=1)

    gradient = bench.kernels.mean_cross_entropy_gradient(bench.put(g), *on_device).get()
    with np.errstate(invalid="ignore"):
        expected = CPU.mean_cross_entropy_gradient(g, logits, labels, ignored)
    assert_close(gradient, expected, ulps, scale=1 / max(len(labels), 1))
    assert_same_bits(gradient[labels == ignored], expected[labels == ignored])
