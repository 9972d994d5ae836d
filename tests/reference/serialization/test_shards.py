"""Sharded snapshots as files: in one process, with other tools, damaged, and with hostile contents."""

import dataclasses
import os
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import trainref
from trainref.serialization import DamagedFileError, NewerFormatError, pickle_file
from trainref.serialization.manifest import Manifest, read_manifest, shard_name, write_manifest
from trainref.serialization.shard_reader import ShardFiles, ShardReader
from trainref.serialization.shard_writer import STATE, Piece, ShardEncoder, shard_entries, write_shard
from trainref.training.shard_plan import even_spans

SAMPLE = Path(__file__).parents[1] / "distributed/data/sharded/checkpoints"


@pytest.fixture
def manifest(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "checkpoints") / "snapshot_iter_7.pdz"


def shards_of(manifest):
    return sorted(manifest.parent.glob("*.shards/*"))


def commit(folder, entries_by_rank):
    draft = Manifest(1, "0" * 12, (), {}, True)
    (folder / draft.folder_name).mkdir()
    encoders = list(map(ShardEncoder, entries_by_rank))
    for rank, encoder in enumerate(encoders):
        write_shard(folder / draft.folder_name / shard_name(rank), encoder)
    write_manifest(
        dataclasses.replace(draft, shards=tuple(each.record for each in encoders)), folder / "s.pdz"
    )
    return folder / "s.pdz"


def in_pieces(array, edges):
    state = {"iteration": 1, "w": array}
    pieces = [Piece(start, array[start:stop]) for start, stop in edges]
    return [shard_entries(state, {id(array): (("w",), piece)})[0] for piece in pieces]


def test_the_stored_sample_holds_what_the_single_file_of_the_same_job_does(manifest):
    found = trainref.load(manifest, return_numpy=True)
    expected = trainref.load(SAMPLE.parents[1] / "one_file/checkpoints" / manifest.name, return_numpy=True)
    assert found.keys() >= expected.keys()
    for one, other in [(found, expected), (found["ranks"][0], expected["ranks"][0])]:
        assert list(one["main_params"]) == list(other["main_params"])
        for key, weight in other["main_params"].items():
            np.testing.assert_allclose(one["main_params"][key], weight, atol=0.02, strict=True)


def test_safetensors_opens_the_shards_and_the_pieces_join_to_the_weights(manifest):
    safetensors = pytest.importorskip("safetensors.numpy")
    pieces = {}
    for path in shards_of(manifest):
        entries = safetensors.load_file(path)
        np.testing.assert_equal(trainref.load(path, return_numpy=True), entries)
        pieces |= entries
    for key, weight in trainref.load(manifest, return_numpy=True)["main_params"].items():
        if "layers.1._" not in key:
            own = [
                each.reshape(-1) for name, each in pieces.items() if name.startswith(f"main_params/{key}[")
            ]
            np.testing.assert_equal(np.concatenate(own), weight.reshape(-1))


def test_a_manifest_without_its_shards_names_them(manifest, tmp_path):
    shutil.copy(manifest, tmp_path / "best.pdz")
    with pytest.raises(DamagedFileError, match=r"best\.pdz.*\.shards.*rank_0.*rank_1.*self-contained"):
        trainref.load(tmp_path / "best.pdz")


def test_a_link_to_a_manifest_loads(manifest, tmp_path):
    (tmp_path / "latest.pdz").symlink_to(manifest)
    assert trainref.load(tmp_path / "latest.pdz")["iteration"] == 7


def test_a_reader_of_version_1_refuses_a_manifest(manifest, monkeypatch):
    monkeypatch.setattr(pickle_file, "MANIFEST_VERSION", 1)
    with pytest.raises(NewerFormatError, match="version 2"):
        trainref.load(manifest)


def test_any_flip_or_cut_of_any_file_is_found(manifest):
    chance = random.Random(0)
    for path in [manifest, *shards_of(manifest)]:
        whole = path.read_bytes()
        for position in [
            *range(9),
            *range(len(whole) - 9, len(whole)),
            *chance.sample(range(len(whole)), 40),
        ]:
            flipped = bytearray(whole)
            flipped[position] ^= 1 << chance.randrange(8)
            for damaged in (flipped, whole[:position]):
                path.write_bytes(damaged)
                with pytest.raises(DamagedFileError, match=path.name):
                    trainref.load(manifest)
        path.write_bytes(whole)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_a_shard_that_is_no_file_is_refused(manifest, make):
    (path := shards_of(manifest)[1]).unlink()
    make(path)
    with pytest.raises(DamagedFileError, match="rank_1"):
        trainref.load(manifest)


@pytest.mark.parametrize(
    "fields",
    [
        {"save_id": "../../../etc"},
        {"save_id": "0" * 12 + "\n"},
        {"iteration": "7/.."},
        {"iteration": 10**5000},
        {"shards": ()},
        {"shards": [(2**62, "")] * 2},
        {"shards": [(-1, "")]},
        {"shards": [("a", 1, 2)]},
        {"observation": None},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_hostile_manifest_is_refused(manifest, fields):
    write_manifest(dataclasses.replace(read_manifest(manifest), **fields), manifest)
    with pytest.raises(DamagedFileError):
        trainref.load(manifest)


@pytest.mark.parametrize(
    ("row", "number", "words"),
    [
        (("w", True, np.empty(0), [2**40]), 0, "more bytes than the shards have"),
        (("w", True, np.empty(0), [2**62, 2**62]), 0, "larger than any memory"),
        (("w", True, np.empty(0), [-1]), 0, "not a size"),
        (("w", True, np.empty(0), [4]), 0, "no shard holds element 0"),
        (("w", False, np.empty(0), [4]), 0, "lacks the 32 bytes"),
        (("w", True, "O", [4]), 0, "another form"),
        (("w", True, np.empty(0), [0]), 5, "its table lacks"),
    ],
)
def test_a_hostile_table_is_refused_before_anything_is_allocated(tmp_path, row, number, words):
    trainref.save({"state": {"iteration": 1, "w": np.array(number)}, "arrays": [row]}, tmp_path / "state")
    path = commit(tmp_path, [{STATE: np.frombuffer((tmp_path / "state").read_bytes(), np.uint8)}])
    tracemalloc.start()
    try:
        with pytest.raises(DamagedFileError, match=words):
            trainref.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_shard_runs_no_code(tmp_path):
    code = b"\x80\x02cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "ran")
    with pytest.raises(DamagedFileError):
        trainref.load(commit(tmp_path, [{STATE: np.frombuffer(code, np.uint8)}]))
    assert not (tmp_path / "ran").exists()


def test_any_range_is_read_from_only_the_blocks_that_hold_it(tmp_path):
    array, chance = np.arange(900_000, dtype="i4"), random.Random(0)
    manifest = read_manifest(
        commit(tmp_path, in_pieces(array, [(0, 1), (1, 1), (1, 600_001), (600_001, None)]))
    )
    files, fetched = ShardFiles(manifest, tmp_path), []

    def fetch(rank, offset, out):
        fetched.append(len(out))
        files.fetch(rank, offset, out)

    reader = ShardReader(manifest, fetch, first=2)
    unread = reader.state(0)["w"].array
    for _ in range(50):
        start, stop = sorted(chance.choices(range(array.size + 1), k=2))
        fetched.clear()
        reader.read_into(unread, start, out := np.empty(stop - start, "i4"))
        np.testing.assert_equal(out, array[start:stop])
        assert sum(fetched) < out.nbytes + 600_000


def test_even_spans_cover_each_array_once():
    chance = random.Random(0)
    for _ in range(200):
        arrays = [
            (chance.choice([0, 1, 3, 50]), chance.choice([1, 2, 4, 8])) for _ in range(chance.randrange(6))
        ]
        ranks = chance.randint(1, 9)
        by_rank = [even_spans(arrays, rank, ranks) for rank in range(ranks)]
        for (size, _), spans in zip(arrays, zip(*by_rank, strict=True), strict=True):
            assert [index for span in spans for index in span] == list(range(size))
        loads = [
            sum(len(span) * item for span, (_, item) in zip(each, arrays, strict=True)) for each in by_rank
        ]
        assert max(loads) - min(loads) <= 16
