"""The helper that the fixes for the Trainer and Accelerate tell a user to copy."""

import runpy

import pytest

from auditing import EXAMPLES

HELPER = runpy.run_path(EXAMPLES / "safe_folders.py")
commit, newest = HELPER["commit"], HELPER["newest"]


def save(out, name):
    (out / f"checkpoint-{name}" / "shards").mkdir(parents=True)
    (out / f"checkpoint-{name}" / "shards" / "0").write_text(f"weights {name}")


def kept(out):
    return {each.name.removeprefix("checkpoint-") for each in out.iterdir()}


def test_only_a_committed_folder_is_the_newest(tmp_path):
    assert newest(tmp_path / "absent") is None
    for step in (9, 10):
        save(tmp_path, step)
        commit(tmp_path, step)
    save(tmp_path, 11)
    assert newest(tmp_path) == str(tmp_path / "checkpoint-10")


def test_it_keeps_the_newest_the_best_and_what_is_not_a_step(tmp_path):
    save(tmp_path, "final")
    for step in range(1, 6):
        save(tmp_path, step)
        commit(tmp_path, step, best=str(tmp_path / "checkpoint-2"))
    assert kept(tmp_path) == {"2", "4", "5", "final"}


def test_an_unfinished_folder_does_not_count_as_one_that_is_kept(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path, step)
    commit(tmp_path, 1)
    commit(tmp_path, 3)
    assert "1" in kept(tmp_path)


def test_a_run_from_before_the_helper_is_not_started_over(tmp_path):
    save(tmp_path, 1)
    assert newest(tmp_path) is None
    save(tmp_path, 2)
    with pytest.raises(ValueError, match="checkpoint-2 is finished, call commit"):
        newest(tmp_path)


def test_a_damaged_folder_stops_the_job(tmp_path):
    save(tmp_path, 1)
    commit(tmp_path, 1)
    (tmp_path / "checkpoint-1" / "shards" / "0").write_text("weights 0")
    with pytest.raises(ValueError, match="shards/0 is damaged"):
        newest(tmp_path)


def test_the_output_folder_may_be_a_link(tmp_path):
    save(tmp_path / "disk", 1)
    (tmp_path / "out").symlink_to("disk")
    commit(tmp_path / "out", 1)
    assert newest(tmp_path / "out") == str(tmp_path / "out" / "checkpoint-1")
