"""Weights that are not finite never take the place of a good snapshot."""

import signal

import numpy as np
import pytest

import trainref
from reference.training.toy_job import bits, contents, make_trainer, saved, train
from trainref import nn
from trainref.serialization import DamagedFileError
from trainref.training import report


def spoil(trainer, step, tensor, value):
    def write(_):
        if trainer.updater.state.iteration == step:
            with trainref.no_grad():
                tensor[0] = value

    trainer.extend(write)


@pytest.mark.parametrize("options", [{}, {"background": True}, {"snapshot_on_error": True}])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_diverged_step_is_not_saved_and_fails_the_job(tmp_path, value, options):
    trainer = make_trainer(tmp_path / "a", 12, every=2, max_size=1, **options)
    spoil(trainer, 6, trainer.updater.model[3].bias, value)
    with pytest.raises(FloatingPointError, match=r"after step 6, 3\.bias of model 'main' holds 1 value"):
        trainer.run()
    assert saved(tmp_path / "a") == [4]
    assert bits(train(tmp_path / "a", 12)) == bits(train(tmp_path / "b", 12))


@pytest.mark.parametrize("ending", ["limit", signal.SIGTERM])
def test_nor_is_it_saved_at_the_end(tmp_path, ending):
    trainer = make_trainer(tmp_path, 5 if ending == "limit" else 9, every=4, max_size=1)
    spoil(trainer, 5, trainer.updater.model[0].weight, np.nan)
    if ending != "limit":
        trainer.extend(lambda _: signal.raise_signal(ending), trigger=(5, "iteration"))
    with pytest.raises(FloatingPointError, match=r"after step 5, 0\.weight"):
        trainer.run()
    assert saved(tmp_path) == [4]


@pytest.mark.skipif(trainref.get_device() != "cpu", reason="a loss on a GPU is read only at a save")
def test_a_bad_batch_fails_its_own_step(tmp_path):
    batches = [(trainref.randn([2, 4]), trainref.to_tensor([0, 1])) for _ in range(50)]
    batches[6][0][0] = np.nan
    trainer = make_trainer(tmp_path, 50, loader=batches, every=25)
    with pytest.raises(FloatingPointError, match="after step 7, "):
        trainer.run()


def test_a_bad_loss_that_left_the_weights_alone_is_no_failure(tmp_path):
    trainer = make_trainer(tmp_path, 3)
    trainer.extend(lambda _: report("loss", float("inf")))
    trainer.run()
    assert saved(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_running_statistic_counts_too(tmp_path, value):
    trainer = make_trainer(tmp_path, 4)
    spoil(trainer, 2, trainer.updater.model[1]._variance, value)
    with pytest.raises(FloatingPointError, match=r"after step 2, 1\._variance"):
        trainer.run()


@pytest.mark.filterwarnings("ignore:overflow")
def test_so_does_a_moment_that_overflowed_and_would_freeze_its_weight(tmp_path):
    trainer = make_trainer(tmp_path, 4)
    bias = trainer.updater.model[3].bias

    def explode(place):
        if place == "after-backward" and trainer.updater.state.iteration == 2:
            bias.grad = trainref.ones([10]) * 1e30

    trainer.updater.fault = explode
    with pytest.raises(FloatingPointError, match=r"after step 3, .* of optimizer 'main'"):
        trainer.run()


def test_values_that_are_infinite_on_purpose_are_saved_and_resumed(tmp_path):
    def run(steps):
        trainer = make_trainer(tmp_path, steps)
        extra = trainer.updater.models["extra"] = nn.Layer()
        extra.transitions = nn.Parameter(np.array([0, -np.inf], "float32"))
        extra.register_buffer("extremes", trainref.to_tensor([np.inf, -np.inf, np.nan]))
        extra.register_buffer("mask", trainref.zeros([2]))
        spoil(trainer, 1, extra.mask, -np.inf)
        trainer.run()
        return extra.mask.tolist()

    assert run(2) == run(4) == [-np.inf, 0]
    assert saved(tmp_path) == [1, 2, 3, 4]


def write_nan(path):
    state = trainref.load(path)
    state["main_params"]["0.weight"].fill_(np.nan)
    trainref.save(state, path)


def test_a_stored_snapshot_with_nan_weights_is_set_aside(tmp_path):
    train(tmp_path / "a", 3)
    write_nan(tmp_path / "a/checkpoints/snapshot_iter_3.pdz")
    with pytest.warns(UserWarning, match=r"0\.weight of model 'main' holds NaN. It is set aside"):
        resumed = train(tmp_path / "a", 5)
    assert bits(resumed) == bits(train(tmp_path / "b", 5))


def test_with_only_such_snapshots_the_job_is_refused(tmp_path):
    train(tmp_path, 1)
    write_nan(tmp_path / "checkpoints/snapshot_iter_1.pdz")
    before = contents(tmp_path)
    with pytest.raises(DamagedFileError, match="holds NaN"):
        train(tmp_path, 5)
    assert contents(tmp_path) == before
