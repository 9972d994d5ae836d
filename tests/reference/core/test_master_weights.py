"""Half-precision parameters train as float32 ones do, and their master weights never undo a write."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from trainref import nn, to_tensor
from trainref.device import as_dtype
from trainref.optimizer import SGD, Adam, AdamW

HALVES = ["float16", "bfloat16"]
each_half = pytest.mark.parametrize("dtype", HALVES)
each_kind = pytest.mark.parametrize("kind", [SGD, Adam, AdamW])


def build(kind, dtype, seed=0, **options):
    trainref.seed(seed)
    model = nn.Linear(3, 2, bias_attr=nn.initializer.Constant(1)).astype(dtype)
    return model, kind(1e-4, parameters=model.parameters(), **options)


def train(model, optimizer, steps, scale=1):
    """The gradients are exact in every type, and do not depend on the weights."""
    for step in steps:
        for parameter in model.parameters():
            values = np.random.default_rng(step).integers(-4, 9, parameter.shape) * scale / 8
            parameter.grad = to_tensor(values, parameter.dtype, parameter.place)
        optimizer.step()
    return [parameter.numpy().astype("float64").tolist() for parameter in model.parameters()]


def masters(optimizer):
    return [master.tolist() for master in optimizer.state_dict()["master_weights"].values()]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    kind=st.sampled_from([SGD, Adam, AdamW]),
    dtype=st.sampled_from(HALVES),
    seed=st.integers(0, 99),
    decay=st.sampled_from([0, 0.1]),
    clip=st.sampled_from([None, nn.ClipGradByGlobalNorm(1e-6), nn.ClipGradByGlobalNorm(1)]),
)
def test_a_master_takes_float32s_steps_and_the_parameter_is_it_rounded(kind, dtype, seed, decay, clip):
    (half, of_half), (full, of_full) = (
        build(kind, dtype, seed, weight_decay=decay, grad_clip=clip) for _ in range(2)
    )
    expected = train(full.astype("float32"), of_full, range(9))
    found = train(half, of_half, range(9))
    assert masters(of_half) == expected
    assert found == train(full.astype(dtype), of_full, [])
    assert "master_weights" not in of_full.state_dict()


@each_kind
@each_half
@pytest.mark.parametrize(("multi_precision", "expected"), [(True, 1.5 - 200e-4), (False, 1.5)])
def test_updates_below_the_resolution_add_up(kind, dtype, multi_precision, expected):
    w = nn.Parameter(to_tensor([1.5], dtype))
    optimizer = kind(1e-4, parameters=[w], weight_decay=0, multi_precision=multi_precision)
    for _ in range(200):
        optimizer.minimize(w.sum())
        optimizer.clear_grad()
    assert (w.item(), w.dtype) == (pytest.approx(expected, abs=2**-8), as_dtype(dtype))
    assert ("master_weights" in optimizer.state_dict()) == multi_precision


@each_kind
@each_half
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_a_resumed_run_has_the_same_bits(kind, dtype, order, tmp_path):
    saved, resumed = build(kind, dtype), build(kind, dtype, seed=1)
    train(*saved, range(5))
    train(*resumed, range(2))
    for source, target in list(zip(saved, resumed, strict=True))[::order]:
        trainref.save(source.state_dict(), tmp_path / "state.pdz")
        target.set_state_dict(trainref.load(tmp_path / "state.pdz"))
    assert train(*resumed, range(5, 9)) == train(*saved, range(5, 9))
    assert masters(resumed[1]) == masters(saved[1])


WRITES = {
    "set_state_dict": lambda m: m.set_state_dict({k: v * 0 + 3 for k, v in m.state_dict().items()}),
    "set_value": lambda m: m.weight.set_value(m.weight * 2),
    "fill_": lambda m: m.weight.fill_(3),
    "a view": lambda m: m.weight.detach().T[0].zero_(),
    "one element": lambda m: m.bias.detach().__setitem__(0, 5),
    "the memory": lambda m: m.bias.value().get_tensor().set(m.bias.numpy() * m.bias.numpy().dtype.type(2)),
    "a cast to float32": lambda m: m.astype("float32"),
    "there and back": lambda m: m.astype("float32").weight.fill_(3) is None or m.astype("bfloat16"),
}


@each_kind
@pytest.mark.parametrize("write", WRITES)
def test_a_write_from_outside_is_not_undone(kind, write):
    model, optimizer = build(kind, "bfloat16")
    train(model, optimizer, range(5))
    WRITES[write](model)
    written = train(model, optimizer, [])
    optimizer.set_lr(0)
    assert train(model, optimizer, [5]) == written


@each_half
def test_elements_that_a_write_leaves_alone_keep_their_small_updates(dtype):
    pruned, plain = build(SGD, dtype), build(SGD, dtype)
    for step in range(50):
        train(*pruned, [step])
        pruned[0].bias.set_value(pruned[0].bias * to_tensor([0, 1], dtype))
    train(*plain, range(50))
    assert masters(pruned[1])[1][1] == masters(plain[1])[1][1] != 1


@each_kind
@pytest.mark.parametrize(
    ("first", "then"), [("float32", "bfloat16"), ("float16", "bfloat16"), ("float64", "float16")]
)
def test_a_model_may_be_cast_after_its_optimizer_has_stepped(kind, first, then):
    model, optimizer = build(kind, first, weight_decay=0)
    train(model, optimizer, range(3))
    model.astype(then)
    for _ in range(200):
        model.bias.grad = trainref.ones([2], then)
        optimizer.step()
    assert max(model.bias.tolist()) < 0.985
    assert {master.dtype.name for master in optimizer.state_dict()["master_weights"].values()} == {"float32"}


@each_half
def test_a_parameter_that_is_not_contiguous_is_trained(dtype):
    w = trainref.ones([2, 3], dtype).T
    w.stop_gradient = False
    SGD(0.25, [w]).minimize((w * to_tensor([1, 2], dtype)).sum())
    assert w.tolist() == [[0.75, 0.5]] * 3


def test_a_copy_of_the_optimizer_goes_on_alike():
    original = build(Adam, "bfloat16")
    train(*original, range(3))
    twin = copy.deepcopy(original)
    assert (train(*twin, range(3, 60)), masters(twin[1])) == (
        train(*original, range(3, 60)),
        masters(original[1]),
    )


@pytest.mark.parametrize(
    ("masters", "message"),
    [
        ({"bias": np.ones(2, "float16")}, "bias: master_weight: found shape .2. and dtype float16"),
        ({"bias": np.ones(3, "float32")}, r"found shape \[3\]"),
        ({"other": np.ones(2, "float32")}, "other: it has a master weight but no entry"),
        ([], "'master_weights' must be a dict"),
    ],
)
def test_a_master_that_does_not_fit_is_refused(masters, message):
    _, optimizer = build(SGD, "float16")
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.set_state_dict(optimizer.state_dict() | {"master_weights": masters})


def test_multi_precision_is_a_flag():
    with pytest.raises(TypeError, match="multi_precision must be True or False"):
        build(Adam, "float16", multi_precision="no")


@pytest.mark.parametrize(("dtype", "each"), [("bfloat16", 1), ("float16", 1024)])
def test_gradients_add_up_in_float32(dtype, each):
    w = nn.Parameter(trainref.zeros([1], dtype))
    (w * each).backward()
    assert w.grad.dtype == w.dtype
    for _ in range(599):
        (w * each).backward()
    assert w.grad.item() == 600 * each
    SGD(1 / 600, [w]).step()
    assert w.item() == -each


def test_a_weight_that_is_used_many_times_gets_its_whole_gradient():
    w = nn.Parameter(trainref.ones([1], "bfloat16"))
    trainref.concat([w * 1 for _ in range(512)]).sum().backward()
    assert (w.grad.item(), w.grad.dtype) == (512, w.dtype)


def test_running_statistics_do_not_overflow_on_the_way():
    norm = nn.BatchNorm1D(1).astype("float16")
    norm(to_tensor([[300], [-300]], "float16"))
    assert norm._variance.item() == pytest.approx(9000.9, rel=1e-3)
