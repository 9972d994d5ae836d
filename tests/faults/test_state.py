import os
from pathlib import Path

import pytest

from trainconform.faults import damage
from trainconform.faults.content import ContentStore
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.hook_recorder import HookRecorder
from trainconform.faults.state import resolve, restore, take


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run" / "a" / "empty").mkdir(parents=True)
    (tmp_path / "run" / "a" / "file").write_bytes(b"data")
    (tmp_path / "run" / "twin").hardlink_to(tmp_path / "run" / "a" / "file")
    (tmp_path / "run" / "last").symlink_to("a")
    os.utime(tmp_path / "run" / "a", (5, 5))
    return tmp_path / "run"


def test_a_state_restores_contents_links_and_times(folder):
    taken = take(folder)
    (folder / "stray").touch()
    restore(taken, folder)
    assert take(folder) == taken
    assert {name: each.mtime_ns for name, each in take(folder).items()} == {
        name: each.mtime_ns for name, each in taken.items()
    }
    assert (folder / "twin").samefile(folder / "a" / "file")


def test_damage_reaches_each_name_of_a_file(folder):
    restore(damage.flipped(take(folder), "twin", 0), folder)
    assert (folder / "a" / "file").read_bytes() == b"eata"


def test_a_name_is_followed_through_links_and_not_out_of_the_folder(folder):
    (folder / "whole").symlink_to(folder / "last")
    (folder / "data").symlink_to("/etc")
    state = take(folder)
    assert resolve(state, "whole/empty/../file", folder) == ("a/file", ["whole", "last"])
    assert resolve(state, "data/passwd", folder)[0] is resolve(state, "../x", folder)[0] is None


def test_without_strace_a_change_within_one_tick_of_the_file_times_is_seen(folder, monkeypatch):
    def in_whole_seconds(path, real=os.lstat):
        status = real(path)
        return os.stat_result(status[:10], {"st_mtime_ns": 10**9, "st_ctime_ns": 10**9})

    monkeypatch.setattr(os, "lstat", in_whole_seconds)
    writer = HistoryWriter(folder, take(folder), ContentStore())
    recorder = HookRecorder(writer, folder.parent)
    for data in (b"more", b"last"):
        Path(folder, "twin").write_bytes(data)
        recorder._scan()
        assert writer.state["a/file"].content.read() == data
    recorder.close()
