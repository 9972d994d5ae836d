"""The comparisons notice a kernel that lacks any one of its barriers, or that overruns an array."""

import re

import numpy as np
import pytest

import standin
from kernel_checks import Bench, check_cross_entropy, check_dropout, check_squares, classified, normal
from trainref.device.cuda.launcher import read_sources

SOURCES = read_sources()
COMPARISONS = {
    "cross_entropy.cu": lambda bench: check_cross_entropy(bench, *classified(37, 100, np.float32)),
    "philox.cu": lambda bench: check_dropout(bench, normal(3000, np.float32)),
    "squares.cu": lambda bench: check_squares(bench, [normal(3000, np.float32)]),
}
BARRIERS = [
    pytest.param(name, source[: found.start()] + source[found.end() :], id=f"{name}-{number}")
    for name, source in SOURCES.items()
    for number, found in enumerate(re.finditer(r"__syncthreads\(\)", source))
]


def compare_in_both_orders(name, source):
    for reverse in (False, True):
        COMPARISONS[name](Bench(standin.new_cupy(reverse_threads=reverse), {name: source}))


@pytest.mark.parametrize(("name", "without_it"), BARRIERS)
def test_a_missing_barrier_is_seen(name, without_it):
    compare_in_both_orders(name, SOURCES[name])
    with pytest.raises(AssertionError, match=r"not equal|Not equal"):
        compare_in_both_orders(name, without_it)


def test_an_overrun_by_one_element_is_seen():
    bench = Bench(standin.new_cupy(), {"erf.cu": SOURCES["erf.cu"].replace("i < count", "i <= count")})
    bench.kernels.erf(bench.put(normal(3, np.float32)))
    with pytest.raises(AssertionError, match="not equal"):
        bench.check_guards()
