"""Layers keep track of their members and compute what they say."""

import copy

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from trainref import nn, to_tensor


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1D(3), nn.Dropout(0.5))
        self.scale = self.create_parameter([1], default_initializer=nn.initializer.Constant(2))
        self.register_buffer("count", to_tensor(0))
        self.register_buffer("mask", trainref.ones([3]), persistable=False)

    def forward(self, x):
        return self.body(x) * self.scale * self.mask


def test_members_are_listed_by_dotted_name():
    net = Net()
    parameters = ["body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"]
    statistics = ["body.1._mean", "body.1._variance"]
    assert list(dict(net.named_parameters())) == ["scale", *parameters]
    assert list(dict(net.named_buffers())) == ["count", "mask", *statistics]
    assert list(dict(net.named_sublayers())) == ["body", "body.0", "body.1", "body.2"]
    assert list(net.state_dict()) == ["scale", "count", *parameters, *statistics]
    assert len(net.parameters(include_sublayers=False)) == 1


def test_a_link_back_to_the_parent_is_not_followed():
    net = Net()
    net.body.owner = net
    assert list(net.state_dict()) == list(Net().state_dict())
    assert len(trainref.optimizer.SGD(0.1, net.parameters()).state_dict()["parameters"]) == 5


def test_eval_stops_dropout_and_tracking():
    net, x = Net().eval(), trainref.randn([32, 2])
    assert net(x).tolist() == net(x).tolist()
    assert not net.body[1]._mean.any()
    net.train()
    assert net(x).tolist() != net(x).tolist()


def test_to_converts_floats_in_the_same_tensors():
    net = Net()
    weight = net.body[0].weight
    assert net.to(dtype="float64")(trainref.randn([4, 2], "float64")).dtype == "float64"
    assert net.body[0].weight is weight
    assert (weight.dtype, net.mask.dtype, net.count.dtype) == ("float64", "float64", "int64")


def test_a_deep_copy_is_independent_and_keeps_its_ties():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    twin = copy.deepcopy(net)
    twin[0].weight.fill_(7)
    assert twin[1].weight is twin[0].weight
    assert not (net[0].weight == 7).any()
    assert len({parameter.name for parameter in net.parameters() + twin.parameters()}) == 6


def test_parameters_made_from_one_array_are_independent():
    start = np.zeros(1)
    first, second = nn.Parameter(start), nn.Parameter(start)
    first.fill_(1)
    assert (start.item(), second.item()) == (0, 0)


def test_a_parameter_list_acts_as_a_list():
    layer = nn.Layer()
    shared, other, last = (layer.create_parameter([2]) for _ in range(3))
    layer.items = items = nn.ParameterList([shared] * 4)
    assert (len(items), len(layer.parameters())) == (4, 1)
    assert list(layer.state_dict()) == ["items.0", "items.1", "items.2", "items.3"]
    items[-1] = other
    items.append(last)
    assert list(map(id, items)) == list(map(id, [shared, shared, shared, other, last]))
    sum(items).backward()
    assert [parameter.grad.tolist() for parameter in layer.parameters()] == [[3, 3], [1, 1], [1, 1]]
    layer.clear_gradients()
    assert shared.grad is None


def test_a_slice_of_a_sequential_runs_the_same_layers():
    model = nn.Sequential(("first", nn.Linear(2, 3)), ("act", nn.ReLU()), nn.Linear(3, 1))
    x = trainref.randn([4, 2])
    assert model["first"] is model.first is model[0]
    assert model[1:](model[:1](x)).tolist() == model(x).tolist()
    assert list(nn.LayerList(model)[::2]) == [model[0], model[2]]


def test_linear_starts_xavier_uniform_with_no_bias():
    trainref.seed(0)
    layer = nn.Linear(100, 50)
    assert layer.weight.shape == [100, 50]
    assert 0.199 < layer.weight.abs().max() <= 0.2
    assert not layer.bias.any()


def test_batch_norm_tracks_the_biased_variance():
    norm, x = nn.BatchNorm1D(1, epsilon=0), to_tensor([[1.0], [5.0]])
    assert norm(x).tolist() == [[-1], [1]]
    np.testing.assert_allclose([norm._mean.item(), norm._variance.item()], [0.3, 1.3], rtol=1e-6)
    np.testing.assert_allclose(norm.eval()(x), (x.numpy() - 0.3) / 1.3**0.5, rtol=1e-6)


def test_the_padding_id_gives_zeros_and_no_gradient():
    table = nn.Embedding(3, 1, padding_idx=1)
    table.weight.fill_(2)
    out = table(to_tensor([1, 2, 2], "uint8"))
    out.backward()
    assert (out.tolist(), table.weight.grad.tolist()) == ([[0], [2], [2]], [[0], [0], [2]])


def test_cross_entropy_averages_over_the_labels_that_count():
    logits = to_tensor(np.log([[0.5, 0.5], [0.75, 0.25], [0.9, 0.1]]))
    assert F.cross_entropy(logits, to_tensor([0, 1, -100])).item() == pytest.approx(np.log(8) / 2)
    assert F.cross_entropy(logits, to_tensor([-100] * 3)).item() == 0
    labels = to_tensor([0, 1, 1])
    soft = F.cross_entropy(logits, F.one_hot(labels, 2), soft_label=True)
    assert soft.item() == pytest.approx(F.cross_entropy(logits, labels).item())


def test_a_masked_class_does_not_spoil_the_loss():
    for label, soft in [(to_tensor([1]), False), (to_tensor([[0.0, 1.0, 0.0]]), True)]:
        logits = to_tensor([[-np.inf, 0.0, 0.0]], stop_gradient=False)
        loss = F.cross_entropy(logits, label, soft_label=soft)
        loss.backward()
        assert loss.item() == pytest.approx(np.log(2))
        np.testing.assert_allclose(logits.grad, [[0, -0.5, 0.5]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.Linear(4, 1)(x), ValueError, r"\[2, 3\] does not fit .* \[4, 1\]"),
        (lambda x: nn.Linear(3, 1)(x.astype("float64")), TypeError, "float64 but the weight is float32"),
        (lambda x: nn.Linear(0, 1), ValueError, "in_features must be at least 1"),
        (lambda x: nn.Linear(1, 1, bias_attr="zeros"), TypeError, "expected an initializer"),
        (lambda x: nn.Embedding(3, 2)(to_tensor([3])), ValueError, "id 3 is out of range; expected 0 to 2"),
        (lambda x: nn.Embedding(3, 2)(to_tensor([-1])), ValueError, "id -1 is out of range"),
        (lambda x: nn.Embedding(3, 2)(x), TypeError, "must be integers"),
        (lambda x: F.cross_entropy(x, to_tensor([0, 3])), ValueError, "label 3 is out of range"),
        (lambda x: F.cross_entropy(x, to_tensor([0, -1])), ValueError, "label -1 is out of range"),
        (lambda x: F.cross_entropy(x, to_tensor([0])), ValueError, r"expected \[2\] or \[2, 1\]"),
        (lambda x: F.mse_loss(x[:, :1], x[:, 0]), ValueError, r"\[2\]; expected the input's, \[2, 1\]"),
        (lambda x: nn.MSELoss("average"), ValueError, "reduction is 'average'"),
        (lambda x: nn.Dropout(1.5), ValueError, r"p must be in \[0, 1\]"),
        (lambda x: nn.LayerNorm(2)(x), ValueError, r"end in \[2\]"),
        (lambda x: nn.BatchNorm1D(2)(x), ValueError, "expected 2 channels"),
        (lambda x: nn.BatchNorm1D(3)(x[:0]), ValueError, "empty batch"),
        (lambda x: nn.Sequential([nn.ReLU(), nn.ReLU()]), TypeError, "expected a layer"),
        (lambda x: nn.ParameterList([x]), TypeError, "must be a Parameter"),
        (lambda x: nn.LayerList()[0], IndexError, "out of range for 0 items"),
        (lambda x: setattr(nn.Linear(2, 3), "weight", x), TypeError, "set_value"),
        (lambda x: nn.Linear(2, 3).register_buffer("forward", x), ValueError, "already has"),
        (lambda x: nn.Linear(2, 3).to("tpu"), ValueError, "unknown device 'tpu'"),
        (lambda x: nn.Layer()(x), NotImplementedError, "no forward"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(trainref.ones([2, 3]))
        trainref.device.synchronize()  # a GPU reports a bad index late
