"""Every operator is refused by name, or gives in onnxruntime what it gives in eager mode."""

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from reference.core.test_gradients import CASES, inputs_of
from reference.onnx_export.running import Lambda, assert_agrees, check, exported, floats, run
from trainref import jit
from trainref.autograd import PyLayer
from trainref.onnx import ExportError
from trainref.onnx.exporting import OPSETS
from trainref.onnx.operators import REFUSALS, TRANSLATIONS
from trainref.ops import OPERATORS
from trainref.static import InputSpec

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
# A capture refuses to index with a mask that is state.
EXPORTED = [
    case
    for case in CASES
    if case.id not in REFUSALS and not (case.id == "index" and "MASK" in case.values[1].__code__.co_names)
]


class Doubled(PyLayer):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient


def written(x):
    y = x.clone()
    y[0, 1:] = 7
    y[x < 0] = x.shape[0]
    y[..., [2, 0]] = x[:, :2]
    return y, y[0]


# Each takes a float32 [rows, 4], with the rows free.
WITH_FREE_ROWS = {
    "sizes": lambda x: [x.sum() / x.shape[0] + x.size, x * (-x.shape[0] // 2), x + (1 - x.shape[0]) % 3],
    "reshape": lambda x: [
        x.reshape([x.shape[0] * 2, -1]).T.flatten(),
        x.reshape([-1, 2]),
        x.reshape([0, -1, 2]),
    ],
    "concat": lambda x: trainref.concat([x, trainref.full([x.shape[0] + 1, 4], 3.0)])[1:, : x.shape[0]],
    "index": lambda x: [
        x[trainref.arange(x.shape[0]), x.argmax(1)] + x[x.shape[0] - 1, 0],
        x[:, :: -x.shape[0]],
    ],
    "expand": lambda x: x.unsqueeze(1).expand([-1, x.shape[0], -1]).split(2, -1),
    "like": lambda x: [
        F.one_hot(x.argmin(1), 4),
        trainref.ones_like(x, "float16"),
        trainref.zeros_like(x > 0),
    ],
    "arange": lambda x: [
        *(trainref.arange(x.shape[0] - 3), trainref.arange(x.shape[0], -2, -2, "int32")),
        *(
            trainref.arange(0.5, x.shape[0], 0.1),
            trainref.arange(0.0, 2.0, 0.1, "int64"),
            trainref.arange(2.5),
        ),
    ],
    "triangle": lambda x: [trainref.tril(x, x.shape[0] - 3), trainref.triu(x > 0), x @ x.T],
    "reduce": lambda x: [
        x.mean(0),
        x.mean([]),
        x.max(),
        (x > 0).all(0, True),
        x.any(1),
        x.argmax(None, True),
    ],
    "loss": lambda x: [F.cross_entropy(x, x.argmin(1), ignore_index=2), F.mse_loss(x, x * 2)],
    "copies": lambda x: [trainref.to_tensor(x, "float64"), x.detach(), Doubled.apply(x), x + np.arange(4)],
    "assign": written,
}


def arithmetic(x, y):
    results = [x + y, x * y, x // y, x % y, x / y, trainref.maximum(x, y), trainref.minimum(x, y), abs(x)]
    results += [x == y, x != y, x < y, x >= y, trainref.where(x < y, x, y), x.astype("bool"), x + 1, x * 0.5]
    if x.dtype.kind != "b":
        results += [x - y, -x]
    return results if x.dtype.kind == "f" else [*results, x & y, x | y, ~x]


def rearranged(x):
    results = [x.sum(), x.sum(0, keepdim=True), x.mean(1), x.max(0), x.min(), x.all(1), x.any(), x.argmax(-1)]
    results += [x.argmin(), x.T, x[::-1, [0, 2]], x[[0, 1], [2, 0]], x.expand([2, 3, 3]), trainref.tril(x)]
    return [*results, x @ x, x**2, trainref.concat([x, x]), trainref.ones_like(x), x.astype("float64")]


def test_every_operator_has_a_translation_or_a_refusal():
    assert sorted([*TRANSLATIONS, *REFUSALS]) == sorted(OPERATORS)


def test_every_translation_is_tried_here():
    calls = [(case.values[1], case.values[2], "float32") for case in EXPORTED]
    calls += [(function, [(3, 4)], "float32") for function in WITH_FREE_ROWS.values()]
    calls += [(arithmetic, [(3,), (3,)], "int64"), (rearranged, [(3, 3)], "int64")]
    programs = [
        jit.exporting.export(Lambda(function), [InputSpec(shape, dtype) for shape in shapes]).program
        for function, shapes, dtype in calls
    ]
    assert {step.operator for program in programs for step in program.steps} >= set(TRANSLATIONS)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-7), ("float16", 4e-3)])
@pytest.mark.parametrize(("name", "function", "shapes"), EXPORTED)
def test_operators_with_gradients(tmp_path, name, function, shapes, dtype, tolerance):
    if function is F.gelu and dtype == "float64":
        pytest.skip("onnxruntime has no Erf for float64")
    check(function, tmp_path, *(x.numpy() for x in inputs_of(shapes, dtype)), tolerance=tolerance)


@pytest.mark.parametrize("opset", [OPSETS[0], OPSETS[-1]])
@pytest.mark.parametrize("name", WITH_FREE_ROWS)
def test_computing_with_a_free_size(tmp_path, name, opset):
    session = exported(WITH_FREE_ROWS[name], tmp_path, [InputSpec([None, 4])], opset_version=opset)
    for rows in (1, 2, 5):
        assert_agrees(session, WITH_FREE_ROWS[name], floats(rows, 4))


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, "float32", "float64"])
def test_arithmetic_on_all_pairs_of_awkward_values(tmp_path, dtype):
    values = np.array([0, 1, -1, 2, -2, 3, 7, -7, 100, 2**31 + 5, -(2**40)]).astype(dtype)
    if dtype in INTEGERS:
        values = np.append(values, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    elif dtype != "bool":
        values = np.append(values, np.array([0.1, -2.5, np.inf, -np.inf, np.nan], dtype))
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    check(arithmetic, tmp_path, x, y)
    check(arithmetic, tmp_path, np.array(values[7]), np.array(values[3]))


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, "float16", "float32", "float64"])
def test_reducing_and_rearranging_each_dtype(tmp_path, dtype):
    values = np.array([[0, 5, 5], [-3, 0, 100], [1, 120, -3]]).astype(dtype)
    check(rearranged, tmp_path, values if dtype != "uint32" else values % 1000, tolerance=1e-3)


def test_bfloat16_inside_a_model(tmp_path):
    def function(x):
        x = x.astype("bfloat16")
        return [each.astype("float32") for each in (x * 3, trainref.tril(x).T[1:], x.expand([2, 3, 3]))]

    check(function, tmp_path, floats(3, 3))


def test_values_with_no_axes_or_no_elements(tmp_path):
    check(lambda x: [x.sum(), x.max(), x.argmax(), x.all(), x[None], x.flatten(), x[...]], tmp_path, floats())

    def function(x):
        return [
            x.sum(0),
            x.mean(0),
            x.all(0),
            x.any(),
            x.T @ x,
            x.T.flatten(),
            x[::-1],
            F.softmax(x),
            x.sum(1),
        ]

    assert_agrees(exported(function, tmp_path, [InputSpec([None, 3])]), function, floats(0, 3))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_reduction_does_not_skip_nan(tmp_path, dtype):
    x = np.array([[1, np.nan, 3, np.nan], [np.nan, 2, 1, 0], [1, -np.inf, np.inf, 4]], dtype)
    check(lambda x: [x.max(1), x.min(0), x.max(), x.argmax(1), x.argmin(0, True), x.argmin()], tmp_path, x)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_sums_and_powers_are_exact(tmp_path, dtype):
    x = np.array([[2**62 + 1, 2**62 + 3, -(2**61) - 5], [7, 2**31 + 1, -1]]).astype(dtype)
    exponents = np.array([0, 39, 127], dtype)
    check(
        lambda x, y: [x.sum(), x.sum(0), x.sum(1, keepdim=True), x**y, x**5, x**0, 3**y],
        tmp_path,
        x,
        exponents,
    )


def test_the_last_of_several_writes_to_an_element_stays(tmp_path):
    def function(places, values):
        x = trainref.zeros([3, 2])
        x[places] = values
        return x

    places, values, expected = np.arange(50) % 5 - 2, floats(50, 2), np.zeros((3, 2), "float32")
    expected[places] = values
    session = exported(function, tmp_path, [InputSpec([50], "int64"), InputSpec([50, 2])])
    np.testing.assert_array_equal(run(session, places, values)[0], expected)


@pytest.mark.parametrize(
    ("function", "words", "bad"),
    [
        (lambda ids: F.embedding(ids, trainref.ones([3, 2])), "an id is out of range", [-1, 3]),
        (lambda ids: F.one_hot(ids, 3), "an id is out of range", [-1, 3]),
        (lambda ids: F.cross_entropy(trainref.ones([2, 3]), ids), "a label is out of range", [-1, 3]),
        (lambda ids: 2**ids, "exponent is negative", [-1]),
    ],
)
def test_an_integer_that_eager_mode_refuses_fails_the_run(tmp_path, function, words, bad):
    session = exported(function, tmp_path, [InputSpec([2], "int64")])
    assert_agrees(session, function, np.array([0, 2]))
    for value in bad:
        with pytest.raises(Exception, match=words):
            run(session, np.array([0, value]))


def test_a_small_sigmoid_keeps_its_digits(tmp_path):
    check(lambda x: F.sigmoid(x).log(), tmp_path, np.array([-60, -20, 0, 20], "float32"))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("uniform", lambda x: x + trainref.rand([3])),
        ("normal", lambda x: x + trainref.randn([3])),
        ("randint", lambda x: x + trainref.randint(5)),
        ("dropout", F.dropout),
    ],
)
def test_a_random_draw_is_refused_by_name(tmp_path, name, function):
    with pytest.raises(ExportError, match=f"'{name}' cannot be exported to ONNX: it draws random numbers"):
        exported(function, tmp_path, [InputSpec([3])])
    assert not list(tmp_path.iterdir())
