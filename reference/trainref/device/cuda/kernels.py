"""The GPU's kernels: how each one's work is laid out in blocks. `Kernels` says what each one computes.

The launcher checks types. Sizes are checked here, as a kernel trusts the sizes that it is told.
No launch shape depends on the GPU, so no result does.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from trainref.device.base import AdamUpdate, Array, HostArray, SgdUpdate
from trainref.device.cuda.launcher import Kernel, Launcher
from trainref.device.dtypes import DType, float32, float64, int64, is_half

_C_TYPES = {float32: "float", float64: "double"}
_THREADS = 256

# Threads in a block, and elements for each thread.
_ADAM_SHAPES = {
    f"{threads} threads x {elements}": (threads, elements)
    for threads, elements in ((256, 4), (256, 1), (128, 16), (512, 8))
}
_SQUARES_PER_BLOCK = 32 * _THREADS
_WORDS_PER_BLOCK = 8 * _THREADS
_MERGED_RUNS = 16
_CLASSES_PER_THREAD = 16
# Up to this many labels, counting them in every block is cheaper than another launch.
_LABELS_PER_BLOCK = 8 * _THREADS

# A parameter's part in a step: itself if it has a master, the weight, gradient and moments, and the scalars.
_Step: TypeAlias = tuple[Array | None, Sequence[Array], Sequence[float]]
# For each kernel, the arrays and the scalars of each entry of its table.
_Work: TypeAlias = dict[Kernel, list[tuple[Sequence[Array], Sequence[float]]]]


class CudaKernels:
    adam_variants: Sequence[str] = tuple(_ADAM_SHAPES)

    def __init__(self, cupy: Any, launcher: Launcher | None = None) -> None:
        self._cupy = cupy
        self._launcher = launcher or Launcher(cupy)

    def adam(self, updates: Sequence[AdamUpdate], variant: str) -> None:
        steps = []
        for weight, gradient, moment1, moment2, beta1, beta2, *rest, rounded in updates:
            arrays = (weight, gradient, moment1, moment2)
            steps.append((rounded, arrays, (beta1, 1 - beta1, beta2, 1 - beta2, *rest)))
        self._step("adam", steps, *_ADAM_SHAPES[variant])

    def sgd(self, updates: Sequence[SgdUpdate]) -> None:
        self._step("sgd", [(update.rounded, update[:2], update[2:4]) for update in updates], _THREADS, 4)

    def _step(self, name: str, steps: Sequence[_Step], threads: int, elements: int) -> None:
        by_kernel: _Work = {}
        for rounded, arrays, scalars in steps:
            weight, gradient = arrays[:2]
            if rounded is None:
                kernel = self._typed(name, weight.dtype)
            else:
                kernel = self._launcher[f"{name}_{_half_name(rounded.dtype)}_{_half_name(gradient.dtype)}"]
                arrays = (rounded, *arrays)
            if len({array.shape for array in arrays}) > 1:
                shapes = [array.shape for array in arrays]
                raise ValueError(f"a weight, its gradient and its state differ in shape: {shapes}")
            if weight.size:
                by_kernel.setdefault(kernel, []).append((arrays, scalars))
        chunk = threads * elements
        for kernel, table, blocks in _launches(by_kernel, chunk):
            kernel(blocks, threads, table, chunk)

    def sum_of_squares(self, arrays: Sequence[Array]) -> Array:
        arrays = [self._contiguous(x.astype(float32) if is_half(x.dtype) else x) for x in arrays]
        count = sum(_blocks(x.size, _SQUARES_PER_BLOCK) for x in arrays)
        total = self._cupy.empty((), float64)
        partials = total if count == 1 else self._cupy.empty(count, float64)
        by_kernel: _Work = {}
        for x in arrays:
            if x.size:
                by_kernel.setdefault(self._typed("square_sums", x.dtype), []).append(((x,), ()))
        offset = 0
        for kernel, table, blocks in _launches(by_kernel, _SQUARES_PER_BLOCK):
            kernel(blocks, _THREADS, table, _SQUARES_PER_BLOCK, partials, offset)
            offset += blocks
        if count != 1:
            self._launcher["add_partials"](1, _THREADS, partials, count, total)
        return total

    def random_words(self, key: int, count: int) -> Array:
        words = self._cupy.empty(count, np.uint32)
        self._launcher["random_words"](_blocks(count, _WORDS_PER_BLOCK), _THREADS, count, key, words)
        return words

    def dropout(self, x: Array, key: int, p: float) -> Array:
        kernel = self._typed("dropout", x.dtype)
        out = self._cupy.empty(x.shape, x.dtype)
        blocks = _blocks(x.size, _WORDS_PER_BLOCK)
        kernel(blocks, _THREADS, self._contiguous(x), x.size, key, int(p * 2**32), 1 / (1 - p), out)
        return out

    def scatter_add(self, target: Array, rows: Array, values: Array) -> None:
        """A row outside the target, a negative one included, is skipped."""
        kernel = self._typed("add_sorted", target.dtype)
        if target.ndim != 2 or values.size != rows.size * target.shape[1]:
            raise ValueError(
                f"cannot add values of shape {values.shape} to {rows.size} rows of {target.shape}"
            )
        if values.size:
            rows, origins = self._sorted(self._contiguous(rows))
            blocks = _blocks(values.size, _THREADS)
            values = self._contiguous(values)
            kernel(blocks, _THREADS, target, *target.shape, rows, origins, rows.size, values)

    def erf(self, x: Array) -> Array:
        kernel = self._typed("erf", x.dtype)
        out = self._cupy.empty(x.shape, x.dtype)
        kernel(_blocks(x.size, _THREADS), _THREADS, self._contiguous(x), x.size, out)
        return out

    def mean_cross_entropy(self, logits: Array, labels: Array, ignore_index: int) -> Array:
        """A label out of range makes the mean NaN."""
        kernel = self._typed("row_losses", logits.dtype)
        blocks, lanes = _cross_entropy_launch(logits, labels)
        logits, labels = self._contiguous(logits), self._contiguous(labels)
        partials = self._cupy.empty((blocks, 2), float64)
        mean = self._cupy.empty((), logits.dtype)
        kernel(blocks, _THREADS, logits, labels, *logits.shape, ignore_index, lanes, partials, mean)
        if blocks != 1:
            self._typed("mean_loss", logits.dtype)(1, _THREADS, partials, blocks, mean)
        return mean

    def mean_cross_entropy_gradient(self, g: Array, logits: Array, labels: Array, ignore_index: int) -> Array:
        """A label out of range makes its row 0."""
        kernel = self._typed("logits_gradient", logits.dtype)
        blocks, lanes = _cross_entropy_launch(logits, labels)
        if g.size != 1:
            raise ValueError(f"the mean's gradient must have one element, but has shape {g.shape}")
        logits, labels = self._contiguous(logits), self._contiguous(labels)
        rows, classes = logits.shape
        parts = 0 if rows <= _LABELS_PER_BLOCK else min(_blocks(rows, _LABELS_PER_BLOCK), _THREADS)
        counts = self._cupy.empty(parts, int64)
        if parts:
            self._launcher["count_labels"](parts, _THREADS, labels, rows, ignore_index, counts)
        out = self._cupy.empty(logits.shape, logits.dtype)
        kernel(blocks, _THREADS, logits, labels, rows, classes, ignore_index, lanes, counts, parts, g, out)
        return out

    def flag_bad_index(
        self, indices: Array, allowed: range, ignored: int | None, record: HostArray, serial: int
    ) -> None:
        """Have the GPU write (`serial`, an index) to the pinned `record`, if one is not allowed or ignored.

        A record that holds another serial than 0 is left alone.
        """
        if allowed.step != 1:
            raise ValueError(f"the allowed indices must be consecutive, but are {allowed}")
        if record.size != 2:
            raise ValueError(f"the record must have 2 elements, but has {record.size}")
        rule = (allowed.start, allowed.stop, ignored is not None, ignored or 0)
        blocks = _blocks(indices.size, _THREADS)
        kernel = self._launcher["flag_bad_index"]
        kernel(blocks, _THREADS, self._contiguous(indices), indices.size, *rule, record, serial)

    def _typed(self, name: str, dtype: DType) -> Kernel:
        c_type = _C_TYPES.get(dtype)
        if c_type is None:
            raise TypeError(f"the {name} kernel takes float32 or float64, but got {dtype}")
        return self._launcher[f"{name}_{c_type}"]

    def _contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else self._cupy.ascontiguousarray(array)

    def _sorted(self, rows: Array) -> tuple[Array, Array]:
        """Return the rows, sorted stably, and where each one was. CuPy's sort may make the host wait."""
        count, length, origins = rows.size, 1, rows
        merge = self._launcher["merge_runs"]
        while True:
            merged = self._cupy.empty(count, int64), self._cupy.empty(count, int64)
            merge(_blocks(count, _THREADS), _THREADS, rows, origins, count, length, _MERGED_RUNS, *merged)
            rows, origins = merged
            length *= _MERGED_RUNS
            if length >= count:
                return merged


def _launches(work: _Work, per_block: int) -> Iterator[tuple[Kernel, list[tuple[Any, ...]], int]]:
    """Split each kernel's entries into tables that fit it, and yield each with its number of blocks."""
    for kernel, entries in work.items():
        for start in range(0, len(entries), kernel.capacity):
            table, blocks = [], 0
            for arrays, scalars in entries[start : start + kernel.capacity]:
                table.append((*arrays, arrays[0].size, blocks, *scalars))
                blocks += _blocks(arrays[0].size, per_block)
            yield kernel, table, blocks


def _blocks(count: int, per_block: int) -> int:
    return -(-count // per_block)


def _half_name(dtype: DType) -> str:
    """Return a type as the names of the master weights' kernels have it. The launcher checks the rest."""
    return dtype.type.__name__ if is_half(dtype) else "float"


def _cross_entropy_launch(logits: Array, labels: Array) -> tuple[int, int]:
    """Return the number of blocks for a cross-entropy, and of threads that share a row."""
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(f"logits of shape {logits.shape} need a label for each row, but got {labels.shape}")
    rows, classes = logits.shape
    lanes = min(1 << (max(classes - 1, 0) // _CLASSES_PER_THREAD).bit_length(), _THREADS)
    return _blocks(rows, _THREADS // lanes), lanes
