"""On a load each parameter gets its own moments and master weight, or the load is refused."""

import copy
import itertools
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from trainref import nn
from trainref.optimizer import SGD, Adam

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.filterwarnings("error")
either_first = pytest.mark.parametrize("optimizer_first", [False, True])

# The ways in which one optimizer gets the parameters of several models.
HOLDERS = {
    "none": lambda models: [each for model in models for each in model.parameters()],
    "groups": lambda models: [{"params": model.parameters()} for model in models],
    "a list": lambda models: nn.LayerList(models).parameters(),
    "new names": lambda models: nn.Sequential(
        *((f"part{i}", each) for i, each in enumerate(models))
    ).parameters(),
    "interleaved": lambda models: [*(each.bias for each in models), *(each.weight for each in models[::-1])],
}


class Job:
    def __init__(self, built=(0, 1), listed=(0, 1), holder="none", dtype="float32", kind=Adam, seed=0):
        trainref.seed(seed)
        self.models = dict(sorted({number: nn.Linear(3, 3).astype(dtype) for number in built}.items()))
        self.optimizer = kind(0.01, parameters=HOLDERS[holder]([self.models[number] for number in listed]))

    def train(self, steps=3):
        for _ in range(steps):
            for number, model in self.models.items():
                x = trainref.arange(6.0).reshape([2, 3]).sin().astype(model.weight.dtype)
                ((model(x) - number).square().mean() * 4**number).backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
        return self

    def weights(self):
        return [each.tolist() for model in self.models.values() for each in model.parameters()]

    def load_weights(self, other):
        for number, model in self.models.items():
            model.set_state_dict(other.models[number].state_dict())

    def load(self, other, optimizer_first=False):
        if not optimizer_first:
            self.load_weights(other)
        self.optimizer.set_state_dict(other.optimizer.state_dict())
        if optimizer_first:
            self.load_weights(other)
        return self


orders, holders = st.permutations(range(3)), st.sampled_from(list(HOLDERS))


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(
    st.tuples(orders, orders, holders),
    st.tuples(orders, orders, holders),
    st.sampled_from([("float32", Adam), ("float64", Adam), ("bfloat16", Adam), ("float16", SGD)]),
    st.booleans(),
)
def test_models_may_be_built_listed_and_held_in_any_way(before, after, precision, optimizer_first):
    saved = Job(*before, *precision).train()
    resumed = Job(*after, *precision, seed=1).load(saved, optimizer_first)
    assert resumed.train().weights() == saved.train().weights()


@either_first
def test_parameters_that_no_layer_holds_are_told_apart(optimizer_first):
    first, second = nn.Parameter([1.0]), nn.Parameter([2.0])
    optimizer = Adam(0.1, parameters=[first, second])
    optimizer.minimize(first * 3 - second)
    twins = [nn.Parameter([0.0] if optimizer_first else each) for each in (second, first)]
    resumed = Adam(0.1, parameters=twins)
    resumed.set_state_dict(optimizer.state_dict())
    twins[0].set_value(second), twins[1].set_value(first)
    moments = [entry["moment1"].item() for entry in resumed.state_dict()["parameters"].values()]
    assert moments == pytest.approx([-0.1, 0.3])


def test_a_state_that_is_saved_again_before_the_weights_come_still_finds_its_owners():
    saved, between = Job().train(), Job(listed=(1, 0), seed=1)
    between.optimizer.set_state_dict(saved.optimizer.state_dict())
    resumed = copy.deepcopy(Job(listed=(1, 0), seed=2))
    resumed.optimizer.set_state_dict(copy.deepcopy(between.optimizer).state_dict())
    resumed.load_weights(saved)
    assert resumed.train().weights() == saved.train().weights()


def moments(job):
    entries = job.optimizer.state_dict()["parameters"]
    by_parameter = {parameter: entries[name] for name, parameter in job.optimizer._parameters.items()}
    return [
        by_parameter[each]["moment2"].tolist() for model in job.models.values() for each in model.parameters()
    ]


def test_models_that_were_cast_since_are_known():
    saved, resumed = Job().train(), Job(listed=(1, 0), seed=1)
    resumed.load_weights(saved)
    for model in resumed.models.values():
        model.astype("bfloat16")
    resumed.optimizer.set_state_dict(saved.optimizer.state_dict())
    assert moments(resumed) == moments(saved)


def test_a_parameter_that_was_reset_goes_with_its_model():
    saved, resumed = Job().train(), Job(listed=(1, 0), seed=1)
    resumed.load_weights(saved)
    for model in resumed.models.values():
        model.bias.zero_()
    resumed.optimizer.set_state_dict(saved.optimizer.state_dict())
    assert moments(resumed) == moments(saved)
    resumed.train()


def test_weights_of_another_step_confirm_the_same_order_and_no_other():
    saved = Job().train()
    state = copy.deepcopy(saved.optimizer.state_dict())
    saved.train(2)
    same, other = Job(seed=1), Job(listed=(1, 0), seed=1)
    for job in (same, other):
        job.load_weights(saved)
        job.optimizer.set_state_dict(state)
    assert same.train().weights() != saved.weights()
    with pytest.raises(ValueError, match="cannot tell which saved entry"):
        other.train()


def test_no_step_is_taken_on_a_guess_until_the_weights_come():
    saved, resumed = Job().train(), Job(listed=(1, 0), seed=1)
    resumed.optimizer.set_state_dict(saved.optimizer.state_dict())
    before = resumed.weights()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"\['weight', 'bias', 'weight#2', 'bias#2'\].*Load the weights"):
            resumed.train()
    assert resumed.weights() == before
    resumed.optimizer.clear_grad()
    resumed.load_weights(saved)
    assert resumed.train().weights() == saved.train().weights()


def test_equal_weights_keep_their_order_only_if_they_were_built_in_it():
    saved = Job()
    saved.models[1].set_state_dict(saved.models[0].state_dict())
    saved.optimizer.set_lr(0)  # as at the start of a warm-up
    saved.train()
    assert moments(Job(seed=1).load(saved).train(0)) == moments(saved)
    with pytest.raises(ValueError, match="cannot tell which saved entry"):
        Job(listed=(1, 0)).load(saved)


def test_without_samples_renamed_parameters_of_one_shape_are_refused():
    state = Job(holder="a list").train().optimizer.state_dict()
    del state["weight_samples"]
    with pytest.raises(ValueError, match=r"other names, \['0.weight'.*Rename"):
        Job(holder="new names").optimizer.set_state_dict(state)


@pytest.mark.parametrize(
    "samples",
    [3, {}, *({"values": np.ones(3), "parameters": text} for text in ("{", "[]", '{"weight": [0, 1]}'))],
)
def test_damaged_samples_are_refused(samples):
    optimizer = Job().train().optimizer
    with pytest.raises(ValueError, match="'weight_samples' are not as trainref writes them"):
        optimizer.set_state_dict(optimizer.state_dict() | {"weight_samples": samples})


@pytest.mark.parametrize("file", ["optimizers_without_masters.pdz", "optimizers_with_masters.pdz"])
@pytest.mark.parametrize(
    ("kind", "dtype"), list(itertools.product([Adam, SGD], ["float32", "float16", "bfloat16"]))
)
def test_stored_files_take_the_step_that_their_writer_took(file, kind, dtype):
    """Release 0.1.0 wrote the first file, which has no master weights and no samples."""
    state = trainref.load(FIXTURES / file)[f"{kind.__name__} {dtype}"]
    a, b = (nn.Linear(2, 2).astype(dtype) for _ in range(2))
    parameters, x = [*a.parameters(), *b.parameters()], trainref.ones([1, 2], dtype)
    optimizer = kind(0.01, parameters=parameters)
    a.set_state_dict(state["a"]), b.set_state_dict(state["b"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.set_state_dict(state["optimizer"])
    assert ["in the order that they had" in str(each.message) for each in caught] == (
        [True] if "without" in file and kind is Adam else []
    )
    optimizer.minimize(a(x).square().sum() - b(x).sum() * 3)
    assert [each.tolist() for each in parameters] == [each.tolist() for each in state["next"]]


# Paddle 3.3.1 saved these, of the layers `a` and `b`, after 3 steps. It has no half-precision Adam on a CPU,
# so the bfloat16 optimizer, with multi_precision=True, was given the float32 one's values.
def paddles(name, **options):
    return [
        trainref.load(FIXTURES / "paddle" / f"{name}.{suffix}", **options) for suffix in ("pdparams", "pdopt")
    ]


def twins(built, listed, dtype="float32", kind=Adam):
    model = nn.Sequential(*((name, nn.Linear(2, 2)) for name in built)).astype(dtype)
    return model, kind(parameters=[each for name in listed for each in getattr(model, name).parameters()])


def assert_has_paddles_moments(optimizer):
    entries, expected = optimizer.state_dict()["parameters"], paddles("twins")[1]
    for own, saved in {"a.weight": "0.w", "a.bias": "0.b", "b.weight": "1.w", "b.bias": "1.b"}.items():
        assert entries[own]["moment1"].tolist() == expected[f"linear_{saved}_0_moment1_0"].tolist()


@pytest.mark.parametrize(("file", "dtype"), [("twins", "float32"), ("twins_bfloat16", "bfloat16")])
@pytest.mark.parametrize(
    ("built", "listed", "optimizer_first"),
    [("ab", "ab", False), ("ab", "ba", False), ("ba", "ab", False), ("ba", "ba", False), ("ba", "ba", True)],
)
def test_paddles_names_of_the_weights_say_whose_moments_they_are(file, dtype, built, listed, optimizer_first):
    model, optimizer = twins(built, listed, dtype)
    for target, state in list(zip((model, optimizer), paddles(file), strict=True))[
        :: -1 if optimizer_first else 1
    ]:
        target.set_state_dict(state)
    optimizer.step()
    assert_has_paddles_moments(optimizer)
    if dtype == "bfloat16":
        masters = optimizer.state_dict()["master_weights"]
        assert {name: each.tolist() for name, each in masters.items()} == {
            name: each.tolist() for name, each in paddles("twins")[0].items()
        }


def test_without_those_names_paddles_order_is_checked_against_its_counters():
    _, state = paddles("twins", return_numpy=True)
    with pytest.raises(ValueError, match="built or listed in another order"):
        twins("ab", "ba")[1].set_state_dict(state)
    _, optimizer = twins("ab", "ab")
    optimizer.set_state_dict(state)
    with pytest.warns(UserWarning, match="by their order alone"):
        optimizer.step()
    assert_has_paddles_moments(optimizer)


def test_paddles_sgd_has_master_weights_alone():
    weights, state = paddles("twins_bfloat16")
    model, optimizer = twins("ba", "ba", "bfloat16", SGD)
    model.set_state_dict(weights)
    optimizer.set_state_dict({"master_weights": state["master_weights"]})
    assert (
        optimizer.state_dict()["master_weights"]["a.bias"].tolist() == paddles("twins")[0]["a.bias"].tolist()
    )
    with pytest.raises(
        ValueError, match="master weights for 4 parameters, but the optimizer trains 0 in half"
    ):
        twins("ab", "ab", kind=SGD)[1].set_state_dict({"master_weights": state["master_weights"]})
