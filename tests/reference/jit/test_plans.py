"""A plan gives eager's bits, and its memory is never a tensor's."""

import gc
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
import trainref.nn.functional as F
from reference.core.test_gradients import CASES, inputs_of
from reference.jit.plans import bits, compiler, counting, on_cpu
from trainref import nn, to_tensor
from trainref.jit import CaptureError, to_static

CALLS = 5  # the first two come before the plan


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "function", "shapes"), [case for case in CASES if case.id != "dropout"])
def test_each_operator_gives_eagers_bits(name, function, shapes, dtype):
    def outcome(call, scale):
        inputs = [to_tensor(each * scale, stop_gradient=False) for each in inputs_of(shapes, dtype)]
        out = call(*inputs)
        out.backward(out.detach() + 1)
        return bits(out, *(x.grad for x in inputs))

    captured = to_static(function)
    try:
        for scale in (1, 1, 0.5, -0.75):
            assert outcome(captured, scale) == outcome(function, scale)
    except CaptureError as error:
        assert (name, shapes) == ("index", [(3, 2)]) and "boolean mask" in str(error)


def overwritten(x, y):
    copy = x.detach() * 2
    before = copy + 1
    copy[1:] = y.detach()[:-1]
    return before * copy


def halves(x, y):
    first, second = x.split([1, -1], axis=1)
    return trainref.concat([second * 2, first.tanh()], axis=1) - y


def heads(x, y):
    q, k = (trainref.stack([each, x * y], 1).transpose([1, 0, 2]) for each in (x, y))
    return (trainref.matmul(q, k, transpose_y=True) @ q).mean(axis=0) / len(x) ** 2


# All keep the shape [n, n].
FUNCTIONS = [
    heads,
    lambda x, y: F.layer_norm(x, len(x), y[0], x[0]),
    lambda x, y: x + y,
    lambda x, y: x * y - 0.5,
    lambda x, y: x / (y.abs() + 1).sqrt(),
    lambda x, y: x @ y / len(x),
    lambda x, y: x @ x.T / len(x),
    lambda x, y: (x.T[None] @ y.detach()[None])[0] / len(x),
    lambda x, y: x.T,
    lambda x, y: x[::-1] * y[0],
    lambda x, y: x + y[:, :1],
    lambda x, y: x * y.mean() + x.sum(axis=0) / 9,
    lambda x, y: x[:, :1] + x[:, 1:2] * x[0] + y,
    lambda x, y: x.T.flatten().reshape(x.shape) * y,
    lambda x, y: x[[0, *range(len(x) - 1)]],
    lambda x, y: trainref.where(x > y, -x, y * y),
    lambda x, y: x * (y <= 0),
    lambda x, y: trainref.maximum(x, y) ** 2 / 4,
    lambda x, y: x.detach() * y,
    lambda x, y: x + trainref.triu(trainref.full(x.shape, -2.0, x.dtype), 1),
    lambda x, y: x * trainref.rand([len(x)], x.dtype),
    lambda x, y: (x.astype("float64") / 3).astype(x.dtype),
    lambda x, y: F.relu(x),
    lambda x, y: F.gelu(x) + F.gelu(y, approximate=True),
    lambda x, y: F.sigmoid(x).log(),
    lambda x, y: x.sin().exp(),
    lambda x, y: F.dropout(x, 0.3),
    lambda x, y: F.softmax(x) - F.log_softmax(y, 0),
    lambda x, y: F.layer_norm(x, len(x), y[0], y[1]),
    lambda x, y: F.linear(x, y, x[0]) / len(x),
    lambda x, y: y * F.cross_entropy(x, y.argmax(1), ignore_index=0),
    overwritten,
    halves,
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(FUNCTIONS), st.integers(0, 4), st.integers(0, 9)), min_size=1, max_size=8
    ),
    returned=st.lists(st.integers(0, 9), max_size=2),
    # 24 * 24 is more than a chain's tile. At 70 a feed is not copied, and at 260 NumPy reuses temporaries.
    size=st.sampled_from([2, 3, 9, 9, 24, 24, 70, 260]),
    dtype=st.sampled_from(["float32", "float32", "float64", "float16"]),
    has_compiler=st.booleans(),
)
def test_any_graph_gives_eagers_bits(steps, returned, size, dtype, has_compiler):
    def graph(*values):
        for function, *picks in steps:
            values += (function(*(values[-1 - pick % len(values)] for pick in picks)),)
        return [values[-1 - pick % len(values)] for pick in (0, *returned)]

    def outcome(wrap):
        trainref.seed(1)
        weight, seen = nn.Parameter(trainref.randn([size, size], dtype)), []
        function = wrap(lambda x, y: graph(weight, x, y))
        for call in range(CALLS):
            x, y = (to_tensor(trainref.randn([size, size], dtype), stop_gradient=False) for _ in range(2))
            outputs = function(x, y.sin())
            # The last call has gradients that the plan was not made for: more of them, and not contiguous.
            terms = [out.T * x for out in outputs] if call == CALLS - 1 else [outputs[0] * y]
            sum(term.sum() for term in terms).backward()
            seen += [*map(trainref.Tensor.detach, outputs), x.grad, y.grad, weight.grad]
        return bits(*seen), trainref.get_rng_state()

    with np.errstate(all="ignore"):
        expected = outcome(lambda function: function)
        with compiler(has_compiler), counting("forward") as planned:
            assert outcome(to_static) == expected
    assert len(planned) == on_cpu(CALLS - 2)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([1, 2, 3, 8, 17]), max_size=7).filter(lambda shape: np.prod(shape) < 9999),
    st.integers(0, 999),
    st.sampled_from(["float32", "float64"]),
)
def test_a_chain_reads_and_writes_any_strides(shape, seed, dtype):
    random, axes = np.random.default_rng(seed), len(shape)
    orders = [random.permutation(axes) for _ in range(3)]
    keys = [tuple(slice(None, None, int(step)) for step in random.choice([1, -1], axes)) for _ in orders]
    shapes = [shape, [size if random.random() < 0.6 else 1 for size in shape], shape]

    def chain(*stored):
        parts = zip(stored, orders, keys, strict=True)
        x, y, mask = (each.transpose(np.argsort(order).tolist())[key] for each, order, key in parts)
        is_larger = x * y > 0.1
        for _ in range(seed % 9):  # more than one chain holds
            x = (x - y) * 0.5
        return trainref.where(mask, F.relu(x), -y.abs().sqrt()) * is_larger, is_larger

    def outcome(function, values):
        x, y, mask = (each.transpose(order) for each, order in zip(values, orders, strict=True))
        x, y = (to_tensor(each, dtype, stop_gradient=False) for each in (x, y))
        out, is_larger = function(x, y, to_tensor(mask > 0))
        out.backward()
        return bits(out, is_larger, x.grad, y.grad), out.array.strides

    captured = to_static(chain)
    with counting("forward") as planned:
        for _ in range(4):
            values = [np.asarray(random.normal(size=each)) for each in shapes]
            assert outcome(captured, values) == outcome(chain, values)
    assert len(planned) == on_cpu(2)


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1D(4), nn.GELU(), nn.Linear(4, 2))

    def forward(self, x):
        return self.body(x)


def both(scenario):
    """Run it on an eager model and on one that has a plan, and return how many runs used a plan."""

    def outcome(wrap):
        trainref.seed(0)
        model = wrap(Model())
        for _ in range(3):
            model(trainref.randn([5, 3])).sum().backward()
        with counting("forward") as planned:
            seen = scenario(model)
        return bits(*seen, *model.state_dict().values(), *(each.grad for each in model.parameters())), len(
            planned
        )

    (found, planned), (expected, _) = outcome(to_static), outcome(lambda model: model)
    assert found == expected
    return planned


def test_runs_that_await_their_backward_pass_keep_their_values():
    def scenario(model):
        outputs = [model(trainref.randn([5, 3])) for _ in range(4)]
        outputs[0].square().sum().backward(retain_graph=True)
        outputs[1].sum().backward()
        outputs.append(model(trainref.randn([5, 3])))
        for output in (outputs[0], outputs[4], outputs[3]):
            output.tanh().sum().backward()
        return outputs

    assert both(scenario) == on_cpu(3)


def test_shapes_take_turns_in_one_workspace():
    def scenario(model):
        seen = []
        for rows in [5, 2, 40] * 4:
            seen.append(model(trainref.randn([rows, 3])))
            seen[-1].square().sum().backward()
        return seen

    assert both(scenario) == on_cpu(4 + 2 + 2)


def test_other_strides_and_other_weights_are_noticed():
    def scenario(model):
        seen = [model(trainref.randn([3, 5]).T).detach()]
        model.to(dtype="float64").to(dtype="float32")  # new arrays
        model.set_state_dict({key: value * 2 for key, value in model.state_dict().items()})
        return [*seen, model(trainref.randn([5, 3]))]

    assert both(scenario) == on_cpu(1)


def test_a_change_in_place_before_backward_is_still_refused():
    model, x = to_static(nn.Linear(80, 2)), trainref.randn([80, 80])
    for changed in [x, model.weight] * 3:
        out = model(x)
        with trainref.no_grad():
            changed[0] = 1
        with pytest.raises(RuntimeError, match="changed in place"):
            out.sum().backward()


def test_outputs_share_memory_as_in_eager_mode():
    def views(x):
        doubled = x * 2
        return doubled, doubled[1:], x[0], trainref.zeros([2])

    captured = to_static(views)
    for _ in range(CALLS):
        x = trainref.ones([2, 2])
        whole, part, row, zeros = captured(x)
        assert zeros.tolist() == [0, 0]
        part[...], row[...], zeros[...] = 5, 7, 9
        assert (whole.tolist(), x.tolist()) == ([[2, 2], [5, 5]], [[7, 7], [1, 1]])


def test_a_bad_batch_raises_and_spoils_no_later_run():
    loss = to_static(F.cross_entropy)
    logits = trainref.randn([2, 3])
    with counting("forward") as planned:
        for call in range(30):
            if call in (2, 28):  # the call that makes the plan, and one that runs it
                with pytest.raises(ValueError, match="the label 3 is out of range"):
                    loss(logits, to_tensor([0, 3])).item()
            else:
                labels = to_tensor([call % 3, 1])
                assert bits(loss(logits, labels)) == bits(F.cross_entropy(logits, labels))
    assert len(planned) == on_cpu(6)


def test_threads_share_a_plan():
    model, barrier = nn.Sequential(nn.Linear(99, 99), nn.Tanh(), nn.Linear(99, 99)), threading.Barrier(4)
    for parameter in model.parameters():
        parameter.trainable = False
    captured = to_static(lambda x: model(x))

    def outcome(function, seed):
        x = to_tensor(np.random.default_rng(seed).normal(size=(99, 99)), "float32", stop_gradient=False)
        out = function(x)
        out.backward()
        return bits(out, x.grad)

    def work(first):
        barrier.wait()
        return [outcome(captured, seed) for seed in range(first, first + 10)]

    for _ in range(3):
        outcome(captured, 0)
    with ThreadPoolExecutor(4) as pool:
        found = [each for part in pool.map(work, range(0, 40, 10)) for each in part]
    assert found == [outcome(model, seed) for seed in range(40)]


def test_making_a_plan_takes_no_more_memory_than_a_few_values():
    def deep(x):
        for _ in range(40):
            x = (x @ x).tanh()
        return x

    captured, x = to_static(deep), trainref.randn([200, 200])
    captured(x)
    tracemalloc.start()
    try:
        with counting("forward") as planned:
            for _ in range(3):
                captured(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(planned) == on_cpu(2)
    assert peak < 10 * x.array.nbytes


def test_a_plan_keeps_no_batch_alive():
    model = to_static(nn.Linear(80, 2))
    gc.disable()
    try:
        model(trainref.randn([80, 80]))
        for _ in range(CALLS):
            x = trainref.randn([80, 80])
            batch = weakref.ref(x.array)
            model(x).sum().backward()
            del x
            assert batch() is None
    finally:
        gc.enable()
