"""A user's operator works as a built-in one does, in both modes."""

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from trainref import nn, to_tensor
from trainref.autograd import PyLayer
from trainref.jit import to_static

MODES = pytest.mark.parametrize("mode", [lambda function: function, to_static], ids=["eager", "graph"])


class NumpyRelu(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return to_tensor(np.maximum(x.numpy(), 0))

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensor()
        return gradient * (x > 0)


class Split(PyLayer):
    """Its gradient is deliberately not its forward's."""

    @staticmethod
    def forward(ctx, x, factor, y, *, shift=0):
        ctx.factor = factor
        return x * factor + shift, x + y, x.argmax()

    @staticmethod
    def backward(ctx, scaled, total, index):
        return 100 * ctx.factor * scaled + total, None


@MODES
def test_it_equals_the_built_in(mode):
    def gradients(relu):
        trainref.seed(0)
        first, second = nn.Linear(3, 4), nn.Linear(4, 1)
        model = mode(lambda x: second(relu(first(x))))
        for _ in range(2):
            model(trainref.randn([5, 3])).sum().backward()
        return [parameter.grad.tolist() for parameter in (*first.parameters(), *second.parameters())]

    assert gradients(NumpyRelu.apply) == gradients(F.relu)


@MODES
def test_several_outputs_options_and_its_own_gradient(mode):
    function = mode(lambda x, y: Split.apply(x, 2, y, shift=1))
    x, y = (to_tensor([1.0], stop_gradient=False) for _ in range(2))
    scaled, total, index = function(x, y)
    assert (scaled.item(), total.item(), index.stop_gradient) == (3, 2, True)
    scaled.backward()
    assert (x.grad.item(), y.grad) == (200, None)
    with trainref.no_grad():
        assert function(x, y)[0].stop_gradient


@MODES
@pytest.mark.parametrize(
    ("gradient", "words"),
    [
        (lambda g: (g, g), "returned 2 gradients; expected 1"),
        (lambda g: g.sum(), r"the shape \[\]; expected \[2\]"),
    ],
)
def test_a_wrong_gradient_is_named(mode, gradient, words):
    class Wrong(PyLayer):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, g: gradient(g))

    x = to_tensor([1.0, 2.0], stop_gradient=False)
    with pytest.raises(ValueError, match=f"Wrong.backward.*{words}"):
        mode(Wrong.apply)(x).backward()
    assert x.grad is None


def test_a_saved_output_that_is_its_input_stays_a_view(tmp_path):
    class Same(PyLayer):
        forward = staticmethod(lambda ctx, x: x)

    class Model(nn.Layer):
        @trainref.no_grad()
        def forward(self, x):
            doubled = x * 2
            Same.apply(doubled)[0] = 9
            return doubled

    trainref.jit.save(Model(), tmp_path / "model", [x := trainref.ones([2])])
    assert trainref.jit.load(tmp_path / "model")(x).tolist() == Model()(x).tolist() == [9, 2]


@MODES
def test_its_outputs_shape_may_follow_the_values_and_its_effects_happen(mode):
    class Positive(PyLayer):
        @staticmethod
        def forward(ctx, x, calls):
            calls[...] = calls + 1
            return x[x > 0]

    def mean(x, calls):
        Positive.apply(x, calls)
        kept = Positive.apply(x, calls)
        return kept.flatten().sum() / kept.shape[0]

    function, calls = mode(mean), trainref.zeros([])
    assert [function(to_tensor(x), calls).item() for x in ([2.0, 2.0, -1.0], [2.0, 2.0, 2.0])] == [2, 2]
    assert calls.item() == 4


def test_misuse():
    x = to_tensor([1.0], stop_gradient=False)
    with pytest.raises(TypeError, match="positional argument"):
        NumpyRelu.apply(x=x)
    out = NumpyRelu.apply(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="'NumpyRelu' used was changed in place"):
        out.backward()


def test_a_saved_layer_computes_its_forward_and_refuses_to_guess_its_gradient(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            return self.operator(super().forward(x))

    model, x = Model(2, 2), trainref.ones([1, 2])
    model.operator = lambda x: Split.apply(x, 2, x)[0]
    trainref.jit.save(model, tmp_path / "model", [x])
    out = trainref.jit.load(tmp_path / "model")(x)
    assert out.tolist() == model(x).tolist()
    with pytest.raises(RuntimeError, match="gradient of the PyLayer Split"):
        out.backward()
    model.operator = NumpyRelu.apply
    with pytest.raises(trainref.jit.CaptureError, match="reads a tensor's value"):
        trainref.jit.save(model, tmp_path / "model", [x])
