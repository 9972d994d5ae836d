"""The shim runs CUDA source faithfully, and notices what a GPU would punish."""

import multiprocessing
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shim

SOURCE = """
template <typename T>
__device__ void rotate(T* out, bool wait) {
    __shared__ T values[1024];
    values[threadIdx.x] = blockIdx.x * blockDim.x + threadIdx.x;
    if (wait) __syncthreads();
    out[blockIdx.x * blockDim.x + threadIdx.x] = values[(threadIdx.x + 1) % blockDim.x];
}
extern "C" __global__ void rotated(double* out, int wait) { rotate(out, wait); }

extern "C" __global__ void arrivals(int* out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    out[++out[0]] = block * blockDim.x * blockDim.y * blockDim.z + thread;
}

extern "C" __global__ void diverges() {
    if (threadIdx.x % 2) __syncthreads(); else __syncthreads();
}

extern "C" __global__ void leaves(int thread) {
    if (threadIdx.x == thread) return;
    __syncthreads();
}

extern "C" __global__ void multiply_add(float* x) { x[0] = x[0] * x[0] + x[1]; }

struct Large { char bytes[4088]; };
extern "C" __global__ void fits(Large large, char* out) { *out = large.bytes[4087]; }
extern "C" __global__ void too_large(char first, char* out, Large large) {}
"""


@pytest.fixture
def library():
    return shim.build(SOURCE)


def address(array):
    return struct.pack("P", array.ctypes.data)


def rotated(library, blocks=2, threads=4, wait=True, reverse=False):
    out = np.zeros((blocks, threads))
    library.launch("rotated", (blocks,), (threads,), [address(out), struct.pack("i", wait)], reverse)
    return out


def rotates(library, blocks=2, threads=4, **how):
    expected = np.roll(np.arange(blocks * threads).reshape(blocks, threads), -1, axis=1)
    return np.array_equal(rotated(library, blocks, threads, **how), expected)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("threads", [1, 3, 1024])
def test_a_barrier_waits_for_the_whole_block(library, threads, reverse):
    assert rotates(library, threads=threads, reverse=reverse)


def test_each_block_finds_its_shared_memory_poisoned(library):
    with ThreadPoolExecutor(1) as other:
        results = [rotated(library, wait=False), other.submit(rotated, library, wait=False).result()]
    for out in results:
        np.testing.assert_array_equal(out, [[np.nan] * 3 + [0], [np.nan] * 3 + [4]])


@pytest.mark.parametrize("reverse", [False, True])
def test_the_order_of_threads_and_blocks(library, reverse):
    out = np.zeros(1 + 12 * 24, np.int32)
    library.launch("arrivals", (2, 3, 2), (4, 2, 3), [address(out)], reverse)
    assert out[1:].tolist() == sorted(range(12 * 24), reverse=reverse)


def test_divergent_barriers_are_an_error(library):
    with pytest.raises(shim.LaunchError, match="diverged"):
        library.launch("diverges", (1,), (4,), [])
    assert rotates(library)


@pytest.mark.parametrize("thread", [0, 2, 3])
def test_a_skipped_barrier_is_an_error(library, thread):
    with pytest.raises(shim.LaunchError, match="skipped the barrier on line 23"):
        library.launch("leaves", (1,), (4,), [struct.pack("i", thread)])
    assert rotates(library)


def test_a_product_is_rounded_before_it_is_added(library):
    x = np.array([1 + 2**-12, -(1 + 2**-11)], np.float32)
    library.launch("multiply_add", (1,), (1,), [address(x)])
    assert x[0] == 0


def test_a_struct_goes_by_value(library):
    out = np.zeros(1, np.uint8)
    assert library.parameter_sizes("fits") == [4088, 8]
    library.launch("fits", (1,), (1,), [bytes(4087) + b"\7", address(out)])
    assert out[0] == 7


@pytest.mark.parametrize(
    ("name", "grid", "block", "sizes", "words"),
    [
        ("absent", (1,), (1,), [], "no kernel is named 'absent'"),
        ("leaves", (1,), (1,), [], r"\[4\] bytes, but got \[\]"),
        ("leaves", (1,), (1,), [8], r"\[4\] bytes, but got \[8\]"),
        ("leaves", (0,), (1,), [4], "a grid of"),
        ("leaves", (1, 65536), (1,), [4], "a grid of"),
        ("leaves", (1,), (1025,), [4], "a block of"),
        ("leaves", (1,), (64, 32), [4], "over 1024 threads"),
        ("too_large", (1,), (1,), [1, 8, 4088], "4104 bytes"),
    ],
)
def test_a_bad_launch_is_refused(library, name, grid, block, sizes, words):
    with pytest.raises(shim.LaunchError, match=words):
        library.launch(name, grid, block, [bytes(size) for size in sizes])


def test_an_atomic_does_not_build():
    with pytest.raises(shim.BuildError, match="atomicAdd"):
        shim.build('extern "C" __global__ void count(int* n) { atomicAdd(n, 1); }')


def test_threads_launch_at_once(library):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda threads: rotates(library, 20, threads), range(1, 100)))


def test_a_child_forked_during_a_launch_can_launch(library):
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_(rotates(library)), daemon=True
    )
    with shim._lock:
        child.start()
    child.join(60)
    assert child.exitcode == 0
