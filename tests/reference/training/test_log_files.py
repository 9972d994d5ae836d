"""The log holds one job's history, and no other run's line is lost."""

import itertools
import json
import stat
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reference.training.toy_job import contents, make_trainer, saved
from trainref.training import JsonLog, Trainer, report


class Killed(Exception):
    pass


def job(out, steps, dies_after=None, seed=0, period=1):
    def die(trainer):
        if trainer.updater.state.iteration == dies_after:
            raise Killed

    trainer = make_trainer(out, steps, every=4, seed=seed)
    trainer.extend(JsonLog(), trigger=(period, "iteration"))
    trainer.extend(die, priority=0)
    with suppress(Killed):
        trainer.run()


def trial(out, steps=3):
    Trainer(make_trainer(out, 1, seed=1).updater, (steps, "iteration"), out, [JsonLog()]).run()


def steps_by_file(out):
    return {path.name: [line["iteration"] for line in lines(path)] for path in out.glob("log*")}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses(out):
    return [(line["iteration"], line["loss"]) for line in lines(out / "log.jsonl")]


@pytest.mark.parametrize("period", [1, 4])
def test_a_trial_moves_the_jobs_lines_aside_and_the_job_takes_them_back(tmp_path, period, caplog):
    job(tmp_path, 8, period=period)
    own = (tmp_path / "log.jsonl").read_bytes()
    trial(tmp_path)
    assert "moved to log.1.jsonl" in caplog.text
    assert (tmp_path / "log.1.jsonl").read_bytes() == own
    trial(tmp_path, 2)
    job(tmp_path, 12, period=period)
    assert (tmp_path / "log.jsonl").read_bytes().startswith(own)
    assert steps_by_file(tmp_path) == {
        "log.jsonl": list(range(period, 13, period)),
        "log.2.jsonl": [1, 2, 3],
        "log.3.jsonl": [1, 2],
    }


def test_lines_that_a_restart_goes_back_on_are_kept_until_they_are_written_again(tmp_path):
    job(tmp_path, 12, dies_after=7)
    job(tmp_path, 5)
    assert steps_by_file(tmp_path) == {"log.jsonl": [1, 2, 3, 4, 5], "log.undone.jsonl": [6, 7]}
    job(tmp_path, 8)
    assert steps_by_file(tmp_path) == {"log.jsonl": list(range(1, 9))}


def test_they_stay_if_the_steps_went_otherwise(tmp_path):
    job(tmp_path, 12, dies_after=6)
    trainer = make_trainer(tmp_path, 8)
    trainer.extend(JsonLog())
    trainer.updater.fault = lambda _: trainer.updater.model[3].bias.detach().fill_(1)
    trainer.run()
    assert steps_by_file(tmp_path)["log.undone.jsonl"] == [5, 6]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 11) | st.just("trial"), max_size=5))
def test_after_any_kills_and_trials_the_log_is_the_uninterrupted_runs(tmp_path_factory, events):
    out, straight = tmp_path_factory.mktemp("chain"), tmp_path_factory.mktemp("straight")
    trials_lines = []
    for event in events:
        if event == "trial":
            trial(out)
            trials_lines += lines(out / "log.jsonl")
        else:
            job(out, 12, dies_after=event)
    job(out, 12)
    job(straight, 12)
    assert losses(out) == losses(straight)
    everything = [line for path in out.glob("log*") for line in lines(path)]
    assert all(line in everything for line in trials_lines)


def test_a_trial_beside_a_running_job_is_refused(tmp_path):
    def try_beside(_):
        before = contents(tmp_path)
        with pytest.raises(RuntimeError, match=r"another job is using .*log\.jsonl"):
            trial(tmp_path)
        assert contents(tmp_path) == before

    trainer = make_trainer(tmp_path, 3)
    trainer.extend(JsonLog())
    trainer.extend(try_beside, trigger=(2, "iteration"))
    trainer.run()
    assert steps_by_file(tmp_path) == {"log.jsonl": [1, 2, 3]}


def test_moved_lines_are_as_private_as_the_log(tmp_path):
    trial(tmp_path)
    (tmp_path / "log.jsonl").chmod(0o600)
    trial(tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("log*")} == {0o600}


@pytest.mark.parametrize(
    "edit", [bytes.rstrip, lambda text: text.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf".__add__]
)
def test_a_log_that_an_editor_has_saved_loses_no_line(tmp_path, edit):
    log = tmp_path / "log.jsonl"
    job(tmp_path, 4)
    log.write_bytes(edit(log.read_bytes()))
    trial(tmp_path)
    job(tmp_path, 6)
    assert [json.loads(line)["iteration"] for line in log.read_bytes().splitlines()] == [1, 2, 3, 4, 5, 6]


def test_a_users_own_first_line_stays(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"config": 1}\n')
    trial(tmp_path)
    trial(tmp_path, 1)
    assert [line.get("iteration") for line in lines(tmp_path / "log.jsonl")] == [None, 1]


def evaluated_job(out, loader, dies_at_call=None, every=1):
    calls = itertools.count(1)

    def die(trainer):
        if next(calls) == dies_at_call:
            raise Killed

    trainer = make_trainer(out, (3, "epoch"), loader, every=every, max_size=1, keep_best="score")
    trainer.extend(lambda t: report("score", abs(t.updater.state.epoch - 2)), "evaluate", (1, "epoch"), 300)
    trainer.extend(JsonLog())
    trainer.extend(die, trigger=(1, "epoch"), priority=0)
    with suppress(Killed):
        trainer.run()
    return [(line["iteration"], line["epoch"], line.get("score")) for line in lines(out / "log.jsonl")]


@pytest.mark.filterwarnings("ignore:keep_best")
@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("dies_at_call", [None, 1, 3])
def test_an_evaluation_is_logged_with_its_step_when_the_loader_has_no_length(tmp_path, dies_at_call, every):
    evaluated_job(tmp_path / "stream", "stream", dies_at_call, every)
    found = evaluated_job(tmp_path / "stream", "stream", every=every)
    assert found == evaluated_job(tmp_path / "sized", "shuffled", every=every)
    assert found[-1] == (15, 3, 1)
    assert saved(tmp_path / "stream") == [10, 15]
