"""The launcher passes each kind of argument intact, and refuses what CuPy would pass blindly."""

from types import SimpleNamespace

import numpy as np
import pytest

from trainref.device.cuda.kernels import CudaKernels
from trainref.device.cuda.launcher import OPTIONS, Launcher, read_sources
from trainref.device.cuda.signatures import read_signatures

SOURCE = """
constexpr int THREADS = 1;

template <typename T> using Pinned = volatile T*;
template <typename Entry, int capacity> struct Table { long long count; Entry entries[capacity]; };

template <typename T>
struct Padded {
    int whole;  // Padding follows; so does a semicolon in a comment.
    double* out;
    T part;
};

extern "C" __global__ void numbers(
    float a, double b, int c, unsigned int d, long long e, unsigned long long f, double* out) {
    out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e; out[5] = f;
}

extern "C" __global__ void table(const Table<Padded<float>, 3> table, int factor) {
    for (int i = 0; i < table.count; i++) {
        *table.entries[i].out = factor * (table.entries[i].whole + table.entries[i].part);
    }
}

extern "C" __global__ void pinned(Pinned<long long> out) { *out = 42; }
"""
NUMBERS = {"a": 0.5, "b": 0.1, "c": -(2**31), "d": 2**32 - 1, "e": -(2**63), "f": 2**63}


@pytest.fixture
def launcher(cupy):
    return Launcher(cupy, {"test.cu": SOURCE})


@pytest.fixture
def out(cupy):
    return cupy.asarray(np.zeros(6))


@pytest.mark.parametrize("changed", [{}, {"a": -np.inf, "b": 3}, {"a": np.float64(2), "d": np.int8(1)}])
def test_numbers_arrive_in_their_parameters_types(launcher, out, changed):
    numbers = list((NUMBERS | changed).values())
    launcher["numbers"](1, 1, *numbers, out)
    assert out.get().tolist() == numbers


@pytest.mark.parametrize(
    ("name", "number", "error"),
    [
        ("a", 1e39, OverflowError),
        ("b", 10**400, OverflowError),
        ("c", 2**31, OverflowError),
        ("c", np.int64(2**40), OverflowError),
        ("d", -1, OverflowError),
        ("e", 2**63, OverflowError),
        ("f", 2**64, OverflowError),
        ("e", 1.0, TypeError),
        ("a", None, TypeError),
        ("a", np.ones(()), TypeError),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_number_that_does_not_fit_is_refused(launcher, out, name, number, error):
    with pytest.raises(error, match=f"numbers: {name} "):
        launcher["numbers"](1, 1, *(NUMBERS | {name: number}).values(), out)


def test_a_device_array_is_no_number(launcher, out):
    with pytest.raises(TypeError, match="numbers: b must be a number"):
        launcher["numbers"](1, 1, *(NUMBERS | {"b": out[0]}).values(), out)


def test_a_wrong_array_is_refused_in_a_table_too(cupy, launcher, out):
    for array, error, words in [
        (np.zeros(6), TypeError, "on the GPU, but is numpy.ndarray of float64"),
        (out.data.ptr, TypeError, "on the GPU, but is int"),
        (cupy.asarray(np.zeros(6, np.int64)), TypeError, "a float64 array .* of int64"),
        (out[::2], ValueError, "contiguous"),
    ]:
        with pytest.raises(error, match=f"numbers: out must be .*{words}"):
            launcher["numbers"](1, 1, *NUMBERS.values(), array)
        with pytest.raises(error, match=f"table: table.out must be .*{words}"):
            launcher["table"](1, 1, [(1, out, 0.5), (1, array, 0.5)], 1)
    assert not out.get().any()


def test_a_table_arrives_with_its_padding(launcher, out):
    assert launcher["table"].capacity == 3
    launcher["table"](1, 1, [(i, out[i:], i / 4) for i in (1, 2, 3)], 2)
    launcher["table"](1, 1, [(7, out[5:], 0)], 1)
    assert out.get().tolist() == [0, 2.5, 5, 7.5, 0, 7]


def test_a_wrong_table_is_refused(launcher, out):
    for table, error, words in [
        ([], ValueError, "1 to 3 entries, but got 0"),
        ([(1, out, 0.5)] * 4, ValueError, "1 to 3 entries, but got 4"),
        ([(1, out)], TypeError, "3 fields, but got 2"),
        ([(2**31, out, 0.5)], OverflowError, "table.whole is 2147483648"),
        ([(1, out, -1e39)], OverflowError, "table.part is"),
    ]:
        with pytest.raises(error, match=words):
            launcher["table"](1, 1, table, 1)


def test_only_pinned_host_memory_is_passed(cupy, launcher):
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(16), np.int64, 2)
    pinned[:] = 0
    launcher["pinned"](1, 1, pinned[1:])
    cupy.cuda.get_current_stream().synchronize()
    assert pinned.tolist() == [0, 42]
    for array, error, words in [
        (pinned.copy(), ValueError, "pinned memory"),
        (pinned[::-1], ValueError, "contiguous"),
        (pinned.view(np.float64), TypeError, "int64 array on the host"),
        (cupy.asarray(np.zeros(2, np.int64)), TypeError, "on the host"),
    ]:
        with pytest.raises(error, match=words):
            launcher["pinned"](1, 1, array)


def test_a_wrong_count_or_shape_is_refused(launcher, out):
    with pytest.raises(TypeError, match="takes 7 arguments, but got 6"):
        launcher["numbers"](1, 1, *NUMBERS.values())
    for blocks, threads, words in [
        (-1, 1, "cannot run"),
        (2**31, 1, "cannot run"),
        (1, 0, "cannot run"),
        (1, 1025, "cannot run"),
        (1, 2, "needs blocks of 1 threads"),
    ]:
        with pytest.raises(ValueError, match=words):
            launcher["numbers"](blocks, threads, *NUMBERS.values(), out)


def test_no_blocks_is_no_launch(launcher, out):
    """CuPy would run one block."""
    launcher["numbers"](0, 1, *NUMBERS.values(), out)
    assert not out.get().any()


def test_a_file_is_compiled_once_and_only_when_needed(cupy):
    sources, compiled = read_sources(), []

    def raw_module(*, code, options):
        assert options == OPTIONS
        compiled.append(code)
        return cupy.RawModule(code=code, options=options)

    kernels = CudaKernels(SimpleNamespace(ndarray=cupy.ndarray, empty=cupy.empty, RawModule=raw_module))
    assert compiled == []
    for dtype in (np.float32, np.float64):
        kernels.erf(cupy.asarray(np.ones(1, dtype)))
    assert compiled == [sources["erf.cu"]]
    for kernel in kernels._launcher._kernels.values():
        kernel.compile()
    assert sorted(compiled) == sorted(sources.values())


def test_no_two_files_share_a_kernels_name():
    names = [name for source in read_sources().values() for name in read_signatures(source)]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("parameter", ["short x", "float** x", "Pinned<char> x", "Table<Absent<int>, 2> x"])
def test_a_parameter_that_cannot_be_checked_is_refused(parameter):
    with pytest.raises(ValueError, match=r"cannot pass|does not define"):
        read_signatures(f'extern "C" __global__ void kernel({parameter}) {{}}')
