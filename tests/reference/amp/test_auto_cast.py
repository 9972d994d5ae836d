"""Which type each operator computes in: eagerly, in a captured program, and in a file."""

import threading

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from trainref import jit, nn, static
from trainref.amp import GradScaler, auto_cast, decorate
from trainref.autograd import PyLayer
from trainref.optimizer import SGD, Adam
from trainref.static import InputSpec
from trainref.tensor.capturing import CaptureError

pytestmark = pytest.mark.filterwarnings("error")
halves = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def rows(*shape, dtype="float32"):
    return trainref.to_tensor(np.random.default_rng(shape).normal(size=shape).astype("f4")).astype(dtype)


def mlp():
    trainref.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))


def product_dtype():
    return (rows(2, 2) @ rows(2, 2)).dtype.name


def bits(*tensors):
    return [(each.dtype.name, each.numpy().tobytes()) for each in tensors]


def step_bits(model, x):
    out = model(x)
    out.square().mean().backward()
    found = bits(out, *(each.grad for each in model.parameters()))
    model.clear_gradients()
    return found


# "half" is the block's dtype. `h` has it already, and `x` is float32.
RESULTS = {
    "linear": (lambda x, h: F.linear(x, x, x[0]), "half"),
    "linear of a half input": (lambda x, h: F.linear(h, x, x[0]), "half"),
    "batched matmul": (
        lambda x, h: trainref.matmul(h.unsqueeze(0), x.unsqueeze(0), transpose_y=True),
        "half",
    ),
    "matrix times vector": (lambda x, h: x @ x[0], "half"),
    "tanh": (lambda x, h: h.tanh(), "half"),
    "dropout": (lambda x, h: F.dropout(h), "half"),
    "times a number": (lambda x, h: h * 0.5, "half"),
    "tanh of float32": (lambda x, h: x.tanh(), "float32"),
    "residual": (lambda x, h: x + h, "float32"),
    "concat": (lambda x, h: trainref.concat([h, x]), "float32"),
    "exp": (lambda x, h: h.exp(), "float32"),
    "log": (lambda x, h: h.abs().log(), "float32"),
    "pow": (lambda x, h: h**2, "float32"),
    "square": (lambda x, h: h.square(), "float32"),
    "sum": (lambda x, h: h.sum(), "float32"),
    "mean": (lambda x, h: h.mean(0), "float32"),
    "softmax": (lambda x, h: F.softmax(h), "float32"),
    "log_softmax": (lambda x, h: F.log_softmax(h), "float32"),
    "layer_norm": (lambda x, h: nn.LayerNorm(4)(h), "float32"),
    "batch_norm": (lambda x, h: nn.BatchNorm1D(4)(h), "float32"),
    "batch_norm in eval mode": (lambda x, h: nn.BatchNorm1D(4).eval()(h), "float32"),
    "mse_loss": (lambda x, h: F.mse_loss(h, h, "none"), "float32"),
    "cross_entropy": (lambda x, h: F.cross_entropy(h, trainref.arange(4)), "float32"),
    "float64": (lambda x, h: x.astype("float64") @ x.astype("float64"), "float64"),
    "integers": (lambda x, h: trainref.arange(4).sum(), "int64"),
}


@halves
@pytest.mark.parametrize("name", RESULTS)
def test_each_result_has_its_lists_dtype(name, dtype):
    function, expected = RESULTS[name]
    with auto_cast(dtype=dtype):
        found = function(rows(4, 4), rows(4, 4, dtype=dtype))
    assert found.dtype.name == (dtype if expected == "half" else expected)


@halves
def test_a_product_rounds_its_inputs_and_its_result(dtype):
    x, y = rows(3, 16), rows(16, 5)
    with auto_cast(dtype=dtype):
        found = x @ y
    exact = x.astype(dtype).astype("float32") @ y.astype(dtype).astype("float32")
    assert bits(found) == bits(exact.astype(dtype)) != bits((x @ y).astype(dtype))


@halves
def test_float32_parameters_get_float32_gradients_near_the_exact_ones(dtype):
    mixed, exact = mlp(), mlp()
    with auto_cast(dtype=dtype):
        loss = mixed(rows(6, 4)).square().mean()
    loss.backward()
    exact(rows(6, 4)).square().mean().backward()
    for one, other in zip(mixed.parameters(), exact.parameters(), strict=True):
        assert one.dtype == one.grad.dtype == "float32"
        np.testing.assert_allclose(one.grad, other.grad, atol=0.003 if dtype == "float16" else 0.03)


def test_levels_and_custom_lists():
    x, h = rows(4, 4), rows(4, 4, dtype="float16")

    def dtypes(**options):
        with auto_cast(**options):
            return [each.dtype.itemsize for each in (F.linear(x, x), h.sum(), x + x, h.tanh())]

    assert dtypes() == dtypes(level="o2") == [2, 4, 4, 2]
    assert dtypes(level="O0") == dtypes(enable=False) == [4, 2, 4, 2]
    assert dtypes(level="OD") == [2, 2, 4, 2]
    assert dtypes(level="O2", use_promote=False) == [2, 4, 2, 2]
    assert dtypes(custom_white_list={"elementwise_add", "reduce_sum"}) == [2, 2, 2, 2]
    assert dtypes(custom_black_list=["matmul_v2", "tanh"]) == [4, 4, 4, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float32"}, "'float16' or 'bfloat16', found 'float32'"),
        ({"dtype": "fp16"}, "found 'fp16'"),
        ({"level": "O3"}, "level is 'O3'"),
        ({"enable": "float16"}, "enable must be True or False"),
        ({"enable": product_dtype}, r"write @auto_cast\(\)"),
        ({"custom_white_list": "tanh"}, "list or set"),
        ({"custom_black_list": ["sofmax"]}, "Did you mean 'softmax'"),
        ({"custom_white_list": ["linear"], "custom_black_list": ["matmul"]}, "in both"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        auto_cast(**options)


def test_blocks_nest_and_end_with_an_error_and_belong_to_their_thread():
    block, elsewhere = auto_cast(), []
    with pytest.raises(ValueError, match="cannot multiply"), block:
        with auto_cast(enable=False):
            assert product_dtype() == "float32"
            with block:
                assert product_dtype() == "float16"
        assert auto_cast(dtype="bfloat16")(product_dtype)() == "bfloat16"
        thread = threading.Thread(target=lambda: elsewhere.append(product_dtype()))
        thread.start()
        thread.join()
        assert (product_dtype(), elsewhere) == ("float16", ["float32"])
        rows(2, 3) @ rows(2, 3)
    assert product_dtype() == "float32"


@pytest.mark.parametrize("capture", [lambda model: model, jit.to_static])
def test_an_overflow_is_real_and_quiet_and_spares_the_running_statistics(capture):
    model = capture(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4)))
    with auto_cast():
        model(rows(6, 4))
        before = bits(*model.buffers())
        assert np.isnan(model(rows(6, 4) * 1e6).numpy()).all()
        assert bits(*model.buffers()) == before
        model(rows(6, 4))
    assert bits(*model.buffers()) != before


def test_to_static_follows_the_block_that_it_is_called_in():
    eager, graph = mlp(), jit.to_static(mlp())
    programs = []
    settings = [{}, {"enable": False}, {"dtype": "bfloat16"}, {"custom_black_list": ["matmul"]}]
    for options in settings * 2:
        with auto_cast(**options):
            assert step_bits(graph, rows(6, 4)) == step_bits(eager, rows(6, 4))
        programs.append(graph.forward.main_program)
    assert programs[:4] == programs[4:]
    assert len(set(programs)) == 4


class OwnBlock(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers, self.kind, self.factor, self.block = mlp(), "float16", 1, auto_cast(dtype="bfloat16")

    def forward(self, x):
        with auto_cast(enable=self.kind is not None, dtype=self.kind or "float16"):
            first = self.layers(x)
        with self.block:
            return first + self.layers(x) + self.decorated(x)

    @auto_cast()
    def decorated(self, x):
        return self.layers(x) * self.factor


def test_to_static_follows_the_blocks_inside_it():
    eager, graph = OwnBlock(), jit.to_static(OwnBlock())
    changes = [("factor", 1), ("kind", None), ("kind", "bfloat16"), ("factor", 3), ("block", auto_cast())]
    for name, value in changes:
        for model in (eager, graph):
            setattr(model, name, value)
        assert step_bits(graph, rows(6, 4)) == step_bits(eager, rows(6, 4))
        program = graph.forward.main_program
        graph(rows(6, 4))
        assert graph.forward.main_program is program


@pytest.mark.parametrize("capture", [lambda function: function, jit.to_static])
def test_a_py_layers_backward_has_its_forwards_block(capture):
    class Product(PyLayer):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            return None, ctx.saved_tensor()[0].T @ gradient  # float32 times float16

    def run(product):
        weight = nn.Parameter(rows(4, 3))
        out = capture(auto_cast()(product))(rows(6, 4), weight)
        out.sum().backward()
        return bits(out, weight.grad)

    assert run(lambda x, weight: Product.apply(x, weight)) == run(lambda x, weight: x @ weight)


@halves
def test_a_saved_layer_keeps_the_casts_that_it_was_saved_with(tmp_path, dtype):
    model, specs = mlp(), [InputSpec([None, 4])]
    with auto_cast(dtype=dtype):
        expected = model(rows(5, 4))
        jit.save(model, tmp_path / "mixed", specs)
    assert bits(jit.load(tmp_path / "mixed")(rows(5, 4))) == bits(expected)

    jit.save(model, tmp_path / "plain", specs)
    with auto_cast(dtype=dtype), pytest.warns(UserWarning, match="no effect on a loaded layer"):
        found = jit.load(tmp_path / "plain")(rows(5, 4))
    assert bits(found) == bits(model(rows(5, 4)))


@halves
def test_a_static_program_trains_as_eager_mode_does(dtype):
    eager, built, program = mlp(), mlp(), static.Program()
    with static.program_guard(program):
        with auto_cast(dtype=dtype):
            loss = built(static.data("x", [None, 4])).square().mean()
        with pytest.raises(CaptureError, match=r"GradScaler.scale\(\) cannot be captured"):
            GradScaler().scale(loss)
        SGD(0.1, built.parameters()).minimize(loss)
    static.Executor().run(program, {"x": rows(6, 4)})
    with auto_cast(dtype=dtype):
        SGD(0.1, eager.parameters()).minimize(eager(rows(6, 4)).square().mean())
        assert bits(*built.parameters()) == bits(*eager.parameters()) != bits(*mlp().parameters())
        with pytest.warns(UserWarning, match="no effect on a static program"):
            static.Executor().run(program, {"x": rows(6, 4)})


@halves
def test_o2_trains_half_parameters_through_float32_masters(dtype):
    model = mlp()
    optimizer = Adam(0.05, parameters=model.parameters(), multi_precision=False)
    assert decorate(model) is model
    assert decorate(model, optimizer, "O2", dtype, excluded_layers=model[3]) == (model, optimizer)
    assert [each.dtype.name for each in model.parameters()] == [dtype] * 2 + ["float32"] * 4
    scaler, losses = GradScaler(init_loss_scaling=128), []
    for _ in range(20):
        with auto_cast(level="O2", dtype=dtype):
            losses.append(F.mse_loss(model(rows(6, 4)), rows(6, 3)))
        scaler.minimize(optimizer, scaler.scale(losses[-1]))
        optimizer.clear_grad()
    assert losses[-1] < losses[0] / 4
    assert len(optimizer.state_dict()["master_weights"]) == 2
