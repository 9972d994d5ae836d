"""Every operator's gradient rule agrees with finite differences, and no operator goes unchecked."""

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from trainref import rng
from trainref.ops import OPERATORS

IDS = trainref.to_tensor([[2, 0], [2, 2]])
MASK = trainref.to_tensor([True, False, True])
STEP = 1e-6


def fixed_dropout(x):
    with rng.keyed(7):
        return F.dropout(x, 0.4)


BROADCAST = [(2, 1, 3), (4, 1)]

# operator: [(function, input shapes), ...]
CHECKS = {
    "add": [(lambda x, y: x + y, BROADCAST), (lambda x, y: x + y + x, [(), (2,)])],
    "subtract": [(lambda x, y: x - y, BROADCAST), (lambda x: 2 - x, [(3,)])],
    "multiply": [(lambda x, y: x * y, BROADCAST), (lambda x: x * x, [()])],
    "divide": [(lambda x, y: x / y, BROADCAST), (lambda x: 2 / x, [(3,)])],
    "remainder": [(lambda x, y: x % y, BROADCAST)],
    "pow": [(lambda x, y: abs(x) ** y, BROADCAST), (lambda x: x**3 + 2**x, [(3,)])],
    "maximum": [(trainref.maximum, BROADCAST), (lambda x: x.clip(-1, 1), [(9,)])],
    "minimum": [(trainref.minimum, BROADCAST)],
    "where": [
        (lambda x, y: trainref.where(MASK, x, y), BROADCAST),
        (lambda x: x.masked_fill(MASK, 9), [(3,)]),
    ],
    "negative": [(lambda x: -x, [(3,)])],
    "abs": [(trainref.abs, [(6,)])],
    "exp": [(trainref.exp, [(3,)])],
    "log": [(lambda x: x.abs().log(), [(3,)])],
    "sqrt": [(lambda x: x.abs().sqrt(), [(3,)])],
    "sin": [(trainref.sin, [(3,)])],
    "cos": [(trainref.cos, [(3,)])],
    "tanh": [(trainref.tanh, [(3,)])],
    "sigmoid": [(F.sigmoid, [(6,)])],
    "cast": [(lambda x: x.astype("float64"), [(3,)])],
    "sum": [(trainref.sum, [(2, 3)]), (lambda x: x.sum([0, -1], keepdim=True), [(2, 3, 2)])],
    "mean": [(trainref.mean, [()]), (lambda x: x.mean(1), [(2, 3, 2)])],
    "max": [(trainref.max, [(2, 3)]), (lambda x: x.max(0), [(2, 3)])],
    "min": [(lambda x: x.min(-1, keepdim=True), [(2, 3)])],
    "reshape": [(lambda x: x.reshape([3, -1]), [(2, 3)])],
    "transpose": [(lambda x: x.transpose([1, 2, 0]), [(2, 3, 4)])],
    "expand": [(lambda x: x.expand([2, -1, 4]), [(3, 1)])],
    "index": [
        (lambda x: x[1:, None, ::-2], [(3, 4)]),
        (lambda x: x[1, 2], [(3, 4)]),
        (lambda x: x[IDS], [(3, 2)]),
        (lambda x: x[[-1, 2, 0]], [(3,)]),
        (lambda x: x[..., [0, 0, -1]], [(2, 3)]),
        (lambda x: x[IDS, :, IDS], [(3, 2, 3)]),
        (lambda x: x[MASK], [(3, 2)]),
    ],
    "concat": [
        (lambda x, y: trainref.concat([x, y, x], -1), [(2, 1), (2, 3)]),
        (lambda x, y: trainref.stack([x, y], 1), [(2, 3), (2, 3)]),
    ],
    "tril": [(lambda x: trainref.tril(x, -1), [(2, 3, 3)])],
    "triu": [(lambda x: trainref.triu(x, 1), [(3, 4)])],
    "matmul": [
        (trainref.matmul, [(2, 1, 2, 3), (2, 3, 4)]),
        (trainref.matmul, [(3,), (2, 3, 4)]),
        (lambda x, y: trainref.matmul(x, y, True, True), [(3, 2), (2, 4, 3)]),
    ],
    "linear": [
        (F.linear, [(2, 2, 3), (3, 4), (4,)]),
        (F.linear, [(3,), (3, 2)]),
        (trainref.matmul, [(3,), (3,)]),
    ],
    "relu": [(F.relu, [(6,)])],
    "gelu": [(F.gelu, [(6,)]), (lambda x: F.gelu(x, True), [(6,)])],
    "softmax": [(lambda x: F.softmax(x, 0), [(3, 2)])],
    "log_softmax": [(F.log_softmax, [(2, 3)])],
    "standardize": [
        (lambda x, w, b: F.layer_norm(x, [2, 3], w, b), [(2, 2, 3), (6,), (6,)]),
        (lambda x: F.batch_norm(x, trainref.zeros([2]), trainref.ones([2]), training=True), [(3, 2, 2)]),
    ],
    "embedding": [(lambda w: F.embedding(IDS, w), [(3, 2)]), (lambda w: F.embedding(IDS, w, 0), [(3, 2)])],
    "mean_cross_entropy": [
        (lambda x: F.cross_entropy(x, IDS), [(2, 2, 3)]),
        (lambda x: F.cross_entropy(x, IDS, ignore_index=0), [(2, 2, 3)]),
    ],
    "negative_pick": [
        (lambda x: F.cross_entropy(x, IDS, reduction="none"), [(2, 2, 3)]),
        (lambda x: F.cross_entropy(x, IDS, ignore_index=0, label_smoothing=0.1), [(2, 2, 3)]),
    ],
    "counted_mean": [(lambda x: F.cross_entropy(x, IDS, trainref.to_tensor([1.0, 2.0, 3.0])), [(2, 2, 3)])],
    "dropout": [(fixed_dropout, [(4, 5)])],
}
CASES = [pytest.param(name, *check, id=name) for name, checks in CHECKS.items() for check in checks]


def test_every_operator_with_a_gradient_has_a_check():
    # A move needs two devices, so its check is with the GPU's tests. A lost gradient only raises.
    assert {*CHECKS, "to_device", "lost_gradient"} == {
        name for name, operator in OPERATORS.items() if any(map(operator.rule_for, range(4)))
    }


def operators_behind(tensor):
    if tensor.node is None:
        return set()
    return {tensor.node.operator.name}.union(*(operators_behind(source) for _, source in tensor.node.sources))


def inputs_of(shapes, dtype):
    random = np.random.default_rng(0)
    arrays = [random.uniform(0.3, 2, shape) * random.choice([-1, 1], shape) for shape in shapes]
    return [trainref.to_tensor(array, dtype, stop_gradient=False) for array in arrays]


@pytest.mark.parametrize(("name", "function", "shapes"), CASES)
def test_gradient_agrees_with_finite_differences(name, function, shapes):
    inputs = inputs_of(shapes, "float64")
    out = function(*inputs)
    assert name in operators_behind(out)
    weights = np.asarray(np.random.default_rng(1).normal(size=out.shape))
    out.backward(weights)
    for x in inputs:
        expected = np.zeros(x.shape)
        for position in np.ndindex(*x.shape):
            middle = x[position].item()
            for sign in (1, -1):
                x[position] = middle + sign * STEP
                expected[position] += sign * (function(*inputs).numpy() * weights).sum() / (2 * STEP)
            x[position] = middle
        np.testing.assert_allclose(x.grad.numpy(), expected, rtol=1e-6, atol=1e-7, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 0.02), ("bfloat16", 0.1)])
@pytest.mark.parametrize(("name", "function", "shapes"), [case for case in CASES if case.id != "cast"])
def test_narrow_floats_keep_their_dtype_and_stay_near_float64(name, function, shapes, dtype, tolerance):
    narrow = inputs_of(shapes, dtype)
    wide = [trainref.to_tensor(x, "float64", stop_gradient=False) for x in narrow]
    results = []
    for inputs in (narrow, wide):
        out = function(*inputs)
        out.backward()
        results.append([out, *(x.grad for x in inputs)])
    for found, expected in zip(*results, strict=True):
        assert found.dtype.name == dtype
        np.testing.assert_allclose(found.astype("float64"), expected, rtol=tolerance, atol=tolerance)


def test_ties_share_the_gradient_of_a_maximum():
    x = trainref.to_tensor([3.0, 1.0, 3.0], stop_gradient=False)
    x.max().backward()
    assert x.grad.tolist() == [0.5, 0, 0.5]


def test_powers_of_zero_have_finite_gradients():
    x = trainref.to_tensor([0.0, 0.0], stop_gradient=False)
    y = trainref.to_tensor([0.0, 2.0], stop_gradient=False)
    (x**y).backward()
    assert x.grad.tolist() == y.grad.tolist() == [0, 0]
