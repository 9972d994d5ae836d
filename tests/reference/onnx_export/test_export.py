"""Whole models in onnxruntime, what their files hold, and what is refused."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import trainref
from reference.core.test_transformer import Transformer
from reference.onnx_export.running import assert_agrees, check, exported, floats, run
from trainref import jit, nn
from trainref.onnx import ExportError, export, exporting
from trainref.static import InputSpec


def mlp():
    trainref.seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1D(16), nn.GELU(), nn.Dropout(0.5), nn.Linear(16, 3))
    model(trainref.randn([8, 5]))  # moves the running statistics
    return model


def shapes(values):
    return {each.name: each.shape for each in values}


@pytest.mark.parametrize("opset", exporting.OPSETS)
def test_an_mlp_at_any_batch_size(tmp_path, opset):
    model = mlp()
    session = exported(model, tmp_path, [InputSpec([None, 5], name="rows")], opset_version=opset)
    assert model.training
    assert onnx.load(tmp_path / "model.onnx").opset_import[0].version == opset
    assert shapes(session.get_inputs()) == {"rows": ["rows_size_0", 5]}
    assert shapes(session.get_outputs()) == {"output": ["rows_size_0", 3]}
    for rows in (1, 2, 33):
        assert_agrees(session, model.eval(), floats(rows, 5))


@pytest.mark.parametrize("kind", ["eager", "to_static", "loaded"])
def test_a_transformer_at_any_batch_size_and_length(tmp_path, kind):
    trainref.seed(0)
    layer = model = Transformer()
    specs = [InputSpec([None, None], "int64", "ids")]
    if kind == "to_static":
        layer, specs = jit.to_static(model, specs), None
    elif kind == "loaded":
        jit.save(model, tmp_path / "model", specs)
        layer = jit.load(tmp_path / "model")
    session = exported(layer, tmp_path, specs)
    for shape in [(1, 1), (1, 6), (4, 2), (7, 5)]:
        assert_agrees(session, model.eval(), np.random.default_rng(0).integers(6, size=shape))

    graph = onnx.load(tmp_path / "model.onnx").graph
    assert shapes(session.get_outputs()) == {"output": ["ids_size_0", "ids_size_1", 6]}
    assert "Equal" not in {node.op_type for node in graph.node}  # every check was settled
    weights = [each.name for each in graph.initializer if not each.name.startswith("literal")]
    assert sorted(weights) == sorted(model.state_dict())


def test_tied_weights_are_stored_once_and_unused_branches_go(tmp_path):
    class Branching(nn.Layer):
        def __init__(self):
            super().__init__()
            self.used, self.twin, self.spare = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
            self.twin.weight = self.used.weight

        def forward(self, x, ignored=None):
            self.spare(x.exp() + trainref.rand([2]) if ignored is None else ignored)
            return self.twin(self.used(x))

    model, spec = Branching(), InputSpec([None, 2])
    assert_agrees(exported(model, tmp_path, [spec]), model, floats(3, 2))
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [each.name for each in graph.initializer] == ["used.weight", "used.bias", "twin.bias"]
    assert [node.op_type for node in graph.node] == ["MatMul", "Add", "MatMul", "Add", "Identity"]
    with pytest.raises(ValueError, match=r"no output depends on the inputs \['ignored'\]"):
        export(model, tmp_path / "model", [spec, spec])


def test_names_of_inputs_and_outputs(tmp_path):
    session = exported(lambda add, x: {"sum": add + x, "x": x, "again": x}, tmp_path, [InputSpec([2])] * 2)
    assert list(shapes(session.get_inputs())) == ["add", "x"]
    assert list(shapes(session.get_outputs())) == ["sum", "x_0", "again"]
    session = exported(lambda x: (x, None, [x * 2]), tmp_path, [trainref.ones([2])])
    assert shapes(session.get_outputs()) == {"output_0": [2], "output_1": [2]}


@pytest.mark.parametrize(
    ("function", "fitting", "unfitting"),
    [
        (lambda x: x * 2 if x.shape[0] < 9 else x, 8, 9),
        (lambda x: x.squeeze(), 5, 1),
        (lambda x: x.sum() / len(x[:2]), 7, 1),
    ],
)
def test_a_branch_on_a_free_size_fails_where_it_would_be_wrong(tmp_path, function, fitting, unfitting):
    session = exported(function, tmp_path, [InputSpec([None, 3])])
    assert_agrees(session, function, floats(fitting, 3))
    with pytest.raises((Fail, RuntimeException), match=r"do not fit the model: test_export.py, line \d+"):
        run(session, floats(unfitting, 3))


def test_code_that_fixes_a_free_size_is_refused(tmp_path):
    with pytest.raises(jit.CaptureError, match="fixes a dynamic size of input_spec"):
        exported(lambda x: x / len(x), tmp_path, [InputSpec([None])])


def test_writes_that_others_would_see_are_refused(tmp_path):
    class Counting(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", trainref.zeros([1]))

        def forward(self, x):
            self.calls[...] = self.calls + 1
            return x * 2

    def to_input(x):
        x[0] = 1
        return x

    def through_view(x):
        y = x * 2
        y[0][1] = 1
        return y

    def under_view(x):
        y = x * 2
        view = y.T
        y[0] = 1
        return view

    for layer, words in [
        (Counting(), "writes to 'calls'"),
        (to_input, "writes to 'x'"),
        (through_view, "seen through another view"),
        (under_view, "seen through another view"),
    ]:
        with pytest.raises(ExportError, match=words):
            exported(layer, tmp_path, [InputSpec([2, 2])])


def test_a_write_is_seen_only_after_it(tmp_path):
    def function(x):
        y = x * 2
        before, twin = y + 1, x * 2
        y[0] = 1
        return before, y + 1, twin

    check(function, tmp_path, floats(2, 2))


def test_a_refusal_leaves_the_old_file(tmp_path, monkeypatch):
    path, specs = tmp_path / "new folder" / "model.onnx", [InputSpec([None, 5])]
    export(mlp(), path, specs)
    before = path.read_bytes()
    for limit in (100, len(before) - 1):  # below the weights, and below the whole
        monkeypatch.setattr(exporting, "_MAX_BYTES", limit)
        with pytest.raises(ExportError, match=r"takes [\d,]+ bytes, and an ONNX file holds"):
            export(mlp(), path, specs)
    monkeypatch.undo()
    assert path.read_bytes() == before
    export(mlp(), path, specs)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_bad_calls(tmp_path):
    model, path, specs = mlp(), tmp_path / "model", [InputSpec([None, 5])]
    for call, error, words in [
        (lambda: export(model, path), ValueError, "input_spec is missing"),
        (lambda: export(len, path, specs), TypeError, "must be a Layer"),
        (lambda: export(model, None, specs), TypeError, "path is of type NoneType"),
        (lambda: export(model, f"{tmp_path}/", specs), ValueError, "is a folder"),
        (lambda: export(model, path, specs, 9), ValueError, "opset_version is 9; expected 18 to 22"),
        (lambda: exported(abs, tmp_path, [InputSpec([1], "complex64")]), ExportError, "dtype complex64"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert not list(tmp_path.iterdir())


def test_without_the_library_it_imports_and_says_what_to_install(tmp_path):
    code = "import sys; sys.modules['onnx'] = None; import trainref.onnx; trainref.onnx.export(None, 'model')"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.endswith('run: pip install ".[onnx]"\n')


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_export_under_auto_cast_has_the_casts(tmp_path, dtype):
    model = mlp().eval()
    mixed = trainref.amp.auto_cast(dtype=dtype)(lambda x: model(x).astype("float32"))
    with trainref.amp.auto_cast(dtype=dtype):
        session = exported(lambda x: model(x).astype("float32"), tmp_path, [InputSpec([None, 5])])
    assert_agrees(session, mixed, floats(7, 5))
    assert not np.allclose(run(session, floats(7, 5))[0], model(floats(7, 5)), 1e-5, 1e-5)
