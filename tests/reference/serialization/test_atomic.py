"""A write is synced and all or nothing, and what a killed one leaves can be cleared."""

import errno
import os
import signal
import stat
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import trainref
from trainref.storage.atomic import atomic_write, remove_partials


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_data_is_synced_before_the_rename_and_folders_after(tmp_path, monkeypatch):
    path = tmp_path / "new" / "file"
    synced = []

    def record(descriptor):
        status = os.fstat(descriptor)
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        synced.append((status.st_ino, size, path.exists()))

    monkeypatch.setattr(os, "fsync", record)
    with atomic_write(path) as file:
        file.write(b"data")
    assert synced == [
        (tmp_path.stat().st_ino, None, False),
        (path.stat().st_ino, 4, False),
        (path.parent.stat().st_ino, None, True),
    ]


def test_an_interrupted_write_leaves_the_old_file_and_no_litter(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (tmp_path / "file").read_bytes() == b"old"
    assert names_in(tmp_path) == ["file"]


def test_a_failed_sync_raises_naming_the_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainref.save("old", tmp_path / "state.pdz")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space") as caught:
        trainref.save("new", tmp_path / "state.pdz")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(tmp_path / "state.pdz"))
    assert trainref.load(tmp_path / "state.pdz") == "old"
    assert names_in(tmp_path) == ["state.pdz"]


SAVE_PAST_A_SIZE_LIMIT = """
import resource, signal, sys
import numpy as np
from trainref import save
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
save({"a": np.zeros(100_000)}, sys.argv[1])
"""


def save_past_a_size_limit(path, signal_action):
    trainref.save({"a": np.ones(1)}, path)
    command = [sys.executable, "-c", SAVE_PAST_A_SIZE_LIMIT, path, signal_action]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert trainref.load(path)["a"].tolist() == [1]
    return child


@pytest.mark.parametrize("name", ["state.pdz", "state.safetensors"])
def test_a_write_that_fails_midway_raises_naming_the_file(tmp_path, name):
    child = save_past_a_size_limit(tmp_path / name, "SIG_IGN")
    assert f"File too large: '{tmp_path / name}'" in child.stderr
    assert names_in(tmp_path) == [name]


def test_only_a_killed_writers_matching_partial_is_removed(tmp_path):
    assert save_past_a_size_limit(tmp_path / "snapshot_1.pdz", "SIG_DFL").returncode == -signal.SIGXFSZ
    (killed,) = tmp_path.glob(".*.partial")
    strangers = [".other.pdz.0123456789ab.partial", ".snapshot_1.pdz.mine.partial"]
    for name in strangers:
        (tmp_path / name).touch()
    with atomic_write(tmp_path / "snapshot_2.pdz"):
        remove_partials(tmp_path, "snapshot_*.pdz")
    assert not killed.exists()
    assert names_in(tmp_path) == [*strangers, "snapshot_1.pdz", "snapshot_2.pdz"]


def test_an_error_about_another_file_keeps_its_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"), atomic_write(tmp_path / "file"):
        (tmp_path / "absent").read_bytes()


def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    for name in ["pipe", "folder", "file/state.pdz"]:
        with pytest.raises(OSError, match=name):
            trainref.save(1, tmp_path / name)
    assert (tmp_path / "pipe").is_fifo()


def test_permissions_are_those_of_a_plain_write(tmp_path):
    path = tmp_path / "state.pdz"
    (tmp_path / "plain").touch()
    trainref.save(1, path)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    trainref.save(2, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_permissions_are_kept_where_locks_fail(tmp_path, monkeypatch, mode):
    path = tmp_path / "state.pdz"
    path.touch()
    path.chmod(mode)
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    trainref.save(2, path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_private_file_is_private_from_the_start(tmp_path, monkeypatch):
    path = tmp_path / "state.pdz"
    path.touch(0o600)
    monkeypatch.setattr(os, "fchmod", Mock(side_effect=PermissionError))
    trainref.save(2, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_link_is_replaced_and_its_target_left_alone(tmp_path):
    trainref.save("original", tmp_path / "original.pdz")
    (tmp_path / "link.pdz").symlink_to("original.pdz")
    trainref.save("new", tmp_path / "link.pdz")
    assert [trainref.load(tmp_path / name) for name in ("original.pdz", "link.pdz")] == ["original", "new"]


def test_the_longest_file_name_can_be_saved(tmp_path):
    trainref.save(1, tmp_path / ("x" * 255))
    assert trainref.load(tmp_path / ("x" * 255)) == 1
