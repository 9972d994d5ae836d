"""What `save` takes, `load` gives back bit for bit; the rest is refused before anything changes."""

import collections
import pickle
import re
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import trainref
from reference.serialization.states import (
    DTYPES,
    FIXTURES,
    SAFETENSORS_DTYPES,
    exactly,
    flat_sample,
    nested_sample,
    random_bits,
)
from trainref import Tensor
from trainref.device.transfer import HostBuffers
from trainref.serialization import frozen_copy
from trainref.tensor import Parameter

both_formats = pytest.mark.parametrize("name", ["state.pdz", "state.safetensors"])


def through(path, state, **options):
    trainref.save(state, path)
    return trainref.load(path, **options)


def arrays(dtypes):
    shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
    plain = st.builds(random_bits, shapes, st.sampled_from(dtypes), st.integers(0, 99))
    strided = plain | plain.map(np.transpose) | plain.map(lambda array: array[::-2] if array.ndim else array)
    return strided | strided.map(Tensor)


def containers(items):
    dicts = st.dictionaries(st.text(max_size=4) | st.integers(), items, max_size=4)
    lists = st.lists(items, max_size=4)
    return lists | lists.map(tuple) | dicts | dicts.map(collections.OrderedDict)


scalars = st.sampled_from(DTYPES).map(lambda dtype: random_bits((1,), dtype)[0])
plain_values = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.recursive(plain_values | scalars | arrays(DTYPES), containers, max_leaves=12))
def test_any_state_comes_back_from_a_pickle(tmp_path_factory, state):
    assert exactly(through(tmp_path_factory.getbasetemp() / "any.pdz", state)) == exactly(state)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(st.text(max_size=4), arrays(SAFETENSORS_DTYPES), max_size=5))
def test_any_flat_state_comes_back_from_safetensors(tmp_path_factory, state):
    assert exactly(through(tmp_path_factory.getbasetemp() / "any.safetensors", state)) == exactly(state)


@both_formats
def test_every_dtype_comes_back_writable_and_aligned(tmp_path, name):
    dtypes = DTYPES if name.endswith(".pdz") else SAFETENSORS_DTYPES
    state = {str(dtype): random_bits((3, 333), dtype) for dtype in dtypes}
    loaded = through(tmp_path / name, {key: Tensor(array) for key, array in state.items()}, return_numpy=True)
    assert exactly(loaded) == exactly(state)
    for array in loaded.values():
        assert array.flags.writeable
        assert array.flags.aligned
        assert array.flags.c_contiguous


@both_formats
def test_strided_arrays_larger_than_a_block(tmp_path, name):
    base = random_bits((3, 500, 400), "f4")
    state = {
        "whole": base,
        "transposed": base.T,
        "rows larger than a block": base.transpose(0, 2, 1),
        "sliced": base[::-1, 3:, ::2],
        "flat": base.reshape(-1)[::3],
        "broadcast": np.broadcast_to(base[0, 0], (1000, 400)),
    }
    assert exactly(through(tmp_path / name, state)) == exactly(state)


@both_formats
def test_big_endian_values_survive(tmp_path, name):
    loaded = through(tmp_path / name, {"a": np.array([1, 258], ">i4"), "b": np.array(1.5, ">f8")})
    assert (loaded["a"].tolist(), loaded["b"].tolist()) == ([1, 258], 1.5)


def test_edges_of_plain_values(tmp_path):
    integers = [
        sign * 2**bits + step for bits in (7, 8, 31, 32, 63, 64, 9999) for sign in (1, -1) for step in (-1, 0)
    ]
    (nan,) = struct.unpack("<d", bytes.fromhex("230100000000f8ff"))
    state = [integers, nan, -0.0, "\udc80", "x" * 255, "x" * 256, "é" * 400_000, b"\xff" * 700_000]
    assert exactly(through(tmp_path / "edges.pdz", state)) == exactly(state)


def test_values_that_look_like_the_formats_own_marks(tmp_path):
    trainref.save(1, tmp_path / "inner.pdz")
    state = {
        "StructuredToParameterName@@": {"a": "b"},
        "UnpackBigParamInfor@@": ["trainref:bfloat16", "trainref:sealed"],
        "a": np.ones(2, np.uint16),
        "file": (tmp_path / "inner.pdz").read_bytes(),
    }
    assert exactly(through(tmp_path / "outer.pdz", state)) == exactly(state)


def test_tied_tensors_are_stored_once_and_stay_tied(tmp_path):
    weight = Parameter(random_bits((100, 100), "f4"))
    others = [Tensor(np.full(1, index)) for index in range(300)]
    loaded = through(tmp_path / "tied.pdz", {"others": others, "in": weight, "out": weight})
    assert loaded["in"] is loaded["out"]
    assert (type(loaded["in"]), loaded["in"].name) == (Tensor, weight.name)
    assert (tmp_path / "tied.pdz").stat().st_size < 2 * weight.array.nbytes


def test_pythons_own_unpickler_reads_our_file(tmp_path):
    weight = Tensor(random_bits((2, 3), "f4"))
    trainref.save({"w": weight, "n": [np.int8(1), 2**70]}, tmp_path / "state.pdz")
    expected = {"w": (weight.name, weight.array), "n": [np.int8(1), 2**70]}
    assert exactly(pickle.loads((tmp_path / "state.pdz").read_bytes())) == exactly(expected)


def test_files_of_version_1_still_open():
    assert exactly(trainref.load(FIXTURES / "version1.pdz")) == exactly(nested_sample())
    assert exactly(trainref.load(FIXTURES / "version1.safetensors")) == exactly(flat_sample())


def test_a_str_path_new_folders_and_any_letter_case(tmp_path):
    path = tmp_path / "new" / "deeper" / "MODEL.SafeTensors"
    assert exactly(through(str(path), flat_sample())) == exactly(flat_sample())
    assert path.read_bytes()[8:9] == b"{"


def nested(depth, innermost):
    return innermost if depth == 0 else [nested(depth - 1, innermost)]


def test_the_deepest_state_that_saves_also_loads(tmp_path):
    state = nested(100, Tensor(np.ones((1, 1))))
    assert exactly(through(tmp_path / "deep.pdz", state)) == exactly(state)


def holding_itself():
    cycle = []
    cycle.append(cycle)
    return cycle


@pytest.mark.parametrize(
    ("name", "state", "error", "message"),
    [
        ("s.pdz", {"a": [1, {2}]}, TypeError, "obj['a'][1] is of type set"),
        ("s.pdz", {"a": collections.Counter()}, TypeError, "obj['a'] is of type Counter"),
        ("s.pdz", [np.ma.masked_array([1])], TypeError, "obj[0] is of type MaskedArray"),
        ("s.pdz", {"a": np.array([None])}, TypeError, "obj['a'] has dtype object"),
        ("s.pdz", {"a": np.zeros(1, "V2")}, TypeError, "obj['a'] has dtype |V2"),
        ("s.pdz", {"a": {(1, 2): 0}}, TypeError, "obj['a'] has the key (1, 2)"),
        ("s.pdz", {"a": 1 << 600_000}, ValueError, "obj['a'] holds an integer of over"),
        ("s.pdz", nested(101, 0), ValueError, "over 100 levels"),
        ("s.pdz", holding_itself(), ValueError, "holds itself"),
        ("s.safetensors", [np.ones(1)], TypeError, "holds a dict of tensors"),
        ("s.safetensors", {"a": {"b": np.ones(1)}}, TypeError, "obj['a'] is of type dict"),
        ("s.safetensors", {1: np.ones(1)}, TypeError, "obj[1] needs a key"),
        ("s.safetensors", {"__metadata__": np.ones(1)}, TypeError, "needs a key"),
        ("s.safetensors", {"\udc80": np.ones(1)}, TypeError, "needs a key"),
        ("s.safetensors", {"a": np.ones(1, "c16")}, TypeError, "obj['a'] has dtype complex128"),
    ],
)
def test_what_cannot_come_back_is_refused_with_its_place(tmp_path, name, state, error, message):
    with pytest.raises(error, match=re.escape(message)) as caught:
        trainref.save(state, tmp_path / "new" / name)
    assert name in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_bad_paths_are_refused(tmp_path):
    with pytest.raises(TypeError, match="expected a str or a Path"):
        trainref.save(tmp_path / "swapped.pdz", {})
    with pytest.raises(ValueError, match="expected the name of a file"):
        trainref.save({}, f"{tmp_path}/folder/")
    with pytest.raises(FileNotFoundError, match=r"absent\.pdz"):
        trainref.load(tmp_path / "absent.pdz")
    with pytest.raises(IsADirectoryError):
        trainref.load(tmp_path)


def test_a_frozen_copy_keeps_ties_and_ignores_later_changes():
    state = nested_sample()
    on_host = frozen_copy(state)
    state["params"]["weight"].array[...] = 0
    state["pair"][1][...] = 0
    state[3].clear()
    copy = on_host()
    assert exactly(copy) == exactly(nested_sample())
    assert copy["params"]["tied"] is copy["params"]["weight"]


def test_a_frozen_copy_refuses_what_save_would():
    with pytest.raises(TypeError, match=r"obj\['a'\] is of type object"):
        frozen_copy({"a": object()})


def test_frozen_copies_reuse_the_memory_that_still_fits():
    buffers, weight = HostBuffers(), np.zeros((2, 3))
    first = frozen_copy({"weight": weight, "same": weight + 1, "grown": np.zeros(2)}, buffers)()
    state = {"grown": np.arange(3.0), "same": weight + 2, "weight": np.arange(6.0).reshape(3, 2).T}
    second = frozen_copy(state, buffers)()
    assert {name: each.tolist() for name, each in second.items()} == {n: a.tolist() for n, a in state.items()}
    assert {id(second["weight"]), id(second["same"])} == {id(first["weight"]), id(first["same"])}
