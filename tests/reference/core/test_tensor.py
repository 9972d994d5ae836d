"""Tensors give NumPy's values, in predictable dtypes, and refuse what makes no sense."""

import copy
import math
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import trainref
import trainref.nn.functional as F
from trainref import to_tensor
from trainref.device import as_dtype

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)
CUBE = np.random.default_rng(0).normal(size=(2, 3, 4))
DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_infix_operators_give_numpys_values_from_either_side(name):
    function = getattr(operator, name)
    x, y = np.array([[1.0], [2.0]]), np.array([0.5, 2.0, 3.0])
    for left, right in [
        (to_tensor(x), y),
        (x, to_tensor(y)),
        (2, to_tensor(y)),
        (np.float64(2), to_tensor(y)),
    ]:
        found = function(left, right)
        assert isinstance(found, trainref.Tensor)
        expected = function(np.asarray(left), np.asarray(right))
        if name == "pow":  # CUDA's is not correctly rounded
            np.testing.assert_allclose(found.numpy(), expected, rtol=4 * np.finfo(float).eps, strict=True)
        else:
            np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize(("update", "expected"), [(operator.isub, -1), (operator.iadd, 5)])
def test_a_step_by_hand_that_would_train_nothing_is_refused(update, expected):
    p = trainref.nn.Parameter([2.0])
    assert (update(p, trainref.to_tensor([3.0])).item(), p.item()) == (expected, 2)
    p.sum().backward()
    assert update(p, p * 1.5).item() == expected  # a forward pass, while gradients add up
    with pytest.raises(TypeError, match=r"p\.set_value\(p . x\)"):
        update(p, 0.1 * p.grad)


def test_masks_combine():
    x, y = to_tensor([True, True, False]), to_tensor([True, False, False])
    assert (x & ~y).tolist() == [False, True, False]
    assert (~x | y).tolist() == [True, False, True]
    assert x.any() and not x.all()


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 1, -1])
@pytest.mark.parametrize("keepdim", [False, True])
def test_reductions_give_numpys_values(name, axis, keepdim):
    found = getattr(trainref, name)(to_tensor(CUBE), axis, keepdim=keepdim)
    np.testing.assert_allclose(found.numpy(), getattr(CUBE, name)(axis, keepdims=keepdim), strict=True)


@quick
@given(arrays.basic_indices(CUBE.shape, allow_newaxis=True))
def test_indexing_is_numpys_and_its_gradient_marks_the_chosen(key):
    x = to_tensor(CUBE, stop_gradient=False)
    np.testing.assert_array_equal(x[key].numpy(), CUBE[key], strict=True)
    x[key].backward()
    np.testing.assert_array_equal(x.grad.numpy(), np.isin(CUBE, CUBE[key]))


@quick
@given(arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3), st.data())
def test_matmul_is_numpys(shapes, data):
    x, y = (data.draw(arrays.arrays("float64", s, elements=st.integers(-3, 3))) for s in shapes.input_shapes)
    left, right = to_tensor(x, stop_gradient=False), to_tensor(y, stop_gradient=False)
    product = left @ right
    np.testing.assert_array_equal(product.numpy(), x @ y, strict=True)
    product.backward()
    # The product is linear in each factor.
    assert (left * left.grad).sum().item() == (right * right.grad).sum().item() == (x @ y).sum()


def test_split_is_undone_by_concat():
    parts = trainref.split(to_tensor(CUBE), [1, -1, 1], axis=-1)
    assert [part.shape[-1] for part in parts] == [1, 2, 1]
    np.testing.assert_array_equal(trainref.concat(parts, -1), CUBE)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2.5]], "float32"),
        ([1], "int64"),
        (True, "bool"),
        (CUBE, "float64"),
        (list(CUBE), "float64"),
        (CUBE.astype(">f4"), "float32"),
    ],
)
def test_to_tensor_picks_the_dtype(data, dtype):
    assert to_tensor(data).dtype == dtype


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("other", [2, 0.1, np.float64(0.1), to_tensor([2]), to_tensor([True])])
def test_numbers_and_integers_do_not_widen_a_float(dtype, other):
    x = trainref.ones([1], dtype)
    assert {(x * other).dtype, (other / x).dtype, trainref.where(x > 0, other, x).dtype} == {x.dtype}


def test_integers_become_float32_only_for_fractions():
    x = to_tensor([3], "int32")
    assert (x * 2).dtype == (x // 2).dtype == "int32"
    assert (x * 0.5).dtype == (x / 2).dtype == (x / x).dtype == x.mean().dtype == x.exp().dtype == "float32"
    assert (x / 2).item() == 1.5


def test_half_precision_sums_do_not_stall():
    assert trainref.ones([1024], "bfloat16").sum().item() == 1024


def test_values_go_in_and_out_as_copies():
    source = np.ones(2)
    x = to_tensor(source)
    for other in (
        source,
        x.numpy(),
        np.asarray(x),
        np.asarray(x.value().get_tensor()),
        to_tensor(x),
        x.clone(),
    ):
        other[0] = 7
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fill_is_seen_through_views(dtype):
    x = trainref.zeros([2, 2], dtype)
    views = [x.detach(), x.reshape([4]), x.T, x[0], x[1, 1]]
    assert x.fill_(1) is x
    assert all((view == 1).all() for view in views)
    assert x.dtype == as_dtype(dtype)


def test_setting_a_tensor_through_its_handle_keeps_its_shape():
    x = trainref.zeros([2])
    x.value().get_tensor().set(np.ones(2, "float32"), trainref.CPUPlace())
    with pytest.raises(ValueError, match=r"float32\[3\]; expected float32\[2\]"):
        x.value().get_tensor().set(np.ones(3, "float32"), trainref.CPUPlace())
    assert x.tolist() == [1, 1]


def test_a_copy_or_pickle_leaves_the_graph_behind():
    y = to_tensor([2.0], stop_gradient=False) * 2
    for twin in (copy.deepcopy(y), pickle.loads(pickle.dumps(y))):
        assert (twin.tolist(), twin.node) == ([4], None)


def test_one_element_acts_as_a_number():
    x = to_tensor([2.5])
    assert (float(x), int(x), f"{x:.2f}", "abc"[to_tensor(1)]) == (2.5, 2, "2.50", "b")
    assert x not in [None, "text"]


def test_extreme_inputs_overflow_nothing():
    x = to_tensor([-1e4, 0.0, 1e4])
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert F.sigmoid(x).tolist() == [0, 0.5, 1]
        assert F.softmax(x).tolist() == [0, 0, 1]
        assert F.log_softmax(x).tolist() == [-2e4, -1e4, 0]
        assert F.gelu(x).tolist() == [0, 0, 1e4]


def test_gelu_in_float32_is_near_the_exact_one():
    x = np.linspace(-8, 8, 2001, dtype="float32")
    exact = [value * (1 + math.erf(value / math.sqrt(2))) / 2 for value in x.tolist()]
    np.testing.assert_allclose(F.gelu(to_tensor(x)), exact, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: to_tensor(["a"]), TypeError, "holds numbers"),
        (lambda x: to_tensor([1], stop_gradient=False), TypeError, "only a float"),
        (lambda x: trainref.Tensor([1]), TypeError, "use to_tensor"),
        (lambda x: x.astype("float33"), TypeError, "unsupported dtype 'float33'"),
        (lambda x: trainref.zeros(3), TypeError, "list of integers"),
        (lambda x: x @ x, ValueError, r"\[2, 3\] and \[2, 3\]"),
        (lambda x: x @ x.T.astype("float64"), TypeError, "float32 and float64"),
        (lambda x: x.sum(2), ValueError, "axis 2 is out of range"),
        (lambda x: x.transpose([0, 0]), ValueError, "each of the 2 axes once"),
        (lambda x: x.split(2, 1), ValueError, "size 3 into 2"),
        (lambda x: x.split(0), ValueError, "into 0"),
        (lambda x: trainref.where(x, x, x), TypeError, "expected bool"),
        (lambda x: x[[5]], IndexError, "5"),
        (lambda x: x[[0.5]], IndexError, "integer"),
        (bool, ValueError, "one element"),
        (lambda x: trainref.set_device("gpu_pinned"), ValueError, "pinned memory is no device"),
        (lambda x: trainref.CUDAPlace(-1), ValueError, "0 or more"),
        (lambda x: trainref.set_device("tpu"), ValueError, "unknown device 'tpu'"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(trainref.ones([2, 3]))


def test_every_public_name_exists():
    for module in (trainref, trainref.nn, F, trainref.optimizer, trainref.optimizer.lr, trainref.distributed):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_importing_loads_nothing_heavy():
    heavy = {"ml_dtypes", "safetensors", "rich", "multiprocessing", "trainref.training", "trainconform"}
    code = f"import sys, trainref; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
