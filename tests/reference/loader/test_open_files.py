"""Workers do not share a position in a file that the dataset has open."""

import multiprocessing

import pytest

from reference.loader.datasets import Calling, Stream, flat
from trainref.io import DataLoader


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(8)))
    return tmp_path / "rows"


def test_workers_that_seek_at_once_read_their_own_rows(path):
    both_have_sought = multiprocessing.Barrier(2, timeout=60)

    def read(index):
        file.seek(index)
        both_have_sought.wait()
        return file.read(1)[0]

    with path.open("rb", buffering=0) as file:
        path.unlink()
        assert flat(DataLoader(Calling(8, read), num_workers=2)) == [*range(8)]
        assert file.tell() == 0


def test_each_epoch_of_a_stream_begins_at_the_parents_position(path):
    with path.open("rb", buffering=0) as file:
        file.read(2)
        loader = DataLoader(Stream(file.read), num_workers=1)
        assert flat(loader) == flat(loader) == [*range(2, 8)]


def test_workers_still_write_after_each_other(path):
    with path.open("wb", buffering=0) as file:
        flat(DataLoader(Calling(8, lambda index: file.write(bytes([index]))), num_workers=2))
    assert sorted(path.read_bytes()) == [*range(8)]
