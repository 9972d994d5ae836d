"""The same work with no framework. Each floor returns its seconds, and is taken while the backend halts."""

import os
import time
from collections.abc import Iterator
from itertools import count, cycle
from pathlib import Path

import numpy as np

from trainconform.backend import Array, Plan
from trainconform.bench import disk
from trainconform.bench.workloads import ROWS_PER_BATCH, CostlyRows

# Faster than one call for everything.
_BLOCK = 512 * 1024
# Two matrices, each with its two moments.
_TENSORS = 6


def random_bytes(size: int) -> Array:
    return np.random.default_rng(0).bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size]


def write(data: Array, path: Path) -> float:
    """To a new file, with an fsync of it and of its folder."""
    began = time.perf_counter()
    with path.open("xb") as file:
        for start in range(0, len(data), _BLOCK):
            file.write(data[start : start + _BLOCK].data)
        file.flush()
        os.fsync(file.fileno())
    disk.sync(path.parent)
    return time.perf_counter() - began


def read(path: Path) -> float:
    """Into new memory, from the disk."""
    disk.evict(path)
    began = time.perf_counter()
    data = np.empty(path.stat().st_size, np.uint8)
    with path.open("rb") as file:
        for start in range(0, len(data), _BLOCK):
            file.readinto(data[start : start + _BLOCK].data)
    return time.perf_counter() - began


def copy(data: Array, kept: Array) -> float:
    """In pieces like the state's tensors. Past some size, memcpy bypasses the cache and is twice as fast."""
    pieces = list(zip(np.array_split(kept, _TENSORS), np.array_split(data, _TENSORS), strict=True))
    began = time.perf_counter()
    for target, source in pieces:
        np.copyto(target, source)
    return time.perf_counter() - began


def batches(rows: CostlyRows) -> Iterator[Array]:
    for start in cycle(range(0, len(rows), ROWS_PER_BATCH)):
        yield np.stack([rows[index] for index in range(start, start + ROWS_PER_BATCH)])


def steps(plan: Plan) -> Iterator[list[Array]]:
    """The plan's batches, forward and backward passes and Adam updates. Yields the weights after each."""
    samples, first = plan.dataset(), plan.net.weights()
    w0, b0, w1, b1 = weights = [first[name] for name in ("w0", "b0", "w1", "b1")]
    means, squares = ([np.zeros_like(each) for each in weights] for _ in range(2))
    for step, start in zip(count(1), cycle(range(0, len(samples), plan.batch_size))):
        rows = [samples[index] for index in range(start, start + plan.batch_size)]
        _, inputs, targets = map(np.array, zip(*rows, strict=True))
        hidden = np.tanh(inputs @ w0 + b0)
        outer = (hidden @ w1 + b1 - targets) * (2 / targets.size)
        inner = outer @ w1.T * (1 - hidden * hidden)
        gradients = (inputs.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0))
        rate, correction = plan.learning_rate / (1 - 0.9**step), 1 - 0.999**step
        for weight, gradient, mean, square in zip(weights, gradients, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            weight -= rate * mean / (np.sqrt(square / correction) + 1e-8)
        yield weights
