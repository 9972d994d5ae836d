"""A model's state dict: reading it, loading it, and carrying it through a file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from trainconform.backend import Array, Arrays, Net, StatePart, Unsupported
from trainconform.clause import Level, clause
from trainconform.clauses.state.models import ModelHandle, copy_of, loadable_model, tensors_of, values_of
from trainconform.harness.expect import (
    brief,
    expect,
    expect_equal,
    expect_same_bits,
    require,
    same_bits,
    same_values,
)
from trainconform.harness.verdict import as_control, note, scenario, under_test
from trainconform.scenarios.both_modes import Mode, in_both_modes


def _zeros(values: Arrays) -> Arrays:
    return {name: np.zeros_like(value) for name, value in values.items()}


def _zero_in_place(state: StatePart, tensors: Mapping[str, Any]) -> None:
    zeros = _zeros(values_of(state, tensors))
    for key, tensor in tensors.items():
        state.overwrite(tensor, zeros[key])
    require(same_bits(values_of(state, tensors), zeros), "overwrite() did not change the tensor")


@clause(
    "state.round-trip",
    Level.CORE,
    source="Paddle, TestDataParallelStateDict",
    cost="A loaded model differs from the one that was saved.",
    cure="Look for a tensor that is missing from the state dict, or is cast on the way.",
)
@in_both_modes
def round_trip(state: StatePart, mode: Mode) -> None:
    """Loading a model's state dict restores its weights bit for bit.

    Zeros are loaded first, and the weights are read from the layers, not from the state dict. A captured
    model is called before and after each load, and must use the loaded weights. Each of the framework's
    whole-model formats is also saved and loaded into a new model.
    """
    model = ModelHandle(state, Net(), mode)
    before, saved = model.read(), values_of(state, model.state())
    outputs = model.graph_outputs()
    with scenario("two dense layers"), under_test("loading zeros" if mode.graph else ""):
        model.load(tensors_of(state, _zeros(saved)))
    with scenario("two dense layers"):
        expect_same_bits(model.read(), _zeros(before), "weights after loading zeros")
        model.expect_outputs(_zeros(outputs), "outputs after loading zeros")
        with under_test("loading the state"):
            model.load(tensors_of(state, saved))
        expect_same_bits(model.read(), before, "weights after loading the state")
        model.expect_outputs(outputs, "outputs after loading the state")
    for model_format in state.model_formats:
        with scenario(f"two dense layers; the whole model is saved as {model_format}"):
            model.saved_and_loaded(model_format)


def _working_model_formats(plain: ModelHandle) -> Iterator[str]:
    for model_format in plain.part.model_formats:
        with as_control(f"even a simple model is not restored from {model_format}", see="state.round-trip"):
            plain.saved_and_loaded(model_format)
        yield model_format


@clause(
    "state.file-round-trip",
    Level.CORE,
    source="Paddle, paddle.save and paddle.load",
    cost="Some tensors load with the wrong values, shape or dtype.",
    cure="Write a view's values, not its storage, and do not convert through a common dtype.",
)
def file_round_trip(state: StatePart) -> None:
    """Tensors keep their dtype, shape and bits through a save and a load.

    For each file format that the adapter lists: every supported dtype (including bfloat16) with its extreme
    values; NaN, infinities and -0; and 0-d, empty, transposed and sliced tensors.
    """
    require(state.suffixes, "StatePart.suffixes is empty")
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    values = {dtype: _extremes(dtype) for dtype in state.dtypes} | {
        "0-d": np.array(2.5, np.float32),
        "empty": np.zeros((0, 3), np.float32),
        "plain": matrix,
    }
    tensors = tensors_of(state, values)
    require(same_bits(values_of(state, tensors), values), "array(tensor(x)) must give x for each of `dtypes`")
    tensors |= {"transposed": state.transpose(state.tensor(matrix)), "sliced": state.tensor(matrix)[1:, ::2]}
    expected = values_of(state, tensors)
    note(f"dtypes: {', '.join(state.dtypes)}")
    for suffix in state.suffixes:
        _loaded_values(state, {"plain": tensors["plain"]}, suffix)
        for kind, tensor in tensors.items():
            with scenario(f"a {kind} tensor in a {suffix} file"), under_test("saving and loading"):
                found = _loaded_values(state, {kind: tensor}, suffix)
                expect_same_bits(found, {kind: expected[kind]}, "what was loaded")


def _through_file(state: StatePart, tensors: dict[str, Any], name: str) -> Any:
    path = str(Path(name).absolute())
    state.save(tensors, path)
    return state.load(path)


def _loaded_values(state: StatePart, tensors: dict[str, Any], suffix: str) -> Arrays:
    loaded = _through_file(state, tensors, f"{len(list(Path().iterdir()))}{suffix}")
    require(isinstance(loaded, Mapping), f"load() must return the saved mapping; found {brief(loaded)}")
    return values_of(state, loaded)


def _extremes(name: str) -> Array:
    dtype = np.dtype(name)
    if dtype.kind == "b":
        return np.array([True, False, True])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max], dtype)
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    values = np.array([limits.min, limits.tiny, 1 / 3, -0.0, np.nan, np.inf, -np.inf, limits.max], dtype)
    if dtype.kind == "c":
        values.imag = 0.1
    return values


@clause(
    "state.load-copies",
    Level.CORE,
    source="Paddle, Layer.set_state_dict",
    cost="Two models, or a model and its saved best state, silently share their weights.",
    cure="Copy into the parameter instead of rebinding it to the given tensor.",
)
@in_both_modes
def load_copies(state: StatePart, mode: Mode) -> None:
    """Modifying a state dict after loading it does not change the model."""
    model = loadable_model(state, mode)
    source = copy_of(state, model.state())
    other = model.with_other_weights()
    other.load(source)
    _zero_in_place(state, source)
    with scenario("a state dict is loaded, and then zeroed in place"):
        other.expect_same_as(model, "the model's weights")


@clause(
    "state.buffers",
    Level.CORE,
    source="Paddle, Layer.register_buffer",
    cost="A loaded model evaluates badly, though its weights are right.",
    cure="Include buffers in the state dict, not only trainable parameters.",
)
@in_both_modes
def buffers(state: StatePart, mode: Mode) -> None:
    """Running statistics are restored with the weights.

    A model with batch normalization trains for 3 steps, and its state is loaded into a new model, directly
    and through each whole-model format. In graph mode it is captured after those steps; the new model then
    trains as a graph and is loaded into a third.
    """
    plain = loadable_model(state, mode)
    model = ModelHandle(state, Net(batch_norm=True))
    for name in _unchanged_by_training(model):
        require(False, f"step() must move the running {name} that read() reports")
    model.enter(mode)
    with scenario("batch normalization, after 3 steps"):
        other = _loaded_from(model)
    if mode.graph:
        with scenario("batch normalization, after 3 steps, a load and 3 steps of the graph"):
            with under_test("training after the load"):
                unchanged = _unchanged_by_training(other)
            expect_equal(unchanged, [], "statistics that the steps left as they were")
            _loaded_from(other)
    for model_format in _working_model_formats(plain):
        with scenario(f"batch normalization, after 3 steps; the whole model is saved as {model_format}"):
            model.saved_and_loaded(model_format)


def _unchanged_by_training(model: ModelHandle) -> list[str]:
    before = model.read()
    model.train(model.optimizer(), range(3))
    return [name for name in ("mean", "variance") if same_values(model.read()[name], before[name])]


def _loaded_from(model: ModelHandle) -> ModelHandle:
    other = model.with_other_weights()
    with under_test("loading the state"):
        other.load(model.state())
    other.expect_same_as(model, "weights and statistics")
    return other


@clause(
    "state.tied-weights",
    Level.CORE,
    source="https://github.com/huggingface/accelerate/issues/2807",
    cost="A tied weight fails to load, or becomes two weights that diverge.",
    cure="Save the weight under all its names, or restore the dropped ones, and load in place.",
)
@in_both_modes
def tied_weights(state: StatePart, mode: Mode) -> None:
    """Tied weights load, and are still tied after an update.

    The state is loaded into a new model directly, through each file format, and through each whole-model
    format that the adapter lists.
    """
    plain = loadable_model(state, mode)
    model = ModelHandle(state, Net(sizes=(4, 4, 4), tied=True))
    model.train(model.optimizer(), range(1))
    require(not same_values(model.read()["w0"], model.net.weights()["w0"]), "step() must change the weights")
    require(same_values(model.read()["w0"], model.read()["w1"]), "build() must tie w1 to w0")
    model.enter(mode)
    for suffix in ["", *_file_suffixes(state)]:
        other = model.with_other_weights()
        route = f"through a {suffix} file" if suffix else "direct"
        with scenario(f"two layers share a weight; the state goes {route}"):
            with under_test("loading the state"):
                saved = model.state()
                other.load(_through_file(state, saved, f"tied{suffix}") if suffix else saved)
            other.expect_same_as(model, "weights after the load")
            _expect_still_tied(other)
    for model_format in _working_model_formats(plain):
        with scenario(f"two layers share a weight; the whole model is saved as {model_format}"):
            _expect_still_tied(model.saved_and_loaded(model_format))


def _expect_still_tied(model: ModelHandle) -> None:
    with under_test("an update after the load"):
        model.train(model.optimizer(), range(1))
    after = model.read()
    expect_same_bits({"w1": after["w1"]}, {"w1": after["w0"]}, "the second use of the shared weight")


def _file_suffixes(state: StatePart) -> list[str]:
    try:
        for suffix in state.suffixes:
            _loaded_values(state, {"plain": state.tensor(np.ones(2, np.float32))}, suffix)
    except Unsupported as reason:
        note(f"not tried through a file: {reason}")
        return []
    return list(state.suffixes)


@clause(
    "state.live-view",
    Level.PADDLE,
    source="Paddle, TestDataParallelStateDict",
    cost="Code written for Paddle modifies a copy, and the model does not change.",
    cure="Put the parameters themselves in the state dict, and keep Paddle's two aliases.",
)
@in_both_modes
def live_view(state: StatePart, mode: Mode) -> None:
    """A state dict's tensors are the live parameters, and `set_dict` and `load_dict` take NumPy arrays."""
    model = loadable_model(state, mode)
    before, saved = model.read(), values_of(state, model.state())
    outputs = model.graph_outputs()
    for alias in ("set_dict", "load_dict"):
        with scenario(f"the state's tensors are zeroed in place; {alias} gets NumPy arrays"):
            _zero_in_place(state, model.state())
            expect_same_bits(model.read(), _zeros(before), "weights after zeroing the state")
            model.expect_outputs(_zeros(outputs), "outputs after zeroing the state")
            expect(hasattr(model.native, alias), f"the model's {alias}", "a method", "there is none")
            with under_test(alias):
                getattr(model.native, alias)(saved)
            expect_same_bits(model.read(), before, f"weights after {alias}")
            model.expect_outputs(outputs, f"outputs after {alias}")
