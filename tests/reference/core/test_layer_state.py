"""A layer's state is live on the way out, and copied whole or not at all on the way in."""

import warnings

import numpy as np
import pytest

import trainref
from trainref import nn


def build():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1D(2), nn.Linear(2, 2))


def arrays_of(layer):
    return {key: tensor.numpy() for key, tensor in layer.state_dict().items()}


@pytest.mark.parametrize("method", ["set_state_dict", "set_dict", "load_dict"])
@pytest.mark.parametrize("read", [arrays_of, nn.Layer.state_dict])
def test_a_load_copies_weights_and_statistics_into_the_live_tensors(method, read):
    source, target = build(), build()
    source(trainref.randn([4, 2]))
    expected, live, state = arrays_of(source), target.state_dict(), read(source)
    assert getattr(target, method)(state) == ([], [])
    for value in state.values():
        value[...] = 9
    np.testing.assert_equal({key: tensor.numpy() for key, tensor in live.items()}, expected)


@pytest.mark.parametrize("method", ["set_state_dict", "check_state_dict"])
def test_all_misfits_are_named_and_nothing_changes(method):
    model = build()
    before = arrays_of(model)
    state = arrays_of(build()) | {"1.bias": np.ones(2), "2.weight": np.ones(2, "float32"), "2.bias": None}
    with pytest.raises(
        ValueError, match=r"(?s)1.bias: .*float64.*2.weight: found shape \[2\].*2.bias: found None"
    ):
        getattr(model, method)(state)
    np.testing.assert_equal(arrays_of(model), before)


def test_missing_and_unexpected_keys_are_warned_of_and_returned():
    model, state = build(), arrays_of(build())
    state["extra"] = state.pop("0.bias")
    model.check_state_dict(state)
    with pytest.raises(ValueError, match=r"0\.bias: missing"):
        model.check_state_dict(state, strict=True)
    with pytest.warns(UserWarning, match=r"0\.bias"), pytest.warns(UserWarning, match="extra"):
        assert model.set_state_dict(state) == (["0.bias"], ["extra"])
    np.testing.assert_equal(model[2].weight.numpy(), state["2.weight"])


def test_a_warning_made_an_error_changes_nothing():
    model = build()
    before = arrays_of(model)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        model.set_state_dict(arrays_of(build()) | {"extra": 1})
    np.testing.assert_equal(arrays_of(model), before)


def test_a_layer_can_load_its_own_tensors_swapped():
    model = build()
    before, state = arrays_of(model), model.state_dict()
    state["0.weight"], state["2.weight"] = state["2.weight"], state["0.weight"].T
    model.set_state_dict(state)
    np.testing.assert_equal(model[0].weight.numpy(), before["2.weight"])
    np.testing.assert_equal(model[2].weight.numpy(), before["0.weight"].T)


def test_tied_weights_load_and_stay_tied():
    source, model = build(), build()
    for layer in (source, model):
        layer[2].weight = layer[0].weight
    with warnings.catch_warnings(action="error"):
        model.set_state_dict(arrays_of(source))
    trainref.optimizer.SGD(0.5, model.parameters()).minimize(model(trainref.randn([4, 2])).square().sum())
    assert model[2].weight is model[0].weight
    np.testing.assert_allclose(model[2].weight, source[0].weight - 0.5 * model[0].weight.grad)
    with pytest.warns(UserWarning, match=r"'0\.weight' and '2\.weight' are one tensor"):
        model.set_state_dict(arrays_of(build()))


def test_the_wrapper_has_the_inner_state_and_loads_it_back():
    trainref.distributed.init_parallel_env()
    model = build()
    wrapper = trainref.DataParallel(model)
    saved = arrays_of(model)
    np.testing.assert_equal(arrays_of(wrapper), saved)
    for tensor in wrapper.state_dict().values():
        tensor.value().get_tensor().set(np.zeros_like(tensor.numpy()), trainref.CPUPlace())
    assert not model[0].weight.any()
    assert wrapper.set_dict(saved) == ([], [])
    np.testing.assert_equal(arrays_of(model), saved)
    x = trainref.randn([4, 2])
    assert wrapper.eval()(x).tolist() == model(x).tolist()


def test_a_nested_wrapper_adds_paddles_prefix():
    outer = nn.Sequential(trainref.DataParallel(nn.Linear(1, 1)))
    assert list(outer.state_dict()) == ["0._layers.weight", "0._layers.bias"]
