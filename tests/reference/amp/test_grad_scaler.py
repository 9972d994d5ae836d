"""A script that calls the scaler itself."""

import copy
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from trainref import nn, to_tensor
from trainref.amp import GradScaler, auto_cast
from trainref.optimizer import SGD, Adam
from trainref.serialization import frozen_copy

pytestmark = pytest.mark.filterwarnings("error")


class Job:
    """One weight, whose gradient is the number given to `backward`."""

    def __init__(self, scaler=None, **options):
        self.weight = nn.Parameter(np.zeros(2, "f4"))
        self.optimizer = SGD(1.0, [self.weight])
        self.scaler = scaler or GradScaler(**options)

    def backward(self, gradient=1.0):
        self.optimizer.clear_grad()
        self.scaler.scale((self.weight * 1.0).sum()).backward(to_tensor(gradient))

    def step(self, gradient=1.0):
        self.backward(gradient)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self.scaler.get_scale()


def batch(step, outlier=False):
    values = np.random.default_rng(step).uniform(-1, 1, (4, 5)).astype("f4")
    return values[:, :3].copy(), values[:, 3:] + np.float32(1e9 * outlier)


def test_the_defaults_are_paddles():
    state = GradScaler().state_dict()
    assert state.pop("scale").tolist() == [65536]
    assert state == {
        "incr_ratio": 2,
        "decr_ratio": 0.5,
        "incr_every_n_steps": 2000,
        "decr_every_n_nan_or_inf": 1,
        "incr_count": 0,
        "decr_count": 0,
        "use_dynamic_loss_scaling": True,
    }


def test_scaling_saves_a_gradient_that_float16_would_lose():
    def change(scaler):
        layer = nn.Linear(1, 1, weight_attr=nn.initializer.Constant(0))
        with auto_cast():
            loss = layer(trainref.ones([1, 1])).sum() * 1e-8
        scaler.minimize(SGD(1.0, layer.parameters()), scaler.scale(loss))
        return layer.weight.item()

    assert change(GradScaler(enable=False)) == 0
    assert change(GradScaler()) == pytest.approx(-1e-8, rel=1e-3)


def test_a_half_parameters_gradient_is_unscaled_into_float32():
    weight, scaler = nn.Parameter(np.ones(1, "f2")), GradScaler()
    scaler.scale(weight.astype("float32").sum() * 1e-8).backward()
    scaler.unscale_(SGD(1.0, [weight]))
    assert (weight.grad.dtype, weight.grad.item()) == ("float32", pytest.approx(1e-8, rel=1e-3))


@pytest.mark.parametrize("parameters", ["float32", "float16"])
def test_an_overflow_changes_no_weight_moment_count_or_master(parameters):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).astype(parameters)
    optimizer, scaler = Adam(0.1, parameters=model.parameters()), GradScaler(init_loss_scaling=256)

    def state_after(outlier):
        inputs, targets = map(to_tensor, batch(0, outlier))
        with auto_cast():
            loss = F.mse_loss(model(inputs), targets)
        assert np.isfinite(loss.item())
        scaler.minimize(optimizer, scaler.scale(loss))
        optimizer.clear_grad()
        return pickle.dumps(frozen_copy({"model": model.state_dict(), "adam": optimizer.state_dict()})())

    assert state_after(False) == state_after(True) != state_after(False)
    assert scaler.get_scale() == 128


def test_clipping_sees_unscaled_gradients():
    for gradient, expected in [(0.5, -0.5), (30.0, -(0.5**0.5))]:
        job = Job()
        job.optimizer = SGD(1.0, [job.weight], grad_clip=nn.ClipGradByGlobalNorm(1.0))
        job.step(gradient)
        np.testing.assert_allclose(job.weight, [expected] * 2, rtol=1e-6)


def test_two_optimizers_skip_apart_and_unscale_a_shared_parameter_once():
    shared, other = nn.Parameter(np.zeros(1, "f4")), nn.Parameter(np.zeros(1, "f4"))
    optimizers, scaler = [SGD(1.0, [shared, other]), SGD(1.0, [shared])], GradScaler()
    scaler.scale((shared + other * 1e38).sum()).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert (shared.item(), other.item(), scaler.get_scale()) == (-1, 0, 32768)


@pytest.mark.parametrize("seed", range(30))
def test_the_scale_follows_runs_of_steps_and_continues_from_any_saved_state(seed, tmp_path):
    draw = random.Random(seed)
    up, down = draw.randint(1, 4), draw.randint(1, 3)
    ratios = {"incr_ratio": draw.choice([2, 1.3]), "decr_ratio": draw.choice([0.5, 0.9])}
    job = Job(init_loss_scaling=2**14, incr_every_n_steps=up, decr_every_n_nan_or_inf=down, **ratios)
    expected, history = 2**14, []
    for _ in range(14):
        is_bad = draw.random() < 0.4
        history = [*history, is_bad] if is_bad in history else [is_bad]
        if len(history) % (down if is_bad else up) == 0:
            expected = float(np.float32(expected * ratios["decr_ratio" if is_bad else "incr_ratio"]))
        before = job.weight.numpy()
        job.backward(draw.choice([np.inf, -np.inf, np.nan]) if is_bad else 1.0)
        if draw.random() < 0.5:
            job.scaler.unscale_(job.optimizer)
        job.scaler.step(job.optimizer)
        if draw.random() < 0.2:  # even between step() and update()
            trainref.save(job.scaler.state_dict(), tmp_path / "scaler.pdz")
            job.scaler = GradScaler()
            job.scaler.load_state_dict(trainref.load(tmp_path / "scaler.pdz"))
        job.scaler.update()
        assert job.scaler.get_scale() == expected
        np.testing.assert_allclose(job.weight, before - (not is_bad), rtol=1e-6)


def test_the_scale_neither_grows_nor_falls_for_ever():
    job = Job(incr_every_n_steps=1)
    assert [job.step(0.0) for _ in range(40)][-1] == 2**32
    with pytest.warns(UserWarning, match="fallen below 1"):
        assert [job.step(np.nan) for _ in range(56)][-1] == 2**-24
    with pytest.raises(FloatingPointError, match="a lower one cannot help"):
        job.step(np.nan)


def test_a_fixed_scale_needs_no_update_and_does_not_skip_for_ever():
    job = Job(init_loss_scaling=8, incr_every_n_steps=1, use_dynamic_loss_scaling=False)
    for gradient in [np.inf] * 60 + [1.0] + [np.inf] * 99:
        job.backward(gradient)
        job.scaler.step(job.optimizer)
    assert (job.scaler.get_scale(), job.weight.tolist()) == (8, [-1, -1])
    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        job.step(np.inf)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_fixed_scale_unscales_once_for_two_optimizers(unscales_first):
    job = Job(use_dynamic_loss_scaling=False)
    optimizers = [job.optimizer, SGD(1.0, [job.weight])]
    for _ in range(2):
        job.backward()
        for optimizer in optimizers * unscales_first:
            job.scaler.unscale_(optimizer)
        for optimizer in optimizers:
            job.scaler.step(optimizer)
    assert job.weight.tolist() == [-4, -4]


def test_a_disabled_scaler_does_nothing():
    job = Job(enable=False)
    assert (job.step(2.0), job.weight.tolist(), job.scaler.state_dict()) == (1, [-2, -2], {})
    assert not job.scaler.is_enable()
    with pytest.raises(ValueError, match="empty"):
        GradScaler().load_state_dict({})


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (["step", "step"], "already been called"),
        (["unscale_", "unscale_"], r"unscale_\(\) after unscale_\(\)"),
        (["step", "unscale_"], r"unscale_\(\) after step\(\)"),
    ],
)
def test_calls_out_of_order_are_refused_and_harm_nothing(calls, message):
    job = Job()
    job.backward()
    getattr(job.scaler, calls[0])(job.optimizer)
    with pytest.raises(RuntimeError, match=message):
        getattr(job.scaler, calls[1])(job.optimizer)
    assert job.weight.grad.tolist() == [1, 1]
    job.scaler.update()
    with pytest.raises(RuntimeError, match="no step to learn from"):
        job.scaler.update()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("init_loss_scaling", value) for value in (0, -1, np.inf, np.nan, "8")),
        *(("incr_ratio", 1), ("decr_ratio", 0), ("decr_ratio", 1), ("incr_every_n_steps", 0)),
        ("decr_every_n_nan_or_inf", 1.5),
    ],
)
def test_bad_settings_are_refused_however_they_come(name, value):
    scaler = GradScaler()
    state = scaler.state_dict() | {"scale" if name == "init_loss_scaling" else name: value}
    attempts = [
        lambda: GradScaler(**{name: value}),
        lambda: getattr(scaler, f"set_{name}")(value),
        lambda: scaler.load_state_dict(state),
    ]
    for attempt in attempts:
        with pytest.raises((TypeError, ValueError), match=name):
            attempt()
    assert scaler.state_dict() == GradScaler().state_dict()


def test_setters_take_effect():
    job = Job()
    values = {"init_loss_scaling": 10, "incr_ratio": 3, "decr_ratio": 0.25}
    for name, value in (values | {"incr_every_n_steps": 1, "decr_every_n_nan_or_inf": 2}).items():
        getattr(job.scaler, f"set_{name}")(value)
        assert getattr(job.scaler, f"get_{name}")() == value
    job.scaler = copy.deepcopy(job.scaler)
    assert [job.step(each) for each in (1.0, np.inf, np.inf)] == [30, 30, 7.5]


def test_numpy_warns_again_once_the_step_is_over():
    Job().step(np.inf)
    weight = nn.Parameter(np.zeros(1, "f4")).cpu()
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        weight.sqrt().backward()


SIGNATURES = """
import inspect, {0}
for each in ({0}.amp.auto_cast, {0}.amp.GradScaler):
    print([(name, value.default) for name, value in inspect.signature(each).parameters.items()])
added = ("get_scale", "set_state_dict")
print([name for name in dir({0}.amp.GradScaler) if name[0] != "_" and name not in added])
"""


@pytest.mark.paddle
def test_the_arguments_defaults_and_methods_are_real_paddles():
    ours, theirs = (
        subprocess.check_output([sys.executable, "-c", SIGNATURES.format(name)], text=True, timeout=300)
        for name in ("trainref", "paddle")
    )
    assert ours == theirs


@pytest.mark.torch
@pytest.mark.sample
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_run_has_pytorchs_scales_and_weights(dtype):
    import torch

    trainref.seed(0)
    ours = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data = torch.tensor(one.numpy().T.copy())
    optimizer = SGD(0.1, ours.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    scaler = GradScaler(init_loss_scaling=2**20, incr_every_n_steps=3)
    their_scaler = torch.amp.GradScaler("cpu", init_scale=2**20, growth_interval=3)
    scales = []
    for step in range(24):
        inputs, targets = batch(step, outlier=step in (9, 10, 17))
        with auto_cast(dtype=dtype):
            loss = F.mse_loss(ours(to_tensor(inputs)), to_tensor(targets))
        scaler.minimize(optimizer, scaler.scale(loss))
        optimizer.clear_grad()
        with torch.autocast("cpu", getattr(torch, dtype)):
            their_loss = torch.nn.functional.mse_loss(theirs(torch.tensor(inputs)), torch.tensor(targets))
        their_scaler.scale(their_loss).backward()
        their_scaler.unscale_(their_optimizer)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        their_scaler.step(their_optimizer)
        their_scaler.update()
        their_optimizer.zero_grad()
        scales.append(scaler.get_scale())
        assert scales[-1] == their_scaler.get_scale()
    assert (scales != sorted(scales)) == (dtype == "float16")
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(one.numpy().T, other.detach(), atol=2e-4 if dtype == "float16" else 2e-3)
