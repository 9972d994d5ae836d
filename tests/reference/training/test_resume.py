"""A run that stops and starts again ends on the bits of one that did not."""

import itertools
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from reference.training.toy_job import bits, fixed_batches, make_trainer, run_script, saved, train
from trainref import nn
from trainref.optimizer import Adam
from trainref.training import Extension, Snapshot, StandardUpdater, Trainer

DATA = Path(__file__).parent / "data"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Boom(Exception):
    pass


class Counter(Extension):
    """Notes its calls in `fired`, counts them in its state, and draws a random number."""

    def __init__(self, fired, fails_at=None):
        self.fired, self.fails_at = fired, fails_at

    def initialize(self, trainer):
        self.calls = 0

    def __call__(self, trainer):
        self.calls += 1
        trainer.updater.model[0].bias[0] = float(trainref.rand([1]))
        if trainer.updater.state.iteration == self.fails_at:
            raise Boom
        self.fired.append((trainer.updater.state.iteration, self.calls))

    def state_dict(self):
        return {"calls": self.calls}

    def set_state_dict(self, state):
        self.calls = state["calls"]


class EveryThirdCheck:
    def __init__(self):
        self.checks = 0

    def __call__(self, trainer):
        self.checks += 1
        return self.checks % 3 == 0

    def state_dict(self):
        return {"checks": self.checks}

    def set_state_dict(self, state):
        self.checks = state["checks"]


@pytest.mark.parametrize("loader", ["shuffled", "stream", "list"])
@pytest.mark.parametrize("style", ["own", "own-accumulating", "updater"])
def test_a_restart_after_every_step_changes_nothing(tmp_path, loader, style):
    straight = train(tmp_path / "straight", 11, loader=loader, style=style, every=100)
    seen = []
    for stop in range(1, 12):
        # Another seed at each restart shows anything that the snapshot leaves to the script.
        trainer = train(tmp_path / "chain", stop, loader=loader, style=style, seed=stop - 1)
        seen += trainer.updater.seen
    assert seen == straight.updater.seen
    assert bits(trainer) == bits(straight)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=12)
@given(
    stops=st.lists(st.integers(1, 11), max_size=3).map(sorted),
    every=st.sampled_from([1, 2, 3, (1, "epoch")]),
    loader=st.sampled_from(["shuffled", "stream"]),
    background=st.booleans(),
)
def test_any_chain_of_restarts_is_exact(tmp_path_factory, stops, every, loader, background):
    out = tmp_path_factory.mktemp("out")
    for stop in [*stops, (3, "epoch")]:
        trainer = train(out / "chain", stop, every=every, loader=loader, background=background)
    assert bits(trainer) == bits(train(out / "straight", (3, "epoch"), loader=loader, every=100))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_worker_count_may_change(tmp_path):
    train(tmp_path / "a", 3, loader="workers")
    assert bits(train(tmp_path / "a", 8)) == bits(train(tmp_path / "b", 8))


def test_a_finished_run_trains_no_further(tmp_path):
    first = train(tmp_path, (2, "epoch"), every=(1, "epoch"))
    again = train(tmp_path, (2, "epoch"), every=(1, "epoch"))
    assert again.updater.seen == []
    assert bits(again) == bits(first)


@pytest.mark.parametrize("loader", ["shuffled", "stream"])
@pytest.mark.parametrize("priority", [100, -200])
def test_each_due_hook_fires_once_before_or_after_the_snapshot(tmp_path, loader, priority):
    def run(out, stops):
        fired = [[], [], []]
        for stop in stops:
            trainer = make_trainer(out, stop, loader=loader)
            for calls, trigger in zip(
                fired, [(2, "iteration"), (1, "epoch"), EveryThirdCheck()], strict=True
            ):
                trainer.extend(Counter(calls), trigger=trigger, priority=priority)
            trainer.run()
        return fired, bits(trainer)

    assert run(tmp_path / "chain", [1, 2, 2, 3, 5, 5, 6, 10, 11]) == run(tmp_path / "straight", [11])


@pytest.mark.parametrize(("priority", "on_error"), [(-200, False), (-200, True), (100, True)])
def test_a_hook_that_failed_gets_its_turn_again_and_the_others_do_not(tmp_path, priority, on_error):
    def run(out, fired, fails_at=None):
        trainer = make_trainer(out, 6, every=2, snapshot_on_error=on_error)
        for index, calls in enumerate(fired):
            trainer.extend(Counter(calls, fails_at if index == 1 else None), priority=priority)
        trainer.run()
        return fired, bits(trainer)

    fired = [[], [], []]
    with pytest.raises(Boom):
        run(tmp_path / "a", fired, fails_at=4)
    assert run(tmp_path / "a", fired) == run(tmp_path / "b", [[], [], []])


@pytest.mark.parametrize("place", ["after-read", "after-backward", "after-step"])
@pytest.mark.parametrize(("done", "error"), [(0, Boom), (4, Boom), (5, KeyboardInterrupt), (7, Boom)])
def test_a_save_on_error_holds_the_last_whole_step(tmp_path, place, done, error):
    options = {"every": 4, "max_size": 1, "snapshot_on_error": True}
    trainer = make_trainer(tmp_path / "a", 12, **options)

    def fault(here):
        if here == place and trainer.updater.state.iteration == done:
            raise error

    trainer.updater.fault = fault
    with pytest.raises(error):
        trainer.run()
    assert saved(tmp_path / "a") == ([done] if done else [])
    assert bits(train(tmp_path / "a", 12, **options)) == bits(train(tmp_path / "b", 12, every=100))
    assert saved(tmp_path / "a") == [12]


@pytest.mark.parametrize("background", [False, True])
def test_sigterm_saves_at_the_end_of_the_step(tmp_path, background):
    trainer = make_trainer(tmp_path / "a", 9, every=2, background=background)
    trainer.updater.fault = lambda _: (
        trainer.updater.state.iteration == 2 and signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit):
        trainer.run()
    assert saved(tmp_path / "a") == [2, 3]
    assert bits(train(tmp_path / "a", 9)) == bits(train(tmp_path / "b", 9))


@pytest.mark.slow
def test_sigterm_to_the_whole_group_saves_and_exits_with_143(tmp_path):
    result = run_script(tmp_path, 9, every=100, loader="workers", signal_group_at=1)
    assert (result.returncode, result.stderr, saved(tmp_path)) == (143, "", [2])


def test_an_iterator_is_fast_forwarded(tmp_path):
    train(tmp_path / "a", 7, loader=itertools.cycle(fixed_batches()))
    resumed = train(tmp_path / "a", 9, loader=itertools.cycle(fixed_batches()))
    assert bits(resumed) == bits(train(tmp_path / "b", 9, loader=itertools.cycle(fixed_batches())))


def test_a_loader_without_state_gets_its_order_back_and_a_warning(tmp_path):
    class Shuffling:
        def __iter__(self):
            batches = fixed_batches()
            return (batches[index] for index in np.random.permutation(5))

    train(tmp_path / "a", 7, loader=Shuffling())
    with pytest.warns(UserWarning, match="fast-forwarded by 2 batches"):
        resumed = train(tmp_path / "a", 12, loader=Shuffling())
    assert bits(resumed) == bits(train(tmp_path / "b", 12, loader=Shuffling()))


def test_the_stored_sample_of_version_1_resumes(tmp_path):
    """The sample is `train(out, 7, style="own-accumulating", every=7)`."""
    shutil.copytree(DATA / "version_1", tmp_path / "a")
    resumed = train(tmp_path / "a", 12, style="own-accumulating", seed=5)
    straight = train(tmp_path / "b", 12, style="own-accumulating")
    assert [step[:3] for step in resumed.updater.seen] == [step[:3] for step in straight.updater.seen[7:]]
    losses = [[step[3] for step in trainer.updater.seen[-5:]] for trainer in (resumed, straight)]
    np.testing.assert_allclose(*losses, rtol=1e-2)  # The sample may come from another BLAS.


def test_a_moved_folder_of_paddles_trainer_resumes_with_its_moments(tmp_path):
    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = nn.Linear(4, 5), nn.Linear(5, 3)

        def forward(self, x):
            return (self.fc2(self.fc1(x)) ** 2).mean()

    out = shutil.copytree(DATA / "paddle_trainer_out", tmp_path / "moved")
    expected = np.load(DATA / "paddle_snapshot_iter_20.expected.npz")
    model = Net()
    updater = StandardUpdater(model, Adam(0.01, parameters=model.parameters()), [trainref.ones([2, 4])] * 4)
    weight = expected["main_params/fc1.weight"]
    gradients = []
    trainer = Trainer(updater, (21, "iteration"), out)
    trainer.extend(Snapshot(max_size=2), trigger=(1, "iteration"))

    def step(batch):
        np.testing.assert_array_equal(model.fc1.weight.numpy(), weight)
        model(batch).backward()
        gradients.append(model.fc1.weight.grad.numpy())
        updater.optimizer.step()

    updater.update_core = step
    with pytest.warns(UserWarning, match="no loader or random state"):
        trainer.run()

    [gradient] = gradients
    first = 0.9 * expected["main_optimizer/linear_0.w_0_moment1_0"] + 0.1 * gradient
    second = 0.999 * expected["main_optimizer/linear_0.w_0_moment2_0"] + 0.001 * gradient**2
    change = 0.01 * first / (1 - 0.9**21) / (np.sqrt(second / (1 - 0.999**21)) + 1e-8)
    np.testing.assert_allclose(model.fc1.weight.numpy(), weight - change, atol=1e-6)
    assert (updater.state.epoch, saved(out)) == (5, [20, 21])
