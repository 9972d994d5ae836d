"""An executor computes what is fetched, trains, keeps its scope current, and names what is wrong."""

import threading

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from trainref import nn, static
from trainref.jit import CaptureError, to_static
from trainref.optimizer import SGD, Adam

ROWS = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
TARGETS = ROWS.sum(axis=1, keepdims=True)


def make_model():
    trainref.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1D(4), nn.Dropout(0.2), nn.Linear(4, 1))
    model[3].bias.set_value(np.float32([0.5]))
    return model


class Built:
    def __init__(self, trains=False):
        self.program, self.scope = static.Program(), static.Scope()
        with static.program_guard(self.program, static.Program()):
            self.model = make_model()
            self.x, self.y = static.data("x", [None, 3]), static.data("y", [-1, 1])
            self.out = self.model(self.x)
            self.loss = F.mse_loss(self.out, self.y)
            if trains:
                Adam(0.1, parameters=self.model.parameters()).minimize(self.loss)

    def run(self, feed, fetch_list):
        return static.Executor().run(self.program, feed, fetch_list, scope=self.scope)


def test_training_gives_eagers_bits():
    built, model = Built(trains=True), make_model()
    optimizer = Adam(0.1, parameters=model.parameters())
    for step, rows in enumerate((6, 4, 6)):
        trainref.seed(step)
        (found,) = built.run({"x": ROWS[:rows], "y": TARGETS[:rows]}, [built.loss])
        trainref.seed(step)
        optimizer.minimize(loss := F.mse_loss(model(ROWS[:rows]), TARGETS[:rows]))
        optimizer.clear_grad()
        assert found == loss.numpy()
    for key, tensor in model.state_dict().items():
        np.testing.assert_array_equal(built.model.state_dict()[key], tensor)


def test_each_optimizer_gets_only_its_own_losss_gradient():
    program, maker, judge = static.Program(), nn.Parameter([2.0]), nn.Parameter([3.0])
    with static.program_guard(program):
        SGD(1.0, parameters=[judge]).minimize(judge * maker.detach())
        SGD(1.0, parameters=[maker]).minimize(-judge * maker)
    static.Executor().run(program)
    assert (judge.item(), maker.item(), judge.grad, maker.grad) == (1, 5, None, None)


def test_only_what_is_fetched_is_computed():
    program = static.Program()
    with static.program_guard(program):
        x, ids = static.data("x", [None]), static.data("ids", [None], "int64")
        doubled = x * 2
    with static.program_guard(program):
        failing = F.embedding(ids + 9, x.unsqueeze(1).expand([-1, 1])[[0, 0, 0] * 4])
    assert (doubled.shape, x.shape) == ([-1], [-1])
    executor = static.Executor()
    assert [each.tolist() for each in executor.run(program, {"x": [1, 2]}, [doubled, "x"])] == [
        [2, 4],
        [1, 2],
    ]
    with pytest.raises(ValueError, match="the id 12"):
        executor.run(program, {"x": [1], "ids": [3]}, [failing])


def test_the_scope_has_parameters_and_results_and_may_override():
    built = Built()
    built.model.eval()
    bias = built.model[3].bias
    trainref.seed(0)
    out, fetched_bias = built.run({"x": ROWS}, [built.out, bias])
    np.testing.assert_array_equal(built.scope.find_var(built.out.name).get_tensor(), out)
    built.scope.find_var(bias.name).get_tensor().set(fetched_bias + 1)
    for _ in range(2):
        trainref.seed(0)
        np.testing.assert_allclose(built.run({"x": ROWS}, [built.out])[0], out + 1, rtol=1e-5)
    assert bias.item() == 0.5


def test_a_monitor_sees_whole_steps():
    program, scope, seen, enough = static.Program(), static.Scope(), [], threading.Event()
    with static.program_guard(program):
        first, second = nn.Parameter(np.zeros(50_000)), nn.Parameter(np.zeros(50_000))
        loss = -(first.sum() + second.sum())
        SGD(1.0, parameters=[first, second]).minimize(loss)

    class Keeping(static.FetchHandler):
        def handler(self, values):
            seen.append({*values["first"], *values["second"], -values["loss"] / 100_000 + 1})
            if len(seen) > 20:
                enough.set()

    static.Executor().run(program, fetch_list=[loss], scope=scope)
    with static.FetchHandlerMonitor(scope, Keeping({"first": first, "second": second, "loss": loss}, 0.001)):
        while not enough.is_set():
            static.Executor().run(program, fetch_list=[loss], scope=scope)
    assert {len(values) for values in seen} == {1} and seen[0] != seen[-1]


def test_a_captured_or_loaded_layers_program_runs(tmp_path):
    model = to_static(make_model().eval())
    expected = model(ROWS).numpy()
    trainref.jit.save(model, tmp_path / "model", [static.InputSpec([None, 3])])
    for program in (model.forward.main_program, trainref.jit.load(tmp_path / "model").program()):
        found, weight = static.Executor().run(
            program, {program.feed_names[0]: ROWS}, [*program.fetch_names, "0.weight"]
        )
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(weight, model[0].weight)
        assert "state 0.weight: float32[3, 4]" in str(program)


@pytest.mark.parametrize(
    ("feed", "fetch", "error", "words"),
    [
        ({"x": ROWS}, "loss", ValueError, r"the feeds \['y'\] are missing"),
        ({"x": ROWS, "y": TARGETS}, "out", ValueError, r"the feeds \['y'\] are unused"),
        ({"xx": ROWS}, "out", ValueError, "no feed 'xx'. Did you mean 'x'"),
        ({"x": ROWS.T}, "out", ValueError, r"x has the shape \[3, 6\]; expected \[None, 3\]"),
        ({"x": ROWS.astype("f8")}, "out", TypeError, "x has dtype float64; expected float32"),
        ({"x": ROWS, "y": TARGETS[:1]}, "loss", ValueError, "these shapes do not fit the program"),
        ([ROWS], "out", TypeError, "feed must be a dict"),
        ({"x": ROWS}, "model", TypeError, "found Sequential"),
    ],
)
def test_a_bad_run_is_named(feed, fetch, error, words):
    built = Built()
    with pytest.raises(error, match=words):
        built.run(feed, [getattr(built, fetch)])
    built.run({"x": ROWS}, [built.out])


def test_misuse():
    built = Built()
    with pytest.raises(TypeError, match=r"must be a static\.Program, found Sequential"):
        static.Executor().run(built.model)
    with pytest.raises(ValueError, match="belongs to another program"):
        built.run({}, [Built().out])
    with pytest.raises(RuntimeError, match="program_guard"):
        static.data("x", [1])
    with pytest.raises(CaptureError, match="fetch_list"):
        built.out.numpy()
    with (
        static.program_guard(built.program),
        pytest.raises(ValueError, match="already has a variable named 'x'"),
    ):
        static.data("x", [1])
