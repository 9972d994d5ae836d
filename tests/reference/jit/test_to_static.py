"""A captured layer gives eager's bits, and captures again when it must."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
import trainref.nn.functional as F
from reference.core.test_gradients import CASES, inputs_of
from reference.core.test_transformer import Run
from trainref import nn, to_tensor
from trainref.jit import CaptureError, to_static
from trainref.optimizer import Adam


def bits(*tensors):
    return [None if each is None else (each.dtype, each.shape, each.numpy().tobytes()) for each in tensors]


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1D(4), nn.Dropout(0.5), nn.Linear(4, 2))

    def forward(self, x, scale=1):
        return self.body(x) * scale


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize(("name", "function", "shapes"), [case for case in CASES if case.id != "dropout"])
def test_each_operator_gives_eagers_bits(name, function, shapes, dtype):
    def outcome(call):
        inputs = inputs_of(shapes, dtype)
        out = call(*inputs)
        out.backward()
        return bits(out, *(x.grad for x in inputs))

    captured = to_static(function)
    try:
        assert outcome(captured) == outcome(captured) == outcome(function)
    except CaptureError as error:
        assert (name, shapes) == ("index", [(3, 2)]) and "boolean mask" in str(error)


UNARY = [trainref.tanh, F.dropout, lambda x: x.T, lambda x: x.detach() * 2, lambda x: x * trainref.rand([3])]
BINARY = [
    lambda x, y: x + y,
    lambda x, y: x * y,
    lambda x, y: x @ y / 3,
    lambda x, y: x[[0, 0, 2]] - y.mean(),
]


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(UNARY + BINARY), st.integers(0, 9), st.integers(0, 9)),
        min_size=1,
        max_size=9,
    ),
    st.lists(st.integers(0, 9), min_size=1, max_size=3),
    st.booleans(),
)
def test_any_graph_gives_eagers_bits_within_a_larger_one(steps, returned, uses_all):
    def graph(*values):
        for function, *picks in steps:
            picked = [values[pick % len(values)] for pick in picks]
            values += (function(*picked[: 1 + (function in BINARY)]),)
        return [values[-1 - pick % len(values)] for pick in returned]

    def outcome(function):
        trainref.seed(1)
        x, y = inputs_of([(3, 3), (3, 3)], "float32")
        outputs = function(x, y.sin(), x)
        (sum(out.square().sum() for out in outputs[: 3 if uses_all else 1]) + (x * y).sum()).backward()
        return bits(*outputs, x.grad, y.grad), trainref.get_rng_state()

    assert outcome(to_static(graph)) == outcome(graph)


def test_a_transformer_trains_to_eagers_bits():
    def outcome(wrap):
        run = Run(0)
        wrap(run.model)
        run.train(6)
        return bits(*run.model.parameters())

    assert outcome(to_static) == outcome(lambda model: model)


def test_buffers_draws_and_modes_follow_eager():
    def outcome(wrap):
        trainref.seed(0)
        model, x, programs = wrap(Model()), trainref.randn([5, 3]), set()
        optimizer, seen = Adam(0.1, parameters=model.parameters()), []
        for mode in ("train", "train", "eval", "train", "eval"):
            out = getattr(model, mode)()(x)
            programs.add(getattr(model.forward, "main_program", None))
            optimizer.minimize(out.square().sum())
            with trainref.no_grad():
                seen += [out, quiet := model(x)]
            programs.add(getattr(model.forward, "main_program", None))
            assert quiet.stop_gradient
        return bits(*seen, *model.state_dict().values()), len(programs)

    (found, captures), (expected, _) = outcome(to_static), outcome(lambda model: model)
    assert (found, captures) == (expected, 4)


def test_it_captures_again_only_when_something_has_changed():
    model, x = to_static(Model().eval()), trainref.ones([2, 3])
    programs = set()

    def captures_again(change, *args, **kwargs):
        before = len(programs)
        change()
        out = model(*args or [x], **kwargs)
        programs.add(model.forward.main_program)
        assert bits(out) == bits(Model.forward(model, *args or [x], **kwargs))
        return len(programs) - before

    assert captures_again(lambda: None) == 1
    assert captures_again(lambda: model.body[0].weight.fill_(2)) == 0
    assert captures_again(lambda: model.set_state_dict(Model().state_dict())) == 0
    assert captures_again(lambda: setattr(model.body[0].bias, "stop_gradient", True)) == 1
    assert captures_again(lambda: None, trainref.ones([7, 3])) == 1
    assert captures_again(lambda: None, scale=2) == 1
    assert captures_again(lambda: setattr(model.body[0], "weight", nn.Parameter(trainref.rand([3, 4])))) == 1
    assert captures_again(lambda: model.body.append(nn.Tanh())) == 1
    assert captures_again(lambda: model.astype("float64"), x.astype("float64")) == 1


def test_a_copy_has_its_own_captures_and_decorators_work():
    class Decorated(nn.Layer):
        def __init__(self):
            super().__init__()
            self.inner = to_static(nn.Linear(1, 1))

        @to_static(input_spec=[trainref.static.InputSpec([None, 1], name="rows")])
        def forward(self, x):
            return {"out": self.inner(x), "plain": ("a", None)}

    for first in (Decorated(), trainref.DataParallel(Decorated())):
        x = np.ones((1, 1), "f4")
        before = to_static(first)(x)
        second = copy.deepcopy(first)
        second.parameters()[1].fill_(5)
        assert (second(x)["out"] - first(x)["out"]).item() == pytest.approx(5)
        assert bits(before["out"]) == bits(first(x)["out"]) and before["plain"] == ("a", None)
    with pytest.raises(ValueError, match=r"rows has the shape \[1, 2\]; expected \[None, 1\]"):
        first(trainref.ones([1, 2]))


def test_changes_in_place_happen_once_a_call_and_never_to_a_constant():
    total = trainref.zeros([2])

    @to_static
    def accumulate(x):
        fresh = to_tensor([1.0, 2.0])
        fresh[0] += x[0]
        total[...] = total + fresh
        x[1] = 0
        return fresh, total

    for call in (1, 2, 3):
        x = to_tensor([10.0, 20.0])
        fresh, same = accumulate(x)
        assert (fresh.tolist(), total.tolist(), x.tolist()) == ([11, 2], [11 * call, 2 * call], [10, 0])
        assert same is total
        fresh.zero_()
    with pytest.raises(RuntimeError, match="would lose a gradient"):
        accumulate(to_tensor([1.0, 2.0], stop_gradient=False))


def test_a_stale_or_freed_graph_raises_as_in_eager():
    model, x = to_static(nn.Linear(2, 2)), trainref.ones([1, 2])
    out = model(x)
    out.backward(retain_graph=True)
    out.backward()
    with pytest.raises(RuntimeError, match="already run"):
        out.backward()
    out = model(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        out.backward()

    @to_static
    def spoiling(x):
        factor = trainref.ones([1, 2])
        product = model(x) * factor
        factor[0] = 5
        return product + factor

    with pytest.raises(RuntimeError, match="changed in place"):
        spoiling(x).backward()


def test_code_may_ask_whether_gradients_are_recorded():
    function = to_static(lambda x: x + 10 * trainref.is_grad_enabled() + x.stop_gradient)
    assert [function(to_tensor(0.0, stop_gradient=each)).item() for each in (True, False)] == [11, 10]
    with trainref.no_grad():
        assert function(to_tensor(0.0)).item() == 1


def test_stop_gradient_set_inside_holds():
    def half_stopped(x):
        y = x * 2
        z = y * 3
        y.stop_gradient = True
        return z + y

    x = to_tensor(1.0, stop_gradient=False)
    to_static(half_stopped)(x).backward()
    assert x.grad.item() == 6


def test_a_weight_that_is_frozen_inside_gets_no_gradient():
    layer, x = nn.Linear(1, 1), to_tensor([[1.0]], stop_gradient=False)

    def frozen_for_a_while(x, flag):
        layer.weight.stop_gradient = flag
        out = layer(x)
        layer.weight.stop_gradient = not flag
        return out

    to_static(frozen_for_a_while)(x, True).backward()
    assert (layer.weight.grad, layer.bias.grad.item(), x.grad.item()) == (None, 1, layer.weight.item())
    with pytest.raises(CaptureError, match="changes stop_gradient"):
        to_static(frozen_for_a_while)(x, False)


def test_arguments_that_are_one_tensor_or_a_buffer():
    function, x = to_static(lambda q, k: q + (q is k)), trainref.zeros([1, 1])
    assert [function(x, other).item() for other in (x, x.clone(), x)] == [1, 0, 1]
    layer = nn.Linear(1, 1)

    @to_static
    def recurrent(hidden):
        out = layer(hidden)
        x.set_value(out.detach())
        return out

    recurrent(x.clone()).backward()
    with pytest.raises(RuntimeError, match="changed in place"):
        recurrent(x).backward()


def test_closures_and_plain_objects_are_watched():
    class Scaler:
        factor = 1

        def scale(self, x):
            return x * self.factor

    layer, shift, scaler, x = nn.Linear(1, 1), trainref.zeros([]), Scaler(), trainref.ones([1, 1])
    function, method = to_static(lambda x: x @ layer.weight + shift), to_static(scaler.scale)
    function(x), method(x)
    layer.weight, scaler.factor = nn.Parameter([[5.0]]), 2
    assert (function(x).item(), method(x).item()) == (5, 2)
    shift = trainref.ones([])
    assert function(x).item() == 6


def test_threads_may_capture_and_draw_at_once():
    model, x = to_static(nn.Sequential(*(nn.Dropout(0.1) for _ in range(20)))), trainref.ones([64])
    trainref.seed(0)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(model, [x[:size] for size in range(1, 33)]))
    assert trainref.get_rng_state()["draws"] <= 20 * 32
