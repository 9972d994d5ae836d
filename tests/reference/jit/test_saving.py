"""A saved layer runs without its class, at any free size, in both modes; a bad file is refused by name."""

import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trainref
import trainref.nn.functional as F
from reference.core.test_transformer import Transformer
from reference.jit.test_to_static import Model, bits
from trainref import jit, nn
from trainref.ops import OPERATORS
from trainref.optimizer import SGD
from trainref.serialization import DamagedFileError, NewerFormatError
from trainref.static import InputSpec

FIXTURES = Path(__file__).parent / "fixtures"


class Lambda(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def through_file(layer, folder, *specs):
    jit.save(layer, folder / "model", list(specs))
    return jit.load(folder / "model")


def test_a_transformer_trains_on_after_loading_at_any_batch_and_length(tmp_path):
    def outcome(model):
        trainref.seed(1)
        optimizer, outputs = SGD(0.1, parameters=model.parameters()), []
        for mode, shape in [("train", [4, 6]), ("eval", [1, 1]), ("train", [2, 3]), ("eval", [7, 5])]:
            outputs.append(getattr(model, mode)()(trainref.randint(6, shape=shape)))
            optimizer.minimize(outputs[-1].square().mean())
            optimizer.clear_grad()
        return list(model.state_dict()), bits(*outputs, *model.state_dict().values())

    model, state = Transformer(), trainref.get_rng_state()
    loaded = through_file(model, tmp_path, InputSpec([None, None], "int64"))
    assert (model.training, loaded.training, trainref.get_rng_state()) == (True, False, state)
    jit.save(loaded, tmp_path / "again")
    again = jit.load(tmp_path / "again")
    assert outcome(pickle.loads(pickle.dumps(loaded))) == outcome(loaded) == outcome(again) == outcome(model)


def test_it_runs_in_a_new_process(tmp_path):
    model, x = Model(), trainref.randn([4, 3])
    model(x)
    before = bits(*model.state_dict().values())
    jit.save(model, tmp_path / "new folder" / "model", [x])
    assert bits(*model.state_dict().values()) == before
    code = "import trainref as t; layer = t.jit.load('new folder/model.trainref')\n"
    code += f"print(layer(x=t.to_tensor({x.tolist()})).tolist())"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    np.testing.assert_allclose(json.loads(done.stdout), model.eval()(x), rtol=1e-5, err_msg=done.stderr)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() / x.shape[0] + x.size,
        lambda x: x[:, [True, False, True, False]],
        lambda x: x.reshape([x.shape[0] * 2, x.shape[1] // 2]).T.flatten(),
        lambda x: trainref.concat([x, trainref.full([x.shape[0] + 1, 4], 3.0)])[1:, : x.shape[0]],
        lambda x: x[trainref.arange(x.shape[0]), x.argmax(1)] + x[x.shape[0] - 1, 0],
        lambda x: x.unsqueeze(1).expand([-1, x.shape[0], -1]).split(2, -1),
        lambda x: {"loss": F.cross_entropy(x * 2, x.argmax(1)), "scale": (x * 2).shape[-1] ** -0.5},
        lambda x: F.one_hot(x.argmin(1), 4) + trainref.ones_like(x).astype("float16"),
    ],
)
def test_code_that_computes_with_a_free_size(tmp_path, function):
    loaded = through_file(Lambda(function), tmp_path, InputSpec([None, 4]))
    for rows in (1, 2, 5):
        x = trainref.randn([rows, 4])
        assert repr(loaded(x)) == repr(function(x))


@pytest.mark.parametrize("function", [lambda x: x / len(x), lambda x: sum(x), lambda x: x.reshape([2, 4])])
def test_code_that_fixes_a_free_size_is_refused(tmp_path, function):
    with pytest.raises(
        jit.CaptureError, match=r"fixes a dynamic size of input_spec: with the shapes \[\[3, 4\]\]"
    ):
        jit.save(Lambda(function), tmp_path / "model", [InputSpec([None, 4])])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("function", [lambda x: x.split(2, 1)[0], lambda x: x[:, 5], lambda x: x @ x])
def test_code_that_takes_only_some_sizes(tmp_path, function):
    x = trainref.randn([8, 8])
    assert bits(through_file(Lambda(function), tmp_path, InputSpec([None, None]))(x)) == bits(function(x))


def test_a_branch_on_a_size_is_checked_at_every_size(tmp_path):
    loaded = through_file(Lambda(lambda x: x * 2 if (x + 1).shape[0] < 9 else x), tmp_path, InputSpec([None]))
    assert loaded(trainref.ones([8])).sum().item() == 16
    with pytest.raises(ValueError, match=r"test_saving.py, line \d+, compares sizes"):
        loaded(trainref.ones([9]))


def test_unused_branches_go_and_unused_inputs_are_refused(tmp_path):
    class Branching(nn.Layer):
        def __init__(self):
            super().__init__()
            self.used, self.twin, self.spare = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
            self.twin.weight = self.used.weight
            self.twin.bias.stop_gradient = True

        def forward(self, x, ignored=None):
            self.spare(x.exp() if ignored is None else ignored)
            return self.twin(self.used(x))

    spec = InputSpec([None, 2])
    loaded = through_file(Branching(), tmp_path, spec)
    assert list(loaded.state_dict()) == ["used.weight", "used.bias", "twin.weight", "twin.bias"]
    assert loaded.twin.weight is loaded.used.weight and loaded.twin.bias.stop_gradient
    assert "exp(" not in str(loaded.program())
    with pytest.raises(ValueError, match=r"no output depends on the inputs \['ignored'\]"):
        jit.save(Branching(), tmp_path / "model", [spec, spec])


def test_bad_calls(tmp_path):
    loaded = through_file(nn.Linear(2, 1), tmp_path, InputSpec([None, 2], name="rows"))
    x = trainref.ones([1, 2])
    for call, error, words in [
        (
            lambda: loaded(trainref.ones([1, 3])),
            ValueError,
            r"rows has the shape \[1, 3\]; expected \[None, 2\]",
        ),
        (lambda: loaded(x.astype("float64")), TypeError, "rows has dtype float64; expected float32"),
        (lambda: loaded(x, x), TypeError, r"takes the tensors \['rows'\]"),
        (lambda: jit.save(nn.Linear(2, 1), tmp_path / "other"), ValueError, "input_spec is missing"),
        (lambda: jit.save(len, tmp_path / "other", [x]), TypeError, "must be a Layer"),
        (lambda: jit.save(loaded, f"{tmp_path}/", [x]), ValueError, "is a folder"),
        (lambda: jit.load(tmp_path / "other"), FileNotFoundError, "other.trainref"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_the_sample_of_version_1_still_runs():
    expected = trainref.load(FIXTURES / "version1.expected.safetensors")
    loaded = jit.load(FIXTURES / "version1")
    np.testing.assert_allclose(loaded(expected["ids"]), expected["eval"], atol=1e-5)
    trainref.seed(0)
    np.testing.assert_allclose(loaded.train()(expected["ids"]), expected["train"], atol=1e-5)


def test_every_operator_that_a_file_may_name_keeps_its_arguments():
    present = {
        f"{name}({', '.join(map(str, parameters_of(each.forward)))})" for name, each in OPERATORS.items()
    }
    assert set((FIXTURES / "operators.txt").read_text().splitlines()) <= present


def parameters_of(function):
    return [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]


def leaves(tree, path=()):
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    return [path, *(found for key, item in items for found in leaves(item, (*path, key)))]


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.integers(0, 10**6), st.sampled_from([None, -1, "os.system", [], {}, {"value": "x"}, [[]], 2**70]))
def test_a_malformed_program_loads_or_is_refused_by_name(tmp_path, position, junk):
    path = tmp_path / "model.trainref"
    jit.save(Model(), path, [InputSpec([None, 3])])
    content = holder = trainref.load(path)
    *above, key = (places := leaves(content)[1:])[position % len(places)]
    for each in above:
        holder = holder[each]
    holder[key] = junk
    trainref.save(content, path)
    try:
        assert isinstance(jit.load(path), jit.TranslatedLayer)
    except (DamagedFileError, NewerFormatError) as error:
        assert str(path) in str(error)


def test_newer_and_foreign_files(tmp_path):
    path = tmp_path / "model.trainref"
    trainref.save({"program_version": 2}, path)
    with pytest.raises(NewerFormatError, match="version 2"):
        jit.load(path)
    trainref.save({"weight": trainref.ones([1])}, path)
    with pytest.raises(DamagedFileError, match="holds no program"):
        jit.load(path)


def test_a_free_size_is_an_int_to_isinstance(tmp_path):
    class Scaled(nn.Layer):
        def forward(self, x):
            return x * x.shape[0] if self.is_integer(x.shape[0]) else x

    model = Scaled()
    model.is_integer = lambda size: isinstance(size, int)
    jit.save(model, tmp_path / "model", [InputSpec([None])])
    assert jit.load(tmp_path / "model")(trainref.ones([5])).tolist() == [5] * 5
    model.is_integer = lambda size: type(size) is int
    with pytest.raises(jit.CaptureError, match="use isinstance"):
        jit.save(model, tmp_path / "model", [InputSpec([None])])
