"""Files from Paddle and from the safetensors library load here, and ours load there."""

import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import trainref
from reference.serialization.states import BFLOAT16, FIXTURES, SAFETENSORS_DTYPES, exactly, random_bits
from trainref import Tensor
from trainref.serialization import DamagedFileError

# Written by Paddle 3.3.1, each with its values in NAME.expected.npz.
PADDLE_FILES = sorted(path.with_suffix("").with_suffix("") for path in FIXTURES.glob("paddle/*.expected.npz"))


def flattened(state, prefix=""):
    flat = {}
    for key, value in state.items():
        flat |= flattened(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
    return flat


def assert_holds_expected_values(path, expected_path):
    with np.load(expected_path) as archive:
        expected = {key: archive[key] for key in archive if ":" not in key}
    loaded = flattened(trainref.load(path))
    assert list(loaded) == list(expected)
    for key, value in expected.items():
        wanted = Tensor(value.view(BFLOAT16) if value.dtype == np.uint16 else value)
        assert exactly(loaded[key]) == exactly(wanted if value.ndim else value.item()), key
        assert not value.ndim or not loaded[key].zero_().any()


@pytest.mark.parametrize("path", PADDLE_FILES, ids=lambda path: path.name)
def test_paddles_files_load_bit_for_bit(path):
    assert_holds_expected_values(path, f"{path}.expected.npz")


def test_numpy_1_spells_its_module_differently(tmp_path):
    source = FIXTURES / "paddle/mlp_protocol2.pdparams"
    (tmp_path / "old.pdparams").write_bytes(source.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert b"numpy.core.multiarray" in (tmp_path / "old.pdparams").read_bytes()
    assert_holds_expected_values(tmp_path / "old.pdparams", f"{source}.expected.npz")


@pytest.mark.parametrize("name", ["mlp.pdparams", "snapshot_iter_10.pdz"])
def test_tensors_keep_paddles_names(name):
    state = trainref.load(FIXTURES / "paddle" / name)
    assert state.get("main_params", state)["fc1.weight"].name == "linear_0.w_0"


def load_pickled(tmp_path, value, protocol=4, **options):
    (tmp_path / "file.pdparams").write_bytes(pickle.dumps(value, protocol))
    return trainref.load(tmp_path / "file.pdparams", **options)


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_every_way_that_numpy_pickles_an_array(tmp_path, protocol):
    state = {
        "fortran": np.asfortranarray(random_bits((30, 40), "f4")),
        "empty": [np.zeros((0, 3)), np.zeros(0, bool)],
        "single": [np.array(True), np.array(True)],
        "plain": [np.float64(0.5), b"", b"x" * 300, 2**70, {0: None}],
    }
    assert exactly(load_pickled(tmp_path, state, protocol, return_numpy=True)) == exactly(state)
    assert exactly(load_pickled(tmp_path, np.array([1], ">i4"), protocol)) == exactly(
        Tensor(np.array([1], "i4"))
    )


def test_bare_arrays_are_tensors_only_in_a_file_without_pairs(tmp_path):
    array = np.ones(2, np.uint16)
    as_tensor = Tensor(array.view(BFLOAT16))
    assert exactly(load_pickled(tmp_path, [array])) == exactly([as_tensor])
    assert exactly(load_pickled(tmp_path, [("w", array), array.copy()])) == exactly([as_tensor, array])


def test_split_arrays_are_joined(tmp_path):
    whole = random_bits((3, 5), "f4")
    state = {
        "StructuredToParameterName@@": {"w": "linear_0.w_0"},
        "w@@.0": whole.reshape(-1)[:8],
        "w@@.1": whole.reshape(-1)[8:],
        "UnpackBigParamInfor@@": {"w": {"OriginShape": (3, 5), "slices": ["w@@.0", "w@@.1"]}},
    }
    assert exactly(load_pickled(tmp_path, state, 2)) == exactly({"w": Tensor(whole)})
    del state["w@@.1"]
    with pytest.raises(DamagedFileError, match="parts of a split array are missing"):
        load_pickled(tmp_path, state, 2)


@pytest.mark.paddle
@pytest.mark.slow
@pytest.mark.skipif(find_spec("paddle") is None, reason="needs real Paddle")
def test_real_paddle_both_ways(tmp_path):
    """Paddle loads each of our files and saves what it got, under each protocol; we load those."""
    dtypes = [*map(np.dtype, ["?", "i1", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]), BFLOAT16]
    weights = {str(dtype): Tensor(random_bits((40, 30), dtype).T) for dtype in dtypes}
    weights |= {"0-d": Tensor(np.array(2.5)), "empty": Tensor(np.zeros((0, 3))), "tied": weights["float32"]}
    states = {
        "weights.pdparams": weights,
        "snapshot.pdz": {
            "step": 2**70,
            "params": weights,
            "more": [(None, 0.5, "é"), np.arange(3), np.int8(1)],
        },
        "tensor.pdtensor": weights["bfloat16"],
    }
    for name, state in states.items():
        trainref.save(state, tmp_path / name)
    script = Path(__file__).with_name("resave_with_paddle.py")
    subprocess.run([sys.executable, script, tmp_path, *states], check=True)
    for protocol in (2, 3, 4):
        for name, state in states.items():
            assert exactly(trainref.load(tmp_path / f"{protocol}-{name}")) == exactly(state)
    assert exactly(trainref.load(tmp_path / "dense")) == exactly({"raw": [Tensor(np.ones(3, np.float32))]})
    assert b"float32@@.1" in (tmp_path / "split").read_bytes()
    split = trainref.load(tmp_path / "split")
    assert exactly(dict(sorted(split.items()))) == exactly(dict(sorted(weights.items())))


def test_the_safetensors_library_reads_our_file(tmp_path):
    state = {f"é {dtype}": random_bits((3, 5), dtype).T for dtype in SAFETENSORS_DTYPES}
    state |= {"0-d": np.array(1.5), "empty": np.zeros((2, 0))}
    trainref.save({key: Tensor(array) for key, array in state.items()}, tmp_path / "ours.safetensors")
    with safetensors.safe_open(tmp_path / "ours.safetensors", "numpy") as file:
        assert file.metadata()["trainref.version"] == "1"
        assert exactly({key: file.get_tensor(key) for key in state}) == exactly(state)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_we_read_the_safetensors_librarys_file(tmp_path, metadata):
    state = {str(dtype): random_bits((3, 5), dtype) for dtype in SAFETENSORS_DTYPES}
    state |= {"0-d": np.array(1.5), "empty": np.zeros((2, 0))}
    safetensors.numpy.save_file(state, tmp_path / "theirs.safetensors", metadata)
    loaded = trainref.load(tmp_path / "theirs.safetensors")
    assert {key: exactly(value) for key, value in loaded.items()} == {
        key: exactly(Tensor(array)) for key, array in state.items()
    }
