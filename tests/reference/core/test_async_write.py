"""`async_write` deals rows to a host tensor, and refuses bad ranges before it writes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), max_size=4), st.randoms(use_true_random=False)
)
def test_rows_go_to_their_ranges_and_nowhere_else(gaps_and_counts, random):
    ranges, end = [], 0
    for gap, count in gaps_and_counts:
        ranges.append((end + gap, count))
        end += gap + count
    random.shuffle(ranges)
    rows = [offset + row for offset, count in ranges for row in range(count)]
    source = trainref.arange(2 * len(rows)).reshape([2, len(rows)] if rows else [2, -1]).T
    target = trainref.full([end, 2], -1, "int64").pin_memory()
    expected = target.numpy()
    expected[rows] = source.numpy()
    trainref.async_write(source, target, [pair[0] for pair in ranges], [pair[1] for pair in ranges]).wait()
    np.testing.assert_array_equal(target, expected)


@pytest.mark.parametrize(
    ("offset", "count", "message"),
    [
        ([0, 4], [1, 2], "offset 4 with count 2 does not fit dst's 5 rows"),
        ([-1], [3], "offset -1"),
        ([0, 4], [4, -1], "count -1"),
        ([0], [2], "add up to 2, but src has 3 rows"),
        ([0, 1], [2, 1], "offsets 0 and 1 overlap"),
        ([0], [2, 1], "1 offsets but 2 counts"),
        ([0.5], [3], "offset must be a list of integers"),
    ],
)
def test_bad_ranges_write_nothing(offset, count, message):
    target = trainref.zeros([5]).pin_memory()
    with pytest.raises(ValueError, match=message):
        trainref.async_write(trainref.ones([3]), target, offset, count)
    trainref.device.synchronize()
    assert not target.any()
