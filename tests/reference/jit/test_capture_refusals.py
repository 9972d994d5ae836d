"""A capture refuses what its program could not repeat."""

import queue
import random

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from trainref import nn, to_tensor
from trainref.jit import CaptureError, to_static

WEIGHT = nn.Parameter(np.ones(2, "f4"))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"test_capture_refusals.py, line \d+, reads a tensor's value"),
        (lambda x: x * WEIGHT[0].item(), "reads a tensor's value"),
        (lambda x: to_tensor(x.numpy()), "reads a tensor's value"),
        (lambda x: to_tensor([x[0], x[1]]), "reads a tensor's value"),
        (lambda x: x * float(trainref.rand([])), "reads a tensor's value"),
        (lambda x: x[: x.argmax()], "reads a tensor's value"),
        (lambda x: x[x > 0], "boolean mask"),
        (lambda x: x * random.random(), "uses Python's random"),
        (lambda x: F.dropout(x + np.random.rand()), "uses numpy.random"),
        (lambda x: (trainref.seed(5), x)[1], "uses trainref.seed"),
        (lambda x: x.pin_memory(), "pinning cannot be captured"),
    ],
)
def test_what_a_program_would_freeze_is_refused(code, words):
    state = trainref.get_rng_state()
    with pytest.raises(CaptureError, match=words):
        to_static(code)(trainref.ones([2]))
    assert trainref.get_rng_state() == state
    assert (trainref.ones([1]) + 1).item() == 2


def test_constants_may_be_read_and_values_printed(capsys):
    def code(x):
        print(x)
        return x[[True, False]] * int(trainref.ones([3]).sum())

    assert to_static(code)(trainref.ones([2])).tolist() == [3]
    assert capsys.readouterr().out == "Symbol('x', shape=[2], dtype=float32)\n"


def test_state_in_python_is_refused_and_left_as_it_was():
    class Recurrent(nn.Layer):
        def forward(self, x):
            self.hidden = x + getattr(self, "hidden", 0)
            return self.hidden

    model, leaked = to_static(Recurrent()), queue.SimpleQueue()
    with pytest.raises(CaptureError, match=r"sets Recurrent\.hidden"):
        model(trainref.ones([1]))
    assert not hasattr(model, "hidden")
    to_static(lambda x: leaked.put(x + 1))(trainref.ones([1]))
    symbol = leaked.get()
    for use in (lambda x: x + 1, lambda x: x.numpy(), lambda x: to_static(lambda y: x + y)(1)):
        with pytest.raises(CaptureError, match="belongs to a captured program"):
            use(symbol)


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs a Layer or a function"):
        to_static(nn.Linear)
    with pytest.raises(TypeError, match="found set"):
        to_static(lambda x: {x})(1)
    with pytest.raises(ValueError, match="does not fit a weight"):
        to_static(nn.Linear(2, 2))(trainref.ones([3]))
    table = to_static(nn.Embedding(2, 2))
    table(to_tensor([1]))
    with pytest.raises(ValueError, match="the id 2 is out of range"):
        table(to_tensor([2])).numpy()


def test_changes_that_the_caller_would_miss_are_refused():
    x, weight = trainref.ones([1]), nn.Parameter([1.0])
    weight.grad = x.clone()
    for code, argument, words in [
        (lambda batch: batch.update(y=batch["x"]), {"x": x}, "an item of an argument"),
        (lambda x: x * weight.grad, x, "reads a tensor's grad"),
    ]:
        with pytest.raises(CaptureError, match=words):
            to_static(code)(argument)
