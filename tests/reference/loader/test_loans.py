"""Large batches, which a worker lends and the loader maps."""

import errno
import gc
import os
import resource
import socket
from collections import deque
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import trainref
from reference.loader.datasets import Calling, holdings
from trainref.io import DataLoader, loans, memory_files
from trainref.io.channel import Channel
from trainref.io.collate import default_collate
from trainref.io.packing import decode_array, encode_array, pack

ROW = 1 << 14  # two of float32 make a batch that is lent


@pytest.fixture(autouse=True, scope="module")
def small_loans():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loans, "MIN_BYTES", 8 * ROW)
        yield


@pytest.fixture(autouse=True, scope="module")
def on_the_host():
    """A GPU's batches are copies, so only the CPU's show the mappings."""
    device = trainref.get_device()
    trainref.set_device("cpu")
    yield
    trainref.set_device(device)


def large(batches):
    return Calling(2 * batches, lambda index: np.full(ROW, index // 2, np.float32))


def loader_of(batches, **options):
    return DataLoader(large(batches), batch_size=2, num_workers=1, **options)


def mappings():
    """The address range and the inode of each of a loader's files that this process has mapped."""
    rows = [
        line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "trainref-loader" in line
    ]
    return [(range(*(int(end, 16) for end in row[0].split("-"))), row[4]) for row in rows]


def file_of(batch):
    return next((inode for span, inode in mappings() if batch.array.ctypes.data in span), None)


def all_are(number, array):
    return bool((np.asarray(array) == number).all())


def test_batches_are_mapped_from_a_few_files_that_are_used_again():
    files = [file_of(batch) for number, batch in enumerate(loader_of(30)) if all_are(number, batch)]
    assert len(files) == 30
    assert None not in files
    assert len(set(files)) <= 2 + loans.SPARE_BATCHES


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(1, 2), st.integers(1, 3), st.lists(st.integers(0, 9), min_size=20, max_size=20))
def test_a_view_holds_its_values_however_long_it_is_kept(workers, prefetch, lifetimes):
    def sample(index):
        return np.full(ROW * (2 + index % 3 * 3), index, np.float32), np.full(2 * ROW + 1, -index)

    held = []
    loader = DataLoader(Calling(20, sample), num_workers=workers, prefetch_factor=prefetch)
    for number, (first, second) in enumerate(loader):
        held += [(number, number, first.array[0, ::97]), (number, -number, second.array[0, ::97])]
        assert all(all_are(value, view) for _, value, view in held)
        held = [each for each in held if each[0] + lifetimes[each[0]] > number]


def test_the_files_are_in_memory_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert all(map(file_of, loader_of(2)))


def test_what_the_user_writes_stays_in_that_batch():
    for number, batch in enumerate(loader_of(12)):
        assert file_of(batch)
        assert all_are(number, batch)
        batch[0, :100] = -1
        assert all_are(-1, batch[0, :100])


def test_a_user_who_overwrites_batches_gets_copies():
    files = []
    for number, batch in enumerate(loader_of(12)):
        assert all_are(number, batch)
        files.append(file_of(batch.fill_(-1)))
    assert files[0]
    assert files[4:] == [None] * 8


def test_a_fork_has_its_own_batch_after_the_parent_has_moved_on():
    batches = iter(loader_of(20))
    next(batches)
    batch = next(batches)
    assert file_of(batch)
    parents_end, childs_end = socket.socketpair()
    with parents_end, childs_end:
        if (pid := os.fork()) == 0:
            try:
                parents_end.close()
                childs_end.recv(1)
                os._exit(0 if all_are(1, batch) else 1)
            finally:
                os._exit(2)
        del batch
        assert all(all_are(number, each) for number, each in enumerate(batches, 2))
    assert os.waitpid(pid, 0)[1] == 0


def test_kept_batches_outlast_the_loader_and_hold_only_their_own_memory():
    gc.collect()
    before, mapped = holdings(), mappings()
    kept = list(loader_of(12))
    assert holdings() == before
    assert all(all_are(number, batch) for number, batch in enumerate(kept))
    assert len(mappings()) == len(mapped) + 2 + loans.SPARE_BATCHES
    kept.clear()
    assert mappings() == mapped


def test_files_that_a_fork_has_seen_are_closed():
    before, counts = holdings()[0], []
    for _ in zip(range(20), loader_of(21), strict=False):
        (worker,) = holdings()[0] - before
        counts.append(psutil.Process(worker).num_fds())
        deque(DataLoader(range(1), num_workers=1))
    assert max(counts) - min(counts) <= 2 + loans.SPARE_BATCHES


def refuse(number):
    def refusing(*_):
        raise OSError(number, os.strerror(number))

    return refusing


@pytest.mark.parametrize(
    "fault",
    [
        (loans, "anonymous_memory", refuse(errno.EMFILE)),
        (loans, "write_at", refuse(errno.ENOSPC)),
        (socket.socket, "sendmsg", refuse(errno.ETOOMANYREFS)),
    ],
    ids=lambda fault: fault[1],
)
def test_a_worker_that_cannot_lend_copies(monkeypatch, fault):
    monkeypatch.setattr(*fault)
    seen = [(all_are(number, batch), file_of(batch)) for number, batch in enumerate(loader_of(8))]
    assert seen == [(True, None)] * 8


def test_no_descriptor_left_is_an_error_after_which_the_epoch_goes_on():
    batches = iter(loader_of(4))
    next(batches)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(OSError, match="ulimit -n"):
            next(batches)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [int(batch.max()) for batch in batches] == [1, 2, 3]


def test_a_loader_inside_a_worker_yields_tensors():
    dataset = Calling(1, lambda _: sum(batch.sum() for batch in DataLoader(large(3), batch_size=2)))
    assert [batch.item() for batch in DataLoader(dataset, num_workers=1)] == [6 * ROW]


def test_short_writes_and_many_pieces(monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(
        os, "pwritev", lambda file, pieces, offset: write(file, b"".join(pieces)[:1500], offset)
    )
    pieces = [memoryview(bytes([number % 256]) * (number % 5)) for number in range(3000)]
    with memory_files.anonymous_memory() as file:
        memory_files.write_at(file, 3, pieces)
        assert file.read() == bytes(3) + b"".join(pieces)


DTYPES = arrays.scalar_dtypes() | st.sampled_from([np.dtype("q"), np.dtype("f", metadata={"unit": "m"})])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    DTYPES,
    st.sampled_from([(), (0, 3), (2, 3), (70, 64)]),
    st.sampled_from(["same", "F", "strided", "mixed"]),
)
def test_a_batch_arrives_as_it_is_stacked_without_workers(dtype, shape, layout):
    rows = [(np.arange(np.prod(shape, dtype=int)) + row).astype(dtype).reshape(shape) for row in range(2)]
    if layout == "F":
        rows = [row.T for row in rows]
    elif layout == "strided" and shape:
        rows = [row[::2] for row in rows]
    elif layout == "mixed" and dtype.kind in "biuf":
        rows[1] = rows[1].astype(np.float64)
    one, other = socket.socketpair()
    with one, other, memory_files.anonymous_memory() as file:
        sender = Channel(one, file, None, depth=2)
        sender.send(pack([encode_array(default_collate(rows, to_send=True)), encode_array(rows[0])]))
        arrived = map(decode_array, Channel(other, None, file, depth=2).receive())
    for array, expected in zip(arrived, [np.array(rows), rows[0]], strict=True):
        assert (array.shape, array.dtype.metadata) == (expected.shape, expected.dtype.metadata)
        assert array.dtype.newbyteorder("=") == expected.dtype.newbyteorder("=")
        assert array.astype(expected.dtype).tobytes() == expected.tobytes()
        assert array.flags.aligned
