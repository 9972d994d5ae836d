"""An optimizer's state finds its parameters in any process, and loads whole or not at all."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import trainref
from trainref import nn
from trainref.optimizer import SGD, Adam, AdamW, lr


class Net(nn.Layer):
    def __init__(self, order=("first", "second"), width=3):
        super().__init__()
        for name in order:
            self.add_sublayer(name, nn.Linear(width, width))

    def forward(self, x):
        return self.second(self.first(x).tanh())


def train(model, optimizer, steps=3):
    x = trainref.arange(6.0).reshape([2, 3]).sin()
    for _ in range(steps):
        optimizer.minimize(model(x).square().mean())
        optimizer.clear_grad()
    return {key: tensor.tolist() for key, tensor in model.state_dict().items()}


def trained(kind=Adam, rate=0.1):
    model = Net()
    optimizer = kind(rate, parameters=model.parameters())
    train(model, optimizer)
    return model, optimizer


def by_groups(model):
    return [{"params": layer.parameters()} for layer in model.sublayers()]


@pytest.mark.parametrize("kind", [SGD, Adam, AdamW])
@pytest.mark.parametrize("order", [("first", "second"), ("second", "first")])
@pytest.mark.parametrize(
    "listed",
    [
        Net.parameters,
        by_groups,
        lambda m: trainref.DataParallel(m).parameters(),
        lambda m: nn.Sequential(m).parameters(),
    ],
)
def test_a_new_model_takes_the_same_steps_however_it_is_built(kind, order, listed):
    model, optimizer = trained(kind)
    twin = Net(order)
    resumed = kind(0.1, parameters=listed(twin))
    with warnings.catch_warnings(action="error"):
        twin.set_state_dict(model.state_dict())
        resumed.set_state_dict(optimizer.state_dict())
    assert train(model, optimizer) == train(twin, resumed)


def test_separate_models_are_matched_in_order():
    def build():
        return Adam(parameters=nn.Linear(1, 1).parameters() + nn.Linear(1, 2).parameters())

    state = build().state_dict()
    assert list(state["parameters"]) == ["weight", "bias", "weight#2", "bias#2"]
    build().check_state_dict(state)


def test_renamed_layers_are_matched_in_order_with_a_warning():
    _, optimizer = trained()
    renamed = Adam(parameters=Net(("second", "other")).parameters())
    with pytest.warns(UserWarning, match=r"first\.weight -> other\.weight"):
        renamed.set_state_dict(optimizer.state_dict())
    found, saved = renamed.state_dict()["parameters"], optimizer.state_dict()["parameters"]
    assert found["other.bias"]["moment1"].tolist() == saved["first.bias"]["moment1"].tolist()
    assert found["second.bias"]["moment1"].tolist() == saved["second.bias"]["moment1"].tolist()


def test_a_state_from_before_the_first_step_starts_over():
    model, optimizer = trained()
    twin = copy.deepcopy(model)
    fresh = Adam(0.1, parameters=twin.parameters())
    optimizer.set_state_dict(fresh.state_dict())
    assert train(model, optimizer) == train(twin, fresh)


def test_a_rate_is_restored_only_if_it_was_set():
    model, optimizer = trained()
    resumed = Adam(0.5, parameters=model.parameters())
    resumed.set_state_dict(optimizer.state_dict())
    assert resumed.get_lr() == 0.5
    optimizer.set_lr(0.25)
    resumed.set_state_dict(optimizer.state_dict())
    assert resumed.get_lr() == 0.25


def test_a_state_of_format_1_loads():
    def entry(moment):
        moments = {"moment1": np.float32([moment]), "moment2": np.float32([3])}
        return {"shape": [1], **moments, "beta1_power": 0.5, "beta2_power": 0.75}

    model = nn.LayerNorm(1)
    optimizer = Adam(lr.StepDecay(8, 1), 0.5, 0.25, 0, model.parameters())
    optimizer.set_state_dict(
        {
            "format": 1,
            "optimizer": "Adam",
            "parameters": {"bias": entry(3), "weight": entry(1)},
            "LR_Scheduler": {"last_epoch": 3, "last_lr": 0.5},
        }
    )
    optimizer.minimize(model.weight + model.bias)
    assert [model.weight.item(), model.bias.item()] == pytest.approx([1 - 0.5 / 1.5**0.5, -1 / 1.5**0.5])


def last(state):
    return state["parameters"]["second.bias"]


@pytest.mark.parametrize("method", ["check_state_dict", "set_state_dict"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(format=2), "format 2"),
        (lambda state: state.update(optimizer="SGD"), "from SGD, but this optimizer is Adam"),
        (lambda state: state.pop("parameters"), "must be a dict"),
        (lambda state: state["parameters"].popitem(), r"3 parameters.* has 4; missing: \['second.bias'\]"),
        (lambda state: last(state).update(shape=[4]), r"second.bias: found shape \[4\]"),
        (lambda state: last(state).update(moment2=np.ones(4, "float32")), r"moment2: found shape \[4\]"),
        (lambda state: last(state).update(moment2=np.ones(3)), "dtype float64"),
        (lambda state: last(state).update(beta2_power=1.0), "beta2_power: found 1.0"),
        (lambda state: last(state).pop("moment1"), "found the entries"),
        (lambda state: state.pop("LR_Scheduler"), "no learning-rate schedule"),
        (lambda state: state["LR_Scheduler"].pop("last_lr"), "has the keys"),
        (lambda state: state["LR_Scheduler"]["LinearWarmup_LR"].update(last_epoch="3"), "last_epoch"),
        (dict.clear, "empty, but this Adam has taken steps"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(method, damage, message):
    (_, optimizer), (_, other) = (
        trained(rate=lr.LinearWarmup(lr.StepDecay(0.1, 2), 2, 0.01, 0.1, last_epoch)) for last_epoch in (0, 5)
    )
    before, state = pickle.dumps(optimizer.state_dict()), other.state_dict()
    damage(state)
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(optimizer, method)(state)
    assert pickle.dumps(optimizer.state_dict()) == before


def test_a_schedule_is_not_dropped_silently():
    _, scheduled = trained(rate=lr.StepDecay(0.1, 2))
    with pytest.raises(ValueError, match="has a fixed rate"):
        trained()[1].set_state_dict(scheduled.state_dict())


def test_paddles_empty_state_warns_for_adam_alone():
    with pytest.warns(UserWarning, match="no moments"):
        Adam(parameters=Net().parameters()).set_state_dict({})
    with warnings.catch_warnings(action="error"):
        trained(SGD)[1].set_state_dict({})
