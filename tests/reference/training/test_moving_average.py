"""The moving average of the weights."""

import numpy as np
import pytest

import trainref
from reference.training.amp_job import Regression, bits, data, finish, make_trainer, new_scaler
from trainref import nn
from trainref.io import DataLoader
from trainref.training import Evaluator, ExponentialMovingAverage

pytestmark = pytest.mark.filterwarnings("error")


def averaged(out, steps, priority=None, **options):
    trainer = make_trainer(out, steps, amp="float16", scaler=new_scaler(), **options)
    average = ExponentialMovingAverage(0.8, use_buffers=True)
    trainer.extend(average, priority=priority)
    return trainer, average


@pytest.mark.parametrize("use_buffers", [False, True])
def test_it_is_paddles_formula_over_the_steps_that_were_not_skipped(tmp_path, use_buffers):
    trainer = make_trainer(tmp_path, 7, amp="float16", scaler=new_scaler())
    model, history = trainer.updater.model, []

    def note(_):
        if not trainer.observation["overflow"]:
            history.append({key: value.numpy() for key, value in model.state_dict().items()})

    trainer.extend(note)
    trainer.extend(average := ExponentialMovingAverage(0.8, use_buffers=use_buffers))
    trainer.run()
    assert len(history) == 5
    for key, found in average.averaged_state_dict().items():
        total = sum(0.2 * 0.8**age * each[key] for age, each in enumerate(reversed(history)))
        is_averaged = use_buffers or key not in dict(model.named_buffers())
        expected = total / (1 - 0.8**5) if is_averaged else history[-1][key]
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_weights_are_averaged_in_float32(dtype):
    model = nn.Linear(1, 1).astype(dtype)
    average = ExponentialMovingAverage(0.9999, model=model)
    for step in range(600):  # late changes of the mean are below the dtype's resolution
        model.weight.fill_(1 if step < 500 else 1.125)
        average.update()
    assert average.state_dict()["parameters"]["weight"].item() == pytest.approx(1.0214, abs=1e-4)
    assert average.averaged_state_dict()["weight"].dtype.name == dtype


def test_masks_integers_and_ties_come_through():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.register_buffer("mask", trainref.to_tensor([0.1, -np.inf]))
    model.register_buffer("count", trainref.to_tensor(3))
    average = ExponentialMovingAverage(model=model, use_buffers=True)
    for _ in range(3):
        average.update()
    state = average.averaged_state_dict()
    assert bits(state) == bits(model.state_dict())
    assert state["0.weight"] is state["1.weight"] is not model[0].weight


def test_apply_swaps_the_average_in_until_restore(tmp_path):
    trainer, average = averaged(tmp_path, 5)
    trained, state = finish(trainer), trainer.updater.model.state_dict()
    with pytest.raises(KeyError), average.apply():
        assert bits(state) == bits(average.averaged_state_dict()) != trained
        raise KeyError
    assert bits(state) == trained
    with average.apply(need_restore=False):
        pass
    for call in (average.apply, average.update, average.state_dict):
        with pytest.raises(RuntimeError, match=r"call restore\(\) before"):
            call()
    average.restore()
    assert bits(state) == trained
    with pytest.raises(RuntimeError, match="nothing to undo"):
        average.restore()


def test_evaluating_the_average_leaves_training_and_the_average_alone(tmp_path):
    plain, plain_average = averaged(tmp_path / "plain", 7)
    trainer, average = averaged(tmp_path / "evaluated", 7)
    loader = DataLoader(data(()), batch_size=8)
    trainer.extend(Evaluator(trainer.updater.model, loader, average=average), trigger=(1, "iteration"))
    assert finish(trainer) == finish(plain)
    assert bits(average.averaged_state_dict()) == bits(plain_average.averaged_state_dict())
    exported = Regression()
    exported.set_state_dict(average.averaged_state_dict())
    with trainref.amp.auto_cast():
        assert Evaluator(exported, loader).evaluate()["eval/loss"] == trainer.observation["eval/loss"]


@pytest.mark.parametrize("cut", range(1, 6))
@pytest.mark.parametrize("priority", [None, -200])
@pytest.mark.parametrize("on_error", [False, True])
def test_it_resumes_exactly_before_or_after_the_snapshot(tmp_path, cut, priority, on_error):
    options = {"every": 100, "snapshot": {"snapshot_on_error": True}} if on_error else {}
    trainer, _ = averaged(tmp_path / "cut", 7, priority, **options)
    trainer.extend(lambda _: 1 / 0, trigger=(cut, "iteration"), priority=-150)
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    results = []
    for folder in ("cut", "straight"):
        trainer, average = averaged(tmp_path / folder, 7, priority, **options)
        results.append((finish(trainer), bits(average.averaged_state_dict())))
    assert results[0] == results[1]


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"decay must be in \[0, 1\)"):
        ExponentialMovingAverage(1)
    with pytest.raises(TypeError, match="decay must be a number"):
        ExponentialMovingAverage(Regression())
    trainer = make_trainer(tmp_path, 1)
    trainer.extend(Evaluator(trainer.updater.model, [], average=ExponentialMovingAverage()))
    with pytest.raises(ValueError, match=r"trainer\.extend\(average\)"):
        trainer.run()
    small, large = (ExponentialMovingAverage(model=nn.Linear(1, width)) for width in (1, 2))
    small.update()
    with pytest.raises(ValueError, match="does not fit the moving average"):
        large.set_state_dict(small.state_dict())
