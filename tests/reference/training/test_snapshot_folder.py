"""Rotation, and what becomes of a folder that is moved, damaged, full or in use."""

import errno
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest

import trainref
from reference.training.toy_job import bits, contents, make_trainer, run_script, saved, train
from trainref.serialization import DamagedFileError, NewerFormatError
from trainref.training import Snapshot, report, snapshot_folder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def snapshot(out, iteration):
    return out / "checkpoints" / f"snapshot_iter_{iteration}.pdz"


def records(out):
    return [json.loads(line) for line in (out / "checkpoints/records.jsonl").read_text().splitlines()]


def cut(path):
    path.write_bytes(path.read_bytes()[:1000])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def replace_by_weights(path):
    trainref.save({"weight": trainref.ones([2])}, path)


def first_step(trainer):
    return trainer.updater.seen[0][0] + 1


def train_with_scores(out, scores, **options):
    trainer = make_trainer(out, len(scores), keep_best="score", **options)
    trainer.extend(lambda t: report("score", scores[t.updater.state.iteration - 1]))
    trainer.run()
    return trainer.get_extension("snapshot").best_path


@pytest.mark.parametrize(("limit", "left"), [(1, [11]), (3, [9, 10, 11]), (-1, list(range(1, 12)))])
@pytest.mark.parametrize("background", [False, True])
def test_the_newest_remain_and_are_recorded(tmp_path, limit, left, background):
    train(tmp_path, 11, max_size=limit, background=background)
    assert saved(tmp_path) == left
    assert [(list(record), record["path"], record["iteration"]) for record in records(tmp_path)] == [
        (["time", "path", "iteration"], str(snapshot(tmp_path, each)), each) for each in left
    ]
    assert {"epoch", "iteration", "main_params", "main_optimizer"} <= set(
        trainref.load(snapshot(tmp_path, 11))
    )
    assert len(list((tmp_path / "checkpoints").iterdir())) == len(left) + 1


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_best_outlives_restarts_until_it_is_beaten(tmp_path, mode, sign):
    scores = [sign * score for score in [float("nan"), 1, 3, 1, 4, 5, 6, 0, 7, 8]]
    for steps, left in [(5, [2, 4, 5]), (7, [2, 6, 7]), (8, [7, 8]), (10, [8, 9, 10])]:
        train_with_scores(tmp_path, scores[:steps], max_size=2, mode=mode)
        assert saved(tmp_path) == left
        (tmp_path / "checkpoints/records.jsonl").unlink()


@pytest.mark.parametrize("limit", [1, -1])
def test_best_path_names_an_earlier_runs_snapshot(tmp_path, limit):
    train_with_scores(tmp_path, [3, 1, 2], max_size=limit)
    assert train_with_scores(tmp_path, [3, 1, 2, 4], max_size=limit) == snapshot(tmp_path, 2)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("stops", [[20], [5, 6, 7, 20]])
def test_an_evaluation_between_two_saves_is_saved_if_it_is_the_best(tmp_path, stops, background):
    scores = {3: 5, 6: 2, 9: 4, 12: 3, 15: 2, 18: 6}
    for stop in stops:
        trainer = make_trainer(tmp_path, stop, every=10, max_size=1, keep_best="score", background=background)
        trainer.extend(lambda t: report("score", scores[t.updater.state.iteration]), trigger=(3, "iteration"))
        trainer.run()
    assert saved(tmp_path) == [6, 20]


def test_a_value_of_every_step_causes_no_extra_save(tmp_path):
    train_with_scores(tmp_path, [6, 5, 4, 3, 2, 1], max_size=-1, every=3)
    assert saved(tmp_path) == [3, 6]


def test_files_removed_during_a_run_do_not_count_toward_the_limit(tmp_path):
    trainer = make_trainer(tmp_path, 5, max_size=3)
    trainer.extend(lambda _: snapshot(tmp_path, 4).unlink(), trigger=(5, "iteration"))
    trainer.run()
    assert saved(tmp_path) == [record["iteration"] for record in records(tmp_path)] == [2, 3, 5]


def test_a_save_looks_at_no_more_files_when_more_are_kept(tmp_path, monkeypatch):
    def looks_in_last_save(keep):
        trainer, looked_at, real = make_trainer(tmp_path / str(keep), keep + 2, max_size=keep), [], os.stat
        trainer.extend(lambda _: looked_at.clear())
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda path, **rest: looked_at.append(path) or real(path, **rest))
            trainer.run()
        return len(looked_at)

    assert looks_in_last_save(30) == looks_in_last_save(3) > 0


def test_a_best_that_is_never_reported_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="keep_best='los' kept nothing"):
        train(tmp_path, 2, keep_best="los")


def test_a_lowered_limit_and_a_removed_file_are_taken_in_stride(tmp_path):
    train(tmp_path, 5)
    snapshot(tmp_path, 2).unlink()
    trainer = make_trainer(tmp_path, 6, max_size=2)
    trainer.extend(lambda _: snapshot(tmp_path, 4).unlink())
    trainer.run()
    assert saved(tmp_path) == [5, 6]


def test_a_copy_with_reversed_times_resumes_and_spares_all_else(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    train(original, 10, max_size=2)
    before = contents(original)
    shutil.copytree(original, copy)
    os.utime(snapshot(copy, 10), (1, 1))
    names = ["snapshot_iter_10.pdz.bak", "snapshot_iter_final.pdz", "snapshot_iter_01.pdz", "notes.tmp"]
    for name in names:
        (copy / "checkpoints" / name).write_text("mine")
    snapshot(copy, 1).mkdir()

    assert first_step(train(copy, 12, max_size=2)) == 11
    ours = ["snapshot_iter_1.pdz", "snapshot_iter_11.pdz", "snapshot_iter_12.pdz", "records.jsonl"]
    assert {path.name for path in (copy / "checkpoints").iterdir()} == {*names, *ours}
    assert contents(original) == before


def test_a_relative_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = make_trainer("out", 3, max_size=1)
    trainer.extend(lambda _: os.chdir(tmp_path / "out"))
    trainer.run()
    assert saved(tmp_path / "out") == [3]


@pytest.mark.parametrize("text", [None, "", '{"time": "2026", "pa', "\0\0\0\n[1]\n"])
def test_lost_or_torn_records_are_rebuilt(tmp_path, text):
    train(tmp_path, 2, max_size=-1)
    path = tmp_path / "checkpoints/records.jsonl"
    path.unlink() if text is None else path.write_text(text)
    assert first_step(train(tmp_path, 3, max_size=-1)) == 3
    assert [record["iteration"] for record in records(tmp_path)] == [1, 2, 3]


@pytest.mark.parametrize("damage", [cut, flip, replace_by_weights])
def test_a_damaged_newest_is_set_aside_each_time(tmp_path, damage):
    straight = train(tmp_path, 4)
    for suffix in [".damaged", ".damaged.1"]:
        damage(snapshot(tmp_path, 4))
        damaged = snapshot(tmp_path, 4).read_bytes()
        with pytest.warns(UserWarning, match="set aside.*Resuming from snapshot_iter_3"):
            resumed = train(tmp_path, 4)
        assert (first_step(resumed), bits(resumed)) == (4, bits(straight))
        assert (tmp_path / "checkpoints" / f"snapshot_iter_4.pdz{suffix}").read_bytes() == damaged


def test_a_removed_newest_gets_a_warning(tmp_path):
    train(tmp_path, 2)
    snapshot(tmp_path, 2).unlink()
    with pytest.warns(UserWarning, match="snapshot_iter_2.pdz was saved, but is gone"):
        assert first_step(train(tmp_path, 3)) == 2


@pytest.mark.parametrize("damage", [cut, os.remove])
def test_with_no_good_snapshot_it_stops_at_every_start(tmp_path, damage):
    train(tmp_path, 2)
    for iteration in (1, 2):
        damage(snapshot(tmp_path, iteration))
    before = contents(tmp_path)
    for _ in range(2):
        with pytest.raises(DamagedFileError, match="no good snapshot"):
            train(tmp_path, 3)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("cause", ["newer", "shape", "missing key", "extra key", "loader"])
def test_a_snapshot_that_cannot_be_used_is_refused_with_nothing_changed(tmp_path, cause):
    train(tmp_path, 4)
    cut(snapshot(tmp_path, 4))
    state = trainref.load(snapshot(tmp_path, 3))
    if cause == "newer":
        state["snapshot_version"] += 1
    elif cause == "missing key":
        del state["main_params"]["3.bias"]
    elif cause == "extra key":
        state["main_params"]["4.bias"] = trainref.ones([1])
    trainref.save(state, snapshot(tmp_path, 3))
    options = {"shape": {"width": 7}, "loader": {"loader": "stream"}}.get(cause, {})
    trainer = make_trainer(tmp_path, 5, max_size=1, **options)
    before = contents(tmp_path), bits(trainer)[1]
    with pytest.raises(NewerFormatError if cause == "newer" else ValueError, match=r"snapshot_iter_3\.pdz"):
        trainer.run()
    assert (contents(tmp_path), bits(trainer)[1]) == before


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("steps", [2, 4])
def test_a_failed_write_is_raised_and_keeps_the_last_snapshot(tmp_path, monkeypatch, background, steps):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    train(tmp_path, 1)
    trainer = make_trainer(tmp_path, steps, max_size=1, background=background)
    trainer.extend(lambda _: monkeypatch.setattr(os, "fsync", full_disk))
    with pytest.raises(OSError, match="No space left"):
        trainer.run()
    monkeypatch.undo()
    assert first_step(train(tmp_path, 3)) == 2


def test_a_snapshot_that_cannot_be_looked_at_is_not_taken_for_absent(tmp_path, monkeypatch):
    train(tmp_path, 2)
    before, stat = contents(tmp_path), os.stat

    def failing(path, **options):
        if str(path).endswith(".pdz"):
            raise OSError(errno.EIO, "Input/output error")
        return stat(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", failing)
        with pytest.raises(OSError, match="Input/output error"):
            train(tmp_path, 4)
    assert contents(tmp_path) == before


def test_a_background_save_holds_the_state_at_its_call(tmp_path, monkeypatch):
    went_on = threading.Event()

    def late_save(state, path):
        assert went_on.wait(60)
        trainref.save(state, path)

    monkeypatch.setattr(snapshot_folder, "save", late_save)
    trainer = make_trainer(tmp_path / "a", 3, every=2, background=True)
    trainer.extend(lambda _: went_on.set(), trigger=(3, "iteration"))
    trainer.run()
    trainer.updater.load(snapshot(tmp_path / "a", 2))
    assert bits(trainer) == bits(train(tmp_path / "b", 2))


def test_file_and_folder_are_synced_before_the_old_snapshot_goes(tmp_path, monkeypatch):
    events, fsync = [], os.fsync

    def note_sync(descriptor):
        events.append(
            (os.path.samestat(os.fstat(descriptor), (tmp_path / "checkpoints").stat()), saved(tmp_path))
        )
        fsync(descriptor)

    train(tmp_path, 1)
    trainer = make_trainer(tmp_path, 2, max_size=1)
    trainer.extend(lambda _: monkeypatch.setattr(os, "fsync", note_sync))
    trainer.run()
    assert events[:2] == [(False, [1]), (True, [1, 2])]
    assert saved(tmp_path) == [2]


def test_a_second_job_is_refused_while_the_first_runs(tmp_path):
    def intrude(_):
        with pytest.raises(RuntimeError, match="another job"):
            train(tmp_path, 9)

    trainer = make_trainer(tmp_path, 2)
    trainer.extend(intrude)
    trainer.run()
    assert first_step(train(tmp_path, 3)) == 3


def test_the_lock_dies_with_its_owner_though_a_forked_child_lives(tmp_path):
    script = f"""
import os, pathlib, sys
from trainref.storage.path_lock import PathLock
PathLock(pathlib.Path({str(tmp_path / "checkpoints")!r}))
if os.fork() == 0:
    print("forked", flush=True)
    sys.stdin.read()
os._exit(0)
"""
    (tmp_path / "checkpoints").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        assert job.stdout.readline() == b"forked\n"
        job.wait()
        assert first_step(train(tmp_path, 1)) == 1


@pytest.mark.slow
def test_a_kill_at_any_file_operation_loses_no_finished_save(tmp_path):
    straight = train(tmp_path / "straight", 4)
    train(tmp_path / "start", 1)
    for operation in range(1, 100):
        out = shutil.copytree(tmp_path / "start", tmp_path / str(operation))
        result = run_script(out, 3, max_size=1, kill_at_file_operation=operation)
        resumed = train(out, 4, max_size=1)
        assert first_step(resumed) >= int(["2", *result.stdout.split()][-1])
        assert bits(resumed) == bits(straight)
        assert sorted(path.name for path in contents(out)) == ["records.jsonl", "snapshot_iter_4.pdz"]
        if result.returncode != -signal.SIGKILL:
            break
    assert (result.returncode, operation > 15) == (0, True)


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 0},
        {"max_size": -2},
        {"max_size": 2.0},
        {"mode": "best"},
        {"keep_best": True},
        {"background": 1},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Snapshot(**options)


@pytest.mark.paddle
def test_paddle_loads_our_snapshot(tmp_path):
    if not importlib.util.find_spec("paddle"):
        pytest.skip("needs paddlepaddle")
    weight = train(tmp_path, 2, style="own-accumulating").updater.model[0].weight
    script = "import paddle, sys; print(paddle.load(sys.argv[1])['main_params']['0.weight'].tolist())"
    result = subprocess.run(
        [sys.executable, "-c", script, snapshot(tmp_path, 2)], capture_output=True, text=True
    )
    assert result.stdout.splitlines()[-1:] == [str(weight.tolist())], result.stderr
