"""`trainconform.pytorch`, the helpers for adapters of frameworks on PyTorch."""

import copy
import random

import numpy as np
import pytest

from trainconform.backend import Net, Plan
from trainconform.backend.part import AdapterError
from trainconform.backend.trainer import Runaway

pytestmark = [pytest.mark.torch, pytest.mark.sample]


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def helpers():
    from trainconform import pytorch

    return pytorch


class Recorder:
    is_timed = False

    def __init__(self):
        self.updates, self.outputs = [], []

    def update(self, done, ids, learning_rate, weights, draws=None, **more):
        self.updates.append(
            dict(done=done, ids=ids, rate=learning_rate, weights=weights, draws=draws, **more)
        )

    def computed(self, output):
        self.outputs.append(output)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value)


def test_the_loss_is_that_of_the_suites_model(helpers):
    plan = Plan(net=Net(seed=3), learning_rate=0.25)
    job = helpers.Job(plan, Recorder())
    ids, inputs, targets = batch = next(plan.endless_batches())
    first = plan.net.weights()
    outputs = np.tanh(inputs @ first["w0"] + first["b0"]) @ first["w1"] + first["b1"]
    assert job.loss(7, batch).item() == pytest.approx(np.mean((outputs - targets) ** 2), rel=1e-5)
    (update,) = job.probe.updates
    assert (update["done"], update["ids"].tolist(), update["rate"]) == (7, ids.tolist(), 0.25)
    assert update["draws"] is update["loss_scale"] is update["average"] is None
    assert_same(update["weights"], first)
    assert not job.probe.outputs


def test_no_generator_is_seeded_or_drawn_from(helpers, torch):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before, plan = states(), Plan(shuffle=True, halve_every=2)
    job = helpers.Job(plan, Recorder())
    job.loader(), job.scheduler, job.loss(0, next(plan.endless_batches())), job.weights()
    assert states() == before


def test_dropout_draws_come_from_torchs_generator(helpers, torch):
    plan = Plan(dropout=0.5)
    job = helpers.Job(plan, Recorder())
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        job.loss(0, next(plan.endless_batches()))
    first, second, third = (update["draws"].tolist() for update in job.probe.updates)
    assert first == third != second
    assert set(first) == {0, 2}


@pytest.mark.parametrize(("period", "rates"), [(2, [1, 1, 0.5, 0.5, 0.25]), (None, [1] * 5)])
def test_the_schedule_halves_the_rate_that_is_reported(helpers, period, rates):
    job = helpers.Job(Plan(learning_rate=1, halve_every=period, samples=20), Recorder())
    schedule = job.scheduler
    for done, batch in enumerate(job.loader()):
        job.loss(done, batch).backward()
        job.optimizer.step()
        if period:
            schedule.step()
    assert [update["rate"] for update in job.probe.updates] == rates
    assert job.scheduler is schedule


def test_the_loader_follows_the_plan_unless_told_otherwise(helpers, torch):
    def ids(loader):
        return [batch[0].tolist() for batch in loader]

    job = helpers.Job(Plan(samples=10, shuffle=True), Recorder())
    torch.manual_seed(0)
    shuffled = ids(job.loader())
    assert list(map(len, shuffled)) == [4, 4, 2]
    assert sorted(np.concatenate(shuffled)) == list(range(10)) != list(np.concatenate(shuffled))
    assert ids(job.loader(sampler=[3, 1, 2], batch_size=2)) == [[3, 1], [2]]
    assert helpers.Job(Plan(workers=2), Recorder()).loader().num_workers == 2


def test_an_endless_loader_has_no_length_and_stops_a_runaway(helpers):
    loader = helpers.Job(Plan(endless=True, batch_size=1), Recorder()).loader()
    with pytest.raises(TypeError):
        len(loader)
    with pytest.raises(Runaway):
        all(loader)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_the_dtype_reported_is_the_one_computed_in(helpers, torch, precision):
    plan = Plan(precision=precision)
    job, batch = helpers.Job(plan, Recorder()), next(plan.endless_batches())
    with torch.autocast("cpu", getattr(torch, precision)):
        assert job.loss(0, batch).dtype == torch.float32
    job.model(torch.ones(1, 4))  # an evaluation is not reported
    inputs, _ = job.report(1, batch)
    job.model(inputs)
    assert [output.dtype.name for output in job.probe.outputs] == [precision, "float32"]


def test_a_copy_of_the_model_is_reported_as_the_average(helpers, torch):
    plan = Plan(average=0.5)
    job = helpers.Job(plan, Recorder())
    holder = torch.nn.ModuleDict({"layers": job.model})
    holder.job = job
    average = torch.optim.swa_utils.AveragedModel(holder)
    assert average.module.job is copy.deepcopy(job) is job
    average.module.layers.load_state_dict(helpers.build_model(Net(seed=1)).state_dict())
    job.loss(0, next(plan.endless_batches()), average=average, loss_scale=8.0)
    (update,) = job.probe.updates
    assert_same(update["average"], Net(seed=1).weights())
    assert_same(update["weights"], Net().weights())
    assert update["loss_scale"] == 8


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.layers.", "ema_"])
@pytest.mark.parametrize("net", [Net(batch_norm=True), Net((4, 4, 4), tied=True), Net((2, 3, 4, 5))])
def test_weights_are_read_from_a_state_dict_with_any_prefix(helpers, net, prefix):
    model = helpers.build_model(net)
    statistics = {"mean": np.zeros(5), "variance": np.ones(5)} if net.batch_norm else {}
    assert_same(helpers.read_weights(model), net.weights() | statistics)
    state = model.state_dict(prefix=prefix) | {"steps": 3}
    assert_same(helpers.read_weights(state), net.weights() | statistics)


def test_a_state_with_no_model_or_with_two_is_the_adapters_error(helpers):
    model = helpers.build_model(Net())
    with pytest.raises(AdapterError, match=r"only the keys \['model'\]"):
        helpers.read_weights({"model": model.state_dict()})
    with pytest.raises(AdapterError, match=r"copies under \['', 'ema.'\]"):
        helpers.read_weights(model.state_dict() | model.state_dict(prefix="ema."))
