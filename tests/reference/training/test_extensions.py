"""The evaluator, the log, the progress bar and the publisher."""

import io
import itertools
import json
import queue
import re
import sys

import numpy as np
import pytest

from reference.training.toy_job import LOADERS, bits, make_trainer, train
from trainref.static import FetchHandler, FetchHandlerMonitor, Scope
from trainref.static import scope as scope_module
from trainref.training import Evaluator, JsonLog, ProgressBar, Publisher, report


class MeanLabel(Evaluator):
    def evaluate_core(self, batch):
        inputs, labels = batch
        assert self.model(inputs).stop_gradient
        assert not self.model.training
        report("label", labels.astype("float32").mean())
        report("noise", np.random.rand() + inputs.numpy().sum())


class Inbox(FetchHandler):
    def __init__(self, *names):
        super().__init__({name: name for name in names}, period_secs=0.001)
        self.calls = queue.Queue()

    def handler(self, res_dict):
        self.calls.put(res_dict)


def log_of(out):
    lines = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "elapsed_time"} for line in lines]


def test_the_evaluator_weighs_batches_and_leaves_training_as_it_was(tmp_path):
    trainer = make_trainer(tmp_path / "a", 10)
    inputs, labels = LOADERS["list"]()[4]
    trainer.extend(MeanLabel(trainer.updater.model, [(inputs, labels), (inputs[:1], labels[:1] * 0)]))
    trainer.run()
    assert trainer.observation["label"] == pytest.approx((8 + 9 + 0) / 3)
    assert bits(trainer) == bits(train(tmp_path / "b", 10))


def test_the_evaluator_restores_each_layers_mode_and_refuses_no_data(tmp_path):
    model = make_trainer(tmp_path, 1).updater.model
    model[1].eval()
    with pytest.raises(ValueError, match="empty"):
        Evaluator(model, []).evaluate()
    assert [layer.training for layer in model] == [True, False, True, True]
    with pytest.raises(TypeError, match="not an iterator"):
        Evaluator(model, iter([1]))


@pytest.mark.parametrize("loader", ["shuffled", "stream"])
@pytest.mark.parametrize("trigger", [(1, "iteration"), (3, "iteration"), (1, "epoch")])
@pytest.mark.parametrize("priority", [100, -200])
def test_a_resumed_log_is_the_straight_runs(tmp_path, loader, trigger, priority):
    def run(out, stop):
        trainer = make_trainer(out, stop, loader=loader, every=2)
        trainer.extend(MeanLabel(trainer.updater.model, LOADERS["shuffled"]()))
        trainer.extend(JsonLog(), trigger=trigger, priority=priority)
        trainer.run()
        return trainer

    straight = run(tmp_path / "straight", 12)
    for stop in [1, 5, 7, 10, 11]:
        run(tmp_path / "chain", stop)
        with (tmp_path / "chain/log.jsonl").open("a") as file:
            file.write('{"iteration": 1, "lo')
    run(tmp_path / "chain", 12)

    log = log_of(tmp_path / "chain")
    assert log == log_of(tmp_path / "straight")
    losses = [step[3] for step in straight.updater.seen]
    spans = itertools.pairwise([0] + [line["iteration"] for line in log])
    assert [line["loss"] for line in log] == pytest.approx([np.mean(losses[a:b]) for a, b in spans])
    assert [line["label"] for line in log if "label" in line] == [4.5, 4.5]


def test_the_log_is_strict_json(tmp_path):
    trainer = make_trainer(tmp_path, 1)
    for name, value in {"loss": np.float32("nan"), "image": np.ones((2, 2)), "epoch": 9}.items():
        trainer.extend(lambda _, name=name, value=value: report(name, value))
    trainer.extend(JsonLog())
    trainer.run()
    assert log_of(tmp_path) == [{"iteration": 1, "epoch": 0, "loss": "nan"}]


def test_without_a_terminal_progress_is_plain_lines(tmp_path, capsys):
    train(tmp_path, 3)
    trainer = make_trainer(tmp_path, (2, "epoch"))
    trainer.extend(ProgressBar())
    trainer.run()
    output = capsys.readouterr()
    lines = output.err.splitlines()
    assert output.out == ""
    assert re.fullmatch(r"iteration 10/10  epoch 2  \S+ (it/s|s/it)  loss \S+", lines[-1])


def test_on_a_terminal_progress_is_a_bar(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        encoding = "utf-8"

        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    trainer = make_trainer(tmp_path, 2)
    trainer.extend(ProgressBar())
    trainer.run()
    assert re.search("━{20}.*iteration 2/2", terminal.getvalue())
    assert sys.stderr is terminal


@pytest.mark.filterwarnings("ignore:the scope has no value")
def test_a_monitor_sees_whole_steps_only(tmp_path):
    scope, inbox = Scope(), Inbox("0.bias", "3.bias", "step", "iteration")
    trainer = make_trainer(tmp_path, lambda _: len(steps_seen()) >= 5, loader=itertools.count(1), every=10**9)
    model = trainer.updater.model

    def steps_seen():
        return {int(call["step"]) for call in list(inbox.calls.queue) if call["step"] is not None}

    def step(number):
        model[0].bias.fill_(number)
        if number % 100 == 0:
            inbox.calls.put(inbox.calls.get(timeout=60))  # lets the monitor run in mid-step
        model[3].bias.fill_(number)
        report("step", number)

    trainer.updater.update_core = step
    trainer.extend(Publisher(scope))
    with FetchHandlerMonitor(scope, inbox):
        trainer.run()
    for call in inbox.calls.queue:
        if call["step"] is not None:
            assert call["0.bias"][0] == call["3.bias"][0] == call["step"] == call["iteration"]


@pytest.mark.filterwarnings("ignore:the scope has no value")
def test_a_stuck_step_neither_silences_the_monitor_nor_holds_up_stop(tmp_path):
    scope, inbox = Scope(), Inbox("iteration")
    monitor = FetchHandlerMonitor(scope, inbox)
    trainer = make_trainer(tmp_path, 1)

    def stuck(batch):
        inbox.calls = queue.Queue()
        values = [inbox.calls.get(timeout=60)["iteration"] for _ in range(3)]
        monitor.stop()
        assert values[-1] == 0

    trainer.updater.update_core = stuck
    trainer.extend(Publisher(scope))
    with monitor:
        trainer.run()


def test_publishing_copies_nothing_until_it_is_read(tmp_path, monkeypatch):
    scope = Scope()
    trainer = make_trainer(tmp_path, 3)
    trainer.extend(Publisher(scope))
    with monkeypatch.context() as patch:
        patch.setattr(scope_module, "start_host_copy", lambda _: pytest.fail("a value was copied"))
        trainer.run()
    np.testing.assert_array_equal(scope.find_var("0.weight").get_tensor(), trainer.updater.model[0].weight)
    assert np.array(scope.find_var("loss").get_tensor()) == trainer.updater.seen[-1][3]


def test_a_failed_step_is_withdrawn_from_the_scope(tmp_path):
    scope = Scope()
    trainer = make_trainer(tmp_path, 3)
    trainer.updater.fault = lambda place: 1 / (place != "after-step")
    trainer.extend(Publisher(scope))
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    with pytest.raises(ValueError, match="no value"):
        np.array(scope.var("0.weight").get_tensor())
