"""Updates, groups, clipping and schedules, against values worked out by formula."""

import math

import numpy as np
import pytest

import trainref
from trainref import nn
from trainref.optimizer import SGD, Adam, AdamW, lr


def weight(value, gradient, dtype="float64"):
    parameter = nn.Parameter(trainref.to_tensor([value], dtype))
    parameter.grad = None if gradient is None else trainref.to_tensor([gradient], dtype)
    return parameter


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(SGD, 4 - 0.1 * (-1 + 0.5 * 4)), (Adam, 4 - 0.1), (AdamW, 4 * (1 - 0.1 * 0.5) + 0.1)],
)
def test_each_optimizer_decays_in_its_own_way(kind, expected):
    w = weight(4, -1)
    kind(0.1, parameters=[w], weight_decay=0.5).step()
    assert (w.item(), w.grad.item()) == (pytest.approx(expected), -1)


def test_adamw_decays_only_the_chosen():
    chosen, spared = weight(1, 0), weight(1, 0)
    AdamW(1, parameters=[chosen, spared], apply_decay_param_fun=lambda name: name == chosen.name).step()
    assert (chosen.item(), spared.item()) == (0.99, 1)


def test_a_groups_rate_multiplies_the_optimizers():
    plain, slow = weight(1, 1), weight(1, 1)
    SGD(0.5, [{"params": [plain]}, {"params": [slow], "learning_rate": 0.5, "weight_decay": 1}]).step()
    assert (plain.item(), slow.item()) == (0.5, 0.5)


@pytest.mark.parametrize(("limit", "expected"), [(1, [-0.6, -0.8]), (10, [-3, -4])])
def test_the_norm_is_global_across_groups(limit, expected):
    weights = [weight(0, 3), weight(0, 4)]
    SGD(1, [{"params": [w]} for w in weights], grad_clip=nn.ClipGradByGlobalNorm(limit)).step()
    assert [w.item() for w in weights] == pytest.approx(expected)


@pytest.mark.parametrize(("dtype", "gradient"), [("float32", 1e30), ("float16", 6e4)])
def test_clipping_survives_an_exploding_gradient(dtype, gradient):
    w = weight(0, gradient, dtype)
    SGD(1, [w], grad_clip=nn.ClipGradByGlobalNorm(0.001)).step()
    assert w.item() == pytest.approx(-0.001, rel=0.001)


def test_frozen_unused_and_repeated_parameters():
    frozen, unused, repeated = weight(1, 1), weight(1, None), weight(1, 1)
    frozen.trainable = False
    SGD(0.25, [frozen, unused, repeated, repeated], weight_decay=1).step()
    assert (frozen.item(), unused.item(), repeated.item()) == (1, 1, 0.5)


@pytest.mark.parametrize("set_to_zero", [False, True])
def test_a_step_after_clear_grad_moves_nothing_unless_zeros_were_asked_for(set_to_zero):
    w = weight(1, 1)
    optimizer = Adam(0.1, parameters=[w])
    optimizer.step()
    before = w.item()
    optimizer.clear_grad(set_to_zero)
    optimizer.step()
    assert (w.item() != before) == set_to_zero


@pytest.mark.parametrize("backward_first", [False, True])
def test_minimize_counts_the_gradient_once(backward_first):
    w = weight(1, None)
    loss = w * 2
    if backward_first:
        loss.backward(retain_graph=True)
    SGD(0.25, [w]).minimize(loss)
    assert w.item() == 0.5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_keeps_float32_moments(dtype):
    w = weight(1, 1e-4, dtype)  # the square of this gradient is zero in float16
    optimizer = Adam(0.25, parameters=[w])
    optimizer.step()
    assert (w.item(), w.dtype.name) == (0.75, dtype)
    assert optimizer.state_dict()["parameters"]["tensor"]["moment2"].dtype == "float32"


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (lambda: lr.StepDecay(1, 2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
        (lambda: lr.MultiStepDecay(1, [1, 4], 0.5), [1, 0.5, 0.5, 0.5, 0.25]),
        (lambda: lr.ExponentialDecay(8, 0.5), [8, 4, 2, 1, 0.5]),
        (lambda: lr.CosineAnnealingDecay(3, 2, 1), [3, 2, 1, 2, 3]),
        (lambda: lr.LambdaDecay(2, lambda epoch: epoch), [0, 2, 4, 6, 8]),
        (lambda: lr.NoamDecay(2, 2), [0, 0.25, 0.5, 1 / math.sqrt(6), 1 / math.sqrt(8)]),
        (lambda: lr.LinearWarmup(1, 2, 0, 1), [0, 0.5, 1, 1, 1]),
        (lambda: lr.LinearWarmup(lr.ExponentialDecay(1, 0.5), 2, 0, 1), [0, 0.5, 1, 0.5, 0.25]),
    ],
)
def test_schedules_give_their_rates_across_a_restart_at_every_step(schedule, expected):
    w, state, rates = weight(0, 1), None, []
    for _ in expected:
        current = schedule()
        optimizer = SGD(current, [w])
        if state:
            optimizer.set_state_dict(state)
        rates.append(optimizer.get_lr())
        optimizer.step()
        current.step()
        state = optimizer.state_dict()
    np.testing.assert_allclose([*rates, w.item()], [*expected, -sum(expected)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: Adam(), TypeError, "parameters must be a list"),
        (lambda w: SGD(0.1, []), ValueError, "no parameters"),
        (lambda w: SGD(0.1, {w}), TypeError, "found set"),
        (lambda w: SGD(0.1, w), TypeError, "found Parameter"),
        (lambda w: SGD(0.1, [w * 2]), ValueError, "not computed"),
        (lambda w: SGD([w]), TypeError, "learning_rate must be a number"),
        (lambda w: SGD(-1, [w]), ValueError, "learning_rate must be in"),
        (lambda w: SGD(math.nan, [w]), ValueError, "found nan"),
        (lambda w: SGD(0.1, [w], grad_clip=1.0), TypeError, "ClipGradByGlobalNorm"),
        (lambda w: SGD(0.1, [{"params": [w], "lr": 1}]), ValueError, r"unknown options \['lr'\]"),
        (lambda w: SGD(0.1, [{"params": [w]}] * 2), ValueError, "more than one group"),
        (lambda w: Adam(beta2=1, parameters=[w]), ValueError, r"beta2 must be in \[0, 1\)"),
        (lambda w: SGD(lr.StepDecay(1, 1), [w]).set_lr(1), RuntimeError, "schedule"),
        (lambda w: lr.StepDecay(1, 0), ValueError, "step_size"),
        (lambda w: lr.MultiStepDecay(1, [3, 2]), ValueError, "must increase"),
        (lambda w: nn.ClipGradByGlobalNorm(0), ValueError, "above 0"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(weight(1, 1))


def test_a_clip_gives_copies_of_gradients_that_are_within_its_limit():
    weight, gradient = trainref.to_tensor([1.0]), trainref.to_tensor([0.5])
    ((_, clipped),) = nn.ClipGradByGlobalNorm(1)([(weight, gradient)])
    clipped[...] = 7
    assert gradient.tolist() == [0.5]
