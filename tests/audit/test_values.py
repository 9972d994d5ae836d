import datetime
import io
import json
import pickle
import time

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from trainconform.audit import damage
from trainconform.audit.states import Entry
from trainconform.audit.values.comparing import compare
from trainconform.audit.values.reading import Raw, read_values

SEEDED = settings(derandomize=True, deadline=None, max_examples=40)
ARRAYS = hnp.arrays(st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?"]), hnp.array_shapes(min_side=0))


def written_by(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()


WRITERS = {
    "npz": lambda state: written_by(np.savez, **state),
    "compressed": lambda state: written_by(np.savez_compressed, **state),
    "npy of objects": lambda state: written_by(np.save, state),
    "safetensors": safetensors.numpy.save,
    "pickle 2": lambda state: pickle.dumps(state, 2),
    "pickle 5": lambda state: pickle.dumps(state, 5),
}


@pytest.fixture
def differences(tmp_path):
    def between(first, second, rtol=0.0):
        states = [{"f": Entry("file", blob=tmp_path / "blob").holding(data)} for data in (first, second)]
        return [str(each) for each in compare(*states, rtol).differences]

    return between


@pytest.mark.parametrize("writer", WRITERS)
@SEEDED
@given(array=ARRAYS)
def test_an_array_is_read_as_it_was_written(writer, array):
    (found,) = read_values(WRITERS[writer]({"w": array})).values()
    assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("writer", WRITERS)
@SEEDED
@given(where=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255))
def test_no_damage_makes_reading_raise(writer, where, byte):
    data = bytearray(WRITERS[writer]({"w": np.arange(6.0)}))
    data[int(where * len(data))] = byte
    assert isinstance(read_values(bytes(data)), dict)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_flip_changes_one_large_element_and_keeps_it_finite(dtype):
    array = np.random.default_rng(0).normal(size=50).astype(dtype)
    found = read_values(damage.flipped(safetensors.numpy.save({"w": array}))[0])["w"]
    assert np.flatnonzero(found != array).tolist() == [np.abs(array).argmax()]
    assert 0.01 < np.abs(found - array).max() < 2


def test_no_code_in_a_pickle_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    assert read_values(pickle.dumps({"w": np.ones(2), "trap": Trap()}))["w"].tolist() == [1, 1]
    assert not (tmp_path / "sprung").exists()


def test_time_stamps_and_the_order_of_keys_are_ignored(differences):
    def state(late):
        now = datetime.datetime.now() + datetime.timedelta(seconds=late)
        return {
            "when": now,
            "at": time.time() + late,
            "text": now.isoformat(),
            "train_runtime": late,
            "loss": 1.0,
        }

    assert differences(pickle.dumps(state(1)), pickle.dumps(dict(reversed(state(5).items())))) == []


@pytest.mark.parametrize("name", ["loss", "time_embedding", "time"])
def test_a_tensor_is_never_taken_for_a_time_stamp(differences, name):
    assert differences(*(WRITERS["npz"]({name: np.full(3, value)}) for value in (1.0, 2.0)))


def test_rtol_is_relative_to_the_tensors_largest_magnitude(differences):
    files = [json.dumps({"w": [100.0, small]}).encode() for small in (0.0, 0.01)]
    assert differences(*files, rtol=2e-4) == []
    assert differences(*files, rtol=5e-5) == [
        "f, w: 1 of 2 elements differ, by up to 0.01 (0.0001 of its largest)"
    ]


def test_nan_equals_only_nan(differences):
    nan, one = (WRITERS["npz"]({"w": np.array([1.0, value])}) for value in (np.nan, 1.0))
    assert differences(nan, WRITERS["compressed"]({"w": np.array([1.0, np.nan])})) == []
    assert differences(nan, one, rtol=10) and differences(one, nan, rtol=10)


def test_json_with_a_bom_and_crlf(differences):
    assert differences(b'{"a": 1}', b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n') == []


def test_an_unknown_format_is_compared_as_bytes(differences):
    assert read_values(b"\x01\x02") == {"": Raw(b"\x01\x02")}
    assert differences(b"\x01\x02", b"\x01\x03") == [
        "f: the bytes differ from byte 1 on (its format is not known)"
    ]


@pytest.mark.torch
@pytest.mark.parametrize("zipped", [True, False])
def test_pytorchs_files(zipped):
    import torch

    whole = torch.arange(24.0).reshape(4, 6)
    state = {
        "view": whole[1:, ::2].T,
        "half": whole.bfloat16(),
        "nested": [torch.nn.Parameter(whole)],
        "step": 3,
    }
    found = read_values(
        written_by(lambda file: torch.save(state, file, _use_new_zipfile_serialization=zipped))
    )
    assert {name: np.asarray(value, float).tolist() for name, value in found.items()} == {
        "view": state["view"].tolist(),
        "half": whole.tolist(),
        "nested.0": whole.tolist(),
        "step": 3,
    }


@pytest.mark.paddle
def test_paddles_files(tmp_path):
    import paddle

    layer = paddle.nn.Linear(3, 2)
    paddle.save({"model": layer.state_dict(), "step": 3}, str(tmp_path / "nested"))
    paddle.save(layer.state_dict(), str(tmp_path / "flat"))
    assert np.array_equal(
        read_values((tmp_path / "nested").read_bytes())["model.weight"], layer.weight.numpy()
    )
    assert np.array_equal(read_values((tmp_path / "flat").read_bytes())["weight"], layer.weight.numpy())
