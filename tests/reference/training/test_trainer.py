import itertools
import os
import signal
import threading

import numpy as np
import pytest

import trainref
from trainref import nn
from trainref.optimizer import SGD
from trainref.training import (
    Extension,
    Snapshot,
    StandardUpdater,
    TimeTrigger,
    Trainer,
    make_extension,
    report,
)


class Unsized:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Regression(nn.Layer):
    def __init__(self):
        super().__init__()
        trainref.seed(0)
        self.linear = nn.Linear(2, 1)

    def forward(self, x, y):
        return ((self.linear(x) - y) ** 2).mean()


def regression_updater(loader, **options):
    model = Regression()
    return StandardUpdater(model, SGD(0.1, parameters=model.parameters()), loader, **options)


def pairs(rows, batch_size):
    x = np.random.RandomState(0).randn(rows, 2).astype("float32")
    y = x @ np.array([[2.0], [-1.0]], "float32")
    starts = range(0, rows, batch_size)
    return [[trainref.to_tensor(part[i : i + batch_size]) for part in (x, y)] for i in starts]


@pytest.fixture
def idle(tmp_path):
    """Makes a trainer whose steps only note their batch."""

    def make(loader, stop, **options):
        updater = regression_updater(loader, **options)
        updater.batches = []
        updater.update_core = updater.batches.append
        return Trainer(updater, stop, tmp_path)

    return make


def watch(trainer, trigger):
    fired = []
    trainer.extend(
        lambda t: fired.append((t.updater.state.iteration, t.updater.state.epoch)), trigger=trigger
    )
    return fired


def test_it_takes_exactly_the_limit_from_an_endless_iterator(idle):
    numbers = itertools.count()
    trainer = idle(numbers, (7, "iteration"))
    every, third = watch(trainer, None), watch(trainer, (3, "iteration"))
    trainer.run()
    assert [step for step, _ in every] == [1, 2, 3, 4, 5, 6, 7]
    assert third == [(3, 0), (6, 0)]
    assert next(numbers) == 7


@pytest.mark.parametrize("wrap", [list, Unsized])
@pytest.mark.parametrize(("accumulate", "per_epoch"), [(None, 4), (2, 2), (3, 2), (9, 1)])
def test_epochs_end_with_their_last_batch(idle, wrap, accumulate, per_epoch):
    trainer = idle(wrap("abcd"), (4, "epoch"), accumulate=accumulate)
    every, second = watch(trainer, lambda _: True), watch(trainer, (2, "epoch"))
    trainer.run()
    assert "".join(trainer.updater.batches) == "abcd" * 4
    assert second == [(2 * per_epoch, 2), (4 * per_epoch, 4)]
    assert [step for step, _ in every] == list(range(1, 4 * per_epoch + 1))


def test_a_generator_lasts_one_epoch(idle):
    trainer = idle((letter for letter in "ab"), (1, "epoch"))
    trainer.run()
    assert trainer.updater.batches == ["a", "b"]
    with pytest.raises(ValueError, match="used up"):
        idle((letter for letter in "ab"), (2, "epoch")).run()


@pytest.mark.parametrize("loader", [[], Unsized([])])
def test_an_empty_loader_is_an_error(idle, loader):
    with pytest.raises(ValueError, match="empty"):
        idle(loader, (1, "iteration")).run()


def test_a_loader_that_outruns_its_length_is_an_error(idle):
    class Wrong(Unsized):
        def __len__(self):
            return 2

    with pytest.raises(ValueError, match=r"len\(\) is 2"):
        idle(Wrong("abc"), (1, "epoch")).run()


def test_the_default_step_learns_and_reports(tmp_path):
    trainer = Trainer(
        regression_updater(pairs(16, 4)), lambda t: t.observation.get("loss", 1) < 1e-8, tmp_path
    )
    trainer.updater.model.eval()
    trainer.run()
    np.testing.assert_allclose(trainer.updater.model.linear.weight.numpy(), [[2], [-1]], atol=1e-3)
    assert trainer.updater.model.training


def test_the_default_step_refuses_a_model_that_returns_no_loss():
    model = nn.Linear(2, 3)
    updater = StandardUpdater(model, SGD(parameters=model.parameters()), [trainref.ones([4, 2])])
    with pytest.raises(ValueError, match=r"found shape \[4, 3\]"):
        updater.update()


def test_accumulating_equals_larger_batches_with_a_short_last_group(tmp_path):
    small = Trainer(regression_updater(pairs(10, 2), accumulate=3), (2, "epoch"), tmp_path)
    large = Trainer(regression_updater(pairs(10, 6)), (2, "epoch"), tmp_path)
    small.run()
    large.run()
    assert small.updater.state == large.updater.state
    assert small.observation["loss"] == pytest.approx(float(large.observation["loss"]), rel=1e-5)
    np.testing.assert_allclose(
        small.updater.model.linear.weight, large.updater.model.linear.weight, rtol=1e-5
    )


def test_accumulate_refuses_an_update_core_that_steps():
    updater = regression_updater(pairs(4, 2), accumulate=2)

    def whole_step(batch):
        updater.optimizer.minimize(updater.model(*batch))
        updater.optimizer.clear_grad()

    updater.update_core = whole_step
    with pytest.raises(RuntimeError, match="stepped the optimizer itself"):
        updater.update()


def test_extensions_run_by_priority_then_by_order_of_adding(idle):
    trainer = idle([0], (1, "iteration"))
    ran = []
    for label, priority in [("c", 0), ("a", 300), ("d", 0), ("b", None)]:
        trainer.extend(lambda _, label=label: ran.append(label), name="hook", priority=priority)
    trainer.run()
    assert ran == ["a", "b", "c", "d"]
    assert list(trainer.extensions) == ["hook", "hook_1", "hook_2", "hook_3"]


def test_make_extension_sets_defaults_and_hooks(idle):
    events = []

    @make_extension(trigger=(2, "iteration"), initializer=lambda _: events.append("start"))
    def note(trainer):
        events.append(trainer.updater.state.iteration)

    trainer = idle([0], (4, "iteration"))
    trainer.extend(note)
    trainer.extend(make_extension()(lambda _: report("x", 1)))
    trainer.run()
    assert events == ["start", 2, 4]
    assert trainer.get_extension("note") is note
    assert trainer.observation == {"x": 1}


def test_a_time_trigger_counts_training_time():
    class Clock:
        elapsed_time = 0.0

    trigger, fired = TimeTrigger(10), []
    for Clock.elapsed_time in [4, 9, 11, 20, 21, 55, 56]:
        fired += [Clock.elapsed_time] * trigger(Clock)
    assert fired == [11, 21, 55]


class Noting(Extension):
    def __init__(self, events, fails_in=()):
        self.events, self.fails_in = events, fails_in

    def note(self, event):
        self.events.append(event)
        if event in self.fails_in:
            raise OSError(event)

    def initialize(self, trainer):
        self.note("initialize")

    def __call__(self, trainer):
        pass

    def on_error(self, trainer, exc, tb):
        assert tb is exc.__traceback__
        self.note("on_error")

    def finalize(self, trainer):
        self.note("finalize")


@pytest.mark.parametrize("error", [RuntimeError("step"), KeyboardInterrupt(), StopIteration()])
def test_a_failed_step_reaches_the_caller_after_every_hook(idle, error):
    def fail(batch):
        raise error

    trainer, events = idle([0], None), []
    trainer.updater.update_core = fail
    trainer.extend(Noting(events, fails_in=["on_error", "finalize"]))
    trainer.extend(Noting(events))
    with pytest.raises(type(error)) as caught:
        trainer.run()
    assert caught.value is error
    assert events == ["initialize"] * 2 + ["on_error"] * 2 + ["finalize"] * 2
    assert len(error.__notes__) == 2


def test_a_failed_finalizer_fails_the_run(idle):
    trainer = idle([0], (1, "iteration"))
    trainer.extend(Noting([], fails_in=["finalize"]))
    with pytest.raises(OSError, match="finalize"):
        trainer.run()


def test_only_initialized_extensions_are_finalized(idle):
    trainer, first, second = idle([0], (1, "iteration")), [], []
    trainer.extend(Noting(first))
    trainer.extend(Noting(second, fails_in=["initialize"]))
    with pytest.raises(OSError, match="initialize"):
        trainer.run()
    assert (first, second) == (["initialize", "on_error", "finalize"], ["initialize"])


def test_sigterm_ends_the_step_and_restores_the_handler(idle):
    before = signal.getsignal(signal.SIGTERM)
    trainer, events = idle([0], None), []
    trainer.updater.update_core = lambda _: signal.raise_signal(signal.SIGTERM)
    trainer.extend(Noting(events))
    fired = watch(trainer, None)
    with pytest.raises(SystemExit) as caught:
        trainer.run()
    assert (caught.value.code, fired, events) == (143, [(1, 1)], ["initialize", "finalize"])
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_forked_in_a_step_still_dies_of_sigterm(idle):
    statuses = []

    def fork(batch):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    trainer = idle([0], (1, "iteration"))
    trainer.updater.update_core = fork
    trainer.run()
    assert statuses == [-signal.SIGTERM]


def test_it_runs_outside_the_main_thread(idle):
    trainer = idle([0], (3, "iteration"))
    thread = threading.Thread(target=trainer.run)
    thread.start()
    thread.join()
    assert trainer.updater.state.iteration == 3
    with pytest.raises(RuntimeError, match="runs once"):
        trainer.run()


@pytest.mark.parametrize(
    "trigger", [(0, "epoch"), (1.5, "epoch"), (True, "epoch"), (1, "epochs"), ("epoch", 1), 10, "ab", (1,)]
)
def test_a_bad_trigger_is_refused_at_once(idle, trigger):
    with pytest.raises((TypeError, ValueError), match="trigger"):
        idle([0], trigger)
    trainer = idle([0], None)
    with pytest.raises((TypeError, ValueError), match="trigger"):
        trainer.extend(print, trigger=trigger)
    assert not trainer.extensions


def test_other_bad_arguments_are_refused_at_once(idle):
    trainer = idle([0], None)
    trainer.extend(Snapshot())
    with pytest.raises(ValueError, match="one Snapshot"):
        trainer.extend(Snapshot())
    with pytest.raises(TypeError, match="callable instance"):
        trainer.extend(Snapshot)
    with pytest.raises(TypeError, match="priority"):
        trainer.extend(print, priority="high")
    with pytest.raises(ValueError, match="accumulate"):
        idle([0], None, accumulate=0)
    with pytest.raises(TypeError, match="iterable"):
        idle(3, None)
