import argparse
import bz2
import collections
import copyreg
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import trainref
from trainconform.audit.values.formats import buffers, tree
from trainconform.audit.values.formats.tree import RawBytes
from trainconform.audit.values.reading import read_values
from value_files import compared, differences, written_by

SEEDED = settings(derandomize=True, deadline=None, max_examples=40)
ARRAYS = hnp.arrays(st.sampled_from(["f2", "f4", ">f8", "i8", "u1", "?"]), hnp.array_shapes(min_side=0))
WRITERS = {
    "npz": lambda state: written_by(np.savez, **state),
    "compressed": lambda state: written_by(np.savez_compressed, **state),
    "npy of objects": lambda state: written_by(np.save, state),
    "safetensors": safetensors.numpy.save,
    "pickle 2": lambda state: pickle.dumps(state, 2),
    "pickle 4": lambda state: pickle.dumps(state, 4),
    "pickle 5": lambda state: pickle.dumps(state, 5),
    "gzip": lambda state: gzip.compress(pickle.dumps(state)),
    "bzip2": lambda state: bz2.compress(pickle.dumps(state)),
    "xz": lambda state: lzma.compress(pickle.dumps(state), preset=0),
    "tar": lambda state: tarred(pickle.dumps(state)),
}


@pytest.fixture(autouse=True, params=["in memory", "mapped"])
def way_of_reading(request, monkeypatch):
    """Small files take the path of large ones too."""
    if request.param == "mapped":
        monkeypatch.setattr(buffers, "MIN_MAPPED_BYTES", 1)
        monkeypatch.setattr(buffers, "MIN_VIEW_BYTES", 1)
        monkeypatch.setattr(buffers, "PART_BYTES", 1000)


def tarred(data, mtime=0):
    file, member = io.BytesIO(), tarfile.TarInfo("state")
    member.size, member.mtime = len(data), mtime
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def zipped(*members, comment=b"", year=1980, into=b""):
    file = io.BytesIO(into)
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "a") as archive:
        archive.comment = comment
        for name, data in members:
            archive.writestr(zipfile.ZipInfo(name, (year, 1, 1, 0, 0, 0)), data)
    return file.getvalue()


def npy(value):
    return written_by(np.save, value)


def safetensors_file(header, body):
    return len(header).to_bytes(8, "little") + header + body


@pytest.mark.parametrize("writer", WRITERS)
@SEEDED
@given(array=ARRAYS)
def test_an_array_is_read_as_it_was_written(writer, array):
    (found,) = read_values(WRITERS[writer]({"w": array})).values()
    assert (found.dtype.name, found.shape) == (array.dtype.name, array.shape)
    assert np.array_equal(found, array, equal_nan=True)


ONE_BYTE = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[%d,%d]}}'
HIDING_PLACES = {
    "the second of two arrays": lambda n: npy(0) + npy(n),
    "after an array": lambda n: npy(0) + bytes([n]),
    "after an array of objects": lambda n: npy({"a": 0}) + bytes([n]),
    "the first of two archives": lambda n: zipped(("a", npy(n))) + zipped(("a", npy(0))),
    "before an archive": lambda n: bytes([n]) + zipped(("a", npy(0))),
    "before an archive that counts it": lambda n: zipped(("a", npy(0)), into=bytes([n] * 30)),
    "after an archive": lambda n: zipped(("a", npy(0))) + bytes([n]),
    "an archive's comment": lambda n: zipped(("a", npy(0)), comment=bytes([n])),
    "the first of two members of one name": lambda n: zipped(("a", npy(n)), ("a", npy(0))),
    "members a and a.npy": lambda n: zipped(("a", npy(n)), ("a.npy", npy(0))),
    "a member that the directory omits": lambda n: zipped(("a", npy(n)))[:100] + zipped(("b", npy(0))),
    "an archive in an archive": lambda n: zipped(("a", zipped(("b", npy(n)))), ("c", b"")),
    "an empty folder": lambda n: zipped((f"{'ab'[n - 1]}/", b"")),
    "a record beside PyTorch's": lambda n: zipped(("m/data.pkl", pickle.dumps(0)), ("m/extra/a", bytes([n]))),
    "after PyTorch's pickle": lambda n: zipped(("m/data.pkl", pickle.dumps(0) + bytes([n]))),
    "a short second pickle": lambda n: pickle.dumps(0) + pickle.dumps(n),
    "a false trailer": lambda n: pickle.dumps(0) + bytes([n] * 36) + b"TRAINREF",
    "before a safetensors tensor": lambda n: safetensors_file(ONE_BYTE % (1, 2), bytes([n, 0])),
    "after a safetensors tensor": lambda n: safetensors_file(ONE_BYTE % (0, 1), bytes([0, n])),
    "metadata named like a checksum": lambda n: safetensors.numpy.save({}, {"checksum": str(n)}),
    "a tensor named like metadata": lambda n: safetensors.numpy.save({"a": np.full(1, n)}, {"a": "0"}),
    "a second gzip member": lambda n: gzip.compress(npy(0)) + gzip.compress(npy(n)),
    "after a gzip member": lambda n: gzip.compress(npy(0)) + bytes([n]),
    "after a tar": lambda n: tarred(b"0") + bytes([n]),
    "the first of two JSON keys": lambda n: b'{"a": %d, "a": 0}' % n,
    "after JSON": lambda n: b'{"a": 0} %d' % n,
    "a version in a text": lambda n: b"version 1.1" + b"0" * n,
    "a large integer beside floats": lambda n: pickle.dumps([0.5, 2**60 + n]),
    "a long double": lambda n: npy(np.longdouble(1) + n * np.finfo(np.longdouble).eps),
    "a field of a record": lambda n: npy(np.array([(0.5, n)], "f8,i4")),
    "a field of a pickled record": lambda n: pickle.dumps(np.array([(0.5, n)], "f8,i4")),
    "a mask": lambda n: pickle.dumps(np.ma.array([1, 2], mask=[n == 1, False])),
    "a unit of time": lambda n: pickle.dumps(np.zeros(2, f"m8[{n}s]")),
    "an OrderedDict's attribute": lambda n: pickle.dumps(with_attribute(collections.OrderedDict(a=0), n)),
    "a deque": lambda n: pickle.dumps(collections.deque([n])),
    "a key that is an object": lambda n: pickle.dumps({frozenset([n]): 0}),
}


def with_attribute(holder, value):
    holder.attribute = value
    return holder


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_difference_shows_wherever_it_is(place):
    first, second = map(HIDING_PLACES[place], (1, 2))
    assert differences(first, second) and differences(second, first)
    assert not differences(first, first)


class Falsy:
    def __init__(self, state):
        self.state = state

    def __reduce__(self):
        return Falsy, (None,), self.state


UNLIKE = [
    *(1, True, 1.0, "1", b"1", 0, False, None, "", b"", [], {}, set(), [[]], [{}], [1], [True], [1.0], {1}),
    *([1, 2], [1, 2.0], [True, 2], {0: 1}, {"0": 1}, {"a": {"b": 1}}, {"a.b": 1}, {"": 1}, {"a": {}}),
    *(Falsy(0), Falsy(False), Falsy(""), Falsy({}), Falsy(None), argparse.Namespace(a=1), {"a": 1}),
    *(np.ones(1, "f4"), np.ones((1, 1)), np.ones(0), np.ones((0, 2)), '{"a": 1}'),
]


def test_values_that_only_look_alike_differ():
    files = [pickle.dumps({"x": each}) for each in UNLIKE]
    for at, first in enumerate(files):
        alike = [UNLIKE[other] for other in range(at) if not differences(first, files[other])]
        assert not alike, UNLIKE[at]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pickle.dumps({"a": 1, "b": {"x", "y"}}, 2), pickle.dumps({"b": {"y", "x"}, "a": np.int64(1)}, 5)),
        (pickle.dumps([[0.5]] * 2), pickle.dumps(([0.5], [0.5]))),
        (npy(np.eye(3)[::-1]), npy(np.asfortranarray(np.eye(3)[::-1]))),
        (b'{"a": 1}', b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n'),
        (zipped(("a", b"1")), zipped(("a", b"1"), year=2020)),
        (b"\1" + zipped(("a", b"1")), b"\1" + zipped(("a", b"1"), year=2020)),
        (gzip.compress(b"1 2", mtime=1), gzip.compress(b"1 ", mtime=2) + gzip.compress(b"2")),
        (tarred(b"1"), tarred(b"1", mtime=5)),
        (b"\1/tmp/scratch/00/out", b"\1/tmp/scratch/01/out"),
        (b'{"/tmp/scratch/00/a": "/tmp/scratch/00"}', b'{"/tmp/scratch/01/a": "/tmp/scratch/01"}'),
    ],
    ids=range(10),
)
def test_differences_that_are_none(first, second):
    assert first != second and differences(first, second) == []


def loaded_in_turn(load):
    def read(data):
        file, found = io.BytesIO(data), []
        while file.tell() < len(data):
            found.append(load(file))
        return found

    return read


class OnlyNumPy(pickle._Unpickler):
    def find_class(self, module, name):
        assert name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "encode")
        return super().find_class(module, name)


def load_npz(data):
    with np.load(io.BytesIO(data)) as archive:
        return dict(archive)


def plain(value):
    """For `==` to tell what the comparison promises to."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, repr((value + 0 if value.dtype.kind == "f" else value).tolist())
    if isinstance(value, dict):
        return {repr(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return type(value), value


TENSORS = {"w": np.arange(1.0, 5.0).reshape(2, 2), "n": np.arange(3, dtype="i2")}
SETTINGS = {"step": 3, "done": False, "name": "ab", "none": None, "lr": [0.5, 1.5], "empty": {}, "rows": [[]]}
LOADERS = {
    "two npy": (npy(TENSORS["w"]) + npy(TENSORS["n"]), loaded_in_turn(np.load)),
    "npz": (WRITERS["npz"](TENSORS), load_npz),
    "compressed npz": (WRITERS["compressed"](TENSORS), load_npz),
    "safetensors": (safetensors.numpy.save(TENSORS), safetensors.numpy.load),
    "json": (json.dumps(SETTINGS, indent=1).encode(), json.loads),
    "json lines": (b'{"a": 1.5}\n{"a": [true]}\n', lambda data: [*map(json.loads, data.splitlines())]),
    "csv": (b"step,loss\n1,0.5\n2,0.25\n", lambda data: np.genfromtxt(io.BytesIO(data), delimiter=",")),
    "text": (b"step 3: loss=0.25, ok\nthe end\n", bytes.decode),
    "gzip": (
        gzip.compress(npy(TENSORS["n"]), mtime=1),
        lambda data: np.load(io.BytesIO(gzip.decompress(data))),
    ),
    **{
        f"pickle {protocol}": (
            pickle.dumps(TENSORS | SETTINGS, protocol) + pickle.dumps(1, protocol),
            loaded_in_turn(lambda file: OnlyNumPy(file).load()),
        )
        for protocol in (2, 4, 5)
    },
}


def altered(data):
    """Each byte in turn: with one bit flipped, and with any other value."""
    chance = random.Random(0)
    for at, byte in enumerate(data):
        for mask in (1 << chance.randrange(8), chance.randrange(1, 256)):
            yield at, data[:at] + bytes([byte ^ mask]) + data[at + 1 :]


def assert_no_change_goes_unseen(data, load, may_refuse):
    due, seen = plain(load(data)), 0
    for at, other in altered(data):
        if differences(data, other):
            seen += 1
            continue
        try:
            found = plain(load(other))
        except Exception:
            assert may_refuse, f"byte {at}: {data[at:][:12]} became {other[at:][:12]}"
        else:
            assert found == due, f"byte {at}: {data[at:][:12]} became {other[at:][:12]}"
    assert seen > len(data) / 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", LOADERS)
def test_an_altered_byte_shows_or_leaves_what_the_real_loader_returns(kind):
    # NumPy checks some constants in a pickled array that say nothing about its elements.
    assert_no_change_goes_unseen(*LOADERS[kind], may_refuse=kind.startswith("pickle"))


@pytest.mark.parametrize("name", ["state.pdparams", "state.safetensors"])
def test_trainrefs_checksums_count_only_where_they_are_wrong(tmp_path, name):
    def saved(value):
        trainref.save({"w": trainref.to_tensor([1.0, value])}, tmp_path / name)
        return (tmp_path / name).read_bytes()

    def load(data):
        (tmp_path / name).write_bytes(data)
        return trainref.load(tmp_path / name, return_numpy=True)

    assert differences(saved(0.5), saved(0.5001), rtol=1e-3) == []
    assert_no_change_goes_unseen(saved(0.5), load, may_refuse=False)


def test_no_code_in_a_pickle_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    copyreg.add_extension(open.__module__, "open", 240)
    try:
        by_number = pickle.dumps({"w": np.ones(2), "trap": Trap()})
        pickle.loads(pickle.dumps(open))  # Puts the real function in the cache of extensions.
        assert read_values(by_number)["w"].tolist() == [1, 1]
    finally:
        copyreg.remove_extension(open.__module__, "open", 240)
    assert read_values(pickle.dumps({"w": np.ones(2), "trap": Trap()}))["w"].tolist() == [1, 1]
    assert not (tmp_path / "sprung").exists()


def doubled(leaf, times):
    for _ in range(times):
        leaf = [leaf, leaf]
    return pickle.dumps(leaf)


def nested(wrap, times):
    data = b"1"
    for _ in range(times):
        data = wrap(data)
    return data


@pytest.mark.parametrize(
    "make",
    [
        lambda: gzip.compress(bytes(4 << 20)),
        lambda: bz2.compress(bytes(4 << 20)),
        lambda: written_by(np.savez_compressed, np.zeros(1 << 20)),
        lambda: nested(gzip.compress, 300),
        lambda: b"\x80\x04}N" + b"\x85" * 300_000 + b"Ns.",
        lambda: doubled(0.5, 60),
        lambda: doubled("a", 60),
        lambda: b"\x80\x05\x96" + (1 << 50).to_bytes(8, "little") + b".",
        lambda: npy(np.zeros(2)).replace(b"(2,), }" + b" " * 12, b"(2000000000000,), }"),
    ],
)
def test_a_file_past_a_limit_is_compared_as_bytes(monkeypatch, make):
    monkeypatch.setattr(tree, "_SPARE_BYTES", 1 << 20)
    data = make()
    assert read_values(data) == {"": RawBytes(data)}


def test_a_cycle_and_a_far_memo_index_are_read():
    state = {"w": 1}
    state["self"] = state
    assert read_values(pickle.dumps(state)) == {"w": 1}
    assert read_values(b"\x80\x02K\x07r\xff\xff\xff\x7f.") == {"": 7}


@pytest.mark.parametrize(
    "write",
    [
        lambda small: json.dumps({"w": [100.0, small]}).encode(),
        lambda small: f"w,step\r\n100.0,1\r\n{small},2\r\n".encode(),
    ],
)
def test_rtol_is_relative_to_the_tensors_largest_magnitude(write):
    assert differences(write(0.0), write(0.01), rtol=2e-4) == []
    assert differences(write(0.0), write(0.01), rtol=5e-5) == [
        "f, w: 1 of 2 elements differ, by up to 0.01 (0.0001 of its largest)"
    ]


def test_rtol_applies_to_a_number_in_a_text():
    assert differences(b"final loss=0.50001", b"final loss=0.50002", rtol=1e-4) == []
    assert differences(b"final loss=0.5", b"final loss=0.6", rtol=1e-4) == [
        "f, 0.loss: 'final loss=0.6', not 'final loss=0.5'"
    ]


def test_nan_equals_only_nan():
    nan, one = (WRITERS["npz"]({"w": np.array([1.0, value])}) for value in (np.nan, 1.0))
    assert differences(nan, WRITERS["compressed"]({"w": np.array([1.0, np.nan])})) == []
    assert differences(nan, one, rtol=10) and differences(one, nan, rtol=10)


def test_an_unknown_format_is_compared_as_bytes():
    assert read_values(b"\x01\x02") == {"": RawBytes(b"\x01\x02")}
    assert compared(b"\x01\x02", b"\x01\x02").as_bytes == ["f"]
    assert differences(b"\x01\x02", b"\x01\x03") == [
        "f: the bytes differ from byte 1 on (its format is unknown)"
    ]
    assert differences(npy(1), npy(1)[:-1]) == ["f: its 135 bytes cannot be read"]


def test_a_file_that_one_run_lacks():
    assert differences({"a": b"1"}, {"b": b"1"}) == ["a: missing", "b: not expected"]
    assert differences({"step-12": b"1"}, {"step-15": b"1"}) == ["step-12: 'step-15', not 'step-12'"]


def torch_model(torch, change):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    model[0].weight.data[0, 0] += change
    return model.eval()


def torch_writers(torch, folder):
    def saved(value, **options):
        return written_by(lambda file: torch.save(value, file, **options))

    def scripted(module, **options):
        return written_by(lambda file: torch.jit.save(module, file, **options))

    def distributed(model):
        torch.distributed.checkpoint.save(model.state_dict(), checkpoint_id=folder / "dcp")
        return (folder / "dcp" / "__0_0.distcp").read_bytes()

    def optimizer(model):
        made = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
        model(torch.ones(2, 2)).sum().backward()
        made.step()
        return pickle.dumps(made)

    legacy = {"_use_new_zipfile_serialization": False}
    return {
        "state": lambda model: saved(model.state_dict()),
        "legacy state": lambda model: saved(model.state_dict(), **legacy),
        "pickled state": lambda model: pickle.dumps(model.state_dict()),
        "pickled state, protocol 2": lambda model: pickle.dumps(model.state_dict(), 2),
        "module": saved,
        "legacy module": lambda model: saved(model, **legacy),
        "pickled module": pickle.dumps,
        "pickled optimizer": optimizer,
        "file in a pickle": lambda model: pickle.dumps({"bytes": saved(model.state_dict(), **legacy)}),
        "sparse": lambda model: saved(model[0].weight.detach().to_sparse(), **legacy),
        "script": lambda model: scripted(torch.jit.script(model)),
        "trace": lambda model: scripted(torch.jit.trace(model, torch.ones(2, 2))),
        "frozen": lambda model: scripted(torch.jit.freeze(torch.jit.script(model))),
        "distcp": distributed,
    }


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_files_differ_exactly_where_the_weights_do(tmp_path):
    import torch.distributed.checkpoint

    for kind, write in torch_writers(torch, tmp_path).items():
        # All are alive at once, and so have other addresses.
        models = [torch_model(torch, change) for change in (0, 0, 1e-4)]
        first, again, changed = map(write, models)
        assert (kind, differences(first, again), compared(first, again).as_bytes) == (kind, [], [])
        assert differences(first, changed), kind
        assert (kind, differences(first, changed, rtol=1e-2)) == (kind, [])


@pytest.mark.torch
@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorchs_tensors(is_zip):
    import torch

    whole = torch.arange(24.0).reshape(4, 6)
    state = {
        "view": whole[1:, ::2].T,
        "half": whole.bfloat16(),
        "nested": [torch.nn.Parameter(whole)],
        "step": 3,
    }
    data = written_by(lambda file: torch.save(state, file, _use_new_zipfile_serialization=is_zip))
    assert {name: np.asarray(value, float).tolist() for name, value in read_values(data).items()} == {
        "view": state["view"].tolist(),
        "half": whole.tolist(),
        "nested.0": whole.tolist(),
        "step": 3,
    }


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_zip", [True, False])
def test_an_altered_byte_shows_or_leaves_what_pytorch_returns(is_zip):
    import torch

    def load(data):
        return {key: each.numpy() for key, each in torch.load(io.BytesIO(data), weights_only=True).items()}

    state = {"w": torch.arange(1.0, 7.0).reshape(2, 3).T, "n": torch.arange(3)}
    data = written_by(lambda file: torch.save(state, file, _use_new_zipfile_serialization=is_zip))
    # It refuses a device that does not exist, and a zip whose two headers disagree.
    assert_no_change_goes_unseen(data, load, may_refuse=True)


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
