"""What is on disk, and what is said, when a run ends at its limit or by Ctrl-C."""

import os
import signal

import pytest

from reference.training.toy_job import bits, contents, make_trainer, run_script, saved, train
from trainref.training import Extension, TimeTrigger


def interrupt(trainer, after_steps, *places):
    def fault(place):
        if place in places and trainer.updater.state.iteration == after_steps:
            signal.raise_signal(signal.SIGINT)

    trainer.updater.fault = fault


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("loader", ["shuffled", "stream"])
@pytest.mark.parametrize(("steps", "left"), [(3, [3]), (9, [5, 9]), (11, [10, 11])])
def test_the_last_step_is_on_disk_and_can_be_trained_further(tmp_path, steps, left, loader, background):
    options = {"every": (1, "epoch"), "max_size": 2, "loader": loader, "background": background}
    train(tmp_path / "a", steps, **options)
    assert saved(tmp_path / "a") == left
    assert bits(train(tmp_path / "a", 13, **options)) == bits(train(tmp_path / "b", 13, **options))


class AfterChecks:
    def __init__(self, limit):
        self.limit, self.checks = limit, []

    def __call__(self, trainer):
        self.checks.append(trainer.updater.state.iteration)
        return len(self.checks) == self.limit

    def state_dict(self):
        return {"checks": self.checks}

    def set_state_dict(self, state):
        self.checks = state["checks"]


def test_a_stop_trigger_with_state_is_asked_once_about_the_last_step(tmp_path):
    train(tmp_path, AfterChecks(4), every=100)
    assert train(tmp_path, AfterChecks(4), every=100).updater.seen == []
    assert train(tmp_path, AfterChecks(7), every=100).stop_trigger.checks == list(range(7))


def test_a_job_that_has_used_up_its_time_gets_no_more(tmp_path):
    def run():
        trainer = make_trainer(tmp_path, TimeTrigger(1000), every=100)
        trainer.extend(lambda t: setattr(t, "_clock_zero", t._clock_zero - 400))
        trainer.run()
        return len(trainer.updater.seen)

    assert [run(), run()] == [3, 0]


def test_a_start_says_that_it_resumes_or_is_finished(tmp_path, caplog):
    def said(steps):
        caplog.clear()
        train(tmp_path, steps)
        return [record.getMessage() for record in caplog.records]

    folder = tmp_path / "checkpoints"
    assert said(3) == []
    assert said(4) == [f"Resuming after iteration 3, from {folder}"]
    before = contents(tmp_path)
    assert said(4)[1:] == ["The job is already finished, at iteration 4; no step was made"]
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_it_says_so_where_logging_is_not_set_up(tmp_path):
    train(tmp_path, 2)
    said = run_script(tmp_path, 2).stderr
    assert "Resuming after iteration 2" in said
    assert "already finished" in said


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("place", ["after-read", "after-backward", "after-step"])
def test_ctrl_c_ends_the_step_and_saves(tmp_path, place, background, capfd):
    trainer = make_trainer(tmp_path / "a", 9, every=2, background=background)
    interrupt(trainer, 2, place)
    watcher, errors = Extension(), []
    watcher.on_error = lambda _, error, __: errors.append(type(error))
    trainer.extend(watcher, trigger=lambda _: False)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert (saved(tmp_path / "a"), errors) == ([2, 3], [KeyboardInterrupt])
    assert "Ctrl-C again" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert bits(train(tmp_path / "a", 9)) == bits(train(tmp_path / "b", 9))


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    trainer = make_trainer(tmp_path, 9, every=2)
    interrupt(trainer, 3, "after-read", "after-backward")
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert (saved(tmp_path), len(trainer.updater.seen)) == ([2], 3)


def test_ctrl_c_in_the_last_save_neither_cuts_it_nor_goes_unheard(tmp_path, monkeypatch):
    trainer, sync, sent = make_trainer(tmp_path, 4, every=100), os.fsync, []

    def interrupted_sync(descriptor):
        if trainer.updater.state.iteration and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", interrupted_sync)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert saved(tmp_path) == [4]


def test_a_programs_own_handler_keeps_ctrl_c(tmp_path, request):
    heard = []
    before = signal.signal(signal.SIGINT, lambda *_: heard.append(1))
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    trainer = make_trainer(tmp_path, 4)
    interrupt(trainer, 1, "after-read")
    trainer.run()
    assert (heard, saved(tmp_path)[-1]) == ([1], 4)


@pytest.mark.slow
def test_ctrl_c_at_a_terminal_reaches_the_workers_too(tmp_path):
    result = run_script(tmp_path, 9, every=100, loader="workers", signal_group_at=1, number=signal.SIGINT)
    assert (result.returncode, saved(tmp_path)) == (-signal.SIGINT, [2])
    assert result.stderr.count("Traceback") == 1
