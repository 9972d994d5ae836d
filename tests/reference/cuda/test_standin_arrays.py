"""The stand-in's arrays: CuPy's names and habits, and no way for the host to reach them unnoticed."""

import copy
import operator
import pickle
import sys
from types import ModuleType

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import standin
from standin import real

HOST = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def cp():
    return standin.new_cupy()


@pytest.fixture
def x(cp):
    return cp.asarray(HOST)


def callables(ours, theirs):
    for name in dir(ours):
        if name.startswith("_") or (theirs, name) == (real.cupy.cuda.Stream, "ptr"):  # set on each instance
            continue
        member, original = getattr(ours, name), getattr(theirs, name)
        if isinstance(member, ModuleType | type) and member is not original:
            yield from callables(member, original)
        if callable(member) and member is not original and name not in ("ndarray", "PinnedMemoryPointer"):
            yield name, member, original


def test_every_name_and_argument_is_cupys(cp):
    found = list(callables(cp, real.cupy))
    assert {"asarray", "get", "Stream", "wait_event", "get_function", "setDevice"} <= {f[0] for f in found}
    for name, member, original in found:
        by_position, by_keyword = real.parameters(member)
        real_by_position, real_by_keyword = real.parameters(original)
        assert {*by_keyword} <= {*real_by_position, *real_by_keyword}, name
        if not getattr(member, "__qualname__", "").startswith("forward") and name != "matmul":
            assert by_position == real_by_position[: len(by_position)], name


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda cp, x: cp.errstate, AttributeError, "CuPy has no cupy.errstate"),
        (lambda cp, x: cp.einsum, AttributeError, "does not implement"),
        (lambda cp, x: x.ctypes, AttributeError, "CuPy has no"),
        (lambda cp, x: x.flags.writeable, AttributeError, "writeable"),
        (lambda cp, x: x.sum(where=True), TypeError, "CuPy's sum.. takes no argument 'where'"),
        (lambda cp, x: cp.max(x, initial=0), TypeError, "initial"),
        (lambda cp, x: x.sum(0, None, x), TypeError, "the stand-in's sum.. takes no argument 'out'"),
        (lambda cp, x: x.take(0, mode="clip"), TypeError, "mode"),
        (lambda cp, x: x.astype("int32", casting="unsafe"), TypeError, "casting"),
        (lambda cp, x: cp.zeros(1, device="cpu"), TypeError, "device"),
        (lambda cp, x: cp.add(x, x, where=True), TypeError, "where"),
        (lambda cp, x: cp.asarray(["a"]), ValueError, "Unsupported dtype"),
        (lambda cp, x: np.asarray(x), TypeError, "Implicit conversion"),
        (lambda cp, x: np.array([x, x]), TypeError, "Implicit conversion"),
        (lambda cp, x: operator.setitem(HOST.copy(), ..., x), TypeError, "Implicit conversion"),
        (lambda cp, x: HOST[cp.arange(1)], TypeError, "Implicit conversion"),
        (lambda cp, x: operator.setitem(x, ..., HOST), ValueError, "non-scalar"),
        (lambda cp, x: cp.copyto(x, HOST), ValueError, "non-scalar"),
        (lambda cp, x: x + HOST, TypeError, "Unsupported type"),
        (lambda cp, x: HOST + x, TypeError, "Unsupported type"),
        (lambda cp, x: operator.iadd(HOST.copy(), x), TypeError, "Unsupported type"),
        (lambda cp, x: x * np.array(2.0), TypeError, "Unsupported type"),
        (lambda cp, x: cp.maximum(x, [1, 2, 3]), TypeError, "Unsupported type"),
        (lambda cp, x: x @ HOST.T, TypeError, "Unsupported type"),
        (lambda cp, x: cp.concatenate([x, HOST]), TypeError, "Unsupported type"),
        (lambda cp, x: cp.may_share_memory(x, 1.0), TypeError, "Unsupported type"),
        (lambda cp, x: range(x.argmax()), TypeError, "integer"),
        (lambda cp, x: x[2], IndexError, "out of bounds"),
        (lambda cp, x: x.T[::2].set(HOST.T[::2]), RuntimeError, "non-contiguous"),
        (lambda cp, x: x.get(out=np.empty((2, 3))), TypeError, "float64"),
        (lambda cp, x: cp.add.at(x, cp.arange(2), 1), standin.Mistake, "vary from run to run"),
        (lambda cp, x: operator.setitem(x, [0, 0], x), standin.Mistake, "any of them may win"),
        (lambda cp, x: cp.copyto(x[0, 1:], x[0, :-1]), standin.Mistake, "overlap"),
        (lambda cp, x: standin.new_cupy().exp(x), standin.Mistake, "another"),
        (lambda cp, x: cp.cuda.Device(1).use(), real.cupy.cuda.runtime.CUDARuntimeError, "InvalidDevice"),
    ],
)
def test_refusals(cp, x, call, error, words):
    with pytest.raises(error, match=words):
        call(cp, x)
    assert len(standin.gpu_of(cp).mistakes) == (error is standin.Mistake)


@pytest.mark.parametrize(
    "expression",
    [
        lambda xp, x: np.float32(2) * x - np.float64(1),
        lambda xp, x: (np.float32(2) < x) & (x != 4),
        lambda xp, x: 2 ** (1 - x) / 3,
        lambda xp, x: x.T @ x,
        lambda xp, x: x.sum(),
        lambda xp, x: x[1, 2],
        lambda xp, x: xp.sum(x, 1, "float64"),
        lambda xp, x: x.argmax(axis=0, keepdims=True),
        lambda xp, x: xp.where(x > 2, 0, xp.tril(x, 1)),
        lambda xp, x: xp.square(x, dtype="float64").clip(1, 9),
        lambda xp, x: xp.stack([x, -x], axis=1).swapaxes(0, 2).reshape(-1),
        lambda xp, x: xp.broadcast_to(x[0], (4, 3)).copy(),
        lambda xp, x: x[x > 2],
        lambda xp, x: x[xp.arange(2), [2, 0]],
        lambda xp, x: x.view("uint32") >> 20,
        lambda xp, x: xp.concatenate([x, x]).astype(ml_dtypes.bfloat16)[xp.arange(3)],
        lambda xp, x: xp.full((2,), 1.5, ml_dtypes.bfloat16),
        lambda xp, x: np.exp(x),
        lambda xp, x: np.concatenate([x, x]),
    ],
)
def test_results_are_numpys_and_stay_on_the_device(cp, x, expression):
    result = expression(cp, x)
    assert type(result) is cp.ndarray
    np.testing.assert_array_equal(result.get(), expression(np, HOST), strict=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_index_arrays_wrap_around(data):
    cp, host = standin.new_cupy(), np.arange(24).reshape(2, 3, 4)
    axis = data.draw(st.integers(0, 2))
    indices = data.draw(arrays.arrays("int64", arrays.array_shapes(min_dims=0), elements=st.integers(-9, 9)))
    x, expected = cp.asarray(host), host.take(indices, axis, mode="wrap")
    key = (..., cp.asarray(indices), *[slice(None)] * (2 - axis))
    np.testing.assert_array_equal(x[key].get(), expected, strict=True)
    np.testing.assert_array_equal(x.take(cp.asarray(indices), axis).get(), expected, strict=True)
    x[key] = -1
    np.testing.assert_array_equal(x.get() == -1, np.isin(host, expected))


@pytest.mark.parametrize(
    ("call", "syncs"),
    [
        (lambda cp, x: x.get(), 1),
        (lambda cp, x: cp.asnumpy(x), 1),
        (lambda cp, x: x.sum().item(), 1),
        (lambda cp, x: float(x[0, 0]), 1),
        (lambda cp, x: bool(x.any()), 1),
        (lambda cp, x: repr(x), 1),
        (lambda cp, x: x[x > 0], 1),
        (lambda cp, x: operator.setitem(x, x > 0, 1), 1),
        (lambda cp, x: x.nonzero(), 1),
        (lambda cp, x: pickle.dumps(x), 1),
        (lambda cp, x: cp.asarray(HOST, blocking=True), 1),
        (lambda cp, x: x.get(blocking=False), 1),
        (lambda cp, x: cp.cuda.Device().synchronize(), 1),
        (lambda cp, x: cp.asarray(HOST), 0),
        (lambda cp, x: x.set(HOST), 0),
        (lambda cp, x: (x * x.sum())[cp.arange(2)], 0),
        (lambda cp, x: copy.deepcopy(x), 0),
    ],
)
def test_syncs_are_counted(cp, x, call, syncs):
    call(cp, x)
    assert standin.gpu_of(cp).syncs == standin.gpu_of(cp).syncs_by_thread["MainThread"] == syncs


def test_views_and_copies(cp, x):
    launches = standin.gpu_of(cp).launches
    view = x.T[1:].T[1]
    assert view.base is x and x.base is None and not view.flags.owndata
    assert view.data.ptr == x.data.ptr + 16 == view.__cuda_array_interface__["data"][0]
    assert x.T.__cuda_array_interface__["strides"] == x.T.strides == (4, 12)
    assert cp.may_share_memory(view, x) and not cp.may_share_memory(view, x[0])
    assert cp.asarray(x) is x.astype("float32", copy=False) is cp.ascontiguousarray(x) is x
    assert standin.gpu_of(cp).launches == launches
    view += 10
    assert x.tolist() == [[0, 1, 2], [3, 14, 15]]
    for new in (x.T.reshape(6), x.T + 1, copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert new.base is None and new.flags.c_contiguous and new.device.id == 0
        assert not cp.may_share_memory(new, x)


def test_new_memory_is_poisoned(cp, x):
    assert np.isnan(cp.empty(3, "float32").get()).all() and np.isnan(cp.empty_like(x.T).get()).all()
    assert cp.empty((), "int64").item() < -(2**60)
    pinned = np.frombuffer(cp.cuda.alloc_pinned_memory(600), "float64")
    assert np.isnan(pinned).all() and pinned.nbytes == 1024


def test_a_fill_loses_the_sign_of_zero_as_in_cupy(cp, x):
    x[...] = -0.0
    assert not np.signbit(x.get()).any() and not np.signbit(cp.asarray(-0.0).get())
    assert np.signbit(cp.asarray([-0.0]).get()).all()


@pytest.mark.filterwarnings("error")
def test_no_floating_point_warnings(cp, x):
    assert cp.log(x / 0 - 1).astype("int32").shape == x.shape


def test_memory_limit_counts_live_buffers(cp):
    standin.gpu_of(cp).memory_limit = 1000
    view = cp.empty(600, "uint8")[:1]
    with pytest.raises(real.cupy.cuda.memory.OutOfMemoryError):
        cp.zeros(600, "uint8")
    del view
    assert cp.zeros(1000, "uint8").nbytes == standin.gpu_of(cp).memory_limit


def test_install_replaces_cupy_and_starts_nothing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", real.cupy)
    installed = standin.install()
    import cupy

    cupy.RawModule(code="")
    cupy.cuda.Device(0)
    assert cupy is installed and not standin.is_started(cupy)
    assert cupy.cuda.runtime.getDeviceCount() == 1 and standin.is_started(cupy)
