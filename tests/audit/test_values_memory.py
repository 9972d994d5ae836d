"""Large files are compared a part at a time."""

import pickle
import re
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from trainconform.audit.inject.corruption import bits_to_flip
from trainconform.audit.values.comparer import Comparer
from trainconform.audit.values.comparison import RunFiles
from trainconform.faults import damage
from trainconform.faults.content import ContentStore
from trainconform.faults.state import DirEntry
from value_files import NOW, differences, written_by

SIZE = 32 << 20


def write_tar(path, tensors):
    np.savez(inner := path.with_suffix(".npz"), **tensors)
    with tarfile.open(path, "w") as archive:
        archive.add(inner, "inner")


def write_torch(path, tensors, **options):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_numpy(each) for name, each in tensors.items()}, path, **options)


WRITERS = {
    "npz": lambda path, tensors: path.write_bytes(written_by(np.savez, **tensors)),
    "safetensors": lambda path, tensors: safetensors.numpy.save_file(tensors, path),
    "pickle": lambda path, tensors: path.write_bytes(pickle.dumps(tensors, 4)),
    "tar": write_tar,
    "unknown": lambda path, tensors: path.write_bytes(b"".join([b"\1", *tensors.values()])),
    "torch": write_torch,
    "legacy": lambda path, tensors: write_torch(path, tensors, _use_new_zipfile_serialization=False),
}
FORMATS = [
    pytest.param(name, marks=[pytest.mark.torch] if name in ("torch", "legacy") else []) for name in WRITERS
]


def stored(tmp_path, file_format, weights, count=1):
    WRITERS[file_format](
        tmp_path / "file", {f"w{at}": part for at, part in enumerate(np.split(weights, count))}
    )
    return ContentStore(tmp_path / "store").read_file(tmp_path / "file")


def resident(field):
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def peak_of(action):
    """Its result, and the most memory that it held: on the heap, or resident, which includes mapped pages."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    tracemalloc.start()
    try:
        return action(), max(tracemalloc.get_traced_memory()[1], resident("VmHWM") - before)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("file_format", FORMATS)
def test_two_files_are_compared_in_less_memory_than_both_take(tmp_path, file_format, count):
    weights = np.random.default_rng(0).random(SIZE // 4, "float32")
    runs = [
        RunFiles({"f": stored(tmp_path, file_format, each, count)}, NOW, NOW + 1, (), "/scratch")
        for each in (weights, weights + 1)
    ]
    found, peak = peak_of(lambda: Comparer(0).learn(*runs))
    assert len(found.differences) == (1 if file_format == "unknown" else count)
    assert peak < 1.5 * SIZE


@pytest.mark.parametrize("file_format", ["npz", "safetensors", "pickle"])
def test_the_largest_element_of_a_large_file_is_flipped_in_little_memory(tmp_path, file_format):
    weights = np.ones(SIZE // 4, np.float32)
    weights[5_000_000] = -4
    content = stored(tmp_path, file_format, weights)

    def flip():
        [(offset, mask, name)] = bits_to_flip(content, 1)
        flipped = damage.flipped({"f": DirEntry("file", content)}, "f", offset, mask)["f"].content
        return flipped != content and name, b"".join(flipped.chunks(offset - 2, offset + 2))

    found, peak = peak_of(flip)
    assert found == ("w0", np.float32(-6).tobytes())
    assert peak < SIZE / 2


@pytest.mark.parametrize("orders", ["CC", "FF", "CF"])
def test_a_difference_is_measured_over_all_parts_of_a_tensor(orders):
    expected = np.ones((1000, 300))
    expected[0, :2] = 8, np.inf
    actual = expected.copy()
    actual[500, 7], actual[999, 299] = 3, 2
    files = [
        written_by(np.save, each.copy(order)) for each, order in zip((expected, actual), orders, strict=True)
    ]
    assert differences(*files) == ["f: 2 of 300,000 elements differ, by up to 2 (0.25 of its largest)"]
    assert differences(*files, rtol=0.25) == []


def test_unknown_bytes_differ_from_a_late_byte_on():
    data = b"\1" * 3_000_000
    for other in (data[:2_500_000], data[:2_500_000] + b"\2" * 500_000):
        assert "from byte 2,500,000 on" in differences(data, other)[0]
