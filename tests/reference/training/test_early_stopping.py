"""Early stopping, on scores that are given by iteration."""

import math

import pytest

from reference.training.toy_job import bits, make_trainer, saved
from trainref.training import PRIORITY_WRITER, EarlyStopping, report

NAN = math.nan
SCORES = [5, 4, 4.5, 3, 3.5, 3, 3.2, 1, 1, 1, 1, 1]  # with patience 3 it stops after 7


def job(out, scores=SCORES, monitor="score", priority=None, every=100, **options):
    trainer = make_trainer(out, len(scores), "list", every=every)
    stopping = EarlyStopping(monitor, **{"patience": 3} | options)

    def score(_):
        for name in ("score", "accuracy"):
            report(name, scores[trainer.updater.state.iteration - 1])

    trainer.extend(score, priority=PRIORITY_WRITER)
    trainer.extend(stopping, trigger=(1, "iteration"), priority=priority)
    return trainer


def last_step(trainer):
    trainer.run()
    return trainer.updater.state.iteration


@pytest.mark.parametrize(
    ("scores", "options", "last", "best"),
    [
        (SCORES, {}, 7, (3, 4)),
        (SCORES, {"patience": 0}, 3, (4, 2)),
        (SCORES, {"mode": "max"}, 4, (5, 1)),
        (SCORES, {"monitor": "accuracy"}, 4, (5, 1)),
        (SCORES, {"min_delta": 2}, 4, (5, 1)),
        (SCORES, {"baseline": 4}, 3, (None, None)),
        (SCORES, {"baseline": 4.2}, 7, (3, 4)),
        ([NAN, 2, NAN, 1, NAN, math.inf, NAN, 0], {}, 7, (1, 4)),
        ([NAN] * 5, {"mode": "max"}, 3, (None, None)),
    ],
)
def test_it_stops_when_the_patience_runs_out_and_saves_that_step(tmp_path, scores, options, last, best):
    trainer = job(tmp_path, scores, **options)
    assert [last_step(trainer)] == [last] == saved(tmp_path)
    stopping = trainer.get_extension("early_stopping")
    assert stopping.stopped
    assert (stopping.best_value, stopping.best_iteration) == best


@pytest.mark.parametrize("cut", range(1, 8))
@pytest.mark.parametrize("priority", [None, -200])
def test_it_resumes_exactly_before_or_after_the_snapshot_and_stays_stopped(tmp_path, cut, priority):
    straight = job(tmp_path / "straight")
    straight.run()
    trainer = job(tmp_path / "cut", priority=priority, every=1)
    trainer.extend(lambda _: 1 / 0, trigger=(cut, "iteration"), priority=-150)
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    for steps in (7 - cut, 0):
        trainer = job(tmp_path / "cut", priority=priority, every=1)
        trainer.run()
        assert (bits(trainer), len(trainer.updater.seen)) == (bits(straight), steps)


@pytest.mark.parametrize(
    ("options", "last"), [({}, 7), ({"patience": 4}, 12), ({"monitor": "accuracy", "mode": "min"}, 11)]
)
def test_a_stopped_job_trains_on_only_with_other_settings(tmp_path, caplog, options, last):
    job(tmp_path).run()
    assert "Stopped early at iteration 7: score has not improved for 3 checks" in caplog.text
    assert last_step(job(tmp_path, **options)) == last


def test_it_checks_at_the_end_of_each_epoch_of_a_loader_with_no_length(tmp_path):
    for _ in range(2):
        trainer = make_trainer(tmp_path, 100, "stream")
        trainer.extend(lambda _: report("eval/loss", 1), trigger=(1, "epoch"), priority=PRIORITY_WRITER)
        trainer.extend(EarlyStopping(patience=2))
        assert last_step(trainer) == 15


@pytest.mark.parametrize("options", [{"monitor": "socre"}, {"priority": PRIORITY_WRITER + 1}])
def test_a_value_that_is_not_reported_is_an_error(tmp_path, options):
    with pytest.raises(ValueError, match=r"has reported only the numbers \[.*'loss'.*higher priority"):
        job(tmp_path, **options).run()


@pytest.mark.parametrize(
    "options", [{"monitor": ""}, {"mode": "lowest"}, {"patience": -1}, {"min_delta": -1}, {"baseline": NAN}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EarlyStopping(**options)
