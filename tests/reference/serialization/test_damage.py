"""A cut, altered, foreign or oversized file is refused by name, and none of it is run."""

import codecs
import contextlib
import json
import os
import pickle
import re
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from reference.serialization.states import FIXTURES, flat_sample, random_bits
from trainref.serialization import DamagedFileError, NewerFormatError, pickle_file, safetensors_header

OURS = ["version1.pdz", "version1.safetensors"]
PADDLES = ["paddle/mlp.pdparams", "paddle/mlp_protocol2.pdparams", "paddle/snapshot_iter_10.pdz"]


def is_refused(path):
    try:
        trainref.load(path)
    except DamagedFileError as error:
        return str(path) in str(error)
    return False


def copy_of(name, folder):
    path = folder / name.replace("/", "-")
    path.write_bytes((FIXTURES / name).read_bytes())
    return path


def unnoticed_flips(path, positions, bits):
    missed = []
    with path.open("r+b") as file:
        for position in positions:
            (byte,) = os.pread(file.fileno(), 1, position)
            for bit in bits:
                os.pwrite(file.fileno(), bytes([byte ^ (1 << bit)]), position)
                if not is_refused(path):
                    missed.append((position, bit))
            os.pwrite(file.fileno(), bytes([byte]), position)
    return missed


@pytest.mark.parametrize("name", OURS)
def test_every_flipped_bit_is_damage(tmp_path, name):
    path = copy_of(name, tmp_path)
    assert unnoticed_flips(path, range(path.stat().st_size), range(8)) == []
    assert not is_refused(path)


@pytest.mark.parametrize("name", ["large.pdz", "large.safetensors"])
def test_flips_are_noticed_in_arrays_of_many_blocks(tmp_path, name):
    trainref.save({"a": random_bits((400_000,), "f4"), "b": random_bits((9,), "f4")}, tmp_path / name)
    assert unnoticed_flips(tmp_path / name, range(1000, 1_600_000, 50_000), [3]) == []


@pytest.mark.parametrize("name", OURS + PADDLES[:2])
def test_every_cut_and_any_added_byte_is_damage(tmp_path, name):
    path = copy_of(name, tmp_path)
    size = path.stat().st_size
    for length in [size + 1, *reversed(range(size))]:
        os.truncate(path, length)
        assert is_refused(path), f"at {length} of {size} bytes"


edits = st.lists(
    st.tuples(st.integers(0, 2600), st.integers(0, 9), st.binary(max_size=9)), min_size=1, max_size=3
)


@settings(derandomize=True, deadline=None, max_examples=250)
@given(st.sampled_from(OURS + PADDLES), edits)
def test_edited_bytes_never_raise_anything_else(tmp_path_factory, name, edits):
    path = copy_of(name, tmp_path_factory.getbasetemp())
    data = bytearray(original := path.read_bytes())
    for position, removed, inserted in edits:
        start = position % len(data)
        data[start : start + removed] = inserted
    path.write_bytes(data)
    refused = is_refused(path)
    assert refused or data == original or name in PADDLES  # Paddle's files have no checksum


@pytest.mark.parametrize(("name", "module"), [("s.pdz", pickle_file), ("s.safetensors", safetensors_header)])
def test_a_newer_format_is_not_damage(tmp_path, monkeypatch, name, module):
    with monkeypatch.context() as patch:
        patch.setattr(module, "VERSION", 3)
        trainref.save(flat_sample(), tmp_path / name)
    with pytest.raises(NewerFormatError, match=rf"{name}.*version 3.*up to version [12]") as caught:
        trainref.load(tmp_path / name)
    assert not isinstance(caught.value, DamagedFileError)


@pytest.mark.parametrize("name", ["file.pdz", "file.safetensors"])
@pytest.mark.parametrize(
    ("content", "description"),
    [
        (b"", "empty"),
        (b"PK\x03\x04" + bytes(60), "zip archive, such as torch.save"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2), "torch.save"),
        (b'\xef\xbb\xbf {"epoch": 1}', "JSON"),
        (b"\x93NUMPY\x01\x00", ".npy"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"hello", "starts with b'hello'"),
    ],
)
def test_a_foreign_file_is_described(tmp_path, name, content, description):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DamagedFileError, match=f"{name}.*{re.escape(description)}"):
        trainref.load(tmp_path / name)


@pytest.mark.parametrize(("source", "name"), [(OURS[0], "wrong.safetensors"), (OURS[1], "wrong.pdz")])
def test_the_wrong_suffix_is_pointed_out(tmp_path, source, name):
    with pytest.raises(DamagedFileError, match=r"end in \.safetensors"):
        trainref.load(copy_of(source, tmp_path).rename(tmp_path / name))


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 4])
def test_no_code_in_a_file_is_run(tmp_path, protocol):
    witness = tmp_path / "witness"
    for call in [Call(os.mkdir, str(witness)), Call(eval, f"open({str(witness)!r}, 'w')", {"data": 1})]:
        (tmp_path / "code.pdz").write_bytes(pickle.dumps({"a": call}, protocol))
        with pytest.raises(DamagedFileError, match="runs no code"):
            trainref.load(tmp_path / "code.pdz")
    assert not witness.exists()


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


def safetensors_with(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def entry(shape, start, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def repeated_text():
    text = "x" * 20_000
    return pickle.dumps([Call(codecs.encode, text, "latin1") for _ in range(2000)], 2)


GIB = struct.pack("<I", 2**30)
ONE_ARRAY = pickle.dumps(np.zeros(77, np.uint8), 4)
PAST_A_LIMIT = {
    "bytes.pdz": (b"\x80\x04B" + GIB + b".", "runs past its end"),
    "string.pdz": (b"\x80\x04X" + GIB + b".", "runs past its end"),
    "bytearray.pdz": (b"\x80\x05\x96" + b"\xff" * 8 + b".", "runs past its end"),
    "integer.pdz": (b"\x80\x04\x8b" + GIB + b".", "the limit is 65536"),
    "shape.pdz": (ONE_ARRAY.replace(b"KM\x85", b"J" + GIB + b"\x85"), "has 77 bytes, not 1073741824"),
    "unbacked.pdz": (pickle.dumps(Call(np.ndarray, (2**30,))), "runs no code"),
    "zeros.pdz": (pickle.dumps(Call(bytes, 2**30)), "runs no code"),
    "objects.pdz": (pickle.dumps(np.array([None]), 4), "dtype 'O8'"),
    "marks.pdz": (b"\x80\x04" + b"(" * 100_000, "over 100 levels"),
    "tuples.pdz": (b"\x80\x04)" + b"\x85" * 20_000 + b".", "over 100 levels"),
    "key.pdz": (b"\x80\x04})" + b"\x85" * 20_000 + b"Ns.", "keys are not strings"),
    "cycle.pdz": (b"\x80\x04]\x94h\x00a.", "holds itself"),
    "doubled.pdz": (pickle.dumps(doubled(60)), "repeats its own containers"),
    "copies.pdz": (repeated_text(), "repeats its own data"),
    "header.safetensors": (struct.pack("<Q", 2**31) + b"{}", "the limit is 100000000"),
    "short.safetensors": (struct.pack("<Q", 9 * 10**7) + b"{}", "cut short"),
    "data.safetensors": (safetensors_with({"a": entry([2**30], 0, 2**30)}), "0 bytes of data"),
    "shape.safetensors": (safetensors_with({"a": entry([2**30], 0, 0)}), "has 0 bytes"),
    "empty.safetensors": (safetensors_with({"a": entry([0, 2**62, 8], 0, 0)}), "larger than any memory"),
    "overlap.safetensors": (safetensors_with(dict.fromkeys("ab", entry([1], 0, 1))) + b"x", "starts at 0"),
    "dtype.safetensors": (safetensors_with({"a": entry([0], 0, 0, "F4")}), "dtype 'F4'"),
    "nested.safetensors": (safetensors_with(b'{"a":' + b"[" * 100_000), "nested too deeply"),
}


@contextlib.contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_what_a_file_claims_is_not_allocated(tmp_path, name):
    content, message = PAST_A_LIMIT[name]
    (tmp_path / name).write_bytes(content)
    with allocating_under(4 * 2**20), pytest.raises(DamagedFileError, match=f"{name}.*{message}"):
        trainref.load(tmp_path / name)


def test_a_far_memo_index_and_a_long_frame_cost_nothing(tmp_path):
    (tmp_path / "memo.pdz").write_bytes(b"\x80\x04\x95" + GIB + bytes(4) + b"K\x07r" + GIB + b".")
    with allocating_under(2**20):
        assert trainref.load(tmp_path / "memo.pdz") == 7
