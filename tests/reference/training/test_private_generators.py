"""A resume brings back the generators that the updater, its models and the extensions hold."""

import random

import numpy as np
import pytest
from numpy.random import default_rng

import trainref
from trainref import nn
from trainref.generators import search
from trainref.optimizer import SGD
from trainref.training import Snapshot, StandardUpdater, Trainer, held_scalers


class Noisy(nn.Layer):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def forward(self):
        return float(self.rng.random())


class Drawing(StandardUpdater):
    def __init__(self, draw, model=None, loader=(None,)):
        model = nn.Sequential(nn.Linear(1, 1), *([] if model is None else [model]))
        super().__init__(model, SGD(0.1, parameters=model.parameters()), loader)
        self.draw, self.draws = draw, []

    def update_core(self, batch):
        self.draws.append(self.draw(self, batch))


def run(out, steps, updater, *extensions, **options):
    trainer = Trainer(updater, (steps, "iteration"), out, extensions)
    trainer.extend(Snapshot(**options), trigger=(2, "iteration"))
    trainer.run()
    return updater.draws


def check_resumes(tmp_path, build, **options):
    """`build` gives an updater and extensions."""
    parts = [run(tmp_path / "a", steps, *build(), **options) for steps in (3, 3, 4, 9)]
    due = run(tmp_path / "b", 9, *build())
    assert [draw for part in parts for draw in part] == due
    assert len(set(due)) == len(due) >= 9


def in_updater(rng, draw=lambda updater, _: updater.rng.random()):
    updater = Drawing(draw)
    updater.rng = rng
    return [updater]


def in_layer(layers=0):
    model = nn.Sequential(*(nn.ReLU() for _ in range(layers)), nn.Sequential(Noisy(default_rng(0))))
    return [Drawing(lambda updater, _: updater.model[1][layers][0](), model)]


def in_extension():
    rng = random.Random(0)
    return [
        Drawing(lambda updater, _: updater.state.iteration),
        lambda trainer: trainer.updater.draws.append(rng.gauss()),
    ]


def renewed(layers):
    def draw(updater, _):
        layer = updater.model[1][layers][0]
        if updater.state.iteration % 4 == 1:
            layer.rng = default_rng(updater.state.iteration)
        return layer()

    (updater,) = in_layer(layers)
    updater.draw = draw
    return [updater]


def with_a_later_alias():
    def draw(updater, _):
        updater.last, updater.spare = updater.model[1][0][0].rng, updater.spare.spawn(1)[0]
        return updater.last.random()

    (updater,) = in_layer()
    updater.draw, updater.spare = draw, default_rng(0)
    return [updater]


CASES = {
    "Generator": lambda: in_updater(default_rng(0)),
    "RandomState": lambda: in_updater(np.random.RandomState(0), lambda updater, _: updater.rng.randn()),
    "MT19937": lambda: in_updater(np.random.Generator(np.random.MT19937(0))),
    "spawned": lambda: in_updater(default_rng(0), lambda updater, _: updater.rng.spawn(1)[0].random()),
    "spawned and replaced": lambda: in_updater(default_rng(0), respawn),
    "more than a dataset may have": lambda: in_updater(
        [default_rng(n) for n in range(1001)], lambda updater, _: updater.rng[333].random()
    ),
    "layer": in_layer,
    "extension": in_extension,
    "renewed": lambda: renewed(0),
    "renewed deep in a model": lambda: renewed(400),
    "later alias": with_a_later_alias,
}


def respawn(updater, _):
    (updater.rng,) = updater.rng.spawn(1)
    return updater.rng.random()


@pytest.mark.parametrize("name", CASES)
def test_the_draws_go_on(tmp_path, name, caplog):
    check_resumes(tmp_path, CASES[name])
    assert "lacks" not in caplog.text


def test_a_failed_steps_draws_are_made_again(tmp_path):
    def fail(updater, _):
        draw = updater.rng.random()
        return draw / (updater.state.iteration != 3)

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, 5, *in_updater(default_rng(0), fail), snapshot_on_error=True, background=True)
    assert run(tmp_path, 5, *in_updater(default_rng(0))) == default_rng(0).random(5)[3:].tolist()


class Shuffled:
    def __init__(self):
        self.rng = default_rng(0)

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(self.rng.random(4).tolist())


class Replaying(Shuffled):
    """It saves its generator as the epoch began."""

    skip = done = 0

    def __iter__(self):
        self.start = self.rng.bit_generator.state
        self.done, self.skip = self.skip, 0
        for draw in self.rng.random(4).tolist()[self.done :]:
            self.done += 1
            yield draw
        self.start, self.done = self.rng.bit_generator.state, 0

    def state_dict(self):
        return {"start": self.start, "done": self.done}

    def set_state_dict(self, state):
        self.rng.bit_generator.state, self.skip = state["start"], state["done"]


@pytest.mark.filterwarnings("ignore:the dataloader")
@pytest.mark.parametrize("kind", [Shuffled, Replaying])
def test_a_loader_of_the_users_own_goes_on(tmp_path, kind):
    check_resumes(tmp_path, lambda: [Drawing(lambda _, batch: batch, loader=kind())])


def test_a_snapshot_without_them_resumes_and_one_that_cannot_be_restored_is_named(tmp_path, caplog):
    run(tmp_path, 2, Drawing(lambda *_: 0))
    assert trainref.load(tmp_path / "checkpoints/snapshot_iter_2.pdz")["trainer"]["unlisted"] == {}
    assert run(tmp_path, 4, *in_updater(default_rng(0))) == default_rng(0).random(2).tolist()
    run(tmp_path, 6, Drawing(lambda *_: 0))
    assert "updater.rng.bit_generator" in caplog.text


def test_a_save_does_not_search_the_model_again(tmp_path, monkeypatch):
    visited = []
    # If another test's GradScaler is still alive, the start of a run also searches for scalers.
    monkeypatch.setattr(held_scalers, "find_instances", lambda *_: {})
    monkeypatch.setattr(
        search,
        "holders_in",
        lambda obj, inner=search.holders_in: visited.append(type(obj)) or inner(obj),
    )
    run(tmp_path, 9, *in_layer())
    assert visited.count(Noisy) == 1
