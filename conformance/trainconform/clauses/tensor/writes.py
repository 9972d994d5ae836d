"""In-place fills of a tensor, and asynchronous copies of its rows to the host."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from trainconform.arrays import compare, dtype_and_shape
from trainconform.backend import Array, TensorPart, Unsupported
from trainconform.clause import Level, clause
from trainconform.harness.expect import (
    checked_array,
    expect,
    expect_same_bits,
    require,
    same_values,
    to_numpy,
)
from trainconform.harness.verdict import attempt, note, scenario, under_test

_SLICES = {
    "[:, :]": np.s_[:, :],
    "[1:3, :]": np.s_[1:3, :],
    "[:, 2:3]": np.s_[:, 2:3],
    "[1::2, ::2]": np.s_[1::2, ::2],
}
_BUFFER_ROWS = 12
_RUNS = [([0], [6]), ([6], [6]), ([1, 7], [4, 2]), ([9, 0, 5, 4], [3, 2, 0, 1])]
_BAD_RUNS = {
    "a run ends past the buffer": ([0, 10], [3, 3]),
    "a run begins past the buffer": ([0, 20], [5, 1]),
    "a run begins before the buffer": ([4, -1], [4, 2]),
    "a count is negative": ([0, 9], [7, -1]),
    "the counts ask for more rows than the source has": ([0, 6], [4, 4]),
    "there are more offsets than counts": ([0, 6], [6]),
}
# 24 MB, which takes a GPU a millisecond or so to deliver.
_LONG_ROW = 1 << 20


def _checked_tensor(part: TensorPart, values: Array) -> Any:
    tensor = part.tensor(values.copy())
    require(
        not compare(to_numpy(part, tensor), values),
        f"array(tensor(x)) must give x; it does not for {dtype_and_shape(values)}",
    )
    return tensor


def _table(rows: int, *row_shape: int, dtype: str = "float32") -> Array:
    """Counts from 1, so that every element differs."""
    return np.arange(1, 1 + rows * np.prod(row_shape, dtype=int)).astype(dtype).reshape(rows, *row_shape)


def _fill_values(dtype: np.dtype[Any]) -> list[bool | int | float]:
    """Numbers that the dtype holds exactly. None is subnormal, since a GPU may flush those to zero."""
    if dtype.kind == "b":
        return [True, False]
    if dtype.kind in "iu":
        return [7, 0, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max) - 1, int(np.iinfo(dtype).max)]
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    return [float(np.array(1 / 3, limits.dtype)), 0.0, float(limits.min), float(limits.tiny), float("inf")]


def _expect_filled(part: TensorPart, before: Array, value: bool | int | float) -> None:
    tensor = _checked_tensor(part, before)
    with under_test("the fill"):
        part.fill(tensor, value)
        found = to_numpy(part, tensor)
    expect_same_bits({"tensor": found}, {"tensor": np.full_like(before, value)}, "values after the fill")


@clause(
    "tensor.fill",
    Level.CORE,
    source="Paddle, test_tensor_fill_true",
    cost="Resetting gradients or statistics changes a copy or the wrong elements, or writes the wrong value.",
    cure="Write through the tensor's strides into its own memory, and cast the value straight to its dtype.",
)
def fill(tensor: TensorPart) -> None:
    """An in-place fill sets every element, for each dtype, and is visible through views.

    The values include each dtype's extremes, and 64-bit integers that a double cannot represent. 0-d and
    empty tensors are filled too. If the framework has views, filling the tensor must change them, and filling
    a view must change only its own elements.
    """
    require(tensor.dtypes, "TensorPart.dtypes is empty")
    tensor.fill(_checked_tensor(tensor, _table(2, 3)), 1.0)
    note(f"dtypes: {', '.join(tensor.dtypes)}")
    for name in tensor.dtypes:
        dtype = np.dtype(name)
        before = (_table(3, 5) % 3 * (1 + 1j if dtype.kind == "c" else 1)).astype(dtype)
        for value in _fill_values(dtype):
            with scenario(f"a tensor of {name} is filled with {value}"):
                _expect_filled(tensor, before, value)
    for kind, shape in [("a 0-d", ()), ("an empty", (0, 3))]:
        with scenario(f"{kind} tensor is filled"):
            _expect_filled(tensor, np.ones(shape, np.float32), 2.5)
    try:
        tensor.view(tensor.tensor(_table(4, 5)), _SLICES["[:, :]"])
    except Unsupported as reason:
        note(f"not tried through aliases: {reason}")
        return
    for spelling, index in _SLICES.items():
        for value in (-2.5, 0.0):
            _expect_fills_shared(tensor, spelling, index, value)


def _expect_fills_shared(part: TensorPart, spelling: str, index: tuple[slice, ...], value: float) -> None:
    for filled in ("tensor", "view"):
        expected = _table(4, 5)
        whole = _checked_tensor(part, expected)
        tensors = {"tensor": whole, "view": part.view(whole, index)}
        require(
            same_values(to_numpy(part, tensors["view"]), expected[index]), "view() must give tensor[index]"
        )
        expected[index if filled == "view" else ...] = value
        with scenario(f"a 4 by 5 tensor and its view {spelling}; the {filled} is filled with {value}"):
            with under_test("the fill"):
                part.fill(tensors[filled], value)
                found = {name: to_numpy(part, each) for name, each in tensors.items()}
            expect_same_bits(found, {"tensor": expected, "view": expected[index]}, "values after the fill")


class _Buffer:
    """A host buffer for rows like these. It starts with negative values, and the rows have none."""

    def __init__(self, part: TensorPart, like: Array) -> None:
        self._part = part
        self._first = -_table(_BUFFER_ROWS, *like.shape[1:], dtype=like.dtype.name)
        self.native = part.host_buffer(self._first.copy())
        self._seen = checked_array(part.peek(self.native), "what peek() returns")
        require(not compare(self._seen, self._first), "peek(host_buffer(x)) must give x")

    def look(self) -> None:
        """Call right after the wait. It reads backwards, since an unfinished copy reaches the end last."""
        self._seen[::-1] = self._part.peek(self.native)[::-1]

    def expect_rows(self, rows: Array, offsets: Sequence[int], counts: Sequence[int]) -> None:
        expected = self._first.copy()
        expected[[at + row for at, count in zip(offsets, counts, strict=True) for row in range(count)]] = rows
        for row in range(_BUFFER_ROWS):
            found, name = self._seen[row, ...], f"row {row}"
            expect_same_bits({name: found}, {name: expected[row, ...]}, "the buffer after the wait")


@clause(
    "tensor.async-copy",
    Level.CORE,
    source="Paddle, test_async_write_success",
    cost="Rows copied to the host are stale or misplaced, or an invalid range overwrites other memory.",
    cure="Validate every range before the first copy, and wait on the stream that the copies use.",
)
def async_copy(tensor: TensorPart) -> None:
    """After the wait, an asynchronous copy has put the rows at the given offsets and counts in a host buffer.
    Invalid ranges raise.

    Six rows go into a buffer of twelve. The other rows and the source must not change. Ranges come in any
    order, and one is empty. Two copies are in flight at once, and a large copy follows a fill of its source.
    An invalid range may raise at the call or at the wait. The copy need not overlap other work.
    """
    rows = _table(6, 3)
    tensor.wait(tensor.start_copy(_checked_tensor(tensor, rows), _Buffer(tensor, rows).native, [0], [6]))
    tables = [rows, _table(6), _table(6, 2, 3)]
    tables += [_table(6, 3, dtype=name) for name in ("float16", "float64", "int64") if name in tensor.dtypes]
    for table in tables:
        for offsets, counts in _RUNS:
            with scenario(f"{dtype_and_shape(table)}, offsets {offsets}, counts {counts}"):
                _expect_copied(tensor, table, offsets, counts)
    with scenario("two copies into one buffer are begun, and then waited for"):
        _expect_both_copied(tensor, rows)
    with scenario("rows of 4 MB, which are filled just before the copy"):
        _expect_copied(tensor, _table(6, _LONG_ROW), [0, 9], [3, 3], fill_first=True)
    for problem, (offsets, counts) in _BAD_RUNS.items():
        with scenario(f"6 rows into {_BUFFER_ROWS}, offsets {offsets}, counts {counts}: {problem}"):
            _expect_refused(tensor, rows, _Buffer(tensor, rows), offsets, counts)
    with scenario("rows of 3 elements into a buffer with rows of 4"):
        _expect_refused(tensor, rows, _Buffer(tensor, _table(6, 4)), [0], [6])


def _expect_copied(
    part: TensorPart, rows: Array, offsets: list[int], counts: list[int], fill_first: bool = False
) -> None:
    source, buffer = _checked_tensor(part, rows), _Buffer(part, rows)
    if fill_first:
        try:
            part.fill(source, 0.5)
        except Unsupported as reason:
            note(f"the source was not filled: {reason}")
    with under_test("the copy"):
        part.wait(part.start_copy(source, buffer.native, list(offsets), list(counts)))
        buffer.look()
    after = to_numpy(part, source)
    # tensor.fill checks the fill itself.
    if not fill_first:
        expect_same_bits({"source": after}, {"source": rows}, "the source after the copy")
    buffer.expect_rows(after, offsets, counts)


def _expect_both_copied(part: TensorPart, rows: Array) -> None:
    halves, buffer = [_checked_tensor(part, half) for half in (rows[:3], rows[3:])], _Buffer(part, rows)
    with under_test("the copies"):
        copies = [
            part.start_copy(half, buffer.native, [at], [3]) for half, at in zip(halves, (8, 2), strict=True)
        ]
        for copy in copies:
            part.wait(copy)
        buffer.look()
    buffer.expect_rows(rows, [8, 2], [3, 3])


def _expect_refused(
    part: TensorPart, rows: Array, buffer: _Buffer, offsets: list[int], counts: list[int]
) -> None:
    source = _checked_tensor(part, rows)
    with under_test("the copy"):
        _, error = attempt(lambda: part.wait(part.start_copy(source, buffer.native, offsets[:], counts[:])))
    expect(error, "the copy", "an exception", "it was accepted")
