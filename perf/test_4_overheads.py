import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
from ignite.engine import Engine, Events
from mlp import problem, reference_steps
from racing import Seconds

import trainref
from trainref.static import FetchHandler, FetchHandlerMonitor, Scope
from trainref.training import Publisher, StandardUpdater, Trainer, report

SCRIPT = str(Path(__file__).parents[1] / "examples" / "audit" / "after.py")


def new_trainer(update, steps, out, model=None):
    model = model or trainref.nn.Linear(1, 1)
    updater = StandardUpdater(model, trainref.optimizer.SGD(parameters=model.parameters()), range(steps))
    updater.update_core = update
    return Trainer(updater, (1, "epoch"), out)


def test_empty_loop(race, tmp_path):
    steps = 20_000

    def ours():
        calls, trainer = [], new_trainer(lambda batch: None, steps, tmp_path)
        trainer.extend(lambda _: calls.append(None))
        trainer.run()
        assert len(calls) == steps

    def ignites():
        calls, engine = [], Engine(lambda engine, batch: None)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda _: calls.append(None))
        engine.run(range(steps))
        assert len(calls) == steps

    race("Empty loop with one hook", ours, {"Ignite": ignites}, target=3, rounds=15, per=steps)


def test_fetch_monitor(race, tmp_path):
    models, fetched = [], []
    steps = reference_steps(*problem(10), wrap=lambda model, _: models.append(model) or model)

    class Keeping(FetchHandler):
        def handler(self, values):
            fetched.append(values)

    def train(watched):
        trainer, scope = new_trainer(lambda _: report("loss", steps(1)), 3000, tmp_path, *models), Scope()
        if watched:
            trainer.extend(Publisher(scope))
        handler = Keeping({"loss": "loss", "weight": "0.weight"}, period_secs=0.1)
        with FetchHandlerMonitor(scope, handler) if watched else nullcontext():
            trainer.run()

    peer = {"none": partial(train, False)}
    race("Small MLP with a fetch monitor", partial(train, True), peer, target=1 / 1.02, rounds=41, per=3000)
    assert any(each["loss"] is not None and each["weight"].shape == (784, 10) for each in fetched)


def test_import(race):
    def importing(name):
        code = f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
        return lambda: Seconds(subprocess.check_output([sys.executable, "-c", code]))

    race("import trainref", importing("trainref"), {"import numpy": importing("numpy")}, target=1 / 2.5)


def command(*words):
    program = Path(sys.executable).with_name(words[0])
    return lambda: subprocess.run([program, *words[1:]], check=True, capture_output=True)


def test_whole_suite(race):
    suite = command("trainconform", "run", "reference", "-n", "2")
    race("The suite on the reference", suite, {"90 s": lambda: Seconds(90)}, target=1, rounds=1, warm=False)


@pytest.mark.usefixtures("in_tmp_path")
def test_audit(race):
    job = "--", sys.executable, SCRIPT, "{out}"
    ours = command("trainconform", "audit", "--result", "final.pt", *job)
    peer = {"ckpt-chaos": command("ckpt-chaos", "run", "--result-file", "{out}/final.pt", *job)}
    race("Audit of a 12-step script", ours, peer, target=4, rounds=3, warm=False)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
