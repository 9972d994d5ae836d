"""Raw kernels on the stand-in: CuPy's way with arguments, and their place in the streams' order."""

import numpy as np
import pytest

import standin

SOURCE = """
struct Target { long long value; long long* place; };
extern "C" __global__ void add(Target target) { *target.place += target.value; }
extern "C" __global__ void note(double* out, long long a, double b, int c, float d, bool e) {
    out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e;
}
extern "C" __global__ void last_thread(long long* out) { *out = threadIdx.x; }
"""


@pytest.fixture
def cp():
    return standin.new_cupy()


@pytest.fixture
def gpu(cp):
    return standin.gpu_of(cp)


def launch(cp, name, *arguments, block=(1,)):
    cp.RawModule(code=SOURCE).get_function(name)((1,), block, arguments)


def add(cp, value, address):
    launch(cp, "add", np.array([(value, address)], "i8,u8"))


def pinned_zero(cp):
    host = np.frombuffer(cp.cuda.alloc_pinned_memory(8), "int64", 1)
    host[0] = 0
    return host


def test_arguments_are_passed_as_cupy_passes_them(cp, gpu):
    out = cp.zeros(10)
    launch(cp, "note", out[::2], 2**40, 0.1, np.int32(-3), np.array([0.5], "float32"), True)
    assert out.tolist() == [2**40, 0.1, -3, 0.5, 1, 0, 0, 0, 0, 0]  # the stride is ignored
    assert gpu.launches_by_kernel == {"note": 1}


def test_wrong_launches_are_caught(cp):
    out = cp.zeros(5)
    with pytest.raises(
        standin.Mistake, match=r"\[8, 8, 8, 4, 4, 1\] bytes, and was given \[8, 8, 8, 8, 8, 1"
    ):
        launch(cp, "note", out, 1, 1.0, 1, 1.0, True)
    with pytest.raises(standin.Mistake, match="cannot be launched"):
        launch(cp, "last_thread", out, block=(64, 32))
    with pytest.raises(TypeError, match="size one"):
        launch(cp, "last_thread", np.zeros(2))
    with pytest.raises(TypeError, match="tuple"):
        launch(cp, "last_thread", out, block=1)


@pytest.mark.parametrize(("reverse", "last"), [(False, 7), (True, 0)])
def test_thread_order(reverse, last):
    cp = standin.new_cupy(reverse_threads=reverse)
    out = cp.empty((), "int64")
    launch(cp, "last_thread", out, block=(8,))
    assert out.item() == last


def test_a_pointer_in_a_struct_is_ordered(cp, gpu):
    counts, side = cp.zeros(4, "int64"), cp.cuda.Stream(non_blocking=True)
    gpu.catch_up()
    add(cp, 5, counts[2:].data.ptr)
    with pytest.raises(standin.Mistake, match="read-after-write"):
        counts.get(stream=side)
    side.wait_event(cp.cuda.Stream.null.record())
    assert counts.get(stream=side).tolist() == [0, 0, 5, 0]


def test_a_pointer_to_a_freed_array_is_caught(cp):
    with pytest.raises(standin.Mistake, match="freed"):
        add(cp, 1, cp.zeros(1, "int64").data.ptr)


def test_writes_to_pinned_memory_show_only_once_waited_for(cp, gpu):
    host = pinned_zero(cp)
    add(cp, 200, host.ctypes.data)
    first = cp.cuda.Stream.null.record()
    add(cp, 100, host.ctypes.data)
    assert host[0] == 0
    first.synchronize()
    assert host[0] == 200
    gpu.catch_up()
    assert (host[0], gpu.syncs, gpu.mistakes) == (300, 1, [])


def test_freeing_pinned_memory_that_a_kernel_was_given_is_caught(cp, gpu):
    host = pinned_zero(cp)
    add(cp, 0, host.ctypes.data)
    del host
    assert "pinned memory was freed" in str(gpu.mistakes[0])
